"""Draws a token in a few passes over its logits, with one program for each draw and no sort.

A pass reads `CHUNK` logits at a time, and `CHUNKS` is a power of two that is at least their number. `min_p`, `top_k`
and `top_p` each truncate by raising a floor: the lowest score that may still be drawn.
"""

import numpy as np
import triton
import triton.language as tl

from workers.model.draws import FIELD, PROCESSED, RAW

_DRAW_SIZE = tl.constexpr(len(FIELD))
_UNIFORM, _INVERSE_TEMPERATURE = tl.constexpr(FIELD["uniform"]), tl.constexpr(FIELD["inverse_temperature"])
_TOP_K, _TOP_P, _MIN_P = tl.constexpr(FIELD["top_k"]), tl.constexpr(FIELD["top_p"]), tl.constexpr(FIELD["min_p"])
_PROCESSED, _RAW = tl.constexpr(PROCESSED), tl.constexpr(RAW)
_REPORTED, _NUM_TOP = tl.constexpr(FIELD["reported"]), tl.constexpr(FIELD["num_top_logprobs"])
_FORCED, _SOURCE = tl.constexpr(FIELD["forced_token"]), tl.constexpr(FIELD["source"])
_PENALTY_START, _PENALTY_END = tl.constexpr(FIELD["penalty_start"]), tl.constexpr(FIELD["penalty_end"])
_REPETITION, _MASK_ROW = tl.constexpr(FIELD["repetition_penalty"]), tl.constexpr(FIELD["mask_row"])
_ALLOWED_ROW = tl.constexpr(FIELD["allowed_row"])

_INFINITY = tl.constexpr(float("inf"))
_LOWEST = tl.constexpr(float(np.finfo(np.float32).min) / 2)


