"""Draws a token in a few vector passes over its logits, with no sort.

`min_p`, `top_k` and `top_p` each truncate by raising a floor: the lowest score that may still be drawn.
"""

import math

import numpy as np

from workers.backends.cpu.simd import (
    Floats,
    bit_words,
    doubles,
    exp,
    floats,
    if_bit,
    if_less,
    ints,
    kernel,
    lane_max,
    lane_min,
    lane_sum,
    lanes_at_least,
    larger,
    load,
    skip,
    smaller,
    splat,
    store,
)
from workers.backends.cpu.target import LANES
from workers.model.draws import FIELD, PROCESSED, RAW

DRAW_SIZE = len(FIELD)
UNIFORM, INVERSE_TEMPERATURE, SOURCE = FIELD["uniform"], FIELD["inverse_temperature"], FIELD["source"]
TOP_K, TOP_P, MIN_P = FIELD["top_k"], FIELD["top_p"], FIELD["min_p"]
REPORTED, NUM_TOP, FORCED = FIELD["reported"], FIELD["num_top_logprobs"], FIELD["forced_token"]
PENALTY_START, PENALTY_END, REPETITION = FIELD["penalty_start"], FIELD["penalty_end"], FIELD["repetition_penalty"]
MASK_ROW, ALLOWED_ROW = FIELD["mask_row"], FIELD["allowed_row"]

_RUN = 32 * LANES
"""Sums are float32 within a run and float64 across runs, so that a large term does not swallow the small ones."""
_LOWEST = float(np.finfo(np.float32).min)


def scratch_floats(vocab_size: int) -> int:
    """How much scratch memory `sample` needs on each thread."""
    return 2 * (vocab_size + _RUN)


@kernel
def _copy(scores: Floats, logits: Floats, vocab: int, size: int) -> bool:
    """Copy the logits, padded with minus infinity, and return whether all are finite (only then is x - x zero)."""
    whole = vocab - vocab % LANES
    zeros = splat(0.0)
    for k in range(0, whole, LANES):
        vector = load(logits, k)
        store(scores, k, vector)
        zeros = zeros + (vector - vector)
    finite: bool = lane_sum(zeros) == 0
    for k in range(whole, size):
        scores[k] = logits[k] if k < vocab else -np.inf
        finite &= k >= vocab or math.isfinite(scores[k])
    return finite


@kernel
def _forbid(scores: Floats, allowed: int, words: int) -> None:
    """Give minus infinity to each token whose bit is clear."""
    for word in range(words):
        bits = np.int64(bit_words(allowed)[word])
        for lane in range(0, 32, LANES):
            store(scores, 32 * word + lane, if_bit(bits >> lane, load(scores, 32 * word + lane), splat(-np.inf)))


@kernel
def _peak(scores: Floats, size: int) -> float:
    evens = odds = splat(-np.inf)
    for k in range(0, size, 2 * LANES):
        evens, odds = larger(evens, load(scores, k)), larger(odds, load(scores, k + LANES))
    peak: float = lane_max(larger(evens, odds))
    return peak


@kernel
def _weigh(weights: Floats, scores: Floats, size: int, peak: float, scale: float) -> None:
    for k in range(0, size, LANES):
        store(weights, k, exp((load(scores, k) - splat(peak)) * splat(scale)))


@kernel
def _mass(weights: Floats, scores: Floats, start: int, end: int, floor: float) -> float:
    total = 0.0
    for run in range(start, end, _RUN):
        sums = splat(0.0)
        for k in range(run, run + _RUN, LANES):
            sums = sums + if_less(load(scores, k), splat(floor), splat(0.0), load(weights, k))
        total += lane_sum(sums)
    return total


@kernel
def _raise_floor(weights: Floats, scores: Floats, size: int, floor: float, peak: float, wanted: float) -> float:
    """The highest score, not below `floor`, such that the tokens at or above it weigh `wanted`.

    It bisects, and moves each end to a score that occurs, so the search stops once one score is left between them.
    """
    low, high = np.float64(floor), np.float64(peak)
    reach = 4.0
    while low < high:
        # The floor may be far below every score, so the search widens from the top until it has a bracket.
        middle = np.float32(max((low + high) / 2, high - reach))
        threshold = splat(middle if middle > low else high)
        total, above, below = 0.0, splat(np.inf), splat(-np.inf)
        for run in range(0, size, _RUN):
            sums = splat(0.0)
            for k in range(run, run + _RUN, LANES):
                vector = load(scores, k)
                sums = sums + if_less(vector, threshold, splat(0.0), load(weights, k))
                above = smaller(above, if_less(vector, threshold, splat(np.inf), vector))
                below = larger(below, if_less(vector, threshold, vector, splat(-np.inf)))
            total += lane_sum(sums)
        if total >= wanted:
            low = lane_min(above)
        else:
            high, reach = lane_max(below), 2 * reach
    return low


