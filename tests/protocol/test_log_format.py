"""What is written to a log is what is read, however it is split into entries and pages."""

import json
import random

import numpy as np
import pytest

from orchestrator.errors import InvalidRequest
from orchestrator.ledger.envelope import pack_ids, unpack_ids
from orchestrator.protocol import json_pieces, log_format
from orchestrator.protocol.columns import EXPERTS, TOP
from orchestrator.protocol.experts import PackedExperts, pack_rows
from orchestrator.protocol.log_format import LogWriter, Origin, Rows
from orchestrator.protocol.log_reader import LogReader
from orchestrator.protocol.rollouts import Rollout
from orchestrator.protocol.token_ids import TokenIds
from orchestrator.protocol.tokens import Tokens
from tests.engine.chunks import Chunk, assemble
from tests.logs import as_lists, encode_chunks

N = 3


def random_chunks(chance, width):
    def tops(count):
        places = (range(chance.choice([width, chance.randint(0, width)])) for _ in range(count))
        return [
            [(chance.randrange(2**31), -chance.choice([chance.random(), 1.0, 1e-9])) for _ in one] for one in places
        ]

    scores = {"logprobs": [None, *(-chance.random() for _ in range(40))], "version": "0"}
    scores["top_logprobs"] = [[], [(1, -1.0)], *tops(39)] if width else []
    chunks = [Chunk(0, [7], [-0.5], tops(1) if width else [], "0", 0, prompt_scores=scores)]
    for commit in range(3):
        for _ in range(chance.randint(1, 30)):
            count = chance.randint(1, 4)
            tokens = [chance.randrange(2**31) for _ in range(count)], [-chance.random() for _ in range(count)]
            source = str(commit), commit, chance.random() < 0.3
            chunks.append(Chunk(chance.randrange(N), *tokens, tops(count) if width else [], *source))
    endings = [("stop", 2), ("stop", "\u2028"), ("length", None)]
    return chunks + [Chunk(index, [], [], [], "2", 2, False, *ending) for index, ending in enumerate(endings)]


@pytest.mark.parametrize("seed", range(30))
def test_a_log_gives_back_its_chunks_as_samples_and_as_json(seed, monkeypatch):
    monkeypatch.setattr(log_format, "MAX_ENTRY_BYTES", 300)
    monkeypatch.setattr(json_pieces, "PIECE_ITEMS", 16)
    chance = random.Random(seed)
    chunks = random_chunks(chance, seed % 3 * 2)
    ends = sorted({*chance.sample(range(1, len(chunks)), 4), len(chunks)})
    entries = [encode_chunks(chunks[start:end]) for start, end in zip([0, *ends], ends, strict=False)]
    wanted, page = assemble(N, chunks), chance.randrange(len(entries))

    def reader():
        log = LogReader(N)
        log.feed(entries[:page])
        log.feed(entries[page:])
        return log

    saved = [(list(token_ids), *rest) for token_ids, *rest in reader().take_saved()]
    assert saved == [(one.token_ids, one.finish_reason, one.first_commit) for one in wanted]
    log = reader()
    segments = list(log.take().values())
    samples = json_pieces.array(N, lambda rows: [segment.to_json() for segment in segments[rows]], 8)
    expected = json.loads(json.dumps([[sample.to_json() for sample in wanted], wanted[0].prompt_scores]))
    assert repr(as_lists(samples)) == repr(expected[0])  # An id must not come back as a float.
    assert as_lists(log.prompt.to_json()) == expected[1]


def test_a_sample_ends_in_the_entry_that_has_its_last_token():
    tokens, writer, origin = Tokens.unscored([5]).with_width(128), LogWriter(((TOP.name, 128),)), Origin("0", 0)
    for step in range(1, 251):
        for sample, length in enumerate((1, 120, 250)):
            if step <= length:
                writer.add(origin, Rows(tokens, sample), 0, 1)
            if step == length:
                writer.end(origin, (sample, "stop", None))
    log, seen = LogReader(3), []
    for entry in writer.take():
        log.feed([entry])
        seen.append((dict(log.lengths), sorted(log.endings)))
    assert seen == [({0: 1, 1: 84, 2: 84}, [0]), ({0: 1, 1: 120, 2: 217}, [0, 1]), ({0: 1, 1: 120, 2: 250}, [0, 1, 2])]


def test_scores_that_a_dead_worker_left_are_replaced():
    def scored(logprob, version):
        scores = {"logprobs": [None, logprob], "top_logprobs": [], "version": version}
        return [encode_chunks([Chunk(0, [], [], [], version, 0, prompt_scores=scores)])]

    log = LogReader(1)
    log.feed(scored(-1.0, "old"))
    assert log.prompt is None
    log.feed([*scored(-2.0, "new"), encode_chunks([Chunk(0, [1], [-1.0], [], "new", 1)])])
    assert as_lists(log.prompt.to_json()) == {"logprobs": [None, -2.0], "top_logprobs": [], "version": "new"}


@pytest.mark.parametrize(("largest", "width"), [(0, 1), (255, 1), (256, 2), (65_536, 3), (2**31 - 1, 4)])
def test_a_prompt_is_packed_in_the_fewest_bytes(largest, width):
    packed = pack_ids(TokenIds("i", [0, largest, largest // 2]))
    assert (len(packed), unpack_ids(packed).tolist()) == (1 + 3 * width, [0, largest, largest // 2])


def test_one_rollouts_log_probabilities_are_limited():
    rollout = Rollout.parse({"prompt_token_ids": [1], "n": 64, "max_tokens": 32_000, "logprobs": 128})
    with pytest.raises(InvalidRequest, match="n: one rollout can return"):
        rollout.check_fits(vocab_size=10, max_model_len=40_000, has_tokenizer=False)


def test_each_part_of_a_rollout_keeps_its_own_routed_experts_for_the_prompt():
    writers, origin, log = [LogWriter(((EXPERTS.name, 1),), part) for part in range(2)], Origin("0", 0), LogReader(4)
    cells = [pack_rows(np.full((3, 1, 1), part), 4) for part in range(2)]
    for sample in range(4):
        writer, prompt = writers[sample % 2], cells[sample % 2]
        tokens = Tokens(Tokens.unscored([5]).columns | {EXPERTS.name: PackedExperts(prompt[:1])})
        writer.add_prompt_experts(origin, prompt)
        writer.add(origin, Rows(tokens, sample), 0, 1)
        log.feed(writer.take())
    assert [one.tokens.experts.tolist() for one in log.take().values()] == [[[[0]]] * 3, [[[1]]] * 3] * 2