@triton.jit
def sample(
    draw_count: tl.tensor,
    top_count: tl.tensor,
    table: tl.tensor,
    penalised_ids: tl.tensor,
    penalty_amounts: tl.tensor,
    allowed_bits: tl.tensor,
    all_logits: tl.tensor,
    results: tl.tensor,
    last_drawn: tl.tensor,
    mask_bits: tl.tensor,
    SPARE_ROW: tl.constexpr,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """`results` is as `Drawn.from_pairs` takes it. Logits are masked or penalised in the rows from `SPARE_ROW` on."""
    width = tl.load(top_count)
    for index in range(tl.program_id(0), tl.load(draw_count), tl.num_programs(0)):
        draw, result = table + index * _DRAW_SIZE, results + index * 2 * (1 + width)
        row = tl.load(draw + _SOURCE).to(tl.int64)
        logits = all_logits + row * VOCAB
        raw_peak, finite = _peak(logits, VOCAB, CHUNK)
        token = 0
        if finite:
            peak, scores_row = raw_peak, row
            if (tl.load(draw + _PENALTY_END) > tl.load(draw + _PENALTY_START)) | (tl.load(draw + _ALLOWED_ROW) >= 0):
                scores_row = (SPARE_ROW + tl.program_id(0)).to(tl.int64)
                _copy_allowed(all_logits + scores_row * VOCAB, logits, draw, allowed_bits, VOCAB, CHUNK)
                _penalise(all_logits + scores_row * VOCAB, draw, penalised_ids, penalty_amounts, CHUNK)
                peak, _ = _peak(all_logits + scores_row * VOCAB, VOCAB, CHUNK)
            scores = all_logits + scores_row * VOCAB
            scale = tl.load(draw + _INVERSE_TEMPERATURE).to(tl.float32)
            floor = _floor(scores, draw, peak, scale, VOCAB, CHUNK, CHUNKS)

            # Every reported value comes from this one sum, so a token has the same bits when drawn and when scored.
            raw, processed = tl.load(draw + _REPORTED) == _RAW, tl.load(draw + _REPORTED) == _PROCESSED
            shown = all_logits + tl.where(raw, row, scores_row) * VOCAB
            shown_peak, shown_scale = tl.where(raw, raw_peak, peak), tl.where(raw | (scale == 0), 1.0, scale)
            shown_floor = tl.where(processed, floor, _LOWEST)
            masses = _masses(shown, shown_peak, shown_scale, shown_floor, VOCAB, CHUNK, CHUNKS)
            log_total = tl.log(tl.sum(masses, 0))

            token = tl.load(draw + _FORCED).to(tl.int32)
            if (token < 0) & (scale == 0):
                token = _first_with(scores, peak, VOCAB, CHUNK)
            if token < 0:
                if not processed:
                    masses = _masses(scores, peak, scale, floor, VOCAB, CHUNK, CHUNKS)
                uniform = tl.load(draw + _UNIFORM).to(tl.float32)
                token = _invert(scores, masses, uniform, peak, scale, floor, VOCAB, CHUNK)
            _report(result, token, tl.load(shown + token), shown_peak, shown_scale, shown_floor, log_total)
            mask_row = tl.load(draw + _MASK_ROW).to(tl.int32)
            if mask_row >= 0:
                _write_mask(mask_bits + mask_row * ((VOCAB + 31) // 32), scores, scale, floor, token, VOCAB, CHUNK)
            wanted = tl.load(draw + _NUM_TOP).to(tl.int32)
            if wanted > 0:
                _rank(result + 2, shown, wanted, shown_peak, shown_scale, shown_floor, log_total, VOCAB, CHUNK, CHUNKS)
            for place in range(wanted + 1, width + 1):
                tl.store(result + 2 * place, 0.0)
                tl.store(result + 2 * place + 1, -_INFINITY)
        else:
            for place in range(width + 1):
                tl.store(result + 2 * place, 0.0)
                tl.store(result + 2 * place + 1, float("nan"))
        tl.store(last_drawn + index, token)


@triton.jit
def _chunk(scores: tl.tensor, number: tl.tensor, VOCAB: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    ids = number * CHUNK + tl.arange(0, CHUNK)
    return ids, tl.load(scores + ids, ids < VOCAB, -_INFINITY)


@triton.jit
def _weights(values: tl.tensor, peak: tl.tensor, scale: tl.tensor, floor: tl.tensor) -> tl.tensor:
    return tl.where(values >= floor, tl.exp((values - peak) * scale), 0.0)


@triton.jit
def _peak(scores: tl.tensor, VOCAB: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """The highest score, and whether all are finite."""
    peaks, faults = tl.full((CHUNK,), -_INFINITY, tl.float32), tl.zeros((CHUNK,), tl.int32)
    for number in range(tl.cdiv(VOCAB, CHUNK)):
        ids, values = _chunk(scores, number, VOCAB, CHUNK)
        peaks = tl.maximum(peaks, values)
        faults = tl.where((tl.abs(values) < _INFINITY) | (ids >= VOCAB), faults, 1)
    return tl.max(peaks, 0), tl.max(faults, 0) == 0


@triton.jit
def _copy_allowed(
    scores: tl.tensor,
    logits: tl.tensor,
    draw: tl.tensor,
    allowed_bits: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    row = tl.load(draw + _ALLOWED_ROW).to(tl.int32)
    masked = tl.where(row < 0, 0, VOCAB)
    # A barrier separates each writing of `scores` from the threads that read or wrote it before.
    tl.debug_barrier()
    for number in range(tl.cdiv(VOCAB, CHUNK)):
        ids, values = _chunk(logits, number, VOCAB, CHUNK)
        words = tl.load(allowed_bits + row * ((VOCAB + 31) // 32) + ids // 32, ids < masked, -1)
        tl.store(scores + ids, tl.where((words >> (ids % 32)) & 1 == 1, values, -_INFINITY), ids < VOCAB)
    tl.debug_barrier()


@triton.jit
def _penalise(
    scores: tl.tensor, draw: tl.tensor, penalised_ids: tl.tensor, penalty_amounts: tl.tensor, CHUNK: tl.constexpr
) -> None:
    repetition, end = tl.load(draw + _REPETITION).to(tl.float32), tl.load(draw + _PENALTY_END).to(tl.int32)
    for start in range(tl.load(draw + _PENALTY_START).to(tl.int32), end, CHUNK // 4):
        entries = start + tl.arange(0, CHUNK // 4)
        written = tl.load(penalised_ids + entries, entries < end, 0)
        penalised = tl.where(written < 0, -1 - written, written)
        seen = tl.load(scores + penalised)
        repeated = tl.where(written < 0, seen, tl.where(seen > 0, seen / repetition, seen * repetition))
        tl.store(scores + penalised, repeated - tl.load(penalty_amounts + entries, entries < end, 0.0), entries < end)
    tl.debug_barrier()


@triton.jit
def _masses(
    scores: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    floor: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> tl.tensor:
    """The total weight in each chunk."""
    masses = tl.zeros((CHUNKS,), tl.float32)
    for number in range(tl.cdiv(VOCAB, CHUNK)):
        _, values = _chunk(scores, number, VOCAB, CHUNK)
        masses = tl.where(tl.arange(0, CHUNKS) == number, tl.sum(_weights(values, peak, scale, floor), 0), masses)
    return masses


@triton.jit
def _floor(
    scores: tl.tensor,
    draw: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> tl.tensor:
    floor = tl.full((), _LOWEST, tl.float32)
    if scale > 0:
        min_p, top_k = tl.load(draw + _MIN_P).to(tl.float32), tl.load(draw + _TOP_K).to(tl.float32)
        top_p = tl.load(draw + _TOP_P)
        if min_p > 0:
            floor = tl.maximum(floor, peak + tl.log(min_p) / scale)
        if top_k > 0:  # At a scale of zero every token weighs one, so the weight is a count.
            floor = _raise_floor(scores, top_k, peak, scale * 0, floor, VOCAB, CHUNK)
        if top_p < 1:
            wanted = top_p.to(tl.float32) * tl.sum(_masses(scores, peak, scale, floor, VOCAB, CHUNK, CHUNKS), 0)
            floor = _raise_floor(scores, wanted, peak, scale, floor, VOCAB, CHUNK)
    return floor


@triton.jit
def _raise_floor(
    scores: tl.tensor,
    wanted: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    floor: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """The highest score, not below `floor`, such that the tokens at or above it weigh `wanted`.

    It bisects, and moves each end to a score that occurs, so the search stops once one score is left between them.
    """
    low, high, reach = floor, peak, tl.full((), 4.0, tl.float32)
    while low < high:
        # The floor may be far below every score, so the search widens from the top until it has a bracket.
        middle = tl.maximum(low * 0.5 + high * 0.5, high - reach)
        threshold = tl.where(middle > low, middle, high)
        sums = tl.zeros((CHUNK,), tl.float32)
        above, below = tl.full((CHUNK,), _INFINITY, tl.float32), tl.full((CHUNK,), -_INFINITY, tl.float32)
        for number in range(tl.cdiv(VOCAB, CHUNK)):
            _, values = _chunk(scores, number, VOCAB, CHUNK)
            sums += _weights(values, peak, scale, threshold)
            above = tl.where(values >= threshold, tl.minimum(above, values), above)
            below = tl.where(values >= threshold, below, tl.maximum(below, values))
        enough = tl.sum(sums, 0) >= wanted
        low, high = tl.where(enough, tl.min(above, 0), low), tl.where(enough, high, tl.max(below, 0))
        reach = tl.where(enough, reach, 2 * reach)
    return low


@triton.jit
def _first_with(scores: tl.tensor, score: tl.tensor, VOCAB: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    firsts = tl.full((CHUNK,), VOCAB - 1, tl.int32)
    for number in range(tl.cdiv(VOCAB, CHUNK)):
        ids, values = _chunk(scores, number, VOCAB, CHUNK)
        firsts = tl.where(values == score, tl.minimum(firsts, ids), firsts)
    return tl.min(firsts, 0)


@triton.jit
def _passing(weights: tl.tensor, target: tl.tensor) -> tl.tensor:
    """The first place at which the running sum passes `target`. If rounding leaves none, the last with any weight."""
    places = tl.arange(0, weights.shape[0])
    last = tl.max(tl.where(weights > 0, places, 0), 0)
    return tl.min(tl.where((tl.cumsum(weights, 0) > target) & (weights > 0), places, last), 0)


@triton.jit
def _invert(
    scores: tl.tensor,
    masses: tl.tensor,
    uniform: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    floor: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """The token at which the cumulative probability passes `uniform`."""
    target = uniform * tl.sum(masses, 0)
    number = _passing(masses, target)
    before = tl.sum(tl.where(tl.arange(0, masses.shape[0]) < number, masses, 0.0), 0)
    _, values = _chunk(scores, number, VOCAB, CHUNK)
    return number * CHUNK + _passing(_weights(values, peak, scale, floor), target - before)


@triton.jit
def _write_mask(
    words: tl.tensor,
    scores: tl.tensor,
    scale: tl.tensor,
    floor: tl.tensor,
    token: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Set a bit for each id that could have been drawn."""
    for number in range(tl.cdiv(VOCAB, CHUNK)):
        ids, values = _chunk(scores, number, VOCAB, CHUNK)
        bits = tl.where(scale == 0, ids == token, values >= floor).to(tl.int32) << (ids % 32)
        places = number * (CHUNK // 32) + tl.arange(0, CHUNK // 32)
        tl.store(words + places, tl.sum(tl.reshape(bits, (CHUNK // 32, 32)), 1), 32 * places < VOCAB)


@triton.jit
def _report(
    pair: tl.tensor,
    token: tl.tensor,
    score: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    floor: tl.tensor,
    log_total: tl.tensor,
) -> None:
    tl.store(pair, token.to(tl.float32))
    tl.store(pair + 1, tl.where(score >= floor, (score - peak) * scale - log_total, -_INFINITY))


@triton.jit
def _rank(
    pairs: tl.tensor,
    scores: tl.tensor,
    count: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    floor: tl.tensor,
    log_total: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """Report the `count` best tokens. It keeps each chunk's best unreported score, so a place rereads one chunk."""
    numbers, bests = tl.arange(0, CHUNKS), tl.full((CHUNKS,), -_INFINITY, tl.float32)
    for number in range(tl.cdiv(VOCAB, CHUNK)):
        _, values = _chunk(scores, number, VOCAB, CHUNK)
        bests = tl.where(numbers == number, tl.max(values, 0), bests)
    last_score, last_token = tl.full((), _INFINITY, tl.float32), 0
    for place in range(count):
        score = tl.max(bests, 0)
        best_number = tl.min(tl.where(bests == score, numbers, CHUNKS), 0)
        ids, best_values = _chunk(scores, best_number, VOCAB, CHUNK)
        unreported = (best_values == score) & (ids > tl.where(score < last_score, -1, last_token))
        last_score, last_token = score, tl.min(tl.where(unreported, ids, VOCAB - 1), 0)
        _report(pairs + 2 * place, last_token, score, peak, scale, floor, log_total)
        later = (best_values < score) | ((best_values == score) & (ids > last_token))
        bests = tl.where(numbers == best_number, tl.max(tl.where(later, best_values, -_INFINITY), 0), bests)
