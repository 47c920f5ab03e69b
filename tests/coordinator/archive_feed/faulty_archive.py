"""Run as a module, this is `regatta` on tests/stalled_disk.py's disk, with a planted bug.

The archive's writer fails on a rollout with the tag `bug`, and on a score of that name.
"""

import runpy

from orchestrator.archive import health

_add, _score = health.add, health.score


def add(db, rollout, max_bytes):
    _add(db, rollout, max_bytes)
    assert "bug" not in rollout.tags


def score(db, heading, name, old, new):
    _score(db, heading, name, old, new)
    assert name != "bug"


if __name__ == "__main__":
    health.add, health.score = add, score
    runpy.run_module("tests.stalled_disk", run_name="__main__")
