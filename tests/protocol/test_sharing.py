"""What an episode's turns have in common is stored once, and read once."""

import copy
import json
import pickle
import random
import tracemalloc
from dataclasses import astuple

import numpy as np
import orjson
import pydantic_core
import pytest

from orchestrator import pad
from orchestrator.client import episodes as client_episodes
from orchestrator.protocol import json_pieces, trajectories
from orchestrator.protocol.episode_settings import EpisodeSettings
from orchestrator.protocol.episodes import Answer, Asked, Drawn, Episode, Opening, pack
from orchestrator.protocol.masks import PackedMasks
from orchestrator.protocol.sharing import Rope, find_copies, without
from orchestrator.protocol.tokens import Tokens

DRAWN, REPLY = [7, 8, 9], {"role": "assistant", "content": "so"}


@pytest.mark.parametrize("item_size", [1, 4])
def test_any_edit_of_earlier_sequences_reads_back_whole(item_size):
    for seed in range(20):
        chance, empty = random.Random(seed), Rope(bytearray())
        alphabet, texts, ropes = range(chance.choice([1, 2, 256])), [b""], [empty]
        for _ in range(30):
            chosen, parts = chance.choices(range(len(texts)), k=chance.randrange(4)), []
            for _ in range(chance.randrange(6)):
                source = texts[chance.choice(chosen or [0])]
                start, end = sorted(chance.randint(0, len(source)) for _ in "ab")
                parts += [source[start:end], bytes(chance.choices(alphabet, k=chance.randrange(300)))]
            new = b"".join(part[: len(part) - len(part) % item_size] for part in parts)
            copies, before = find_copies(new, [texts[one] for one in chosen], item_size), chance.randrange(len(texts))
            ropes.append(ropes[before].extended(without(new, copies), copies, [ropes[one] for one in chosen]))
            texts.append(texts[before] + new)
        assert [rope.read() for rope in ropes] == texts
        assert not any((rope.ranges % item_size).any() for rope in ropes)


class Log:
    """An episode whose prompts are their messages' JSON, a byte to an id."""

    def __init__(self):
        self.episode, self.entries, self.chats = Episode("e", EpisodeSettings(policy_id="")), [], []

    def turn(self, messages, thread="", **columns):
        turn_id, text = str(len(self.chats)), json.dumps(messages).encode()
        opening = Opening(None, "history", 0, turn_id, "", [2], np.frombuffer(text, np.uint8).astype(np.int32) + 300)
        tokens = Tokens({"token_ids": np.array(DRAWN), "logprobs": -np.arange(1.0, 4.0), **columns})
        entries = [
            self.episode.pack_opening(turn_id, opening, Asked(b'{"top_k":2}', b"[]", text, thread)),
            pack(turn_id, Drawn([{"version": "0", "start": 0, "end": 3}], "length", None, 0, tokens)),
            pack(turn_id, Answer(turn_id, 0, "", ""), json.dumps(REPLY).encode()),
        ]
        self.episode.feed(len(self.entries), entries)
        self.entries += entries
        self.chats.append(json.loads(text))

    def document(self, compact=False):
        return b"".join(json_pieces.encode(trajectories.document(self.episode, compact)))


def said(chance, size):
    return {"role": "user", "content": chance.randbytes(size // 2).hex()}


@pytest.mark.parametrize("edit", ["blank", "drop", "flatten", "stamp"])
@pytest.mark.parametrize("agents", [1, 5])
def test_an_agent_that_edits_its_history_stores_only_what_is_new(edit, agents):
    chance, log, turns = random.Random(0), Log(), 30
    histories = [[said(chance, 2000)] for _ in range(agents)]
    for turn in range(turns):
        for agent, history in enumerate(histories):
            history.append(said(chance, 2000))
            sent = {
                "blank": [history[0], *({"role": "user", "content": "-"} for _ in history[1:-8]), *history[1:][-8:]],
                "drop": [history[0], *history[1:][-8:]],
                "flatten": [history[0], {"role": "user", "content": " ".join(one["content"] for one in history[1:])}],
                "stamp": [{"role": "system", "content": f"It is {turn} o'clock."}, *history],
            }[edit]
            log.turn(sent, thread=str(agent))
    assert sum(map(len, log.entries)) < agents * (turns + 1) * (2000 * 5 + 1500)
    stored = Episode.of("e", '{"policy_id": ""}', log.entries)
    for turn, chat in zip(stored.turns.values(), log.chats, strict=True):
        assert json.loads(turn.messages()) == [*chat, REPLY]
        assert turn.token_ids().tolist() == [byte + 300 for byte in json.dumps(chat).encode()] + DRAWN


def branches(count, context):
    chance, log = random.Random(0), Log()
    start, masks = said(chance, context), PackedMasks.pack(np.array([1, 7, 8, *range(100)]), np.array([0, 2, 3, 103]))
    for _ in range(count):
        log.turn([start, said(chance, 20)], sampling_mask=masks)
    return log


def test_many_branches_are_read_and_sent_in_about_the_size_of_one():
    log = branches(100, 100_000)
    tracemalloc.start()
    result = client_episodes.as_result(log.episode)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 48 * 2**20 and len(log.document(compact=True)) < 2**20
    assert result["trajectories"][-1]["token_ids"][-4:] == [*DRAWN, 2]


def test_lists_that_wait_to_be_read_are_those_of_a_plain_result(monkeypatch):
    log = branches(4, 500)
    plain = json.loads(log.document())
    assert plain["trajectories"][3]["sampling_mask"][-5:] == [[], [1, 7], [8], list(range(100)), []]
    monkeypatch.setattr(client_episodes, "_LISTED_AT_ONCE", -(2**20))

    def fresh():
        return client_episodes.as_result(log.episode)

    assert fresh() == plain and plain == fresh() and repr(fresh()) == repr(plain)
    assert json.loads(json.dumps(fresh())) == pickle.loads(pickle.dumps(fresh())) == copy.deepcopy(fresh()) == plain
    assert json.loads(orjson.dumps(fresh())) == json.loads(pydantic_core.to_json(fresh())) == plain
    # pandas writes a nested dict in this way, without its methods.
    assert list(dict.__getitem__(fresh()["trajectories"][0], "token_ids")) == plain["trajectories"][0]["token_ids"]
    ways = (dict, lambda one: {**one}, lambda one: one | {}, lambda one: {} | one, lambda one: one.copy())
    ways += (lambda one: dict(zip(one.keys(), one.values(), strict=True)), lambda one: {n: one.pop(n) for n in [*one]})
    ways += (lambda one: {name: one.get(name) for name in one}, lambda one: dict(one.popitem() for _ in [*one]))
    assert all(way(fresh()["trajectories"][0]) == plain["trajectories"][0] for way in ways)

    changed = fresh()
    for result in (changed, plain):
        result["trajectories"][1]["loss_mask"][-2] = 0
    assert all(map(np.array_equal, astuple(pad([changed])), astuple(pad([plain]))))
    assert changed != fresh()


def test_the_compact_form_has_every_trajectory():
    log = branches(4, 500)
    compact, plain = json.loads(log.document(compact=True)), json.loads(log.document())
    for short, whole in zip(compact["trajectories"], plain["trajectories"], strict=True):
        ids = [token for start, end in short["token_ranges"] for token in compact["token_ids"][start:end]]
        assert ids + short["closing_token_ids"] == whole["token_ids"]
        for turn in short["turns"]:
            assert all(turn[name] == whole[name][turn["start"] : turn["end"]] for name in ("logprobs", "sampling_mask"))
