"""`regatta generate`: a file of prompts in, JSON Lines out."""

import json
import os
import re
import signal
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, TextIO, get_args

import click
from pydantic_core import to_jsonable_python

from orchestrator.api.generation.deltas import DeltaTracker, TextRules
from orchestrator.cli.options import describe, options_for, tags_option, with_settings
from orchestrator.cli.prompt_file import DECOMPRESS, FORMATS, Format, read_rows
from orchestrator.cli.prompt_tables import Row, Rows
from orchestrator.cli.remote import connect
from orchestrator.client import Client
from orchestrator.client.chats import SHAREGPT
from orchestrator.client.prompts import PROMPT_FIELDS, ROW_FIELDS, for_row, read_row
from orchestrator.client.shapes import RolloutResult, SampleResult
from orchestrator.client.stream import RolloutStream
from orchestrator.errors import InvalidRequest, RegattaError
from orchestrator.protocol.rollouts import Rollout
from orchestrator.protocol.tokens import Segment, Tokens
from orchestrator.settings import ConnectionSettings

_SUFFIX = "|".join(map(re.escape, [*FORMATS, *DECOMPRESS]))
_FILE_NAME = re.compile(rf".+({_SUFFIX})|[\w-]+\.[a-z]{{2,}}|\.{{0,2}}/\S+|[a-z][\w.-]*/[\w./-]+", re.I)
"""A SOURCE like this is a mistyped file, and is not sent as a prompt."""
_INTERRUPTED = 130


@click.command()
@click.argument("source", required=False)
@click.option("-i", "--input", "file", help="Read the prompts from this file, as SOURCE does.")
@click.option("-o", "--output", type=click.File("w", "utf-8", lazy=True), default="-", help="Write to this file.")
@click.option("--format", "form", type=click.Choice(get_args(Format)), help="What SOURCE holds, whatever its suffix.")
@click.option("--column", help="The field that holds the prompt. Default: prompt, messages or prompt_token_ids.")
@click.option("--chat", is_flag=True, help="Send each text as a user's message, through the chat template.")
@click.option("-n", "--n", type=int, help=describe(Rollout.model_fields["n"]))
@options_for(Rollout, "max_tokens", "temperature", "top_p", "top_k", "stop", "policy", "weight_version", "run")
@options_for(Rollout, "priority")
@click.option("--seed", type=int, help="The first prompt's seed. Each later one gets the next number.")
@tags_option
@click.option("--max-in-flight", type=click.IntRange(1), default=256, show_default=True, help="Rollouts at a time.")
@with_settings(ConnectionSettings)
def generate(
    connection: ConnectionSettings,
    source: str | None,
    file: str | None,
    output: TextIO,
    form: Format | None,
    column: str | None,
    chat: bool,
    max_in_flight: int,
    **flags: Any,
) -> None:
    """Sample from each prompt in SOURCE, and write JSON Lines in the same order.

    SOURCE is one prompt, or a file whose suffix names its format: .txt with a prompt on each line, JSON, JSON Lines,
    CSV, Parquet, Arrow or a workbook. Without SOURCE, JSON Lines are read from a pipe, and plain text from a terminal.
    A row has prompt, messages or prompt_token_ids, and any sampling fields. Its other fields are copied.
    """
    sampling = {name: value for name, value in flags.items() if value not in (None, ())}
    Rollout.parse(sampling | {"prompt_token_ids": [0]})  # A bad flag is reported here, not as a line's error.
    name, rows = _read(source, file, form, column)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with connect(connection) as client:
        if problem := client.status()["problem"]:
            click.echo(f"regatta: waiting, since {problem}", err=True)
        prepared = [_prepare(client, row, sampling, column, chat, f"{name}, {place}") for place, row in rows.items()]
        rollouts = [rollout for rollout, _ in prepared]
        output.flush()  # This opens the lazy file, so a bad path fails before any rollout starts.
        bar = click.progressbar(
            length=len(rows), show_pos=True, file=sys.stderr, hidden=output.isatty() or not sys.stderr.isatty()
        )
        try:
            with bar, client.generate_many(rollouts, max_in_flight=max_in_flight, **sampling) as stream:
                for (rollout, copied), result in zip(prepared, _in_order(stream, bar), strict=True):
                    shown = {**result, "samples": _with_text(client, result, rollout)}
                    click.echo(json.dumps(_line(copied, shown)), output)
        except KeyboardInterrupt:
            click.echo("regatta: interrupted; the unfinished rollouts were cancelled", err=True)
            sys.exit(_INTERRUPTED)


