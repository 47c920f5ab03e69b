from itertools import count

import numpy as np
import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from orchestrator.api.routes.archive_metrics import policy_metrics
from orchestrator.archive import health
from orchestrator.archive.reader import Reader
from orchestrator.archive.writer import Writer
from orchestrator.protocol.columns import Run
from tests.archive.making import ended, listed, sample


@pytest.fixture
def opened(tmp_path):
    """Closes the writer before, as a restart of the coordinator would."""
    writers = []

    def open_writer(max_bytes=2**30):
        if writers:
            writers.pop().close()
        writers.append(Writer(tmp_path / "rollouts.sqlite3", max_bytes, health.Health()))
        return writers[0]

    yield open_writer
    writers.pop().close()


def changes(writer, after=0):
    with Reader(writer.path).snapshot() as db:
        return health.changes(db, after)


def history(writer):
    return sorted(changes(writer)["versions"], key=lambda row: row["id"])


def series(writer):
    class Collector:
        def collect(self):
            with writer.connection() as db:
                return policy_metrics(health.newest(db))

    families = text_string_to_metric_families(generate_latest(Collector()).decode())
    return [one for family in families for one in family.samples]


def test_each_figure_is_a_mean_over_what_it_describes(opened):
    writer = opened()
    assert changes(writer) == {"versions": [], "next": 0, "more": False}
    swapped = sample([1, 2, 3, 4])._replace(
        weight_versions=[{"version": "before", "start": 0, "end": 1}, {"version": "0", "start": 1, "end": 4}]
    )
    counted = [
        ended("alike", samples=[sample([1, 2], finish_reason="stop")] * 2, version_lag=0),
        ended("swapped", samples=[sample([1], "before", "stop"), swapped], version_lag=3),
        ended("aborted", samples=[sample([7], finish_reason="abort")] * 2),
        ended("continued", samples=[sample([8, 9])], settings={"continues": {"drawn": 4}}, version_lag=0),
    ]
    uncounted = [
        ended("failed", samples=[], error="no"),
        ended("never began", samples=[Run(finish_reason="abort")]),
        ended("scored a prompt", n=1, length=1, settings={"max_tokens": 1, "prompt_logprobs": 0}),
    ]
    writer.add(counted + uncounted)
    writer.add_scores("alike", {"reward": [1, 1]})
    writer.add_scores("swapped", {"reward": [0, 4]})
    writer.add_scores("continued", {"reward": [-1], "gap": [0.5]})
    [row] = history(writer)
    logprobs = np.concatenate([one.tokens.logprobs for rollout in counted for one in rollout.samples])
    assert row == {
        "id": row["id"],
        "ended_at": counted[0].ended_at,
        "policy": "tiny",
        "run": 0,
        "version": "0",
        "rollouts": 4,
        "samples": 5,
        "output_length": (2 + 2 + 1 + 4 + 6) / 5,
        "cut_off_share": 2 / 5,
        "negative_logprob": pytest.approx(-logprobs.mean()),
        "alike_share": 1 / 2,
        "version_lag": 1,
        "scores": {
            "reward": {"mean": 1, "samples": 5, "tied_share": 1 / 2},
            "gap": {"mean": 0.5, "samples": 1, "tied_share": None},
        },
    }


def test_nothing_counts_twice_and_a_replaced_score_leaves_no_trace(opened):
    writer, batch = opened(), [ended("a"), ended("b")]
    writer.add(batch)
    writer.add_scores("a", {"reward": [0.1, 0.3]})
    for name in "ab":
        writer.add_scores(name, {"reward": [1.7e308, 1.7e308]})
    assert history(writer)[0]["scores"]["reward"] == {"mean": 1.7e308, "samples": 4, "tied_share": 1}
    writer = opened()
    writer.add(batch)
    for name in "abb":
        writer.add_scores(name, {"reward": [0.25, 0.5]})
    [row] = history(writer)
    assert (row["rollouts"], row["scores"]) == (2, {"reward": {"mean": 0.375, "samples": 4, "tied_share": 0}})


def test_a_label_in_another_run_or_policy_is_another_version(opened):
    writer = opened()
    writer.add(
        [
            ended("first", length=1),
            ended("next run", samples=[sample([1, 2], run=1)]),
            ended("dropped", length=3, policy="side", policy_id="one", ended_at=1),
            ended("made again", length=4, policy="side", policy_id="two", ended_at=2),
        ]
    )
    assert [row["output_length"] for row in history(writer)] == [1, 2, 3, 4]
    lengths = [one for one in series(writer) if one.name == "regatta_policy_output_length"]
    found = sorted((one.labels["policy"], one.labels["run"], one.value) for one in lengths)
    assert found == [("side", "0", 4), ("tiny", "0", 1), ("tiny", "1", 2)]


def test_a_long_history_is_read_once_and_prometheus_gets_only_its_end(opened):
    writer, clock = opened(), count()
    writer.add([ended(step, version=str(step), ended_at=next(clock)) for step in range(1200)])
    writer.add([ended("rolled back", version="400", ended_at=next(clock))])
    for step in range(300):  # Scores that come late do not make their versions new.
        writer.add_scores(str(step), {"reward": [0, 0]})
    assert {one.labels["version"] for one in series(writer)} == {"1197", "1198", "1199", "400"}

    first = changes(writer)
    second = changes(writer, first["next"])
    assert (first["more"], second["more"]) == (True, False)
    rows = sorted(first["versions"] + second["versions"], key=lambda row: row["id"])
    assert [row["version"] for row in rows] == list(map(str, range(1200)))
    assert changes(writer, second["next"]) == {"versions": [], "next": second["next"], "more": False}
    writer.add_scores("7", {"reward": [1, 1]})
    assert [row["version"] for row in changes(writer, second["next"])["versions"]] == ["7"]

    writer.add([ended(f"p{number}", policy=f"p{number}", ended_at=next(clock)) for number in range(40)])
    writer.add_scores("p39", {f"score {number}": [0, 1] for number in range(64)})
    assert {one.labels["policy"] for one in series(writer)} == {f"p{number}" for number in range(24, 40)}
    assert len({one.labels["score"] for one in series(writer) if "score" in one.labels}) == 16


def test_figures_outlive_their_rollouts_within_a_bound(opened):
    writer = opened(400_000)
    writer.add([ended(step, version=str(step), length=2000) for step in range(60)])
    assert "50" not in listed(Reader(writer.path))
    assert [row["version"] for row in history(writer)] == list(map(str, range(12, 60)))
    writer = opened(100_000)
    assert writer.usage().bytes <= 100_000
    assert [row["version"] for row in history(writer)] == list(map(str, range(48, 60)))


def test_a_version_that_is_counted_afresh_ignores_scores_of_its_earlier_rollouts(opened):
    writer = opened(200_000)
    writer.add([ended("early")])
    writer.add_scores("early", {"reward": [9, 9]})
    writer.add([*(ended(step, version=str(step)) for step in range(1, 30)), ended("late")])
    writer.add_scores("late", {"reward": [1, 2]})
    writer.add_scores("early", {"reward": [5, 5]})
    assert history(writer)[-1]["scores"] == {"reward": {"mean": 1.5, "samples": 2, "tied_share": 0}}
