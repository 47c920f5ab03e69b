"""Kernels that treat each row by itself.

Like every kernel that a program runs, each does one task, and takes its arrays as addresses.
"""

import math

import numpy as np

from workers.backends.cpu.pairs import put, put_one
from workers.backends.cpu.simd import (
    Floats,
    Vector,
    doubles,
    exp,
    floats,
    ints,
    kernel,
    lane_sum,
    load,
    multiply_add,
    real,
    skip,
    splat,
    store,
)
from workers.backends.cpu.target import LANES


@kernel
def pick(row: int, target: int, source: int, stride: int, rows: int) -> None:
    for k in range(0, stride, LANES):
        store(floats(target), row * stride + k, load(floats(source), ints(rows)[row] * stride + k))


@kernel
def copy(row: int, target: int, source: int, stride: int, words: int) -> None:
    for k in range(row * stride, row * stride + words):
        floats(target)[k] = floats(source)[k]


@kernel
def carry(token_ids: int, rows: int, drawn: int, drawn_stride: int) -> None:
    """Fill in the tokens that the step before was still drawing when the batch was made."""
    for row in range(rows):
        if ints(token_ids)[row] < 0:
            ints(token_ids)[row] = int(doubles(drawn + (-1 - ints(token_ids)[row]) * drawn_stride)[0])


@kernel
def sigmoid(x: Vector) -> Vector:
    return splat(1.0) / (splat(1.0) + exp(splat(0.0) - x))


@kernel
def put_run(target: Floats, first: int, source: Floats, count: int, per_word: int) -> None:
    """Like `put`, for exactly `count` values."""
    whole = count - count % LANES
    for k in range(0, whole, LANES):
        put(target, first + k, load(source, k), per_word)
    for k in range(whole, count):
        put_one(target, first + k, source[k], per_word)


@kernel
def sum_of_squares(source: Floats, width: int) -> float:
    whole = width - width % LANES
    squares = splat(0.0)
    for k in range(0, whole, LANES):
        squares = multiply_add(load(source, k), load(source, k), squares)
    total: float = lane_sum(squares)
    for k in range(whole, width):
        total += source[k] * source[k]
    return total


@kernel
def normalise(target: Floats, source: Floats, weight: Floats, width: int, epsilon: float, per_word: int) -> None:
    whole, total = width - width % LANES, sum_of_squares(source, width)
    scale = np.float32(1 / math.sqrt(total / width + epsilon) if math.isfinite(total) else np.nan)
    for k in range(0, whole, LANES):
        put(target, k, load(source, k) * splat(scale) * load(weight, k), per_word)
    for k in range(whole, width):
        put_one(target, k, source[k] * scale * weight[k], per_word)


@kernel
def norm(
    task: int,
    rows: int,
    span: int,
    target: int,
    target_stride: int,
    source: int,
    stride: int,
    weight: int,
    width: int,
    epsilon: int,
    per_word: int,
) -> None:
    """`span` is the number of rows in a task. Taking a task waits for all earlier stores, so one row is too little."""
    for row in range(task * span, min((task + 1) * span, rows)):
        outputs, inputs = skip(floats(target), row * target_stride), skip(floats(source), row * stride)
        normalise(outputs, inputs, floats(weight), width, real(epsilon), per_word)
