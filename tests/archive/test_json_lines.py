"""`datasets` reads a file's start with Arrow, and casts the rest to the types that it finds there."""

import io
import json

import pyarrow.json
import pytest

from orchestrator.cli import json_lines


def row(*, stop_reason=None, span=(), **fields):
    spans = [{"version": "1", "start": 0, "end": 1, **dict(span)}]
    samples = [{"text": "a\u2028b\x85", "token_ids": [5], "weight_versions": spans, "stop_reason": stop_reason}]
    return {"tags": {"step": "1"}, "episode": None, "scores": {"reward": [1.0]}, "samples": samples} | fields


def written(rows):
    output = io.BytesIO()
    assert json_lines.write(rows, output) == len(rows)
    return output.getvalue().decode().splitlines()


def schema(line):
    return pyarrow.json.read_json(io.BytesIO(line.encode())).schema


@pytest.fixture
def short_start(monkeypatch):
    monkeypatch.setattr(json_lines, "HEAD_BYTES", 1)


def test_a_short_file_has_its_rows_as_they_are():
    rows = [row(), row(tags={}, episode="e", stop_reason=5), row(samples=[], scores={})]
    assert list(map(json.loads, written(rows))) == rows


def test_so_has_a_long_one_whose_start_shows_every_field(short_start):
    rows = [row(episode="e", stop_reason=5), row(tags={})]
    assert list(map(json.loads, written(rows))) == rows


@pytest.mark.parametrize("first_stop", [None, 5])
def test_the_first_row_gets_the_types_that_only_later_ones_have(short_start, first_stop):
    late = row(tags={"step": "2", "task": "math"}, episode="e", stop_reason="</a>", span={"run": 1, "stale_kv": True})
    first, second = written([row(stop_reason=first_stop), late])
    assert json.loads(second) == late
    assert schema(first) == schema(second)
    blanks = {"tags": {"step": "1", "task": ""}, "episode": "", "span": {"run": 0, "stale_kv": False}}
    assert json.loads(first) == row(**blanks, stop_reason=str(first_stop or ""))


def test_no_score_and_no_sample_is_made_up(short_start):
    first, _ = written([row(samples=[]), row(scores={"gap": [0.5]})])
    assert json.loads(first) == row(samples={}, scores={"reward": [1.0], "gap": {}})