def _read(source: str | None, file: str | None, form: Format | None, column: str | None) -> tuple[str, Rows]:
    if source is not None and file is not None:
        raise click.UsageError("give SOURCE or --input, not both")
    # Path.exists raises for a prompt that is too long to be a file's name.
    if source not in (None, "-") and not os.path.exists(source or "") and not _FILE_NAME.fullmatch(source or ""):  # noqa: PTH110
        return "the prompt", {"line 1": {column or "prompt": source}}
    name = file or source or "-"
    if name == "-":
        if sys.stdin.isatty():
            click.echo("regatta: type one prompt on each line, then Ctrl-D", err=True)
        form = form or ("text" if sys.stdin.isatty() else "jsonl")
        return "standard input", read_rows(sys.stdin.buffer.read(), "standard input", form, column)
    try:
        return name, read_rows(Path(name).read_bytes(), name, form, column)
    except OSError as error:
        raise InvalidRequest(f"cannot read {name}: {error.strerror}") from None


def _prepare(client: Client, row: Row, sampling: Row, column: str | None, chat: bool, place: str) -> tuple[Row, Row]:
    """Check a row without sending it. Returns its rollout's own arguments, and its fields as the output has them."""
    asked = row
    if column is not None:
        others = {name: value for name, value in row.items() if name not in (column, *PROMPT_FIELDS)}
        asked = others | {column if column in (*PROMPT_FIELDS, SHAREGPT) else "prompt": row[column]}
    if chat and isinstance(asked.get("prompt"), str):
        asked = asked | {"prompt": [{"role": "user", "content": asked["prompt"]}]}
    try:
        own = read_row(asked, client.text)
        client.check(Rollout.parse(for_row(sampling, own)))
        return own, _as_json(row)
    except RegattaError as error:
        raise type(error)(f"{place}: {error}") from None


def _as_json(row: Row) -> Row:
    """A table may hold what JSON lacks. Dates and decimals become text, bytes become base64, and NaN becomes null."""
    try:
        text = json.dumps(row, default=partial(to_jsonable_python, bytes_mode="base64", fallback=str))
        return dict(json.loads(text, parse_constant=lambda _: None))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"cannot be copied to the output: {error}") from None


def _line(row: Row, result: Row) -> Row:
    """A row keeps its `id`. Any other field of its own that the result would replace gets the prefix `row_`."""
    line = row | result | {"id": row.get("id", result["id"]), "rollout_id": result["id"]}
    for name in [name for name in row if name not in ROW_FIELDS and line[name] is not row[name]]:
        free = f"row_{name}"
        while free in line:
            free = f"row_{free}"
        line[free] = row[name]
    return line


def _with_text(client: Client, result: RolloutResult, rollout: Row) -> list[Row]:
    """The text is what the HTTP routes give, and so it lacks the stop string or token that the ids end with."""
    rules = TextRules(client.text(), [], skip_special_tokens=rollout.get("skip_special_tokens", True))

    def text_of(sample: SampleResult) -> str:
        whole = Segment(Tokens.unscored(sample["token_ids"]), (), sample["finish_reason"], sample["stop_reason"])
        return DeltaTracker(0, 0, rules, rollout["prompt_token_ids"]).advance(whole, None).text

    return [{"text": text_of(sample), **sample} for sample in result["samples"]]


def _in_order(stream: RolloutStream, bar: Any) -> Iterator[RolloutResult]:
    early: dict[int, RolloutResult] = {}
    wanted = 0
    for index, result in stream:
        bar.update(1)
        early[index] = result
        while wanted in early:
            yield early.pop(wanted)
            wanted += 1
