"""`datasets` takes a column's type from a file's start, unless the column's objects differ in their keys there."""

import io
import json

import pytest

from orchestrator.cli import json_lines


def row(*, stop_reason=None, span=(), more=(), **fields):
    spans = [{"version": "1", "start": 0, "end": 1, **dict(span)}]
    samples = [{"text": "a\u2028b\x85", "token_ids": [5], "weight_versions": spans, "stop_reason": stop_reason}]
    samples[0].update(more)
    return {"tags": {"step": "1"}, "episode": None, "scores": {"reward": [1.0]}, "samples": samples} | fields


def written(rows):
    output = io.BytesIO()
    assert json_lines.write(rows, output) == len(rows)
    return list(map(json.loads, output.getvalue().decode().splitlines()))


@pytest.fixture
def short_start(monkeypatch):
    """It holds two to ten rows."""
    monkeypatch.setattr(json_lines, "HEAD_BYTES", 500)


def test_a_short_file_has_its_rows_as_they_are():
    rows = [row(), row(tags={}, episode="e", stop_reason=5), row(samples=[], scores={})]
    assert written(rows) == rows


def test_so_has_a_long_one_whose_start_shows_every_field(short_start):
    rows = [row(tags={}), row(episode="e", stop_reason=5)] * 10
    assert written(rows) == rows


@pytest.mark.parametrize(
    ("early", "late", "first"),
    [
        (row(), row(tags={"task": "math"}), row(tags={"step": "1", "task": None})),
        (row(), row(scores={"gap": [0.5]}), row(scores={"reward": [1.0], "gap": None})),
        (row(scores={}), row(), row(scores={})),
        (row(tags={"step": "2026-01-01"}), row(), row(tags={"step": "2026-01-01", "": None})),
        (row(), row(episode="e"), row(episode="")),
        (row(), row(span={"run": 1}), row(more={"": None})),
        (row(stop_reason=5), row(stop_reason="</a>"), row(stop_reason=5, more={"": None})),
        (row(samples=[]), row(), row(samples={})),
    ],
)
def test_the_first_row_makes_way_for_a_late_field_and_keeps_its_values(short_start, early, late, first):
    rows = [*[early] * 10, late]
    assert written(rows) == [first, *rows[1:]]


def test_a_row_that_fills_the_start_needs_no_other_to_differ_from(short_start):
    first, _ = written([row(prompt="x" * 500), row(scores={"gap": [0.5]})])
    assert first["scores"] == {"reward": [1.0], "gap": {}}
