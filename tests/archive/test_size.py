"""What a long episode takes on the disk, with ids, log-probabilities and text as random as a model's."""

import json
import uuid

import numpy as np
import pytest

from orchestrator.archive.database import disk_bytes
from orchestrator.archive.episodes import EndedEpisode, EpisodeLog
from orchestrator.archive.query import Query
from orchestrator.protocol.episode_settings import EpisodeSettings
from orchestrator.protocol.episodes import Answer, Asked, Drawn, Episode, Opening, pack
from orchestrator.protocol.tokens import Segment, Tokens
from tests.archive.making import ended, scan, with_tokens

VOCABULARY = 150_000


def play(lengths, told):
    """Return an episode, and its turns as rollouts. Each turn is `told` so many tokens, and draws its length."""
    chance, settings = np.random.default_rng(0), EpisodeSettings(policy_id="")
    words = ["".join(map(chr, chance.integers(97, 123, size))) for size in chance.integers(2, 6, 5000)]
    episode, ids, messages, turns, parent = Episode(uuid.uuid4().hex, settings), np.empty(0, np.int32), [], [], None

    def say(role, length):
        new = (VOCABULARY ** chance.random(length)).astype(np.int32)  # This is Zipf's law.
        messages.append({"role": role, "content": " ".join(words[one % len(words)] for one in new.tolist())})
        return new

    def add(entry):
        episode.feed(len(episode.entries), [entry])
        episode.entries.append(entry)

    for length in lengths:
        name, digests, new = str(uuid.uuid4()), [chance.bytes(16).hex() for _ in range(3)], say("user", told)
        sampling = {"seed": int(chance.integers(2**62)), "max_tokens": 8192, "logprobs_mode": "processed_logprobs"}
        asked = Asked(json.dumps(sampling).encode(), messages=json.dumps(messages).encode())
        add(episode.pack_opening(name, Opening(parent, "branch", len(ids), digests[0], "0" * 32, [2], new), asked))
        tokens = Tokens({"token_ids": say("assistant", length), "logprobs": np.log(chance.beta(0.7, 0.3, length))})
        spans = [{"version": "step-1", "start": 0, "end": length}]
        add(pack(name, Drawn(spans, "stop", None, 1, tokens)))
        add(pack(name, Answer(digests[1], length, digests[2], ""), json.dumps(messages[-1]).encode()))
        prompt = np.concatenate([ids, new])
        facts = {"episode": episode.id, "request_id": f"chatcmpl-{uuid.uuid4().hex}", "store_id": uuid.uuid4().hex}
        facts |= {"accepted_at": 1_800_000_000.125, "arithmetic": "bfloat16", "version_lag": 0}
        samples = [Segment(tokens, spans, "stop")]
        turns.append(ended(name, prompt_token_ids=prompt, samples=samples, settings=sampling, **facts))
        ids, parent = np.concatenate([prompt, tokens.token_ids]), name
    return EpisodeLog(episode.id, settings.model_dump_json(), episode.entries), turns


def as_ended(log):
    return EndedEpisode(task="t", log=log, ended_at=1.0, expired=False, default_policy="tiny")


@pytest.mark.parametrize("lengths", [[490] * 200, range(10, 810, 4)])
def test_an_episode_of_200_turns_and_100_000_tokens_takes_under_3_mib(writer, reader, path, lengths):
    log, turns = play(lengths, told=500 - sum(lengths) // 200)
    for turn in turns:
        writer.add([turn])
    writer.add([as_ended(log)])
    writer.tidy()
    assert disk_bytes(path) < 3 * 2**20
    assert reader.episode(log.id).entries == log.entries
    for (found, _), turn in zip(scan(reader), turns, strict=True):
        assert found.pack() == turn.pack()
    previews = [summary.output_start for summary in reader.summaries(Query(limit=200)).rollouts]
    assert previews == [turn.samples[0].tokens.token_ids[:48].tolist() for turn in turns]


@pytest.mark.parametrize("turns_first", [True, False])
def test_an_episode_and_its_turns_outlast_each_other(open_writer, reader, peaks, turns_first):
    writer, (log, turns) = open_writer(2**20), play([20, 1000, 86, 85, 3000, 1000], told=300)
    first, second = (turns, [as_ended(log)]) if turns_first else ([as_ended(log)], turns)
    writer.add([*first, *(ended(f"between {number}", length=1000) for number in range(10)), *second])
    number = 0
    while "between 0" in with_tokens(reader):
        writer.add([ended(number := number + 1, length=1000)])
    if turns_first:
        assert reader.get(turns[-1].id).rollout.evicted and reader.episode(log.id).entries == log.entries
    else:
        assert [reader.get(turn.id).rollout.pack() for turn in turns] == [turn.pack() for turn in turns]
    writer.add([ended(f"later {number}", length=1000) for number in range(40)])
    with writer.connection() as db:
        assert db.execute("SELECT count(*) FROM blocks").fetchone() == (0,) and max(peaks) <= 2**20
