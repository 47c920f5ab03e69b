"""Filters, orders and cursors, against a list in memory."""

import random
from statistics import fmean

import pytest

from orchestrator.archive import index
from orchestrator.archive import reader as reading
from orchestrator.archive.query import Query
from orchestrator.errors import InvalidRequest, NotFound
from tests.archive.making import ended, listed, sample


def random_rollout(chance, name):
    samples = [
        sample(
            [1], str(chance.randrange(3)), chance.choice(["stop", "stop", "length"]), **chance.choice([{}, {"run": 1}])
        )
        for _ in range(2)
    ]
    tags = {name: chance.choice(["x", "x:y", ""]) for name in "ab" if chance.random() < 0.8}
    policy = chance.choice([{}, {"policy": "side", "policy_id": "1"}])
    return ended(name, samples=samples, tags=tags, episode=chance.choice([None, "e"]), **policy)


def passes(rollout, query):
    spans = [span for one in rollout.samples for span in one.weight_versions]
    return (
        all(tuple(tag.split(":", 1)) in rollout.tags.items() for tag in query.tag)
        and query.policy in (None, rollout.policy, "default" if rollout.policy == "tiny" else None)
        and query.episode in (None, rollout.episode)
        and query.finish_reason in (None, *(one.finish_reason for one in rollout.samples))
        and any(query.version in (None, span["version"]) and query.run in (None, span.get("run", 0)) for span in spans)
    )


def test_any_query_lists_what_a_search_of_every_kept_rollout_finds(open_writer, reader, monkeypatch):
    monkeypatch.setattr(index, "_STRIDE", 4)
    chance, writer, means = random.Random(0), open_writer(250_000), {}
    rollouts = [random_rollout(chance, number) for number in range(240)]
    for start in range(0, len(rollouts), 20):
        writer.add(rollouts[start : start + 20])
        for rollout in chance.choices(rollouts[start : start + 20], k=20):  # Some are scored twice, and some never.
            numbers = [chance.choice([-1e300, -0.0, 0, 1e-9, 1]) for _ in range(2)]
            writer.add_scores(rollout.id, {"reward": numbers})
            means[rollout.id] = fmean(numbers)
    kept = rollouts[-writer.usage().rollouts :]
    assert 50 < len(kept) < len(rollouts)

    options = {
        "tag": [["a:x"], ["a:x:y", "b:"], ["b:x", "b:x"]],
        "policy": ["tiny", "default", "side"],
        "version": ["0", "2", "9"],
        "run": [0, 1],
        "finish_reason": ["stop", "length"],
        "episode": ["e"],
        "sort": ["reward", "-reward", "reward", "-reward", "other"],
        "order": ["newest"],
    }
    for _ in range(120):
        fields = {name: chance.choice(values) for name, values in options.items() if chance.random() < 0.3}
        query = Query.parse(fields)
        wanted = [rollout.id for rollout in kept if passes(rollout, query)]
        scored = sorted((name for name in wanted if query.score == "reward" and name in means), key=means.get)
        others = [name for name in wanted if name not in scored]
        wanted = scored[:: -1 if query.sort == "-reward" else 1] + others[:: -1 if "order" in fields else 1]
        assert listed(reader, **fields, limit=chance.randint(3, 40)) == wanted, fields
        if wanted:
            place = chance.randrange(len(wanted))
            assert listed(reader, **fields, after=wanted[place]) == wanted[place + 1 :], fields


def test_a_cursor_outlives_its_rollout_and_goes_on_to_later_ones(open_writer, reader):
    writer = open_writer(200_000)
    writer.add([ended(number, length=500) for number in range(4)])
    after = reader.page(Query(limit=2)).next
    assert listed(reader, after=after) == ["2", "3"]
    writer.add([ended(number, length=500) for number in range(4, 30)])
    assert listed(reader, after=after) == listed(reader) != []
    with pytest.raises(NotFound):
        reader.get("1")


def test_a_full_last_page_has_no_next(writer, reader):
    writer.add([ended(0), ended(1)])
    assert reader.page(Query(limit=2)).next is None


def test_a_page_ends_at_its_bytes_but_has_one_rollout_at_least(writer, reader, monkeypatch):
    monkeypatch.setattr(reading, "PAGE_BYTES", 10_000)
    writer.add([ended(0, length=5000), ended(1, length=300), ended(2, length=300), ended(3)])
    first = reader.page(Query())
    assert [len(page.rollouts) for page in (first, reader.page(Query(after=first.next)))] == [1, 2]
    summaries = reader.summaries(Query()).rollouts
    assert len(summaries) == 4
    assert (summaries[0].prompt_end, summaries[0].output_start) == ([5, 6, 7], list(range(reading.PREVIEW_TOKENS)))


def test_a_replys_id_names_a_rollout_only_if_it_had_one(writer, reader):
    writer.add([ended(0, request_id="one"), ended(1, request_id="two"), ended(2, request_id="two")])
    assert reader.get("one").rollout.id == "0"
    with pytest.raises(InvalidRequest, match="several"):
        reader.get("two")
    assert listed(reader, request_id="two") == ["1", "2"]


@pytest.mark.parametrize(
    "fields",
    [
        {"tag": ["step"]},
        {"tag": [":1"]},
        {"finish_reason": "long"},
        {"limit": "0"},
        {"run": "-1"},
        {"sort": "-"},
        {"order": "best"},
        {"after": "nothing"},
        {"after": "\udcff"},
        {"after": "at~1~0.5"},
        {"after": "at~" + "9" * 30},
        {"tags": "a:b"},
    ],
)
def test_a_bad_query_is_refused_by_name(writer, reader, fields):
    writer.add([ended(0)])
    with pytest.raises(InvalidRequest) as refusal:
        listed(reader, **fields)
    assert refusal.value.field == next(iter(fields))
