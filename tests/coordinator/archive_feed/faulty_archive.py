"""Run as a module, this is `regatta` on tests/stalled_disk.py's disk, with a planted bug.

The archive's writer fails on a rollout with the tag `bug`, and on a score of that name.
"""

import runpy

from orchestrator.archive import health


class _BuggyHealth(health.Health):
    def added(self, db, rollout):
        super().added(db, rollout)
        assert "bug" not in rollout.tags

    def scored(self, db, heading, name, old, new):
        super().scored(db, heading, name, old, new)
        assert name != "bug"


if __name__ == "__main__":
    health.Health = _BuggyHealth
    runpy.run_module("tests.stalled_disk", run_name="__main__")