@kernel
def _draw(weights: Floats, scores: Floats, size: int, floor: float, remaining: float) -> int:
    last_run = 0
    for run in range(0, size, _RUN):
        mass = _mass(weights, scores, run, run + _RUN, floor)
        if mass > 0:
            last_run = run
            if remaining < mass:
                break
            remaining -= mass
    # Rounding may leave a sliver at the end, which goes to the last token that can be drawn.
    token_id = 0
    for k in range(last_run, last_run + _RUN):
        if scores[k] >= floor and weights[k] > 0:
            token_id = k
            remaining -= weights[k]
            if remaining < 0:
                break
    return token_id


@kernel
def _rank(result: int, scores: Floats, size: int, count: int) -> None:
    """Write the `count` best (id, score) pairs by insertion. Vectors with nothing above the last pair are skipped."""
    top = doubles(result)
    for place in range(count):
        top[2 * place + 1] = -np.inf
    for start in range(0, size if count else 0, LANES):
        if lane_max(load(scores, start)) <= top[2 * count - 1]:
            continue
        for k in range(start, start + LANES):
            place = count
            while place and scores[k] > top[2 * place - 1]:
                place -= 1
                if place + 1 < count:
                    top[2 * place + 2], top[2 * place + 3] = top[2 * place], top[2 * place + 1]
            if place < count:
                top[2 * place], top[2 * place + 1] = k, scores[k]


@kernel
def _mark(mask: int, scores: Floats, words: int, floor: float) -> None:
    """Set the bit of each token whose score reaches the floor. Forbidden tokens and the padding never do."""
    for word in range(words):
        bits = 0
        for lane in range(0, 32, LANES):
            bits |= lanes_at_least(load(scores, 32 * word + lane), splat(floor)) << lane
        bit_words(mask)[word] = bits


@kernel
def sample(
    task: int,
    scratch: Floats,
    table: int,
    penalised_ids: int,
    penalty_amounts: int,
    results: int,
    result_stride: int,
    all_logits: int,
    stride: int,
    vocab: int,
    masks: int,
    allowed_bits: int,
) -> None:
    """Make one draw. Its result is pairs of id and log-probability: the drawn token, then the most likely ones.

    `masks` is the address of `Drawn.mask_bits`, which begin as zeros.
    """
    draw, result_address = doubles(table + 8 * DRAW_SIZE * task), results + result_stride * task
    result, logits = doubles(result_address), skip(floats(all_logits), int(draw[SOURCE]) * stride)
    size = (vocab + _RUN - 1) // _RUN * _RUN
    scores, weights = scratch, skip(scratch, size)
    if not _copy(scores, logits, vocab, size):
        result[1] = np.nan
        return
    words = (vocab + 31) // 32
    if draw[ALLOWED_ROW] >= 0:
        _forbid(scores, allowed_bits + 4 * words * int(draw[ALLOWED_ROW]), words)
    for entry in range(int(draw[PENALTY_START]), int(draw[PENALTY_END])):
        penalised, repetition = ints(penalised_ids)[entry], np.float32(draw[REPETITION])
        if penalised < 0:
            penalised, repetition = -1 - penalised, np.float32(1)
        score = scores[penalised]
        amount = floats(penalty_amounts)[entry]
        scores[penalised] = (score / repetition if score > 0 else score * repetition) - amount

    scale, floor, peak, total = draw[INVERSE_TEMPERATURE], _LOWEST, _peak(scores, size), 1.0
    if scale:
        if draw[MIN_P]:
            floor = float(np.float32(max(floor, peak + math.log(draw[MIN_P]) / scale)))
        if draw[TOP_K]:
            for k in range(0, size, LANES):
                store(weights, k, splat(1.0))
            floor = _raise_floor(weights, scores, size, floor, peak, draw[TOP_K])
        _weigh(weights, scores, size, peak, scale)
        total = _mass(weights, scores, 0, size, floor)
        if draw[TOP_P] < 1:
            floor = _raise_floor(weights, scores, size, floor, peak, draw[TOP_P] * total)
            total = _mass(weights, scores, 0, size, floor)
        token_id = _draw(weights, scores, size, floor, draw[UNIFORM] * total)
    else:
        _rank(result_address, scores, size, 1)
        token_id = int(result[0])
    if draw[MASK_ROW] >= 0:
        mask = masks + 4 * words * int(draw[MASK_ROW])
        if scale:
            _mark(mask, scores, words, floor)
        else:
            bit_words(mask)[token_id // 32] = 1 << token_id % 32
    if draw[FORCED] >= 0:
        token_id = int(draw[FORCED])

    if draw[REPORTED] != PROCESSED:
        if draw[REPORTED] == RAW:
            _copy(scores, logits, vocab, size)
        if draw[REPORTED] == RAW or not scale:
            scale = 1.0
        floor, peak = _LOWEST, _peak(scores, size)
        _weigh(weights, scores, size, peak, scale)
        total = _mass(weights, scores, 0, size, floor)
    result[0], result[1] = token_id, scores[token_id]
    _rank(result_address + 16, scores, size, int(draw[NUM_TOP]))
    for k in range(1, 2 * int(draw[NUM_TOP]) + 2, 2):
        result[k] = (result[k] - peak) * scale - math.log(total) if result[k] >= floor else -np.inf
