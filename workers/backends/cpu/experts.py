"""Kernels that choose each row's experts, and move rows to and from the order in which `dense.stack_matmul` takes them.

A row has `k` choices, each of one matrix in a stack. Choices are sorted by their matrix, and a choice's place is its
row in that order. Latent attention uses the same kernels: there a row chooses every head, with a part of its inputs.
"""

import math

import numpy as np

from workers.backends.cpu.dense import BAND, BAND_SIZE
from workers.backends.cpu.lora import RECORD_SIZE
from workers.backends.cpu.rows import put_run, sigmoid
from workers.backends.cpu.simd import (
    Floats,
    address_of,
    exp,
    floats,
    ints,
    kernel,
    lane_sum,
    load,
    multiply_add,
    real,
    shorts,
    skip,
    splat,
    store,
)
from workers.backends.cpu.target import LANES

NO_TOTAL = -1.0
"""As `least_total`, it leaves the weights unnormalised."""


def scratch_floats(matrices: int) -> int:
    """What `route` and `sort` need on each thread."""
    return 3 * (matrices + LANES)


@kernel
def _take_highest(keys: Floats, first: int, end: int) -> tuple[int, float]:
    """Return the place of the first highest key in a range, and that key. It is then marked as taken, by NaN."""
    best, highest = first, np.float32(-np.inf)
    for place in range(first, end):
        if keys[place] > highest:
            best, highest = place, keys[place]
    keys[best] = np.nan
    return best, float(highest)


