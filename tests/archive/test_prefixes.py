"""Prompts that begin alike are stored once, and each still comes back whole."""

import random

import numpy as np
import pytest

from orchestrator.archive import prefixes
from orchestrator.archive.database import disk_bytes
from orchestrator.archive.query import Query
from tests.archive.making import ended, scan, with_tokens


def test_a_long_session_takes_little_more_than_its_tokens(writer, reader, path):
    ids = np.random.default_rng(0).integers(0, 150_000, 100_000)
    for turn in range(200):
        writer.add([ended(turn, n=1, length=250, prompt_token_ids=ids[: 500 * turn + 250], session_id="s")])
    writer.tidy()
    assert disk_bytes(path) < 2 * 2**20
    turns = [rollout for rollout, _ in scan(reader, session_id="s")]
    assert [len(turn.prompt_token_ids) for turn in turns] == list(range(250, 100_000, 500))
    assert all(np.array_equal(turn.prompt_token_ids, ids[: len(turn.prompt_token_ids)]) for turn in turns)


def test_a_preview_is_right_wherever_a_prompt_ends_in_its_block(writer, reader):
    lengths = [1, 47, 48, 239, 240, 241, 287, 288, 289, 480, 500]
    writer.add([ended(length, prompt_token_ids=np.arange(length)) for length in lengths])
    for length, summary in zip(lengths, reader.summaries(Query()).rollouts, strict=True):
        assert (summary.prompt_end, summary.output_start) == (list(range(length))[-48:], [0, 1, 2, 3])


def test_blocks_with_one_digest_are_kept_apart(writer, reader, monkeypatch):
    monkeypatch.setattr(prefixes, "_digest", lambda _: 0)
    writer.add([ended(first, prompt_token_ids=first + np.arange(500)) for first in range(3)])
    assert [rollout.prompt_token_ids[::240].tolist() for rollout, _ in scan(reader)] == [
        [first, first + 240, first + 480] for first in range(3)
    ]


@pytest.mark.parametrize("seed", range(2))
def test_eviction_keeps_what_later_prompts_need_and_frees_the_rest(open_writer, reader, peaks, seed):
    chance, writer, prompts = random.Random(seed), open_writer(2**20), [np.arange(1)]
    for number in range(1, 200):
        base = chance.choice(prompts[-8:])
        kept = base[: chance.choice([len(base)] * 4 + [chance.randrange(len(base)), 0]) % 50_000]
        added = np.random.default_rng(number).integers(0, 1000, chance.choice([1, 300, 3000, 12_000]))
        prompts.append(np.concatenate([kept, added]))
        assert writer.add([ended(number, prompt_token_ids=prompts[-1])]) == []
        if number % 20 == 0:
            whole = [rollout for rollout, _ in scan(reader) if not rollout.evicted]
            assert whole[-1].id == str(number)
            assert all(np.array_equal(rollout.prompt_token_ids, prompts[int(rollout.id)]) for rollout in whole)
    assert "1" not in with_tokens(reader) and max(peaks) <= 2**20
    writer.add([ended(f"short {number}", length=2000) for number in range(40)])
    with writer.connection() as db:
        assert db.execute("SELECT count(*) FROM blocks").fetchone() == (0,)
