"""Filters, orders and cursors, against a list in memory."""

import random
import sqlite3
from itertools import count
from statistics import fmean

import pytest

from orchestrator.archive import index
from orchestrator.archive import reader as reading
from orchestrator.archive.query import Query
from orchestrator.errors import InvalidRequest, NotFound
from tests.archive.making import ended, listed, sample, score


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
            score(writer, rollout.id, {"reward": numbers})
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
    writer.add([ended(number, tags={"a": "b" * 9000}) for number in range(4, 30)])
    assert listed(reader, after=after) == listed(reader) != []
    with pytest.raises(NotFound):
        reader.get("1")


@pytest.mark.parametrize("fields", [{}, {"order": "newest"}, {"sort": "reward"}, {"sort": "-reward", "tag": ["a:b"]}])
def test_a_list_has_each_rollout_once_while_others_come_go_and_are_scored(open_writer, reader, fields):
    chance, writer, names = random.Random(1), open_writer(200_000), count()

    def add(how_many):
        batch = [ended(next(names), length=40, tags={"a": "b"}) for _ in range(how_many)]
        writer.add(batch)
        for rollout in batch[::2]:
            score(writer, rollout.id, {"reward": [chance.randrange(3)] * 2})

    for _ in range(5):
        add(20)
    at_first, seen, after = listed(reader, **fields), [], None
    while after or not seen:
        rollouts, after = reader.page(Query.parse(fields | {"after": after, "limit": 7}))
        seen += [rollout.id for rollout, _ in rollouts]
        add(2)
        score(writer, chance.choice(listed(reader)[20:]), {"gap": [0, 1]})
    stayed = set(at_first) & set(listed(reader))
    assert 20 < len(stayed) < len(at_first)
    assert len(set(seen)) == len(seen)
    assert [name for name in seen if name in stayed] == [name for name in at_first if name in stayed]


def test_a_page_takes_no_more_work_in_a_larger_archive(writer, reader, monkeypatch):
    """Work is counted in SQLite's instructions. `python -m benchmarks archive_pages` has the times."""
    monkeypatch.setattr(index, "_STRIDE", 8)
    queries = [
        {"tag": ["step:2"], "finish_reason": "length"},
        {"tag": ["half:0"], "policy": "tiny", "order": "newest"},
        {"tag": ["half:0", "step:none"]},
        {"tag": ["step:1"], "version": "3"},
        {"sort": "-reward", "tag": ["half:1"], "run": 0},
        {"sort": "reward", "version": "0", "policy": "default", "limit": 100},
        {"sort": "none", "after": "50"},
    ]
    connect, instructions = sqlite3.connect, count()

    def counting(*arguments, **options):
        db = connect(*arguments, **options)
        db.set_progress_handler(lambda: next(instructions) < 0, 10)
        return db

    def work_after_adding(numbers):
        writer.add(
            [ended(at, version=str(at // 20), tags={"step": str(at // 20), "half": str(at % 2)}) for at in numbers]
        )
        for number in numbers:
            score(writer, str(number), {"reward": [number % 20, 0]})
        for fields in queries:
            start = next(instructions)
            reader.page(Query.parse({"limit": 10} | fields))
            yield next(instructions) - start

    monkeypatch.setattr(sqlite3, "connect", counting)
    small = list(work_after_adding(range(100)))
    for fields, before, after in zip(queries, small, work_after_adding(range(100, 1000)), strict=True):
        assert 5 < after < 2 * before, fields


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


def test_scores_count_towards_a_pages_bytes(writer, reader, monkeypatch):
    monkeypatch.setattr(reading, "PAGE_BYTES", 10_000)
    writer.add([ended(0, n=32), ended(1)])
    score(writer, "0", {str(name): [0] * 32 for name in range(64)})
    assert [len(read(Query()).rollouts) for read in (reader.page, reader.summaries)] == [1, 1]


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
