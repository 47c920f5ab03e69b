"""Writes archived rollouts or episodes as JSON Lines or Parquet, a few at a time."""

import json
from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import orjson
from more_itertools import constrained_batches

from orchestrator.errors import InvalidRequest
from orchestrator.protocol.json_pieces import escape_line_breaks

GROUP_BYTES, GROUP_ROWS = 2**24, 1000
"""A Parquet row group ends at either limit. It is what the writer and most readers hold in memory."""

Row = Mapping[str, Any]


class Table(NamedTuple):
    """How one kind of row is written."""

    noun: str
    for_lines: Callable[[Row], Row]
    for_parquet: Callable[[Row], Row]
    schema: Callable[[Any], Any]
    """It is given the module `pyarrow`."""


def write_json_lines(rows: Iterable[Row], output: BinaryIO, table: Table) -> None:
    for row in rows:
        text = orjson.dumps(table.for_lines(row), option=orjson.OPT_APPEND_NEWLINE)
        output.write(escape_line_breaks(text))
    output.flush()


def write_parquet(rows: Iterable[Row], path: Path, table: Table) -> None:
    """Every file has the same schema, so a field whose keys or type vary is JSON text."""
    try:
        arrow, parquet = import_module("pyarrow"), import_module("pyarrow.parquet")
    except ImportError:
        raise InvalidRequest("writing Parquet needs pyarrow: pip install 'regatta-rl[tables]'") from None
    schema, draft = table.schema(arrow), path.with_name(f".{path.name}.part")
    batches = (arrow.RecordBatch.from_pylist([table.for_parquet(row)], schema) for row in rows)
    try:  # A file that was cut short would load as if it were whole, so it gets its name last.
        with draft.open("wb") as file, parquet.ParquetWriter(file, schema, compression="zstd") as writer:
            for group in constrained_batches(batches, GROUP_BYTES, GROUP_ROWS, lambda one: one.nbytes, strict=False):
                writer.write_table(arrow.Table.from_batches(group).combine_chunks())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _as_text(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _with_texts(row: Row, *names: str) -> dict[str, Any]:
    return {**row, **{name: None if row.get(name) is None else _as_text(row[name]) for name in names}}


def _spans(part: Row) -> Row:
    return {"weight_versions": [{"run": 0, "stale_kv": False} | span for span in part["weight_versions"]]}


def _token_columns(arrow: Any) -> dict[str, Any]:
    number = arrow.int64()
    span = {"version": arrow.string(), "run": number, "start": number, "end": number, "stale_kv": arrow.bool_()}
    lists = {"token_ids": arrow.int32(), "logprobs": arrow.float64(), "weight_versions": arrow.struct(span)}
    return {name: arrow.list_(item) for name, item in lists.items()}


def _rollout_schema(arrow: Any) -> Any:
    text, number, tokens = arrow.string(), arrow.int64(), _token_columns(arrow)
    sample = {"text": text, "token_ids": tokens["token_ids"], "logprobs": tokens["logprobs"], "length": number}
    sample |= tokens | {"finish_reason": text, "stop_reason": text}
    columns = dict.fromkeys(("id", "policy", "episode", "request_id", "error", "tags", "scores", "settings"), text)
    columns |= {"ended_at": arrow.float64(), "tokens_evicted": arrow.bool_(), "prompt": text}
    columns |= {"prompt_token_ids": tokens["token_ids"], "prompt_length": number}
    return arrow.schema(columns | {"samples": arrow.list_(arrow.struct(sample)), "session_id": text})


def _rollout_for_parquet(row: Row) -> Row:
    samples = [
        {"length": len(sample["token_ids"]), **_with_texts(sample, "stop_reason"), **_spans(sample)}
        for sample in row["samples"]
    ]
    whole = _with_texts(row, "tags", "scores", "settings")
    return {"prompt_length": len(row["prompt_token_ids"]), **whole, "samples": samples}


def _episode_schema(arrow: Any) -> Any:
    text, number, flag = arrow.string(), arrow.int64(), arrow.bool_()
    turn = {"start": number, "end": number} | dict.fromkeys(
        ("finish_reason", "stop_reason", "task_id", "sampling"), text
    )
    trajectory = _token_columns(arrow) | {"loss_mask": arrow.list_(arrow.uint8()), "branched": text, "messages": text}
    trajectory |= {"sampling_mask": arrow.list_(arrow.list_(arrow.int32())), "turns": arrow.list_(arrow.struct(turn))}
    trajectory["routed_experts"] = arrow.list_(arrow.list_(arrow.list_(arrow.int16())))
    columns = dict.fromkeys(("id", "group", "policy", "weight_version", "finish_reason", *_EPISODE_TEXTS), text)
    columns |= dict.fromkeys(("index", "run", "max_version_lag", "priority", "length", "turn_count"), number)
    columns |= {"ended_at": arrow.float64(), "expired": flag, "tokens_evicted": flag}
    return arrow.schema(columns | {"trajectories": arrow.list_(arrow.struct(trajectory))})


def _episode_for_parquet(row: Row) -> Row:
    trajectories = [
        {**_with_texts(one, "messages"), **_spans(one)}
        | {"turns": [_with_texts(turn, "stop_reason", "sampling") for turn in one["turns"]]}
        for one in row["trajectories"]
    ]
    return _with_texts(row, *_EPISODE_TEXTS) | {"trajectories": trajectories}


_EPISODE_TEXTS = "tags", "scores", "sampling", "messages", "tools"

ROLLOUTS = Table("rollout", lambda row: _with_texts(row, "settings"), _rollout_for_parquet, _rollout_schema)
EPISODES = Table("episode", lambda row: row, _episode_for_parquet, _episode_schema)
