"""Writes archived rollouts as JSON Lines or Parquet, a few at a time."""

import json
from collections.abc import Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

import orjson
from more_itertools import constrained_batches

from orchestrator.errors import InvalidRequest
from orchestrator.protocol.json_pieces import escape_line_breaks

GROUP_BYTES, GROUP_ROWS = 2**24, 1000
"""A Parquet row group ends at either limit. It is what the writer and most readers hold in memory."""

Row = Mapping[str, Any]


def write_json_lines(rows: Iterable[Row], output: BinaryIO) -> None:
    for row in rows:
        text = orjson.dumps({**row, "settings": _as_text(row["settings"])}, option=orjson.OPT_APPEND_NEWLINE)
        output.write(escape_line_breaks(text))
    output.flush()


def write_parquet(rows: Iterable[Row], path: Path) -> None:
    """Every file has the same schema, so a field whose keys or type vary is JSON text."""
    try:
        arrow, parquet = import_module("pyarrow"), import_module("pyarrow.parquet")
    except ImportError:
        raise InvalidRequest("writing Parquet needs pyarrow: pip install 'regatta-rl[tables]'") from None
    schema, draft = _schema(arrow), path.with_name(f".{path.name}.part")
    batches = (arrow.RecordBatch.from_pylist([_for_table(row)], schema) for row in rows)
    try:  # A file that was cut short would load as if it were whole, so it gets its name last.
        with draft.open("wb") as file, parquet.ParquetWriter(file, schema, compression="zstd") as writer:
            for group in constrained_batches(batches, GROUP_BYTES, GROUP_ROWS, lambda one: one.nbytes, strict=False):
                writer.write_table(arrow.Table.from_batches(group).combine_chunks())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _schema(arrow: Any) -> Any:
    text, number, ids = arrow.string(), arrow.int64(), arrow.list_(arrow.int32())
    span = arrow.struct({"version": text, "run": number, "start": number, "end": number, "stale_kv": arrow.bool_()})
    sample = {"text": text, "token_ids": ids, "logprobs": arrow.list_(arrow.float64()), "length": number}
    sample |= {"weight_versions": arrow.list_(span), "finish_reason": text, "stop_reason": text}
    columns = dict.fromkeys(("id", "policy", "episode", "request_id", "error", "tags", "scores", "settings"), text)
    columns |= {"ended_at": arrow.float64(), "tokens_evicted": arrow.bool_(), "prompt": text, "prompt_token_ids": ids}
    return arrow.schema(columns | {"prompt_length": number, "samples": arrow.list_(arrow.struct(sample))})


def _for_table(row: Row) -> Row:
    samples = [
        {"length": len(sample["token_ids"]), **sample}
        | {"weight_versions": [{"run": 0, "stale_kv": False} | span for span in sample["weight_versions"]]}
        | {"stop_reason": None if sample["stop_reason"] is None else _as_text(sample["stop_reason"])}
        for sample in row["samples"]
    ]
    texts = {name: _as_text(row[name]) for name in ("tags", "scores", "settings")}
    return {"prompt_length": len(row["prompt_token_ids"]), **row, **texts, "samples": samples}


def _as_text(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
