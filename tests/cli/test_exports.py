"""`regatta rollouts` writes each row as the archive has it."""

import io
import json
from contextlib import closing

import pyarrow.parquet as parquet
import pytest
from click.testing import CliRunner

from orchestrator.archive.database import archive_path
from orchestrator.archive.writer import Writer
from orchestrator.cli import exports
from orchestrator.cli.commands import cli
from orchestrator.errors import Unavailable
from tests.archive.making import ended, sample, score


@pytest.fixture
def export(tmp_path):
    """The first rollout has failed, and the last has a tag, a score and fields that no other has."""
    samples = [sample([1, 2], "1", "stop", 2, run=3, stale_kv=True), sample([3], "1", "stop", "2")]
    late = ended("late", samples=samples, tags={"day": "2026-01-01", "odd": "a\u2028b\x85"}, episode="e")
    with closing(Writer(archive_path(tmp_path), 2**20)) as writer:
        writer.add([ended("failed", samples=[], error="died"), ended("large", length=50_000), ended("usual"), late])
        score(writer, "late", {"gap": [0.1 + 0.2, -5e-324]})
    return lambda *flags: CliRunner().invoke(
        cli, ["rollouts", f"--data-dir={tmp_path}", *flags], catch_exceptions=False
    )


def test_parquet_has_the_values_of_the_json_lines_under_one_schema(export, tmp_path, monkeypatch):
    monkeypatch.setattr(exports, "GROUP_ROWS", 3)
    ran = export()
    lines = list(map(json.loads, ran.stdout.splitlines()))
    assert "evicted the tokens of 1 of these 4" in ran.stderr
    assert {"samples": [], "tags": {}, "scores": {}, "episode": None}.items() <= lines[0].items()
    export("-o", str(tmp_path / "all.parquet"))
    export("-o", str(tmp_path / "none.parquet"), "--version=none")
    assert parquet.read_schema(tmp_path / "all.parquet") == parquet.read_schema(tmp_path / "none.parquet")
    rows = parquet.read_table(tmp_path / "all.parquet").to_pylist()
    assert rows[1]["samples"][0]["length"] == 50_000
    for row, line in zip(rows, lines, strict=True):
        for found, wanted in zip(row.pop("samples"), line.pop("samples"), strict=True):
            assert json.loads(found.pop("stop_reason") or "null") == wanted.pop("stop_reason")
            assert wanted.pop("top_logprobs") == []
            wanted["weight_versions"] = [{"run": 0, "stale_kv": False} | span for span in wanted["weight_versions"]]
            assert wanted.items() <= found.items()
        assert line.items() <= (row | {name: json.loads(row[name]) for name in ("tags", "scores")}).items()


def test_json_lines_stream_and_a_parquet_file_is_whole_or_absent(export, tmp_path):
    def cut_short():
        yield json.loads(export().stdout.splitlines()[0])
        raise Unavailable("the API has gone")

    output, folder = io.BytesIO(), tmp_path / "out"
    folder.mkdir()
    for write, target in ((exports.write_json_lines, output), (exports.write_parquet, folder / "x.parquet")):
        with pytest.raises(Unavailable):
            write(cut_short(), target, exports.ROLLOUTS)
    assert json.loads(output.getvalue())["id"] == "failed" and not list(folder.iterdir())