@kernel
def _leave_best_groups(keys: Floats, totals: Floats, count: int, num_groups: int, top_groups: int) -> None:
    size = count // num_groups
    for group in range(num_groups):
        first, highest = _take_highest(keys, group * size, (group + 1) * size)
        second, following = _take_highest(keys, group * size, (group + 1) * size)
        keys[first], keys[second], totals[group] = highest, following, highest + following
    for _ in range(top_groups):
        _take_highest(totals, 0, num_groups)
    for expert in range(count):
        if not math.isnan(totals[expert // size]):
            keys[expert] = np.nan


@kernel
def _score(scores: Floats, logits: Floats, count: int, is_sigmoid: int) -> float:
    """Returns what the scores must still be divided by, which is NaN unless every logit is finite."""
    peak, check, sums = np.float32(-np.inf), np.float32(0), splat(0.0)
    for expert in range(count):
        scores[expert], peak, check = logits[expert], max(peak, logits[expert]), check + logits[expert] * np.float32(0)
    store(scores, count, splat(-np.inf))
    for k in range(0, count, LANES):
        some = sigmoid(load(scores, k)) if is_sigmoid else exp(load(scores, k) - splat(peak))
        store(scores, k, some)
        sums = sums + some
    return float(check + (np.float32(1) if is_sigmoid else lane_sum(sums)))


@kernel
def route(
    task: int,
    scratch: Floats,
    rows: int,
    span: int,
    logits: int,
    stride: int,
    choices: int,
    choices_stride: int,
    weights: int,
    k: int,
    count: int,
    is_sigmoid: int,
    choice_bias: int,
    num_groups: int,
    top_groups: int,
    least_total: int,
    scale: int,
) -> None:
    """Do what `Router` describes. `choices` gets `k` int16 for each row, and `weights` gets `k` floats."""
    scores, keys = scratch, skip(scratch, count + LANES)
    for row in range(task * span, min((task + 1) * span, rows)):
        own, shares = skip(floats(logits), row * stride), skip(floats(weights), row * k)
        divisor, total = _score(scores, own, count, is_sigmoid), np.float32(0)
        for expert in range(count):
            scores[expert] /= divisor
            keys[expert] = scores[expert] + floats(choice_bias)[expert] if choice_bias else own[expert]
        if top_groups < num_groups:
            _leave_best_groups(keys, skip(keys, count), count, num_groups, top_groups)
        for rank in range(k):
            expert = rank if math.isnan(divisor) else _take_highest(keys, 0, count)[0]
            shorts(choices)[row * choices_stride + rank], shares[rank] = expert, scores[expert]
            total += scores[expert]
        for rank in range(k):
            share = shares[rank] if real(least_total) == NO_TOTAL else shares[rank] / max(total, real(least_total))
            shares[rank] = share * real(scale)


def most_bands(choices: int, count: int) -> int:
    return min(choices, count + choices // BAND)


@kernel
def _chosen(choices: int, first: int, rank: int) -> int:
    return int(shorts(choices)[first + rank]) if choices else rank


@kernel
def sort(
    scratch: Floats,
    rows: int,
    k: int,
    count: int,
    choices: int,
    choices_stride: int,
    places: int,
    bands: int,
    adapters: int,
    sorted_adapters: int,
) -> None:
    """Give each choice its place, and list the bands of the matrices that have any.

    Without `choices`, a row's choice j is matrix j. `sorted_adapters` gets what `adapters` is for unsorted rows.
    """
    cursors, table, start, listed = ints(address_of(scratch)), ints(bands), 0, 0
    for matrix in range(count):
        cursors[matrix] = 0
    for row in range(rows):
        for rank in range(k):
            cursors[_chosen(choices, row * choices_stride, rank)] += 1
    for matrix in range(count):
        height, cursors[matrix] = cursors[matrix], start
        parts = (height + BAND - 1) // BAND
        for part in range(parts):
            entry, top, end = 1 + BAND_SIZE * listed, part * height // parts, (part + 1) * height // parts
            table[entry], table[entry + 1], table[entry + 2] = matrix, start + top, end - top
            listed += 1
        start += height
    table[0] = listed
    for row in range(rows):
        records = ints(adapters)[row]
        for rank in range(k):
            matrix = _chosen(choices, row * choices_stride, rank)
            place = cursors[matrix]
            ints(places)[row * k + rank] = place
            ints(sorted_adapters)[place] = records + 8 * RECORD_SIZE * matrix if records else 0
            cursors[matrix] += 1


@kernel
def move(
    task: int,
    rows: int,
    span: int,
    k: int,
    places: int,
    unsorted: int,
    stride: int,
    step: int,
    in_order: int,
    in_order_stride: int,
    width: int,
    per_word: int,
    back: int,
) -> None:
    """Copy `width` words of each choice to its place, or with `back` from there. A row's choices are `step` apart.

    With a `per_word` of 2 the source is float32, and is rounded to bfloat16.
    """
    for row in range(task * span, min((task + 1) * span, rows)):
        whole = skip(floats(unsorted), row * stride)
        for rank in range(k):
            own = skip(floats(in_order), ints(places)[row * k + rank] * in_order_stride)
            if back:
                put_run(whole, rank * step, own, width, per_word)
            else:
                put_run(own, 0, skip(whole, rank * step), width, per_word)


@kernel
def combine(
    task: int,
    rows: int,
    span: int,
    k: int,
    places: int,
    weights: int,
    hidden: int,
    results: int,
    shared: int,
    stride: int,
    width: int,
    shared_logits: int,
    logits_stride: int,
) -> None:
    """Add a row's weighted results in the order of its choices, and then the shared expert's. All have one stride."""
    for row in range(task * span, min((task + 1) * span, rows)):
        target = skip(floats(hidden), row * stride)
        for rank in range(k + (shared != 0)):
            if rank < k:
                source = skip(floats(results), ints(places)[row * k + rank] * stride)
                weight = splat(floats(weights)[row * k + rank])
            else:
                source = skip(floats(shared), row * stride)
                weight = sigmoid(splat(floats(shared_logits)[row * logits_stride])) if shared_logits else splat(1.0)
            for column in range(0, width, LANES):
                store(target, column, multiply_add(weight, load(source, column), load(target, column)))
