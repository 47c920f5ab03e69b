"""Sampling as it is defined, on the host in float64."""

import math

import numpy as np

from workers.model.draws import ALL_ALLOWED, NO_MASK, NO_TOKEN, RAW, TEMPERED, Drawn, Draws, mask_words


def sample(logits: np.ndarray, draws: Draws) -> Drawn:
    pairs = Drawn.blank_pairs(len(draws.table), draws.num_top_logprobs)
    masks = np.zeros((draws.num_masks, 32 * mask_words(logits.shape[1])), bool)
    for draw, result in zip(draws.table, pairs, strict=True):
        mask = None if draw["mask_row"] == NO_MASK else masks[int(draw["mask_row"])]
        found = _draw(logits[int(draw["source"])], draw, draws, mask)
        result[: len(found)] = found
    bits = np.packbits(masks, axis=1, bitorder="little").view(np.uint32) if len(masks) else None
    return Drawn.from_pairs(pairs, bits)


def _draw(logits: np.ndarray, draw: np.void, draws: Draws, mask: np.ndarray | None) -> list[tuple[int, float]]:
    """The drawn token and then the most likely ones, each with its log-probability. It also fills `mask`."""
    if not np.isfinite(logits).all():
        return [(0, math.nan)]
    scores = _scores(logits, draw, draws)
    if draw["inverse_temperature"]:
        logprobs = _log_softmax(_truncate(scores, draw))
        cumulative = np.cumsum(np.exp(logprobs))
        token_id = int(np.searchsorted(cumulative / cumulative[-1], draw["uniform"], side="right"))
    else:
        token_id = int(scores.argmax())
    if mask is not None:
        mask[np.flatnonzero(logprobs > -np.inf) if draw["inverse_temperature"] else token_id] = True
    if draw["forced_token"] != NO_TOKEN:
        token_id = int(draw["forced_token"])
    if draw["reported"] == RAW:
        logprobs = _log_softmax(logits.astype(np.float64))
    elif draw["reported"] == TEMPERED:
        logprobs = _log_softmax(scores.astype(np.float64) * (draw["inverse_temperature"] or 1))
    top = _largest(logits if draw["reported"] == RAW else scores, int(draw["num_top_logprobs"]))
    return [(token, logprobs[token]) for token in (token_id, *top)]


def _scores(logits: np.ndarray, draw: np.void, draws: Draws) -> np.ndarray:
    """The logits of the allowed ids, after their penalties."""
    scores, penalties = logits.copy(), slice(int(draw["penalty_start"]), int(draw["penalty_end"]))
    if draw["allowed_row"] != ALL_ALLOWED:
        allowed = draws.allowed_bits[int(draw["allowed_row"])].view(np.uint8)
        scores[np.unpackbits(allowed, count=len(scores), bitorder="little") == 0] = -np.inf
    entries = draws.penalised_ids[penalties]
    token_ids = np.where(entries < 0, -1 - entries, entries)
    seen, repetition = scores[token_ids], np.where(entries < 0, 1, draw["repetition_penalty"]).astype(np.float32)
    scores[token_ids] = np.where(seen > 0, seen / repetition, seen * repetition) - draws.penalty_amounts[penalties]
    return scores


def _truncate(scores: np.ndarray, draw: np.void) -> np.ndarray:
    """The scores over the temperature, with minus infinity for each token that truncation removes."""
    scaled: np.ndarray = (scores.astype(np.float64) - scores.max()) * draw["inverse_temperature"]
    if draw["min_p"]:
        scaled[scaled < math.log(draw["min_p"])] = -np.inf
    if top_k := int(draw["top_k"]):
        scaled[scaled < np.partition(scaled, -top_k)[-top_k]] = -np.inf
    if draw["top_p"] < 1:
        descending = np.sort(scaled)[::-1]
        cumulative = np.cumsum(np.exp(descending))
        scaled[scaled < descending[np.searchsorted(cumulative, draw["top_p"] * cumulative[-1])]] = -np.inf
    return scaled


def _log_softmax(scores: np.ndarray) -> np.ndarray:
    shifted = scores - scores.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def _largest(scores: np.ndarray, count: int) -> list[int]:
    """Of equal scores, the lower id comes first."""
    count = min(count, len(scores))
    if not count:
        return []
    candidates = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return [int(token_id) for token_id in candidates[np.argsort(-scores[candidates], kind="stable")[:count]]]
