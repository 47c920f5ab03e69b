from itertools import count
from statistics import fmean

import numpy as np
import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from orchestrator.api.routes.archive_metrics import policy_metrics
from orchestrator.archive import health
from orchestrator.archive.database import ArchiveUnavailable
from orchestrator.archive.reader import Reader
from orchestrator.archive.writer import Writer
from orchestrator.protocol.tokens import Segment
from tests.api.test_monitoring import scrape
from tests.archive.making import ended, listed, sample, score
from tests.checks import await_progress, start
from tests.stack import until


@pytest.fixture
def opened(tmp_path):
    """Closes the writer before, as a restart of the coordinator would."""
    writers = []

    def open_writer(max_bytes=2**30):
        if writers:
            writers.pop().close()
        writers.append(Writer(tmp_path / "rollouts.sqlite3", max_bytes))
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


def test_a_damaged_row_is_named_as_damage(opened):
    writer = opened()
    writer.add([ended(0)])
    with writer.connection() as db:
        db.execute("""UPDATE health SET sums = '[1]', scores = '{"reward": ["1/0", 2, 1, 0]}'""")
    for call in (changes, lambda _: writer.add([ended(1)]), lambda _: score(writer, "0", {"reward": [0, 1]})):
        with pytest.raises(ArchiveUnavailable, match="is damaged"):
            call(writer)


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
        ended("alone", samples=[sample([8, 9])], version_lag=0),
    ]
    uncounted = [
        ended("failed", samples=[], error="no"),
        ended("never began", samples=[Segment(finish_reason="abort")]),
        ended("scored a prompt", n=1, length=1, settings={"max_tokens": 1, "prompt_logprobs": 0}),
    ]
    writer.add(counted + uncounted)
    score(writer, "alike", {"reward": [1, 1]})
    score(writer, "swapped", {"reward": [0, 4]})
    score(writer, "alone", {"reward": [-1], "gap": [0.5]})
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
        "output_length": (2 + 2 + 1 + 4 + 2) / 5,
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
    score(writer, "a", {"reward": [0.1, 0.3]})
    for name in "ab":
        score(writer, name, {"reward": [1.7e308, 1.7e308]})
    assert history(writer)[0]["scores"]["reward"] == {"mean": 1.7e308, "samples": 4, "tied_share": 1}
    writer = opened()
    writer.add(batch)
    for name in "abb":
        score(writer, name, {"reward": [0.25, 0.5]})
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
        score(writer, str(step), {"reward": [0, 0]})
    assert {one.labels["version"] for one in series(writer)} == {"1197", "1198", "1199", "400"}

    first = changes(writer)
    second = changes(writer, first["next"])
    assert (first["more"], second["more"]) == (True, False)
    rows = sorted(first["versions"] + second["versions"], key=lambda row: row["id"])
    assert [row["version"] for row in rows] == list(map(str, range(1200)))
    assert changes(writer, second["next"]) == {"versions": [], "next": second["next"], "more": False}
    score(writer, "7", {"reward": [1, 1]})
    assert [row["version"] for row in changes(writer, second["next"])["versions"]] == ["7"]

    writer.add([ended(f"p{number}", policy=f"p{number}", ended_at=next(clock)) for number in range(40)])
    score(writer, "p39", {f"score {number}": [0, 1] for number in range(64)})
    assert {one.labels["policy"] for one in series(writer)} == {f"p{number}" for number in range(24, 40)}
    assert len({one.labels["score"] for one in series(writer) if "score" in one.labels}) == 16


def test_figures_outlive_their_rollouts_within_a_bound(opened):
    writer = opened(400_000)
    writer.add([ended(step, version=str(step), tags={"a": "b" * 40_000}) for step in range(60)])
    assert "50" not in listed(Reader(writer.path))
    assert [row["version"] for row in history(writer)] == list(map(str, range(12, 60)))
    writer = opened(100_000)
    assert writer.usage().bytes <= 100_000
    assert [row["version"] for row in history(writer)] == list(map(str, range(48, 60)))


def test_a_version_that_is_counted_afresh_ignores_scores_of_its_earlier_rollouts(opened):
    writer = opened(200_000)
    writer.add([ended("early")])
    score(writer, "early", {"reward": [9, 9]})
    writer.add([*(ended(step, version=str(step)) for step in range(1, 30)), ended("late")])
    score(writer, "late", {"reward": [1, 2]})
    score(writer, "early", {"reward": [5, 5]})
    assert history(writer)[-1]["scores"] == {"reward": {"mean": 1.5, "samples": 2, "tied_share": 0}}


def test_a_fleets_figures_are_those_of_its_archived_rollouts(fleet, http, models):
    client, tags, labels = fleet.client, {"test": "health"}, ["health 1", "health 2", "health 3"]
    client.update_weights(models[0], labels[0])
    start(client, max_tokens=5, n=3, temperature=0, tags=tags).result()
    fleet.steer("slow")
    crossing = start(client, n=2, tags=tags)
    for label, model in zip(labels[1:], models[1:], strict=True):
        await_progress(client, crossing)
        client.pause("keep")
        client.update_weights(model, label)
        client.resume()
        stops = {"stop_token_ids": list(range(0, 250, 5)), "seed": 1}
        start(client, max_tokens=4, n=8, tags=tags, **stops).result()
    fleet.steer("slow", on=False)
    crossing.result()
    for number, rollout in enumerate(http.get("/v1/rollouts?tag=test:health").json()["rollouts"]):
        client.record_scores(rollout["id"], {"reward": [number * index for index in range(len(rollout["samples"]))]})

    def versions_of(rollout):
        return [labels.index(span["version"]) for one in rollout["samples"] for span in one["weight_versions"]]

    archived = http.get("/v1/rollouts?tag=test:health").json()["rollouts"]
    expected = {}
    for number, label in enumerate(labels):
        rollouts = [rollout for rollout in archived if max(versions_of(rollout)) == number]
        samples = [one for rollout in rollouts for one in rollout["samples"]]
        figures = {
            "output_length": [len(one["token_ids"]) for one in samples],
            "cut_off_share": [one["finish_reason"] == "length" for one in samples],
            "negative_logprob": [-logprob for one in samples for logprob in one["logprobs"]],
            "alike_share": [len({tuple(one["token_ids"]) for one in group["samples"]}) == 1 for group in rollouts],
            "version_lag": [number - min(versions_of(rollout)) for rollout in rollouts],
        }
        for name, values in figures.items():
            expected[f"regatta_policy_{name}", "tiny", "0", label] = fmean(values)
        rewards = [reward for rollout in rollouts for reward in rollout["scores"]["reward"]]
        expected["regatta_policy_score_mean", "tiny", "0", "reward", label] = fmean(rewards)
    assert expected["regatta_policy_version_lag", "tiny", "0", labels[2]] == 1
    assert expected["regatta_policy_alike_share", "tiny", "0", labels[0]] == 1
    assert 0 < expected["regatta_policy_cut_off_share", "tiny", "0", labels[1]] < 1
    until(lambda: {key: value for key, value in scrape(http).items() if key in expected} == pytest.approx(expected))
