"""An engine waits for an urgent rollout rather than let it miss a second step."""

import pytest

from orchestrator.ledger.fleet import Demand
from tests.engine import driving
from tests.replica.test_jobs import receive
from workers.replica.jobs import Jobs
from workers.replica.placement import Placement


@pytest.mark.parametrize(
    ("queued", "arrives", "waits"),
    [("-1:", False, [False, True, False]), ("-1:", True, [False] * 3), ("0:other", False, [False] * 3)],
)
def test_only_the_second_step_with_a_free_slot_waits_and_only_for_a_more_urgent_one(model_a, queued, arrives, waits):
    engine = driving.start(model_a, max_num_seqs=2)
    jobs = Jobs(engine, {})
    placement = Placement(engine, jobs)
    for name in ("ending", "staying"):
        receive(jobs, name)
    jobs.admit(None)
    placement.note(Demand([queued]), placement.crowded())
    assert not any(placement.patience() for _ in range(3))
    jobs.drop(["ending"])
    placement.note(Demand(), placement.crowded())
    if arrives:
        placement.note_arrival()
    assert [bool(placement.patience()) for _ in waits] == waits
