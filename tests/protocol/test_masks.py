"""Sampling masks come back as they were drawn, in few bytes and bounded pieces."""

import numpy as np
import pytest

from orchestrator.errors import InvalidRequest
from orchestrator.protocol import json_pieces, log_format
from orchestrator.protocol.columns import MASKS
from orchestrator.protocol.log_format import LogWriter, Origin, Rows
from orchestrator.protocol.log_reader import LogReader
from orchestrator.protocol.masks import PackedMasks
from orchestrator.protocol.rollouts import Rollout
from orchestrator.protocol.tokens import NO_TOKENS, Tokens
from tests.logs import as_lists


def packed(masks):
    return PackedMasks.pack(np.concatenate(masks).astype(np.int32), np.cumsum([0, *map(len, masks)]))


@pytest.mark.parametrize("seed", range(10))
def test_a_log_gives_back_each_samples_masks(seed, monkeypatch):
    monkeypatch.setattr(log_format, "MAX_ENTRY_BYTES", 400)
    monkeypatch.setattr(json_pieces, "PIECE_ITEMS", 100)
    chance, writer, entries, wanted = np.random.default_rng(seed), LogWriter(((MASKS.name, 1),)), [], [[], [], []]
    for step in range(30):
        samples, origin = chance.permutation(3), Origin("same", step // 20, run=step // 20)
        masks = [np.sort(chance.choice(4000, chance.choice([1, 9, 100, 125, 126, 4000]), False)) for _ in samples]
        tokens = Tokens(Tokens.unscored([mask[0] for mask in masks]).columns | {MASKS.name: packed(masks)})
        writer.add(origin, Rows(tokens, samples), 0, 3)
        entries += writer.take() if chance.random() < 0.3 else []
        for sample, mask in zip(samples, masks, strict=True):
            wanted[sample].append(mask.tolist())
    writer.end(origin, (1, "length", None))
    entries += writer.take()
    assert max(map(len, entries)) < 600  # One token's bitmap alone is 500 bytes.
    log, cut = LogReader(3), chance.integers(len(entries))
    log.feed(entries[:cut])
    log.feed(entries[cut:])
    assert log.counts[MASKS.name] == writer.num_mask_ids == sum(len(mask) for masks in wanted for mask in masks)
    for segment, masks in zip(log.take().values(), wanted, strict=True):
        sample = as_lists(segment.to_json([MASKS.name]))
        assert sample["sampling_mask"] == masks and sample["token_ids"] == [mask[0] for mask in masks]
        assert (
            as_lists(Tokens.join([NO_TOKENS, segment.tokens[3:9], segment.tokens[9:-1]]).to_json(MASKS.name))
            == masks[3:-1]
        )
        spans = [{"version": "same", "start": 0, "end": 20}, {"version": "same", "start": 20, "end": 30, "run": 1}]
        assert sample["weight_versions"] == spans


def test_a_large_mask_takes_a_bit_for_each_id_and_a_piece_of_json_of_its_own():
    column = packed([np.arange(152_000), np.array([7, 151_999])] * 4)
    assert column.words.nbytes == 4 * (152_000 // 8 + 8)
    assert max(piece.count(b"151998") for piece in json_pieces.encode(MASKS.to_json(column))) == 1


def test_only_masks_that_are_known_to_be_too_large_are_refused():
    def check(**sampling):
        asked = {"prompt_token_ids": [1] * 4000, "n": 16, "max_tokens": 32_000, "return_sampling_mask": True}
        Rollout.parse(asked | sampling).check_fits(vocab_size=152_000, max_model_len=40_000, has_tokenizer=False)

    for sampling in ({"top_p": 0.95}, {"min_p": 0.05}, {"top_k": 200}, {"temperature": 0}, {"max_tokens": 50}):
        check(**sampling)
    for sampling in ({}, {"top_k": 1000}):
        with pytest.raises(InvalidRequest, match="return_sampling_mask: one rollout's masks can hold"):
            check(**sampling)
