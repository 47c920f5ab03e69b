"""Chooses each row's experts, lists the rows of each expert, and adds up the experts' results.

A row has `SLOTS` slots: one for each expert that it chose, or for each head of latent attention. A pair is a row's
slot, and its number is `row * SLOTS + slot`.
"""

import triton
import triton.language as tl

from workers.backends.cuda.kernels.rows import sigmoid


@triton.jit
def route(
    row_count: tl.tensor,
    all_logits: tl.tensor,
    choice_bias: tl.tensor,
    choices: tl.tensor,
    pair_weights: tl.tensor,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    PADDED_COUNT: tl.constexpr,
    SLOTS: tl.constexpr,
    PADDED_SLOTS: tl.constexpr,
    CHOICE_STRIDE: tl.constexpr,
    SIGMOID: tl.constexpr,
    HAS_CHOICE_BIAS: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    LEAST_TOTAL: tl.constexpr,
    SCALE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    """What `Router` describes. A row with a logit that is not finite gets the first experts, with weights of NaN."""
    rows = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    experts, slots = tl.arange(0, PADDED_COUNT)[None, :], tl.arange(0, PADDED_SLOTS)[None, :]
    real, exists = rows < tl.load(row_count), tl.broadcast_to(experts < COUNT, (TILE_ROWS, PADDED_COUNT))
    logits = tl.load(all_logits + rows * WIDTH + experts, real & exists, 0.0)
    is_finite = tl.min((tl.abs(logits) < float("inf")).to(tl.int32), 1)[:, None] > 0
    if SIGMOID:
        scores = sigmoid(logits)
    else:
        scores = tl.where(exists, tl.exp(logits - _highest(logits, exists)), 0.0)
        scores /= tl.sum(scores, 1)[:, None]
    keys = logits
    if HAS_CHOICE_BIAS:
        keys = scores + tl.load(choice_bias + experts, experts < COUNT, 0.0)
    keys = tl.where(is_finite, keys, 0.0)

    eligible = exists
    if TOP_GROUPS < GROUPS:
        groups, group_keys = experts // (COUNT // GROUPS), keys
        for group in range(GROUPS):
            inside = exists & (groups == group)
            others = inside & (experts != _best(keys, inside, experts))
            group_keys = tl.where(inside, _highest(keys, inside) + _highest(keys, others), group_keys)
        left_out = exists
        for _ in range(TOP_GROUPS):
            left_out &= groups != _best(group_keys, left_out, groups)
        eligible = exists & ~left_out

    chosen, weights = tl.zeros((TILE_ROWS, PADDED_SLOTS), tl.int32), tl.zeros((TILE_ROWS, PADDED_SLOTS), tl.float32)
    for slot in range(SLOTS):
        expert = _best(keys, eligible, experts)
        eligible &= experts != expert
        chosen = tl.where(slots == slot, expert, chosen)
        weights = tl.where(slots == slot, _highest(scores, experts == expert), weights)
    if LEAST_TOTAL is not None:
        weights /= tl.maximum(tl.sum(weights, 1)[:, None], LEAST_TOTAL)
    mask = real & (slots < SLOTS)
    tl.store(choices + rows * CHOICE_STRIDE + slots, chosen.to(tl.int16), mask)
    tl.store(pair_weights + rows * SLOTS + slots, tl.where(is_finite, weights * SCALE, float("nan")), mask)


@triton.jit
def _highest(keys: tl.tensor, eligible: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(eligible, keys, float("-inf")), 1)[:, None]


@triton.jit
def _best(keys: tl.tensor, eligible: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """For each row, the lowest id among the eligible places that have the highest key."""
    return tl.min(tl.where(eligible & (keys == _highest(keys, eligible)), ids, keys.shape[1]), 1)[:, None]


@triton.jit
def group(
    row_count: tl.tensor,
    choices: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    list_ends: tl.tensor,
    SLOTS: tl.constexpr,
    PADDED_SLOTS: tl.constexpr,
    CHOICE_STRIDE: tl.constexpr,
    CAPACITY: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    """Each program lists the pairs of one matrix, in order. Without a `CHOICE_STRIDE`, slot i has matrix i.

    `lists` and `list_ends` are [matrices, `CAPACITY`]. The latter has the length of the list after each row.
    """
    matrix, height, total = tl.program_id(0), tl.load(row_count), tl.zeros((), tl.int32)
    for start in range(0, height, TILE_ROWS):
        rows = start + tl.arange(0, TILE_ROWS)
        if CHOICE_STRIDE:
            slots = tl.arange(0, PADDED_SLOTS)[None, :]
            chosen = tl.load(
                choices + rows[:, None] * CHOICE_STRIDE + slots, (rows < height)[:, None] & (slots < SLOTS), -1
            )
            slot = tl.max(tl.where(chosen == matrix, slots, -1), 1)
        else:
            slot = tl.where(rows < height, matrix, -1)
        ends = total + tl.cumsum((slot >= 0).to(tl.int32), 0)
        tl.store(lists + matrix * CAPACITY + ends - 1, rows * SLOTS + slot, slot >= 0)
        tl.store(list_ends + matrix * CAPACITY + rows, ends, rows < height)
        total = tl.max(ends, 0)
    tl.store(counts + matrix, total)


@triton.jit
def combine(
    row_count: tl.tensor,
    pair_weights: tl.tensor,
    results: tl.tensor,
    shared: tl.tensor,
    all_logits: tl.tensor,
    hidden: tl.tensor,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
    HAS_SHARED: tl.constexpr,
    SHARED_LOGIT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    """Add a row's weighted results in the order of its slots, and then the shared expert's.

    `SHARED_LOGIT` is the last column of the logits if that is the shared expert's gate, and otherwise 0.
    """
    rows = (tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    columns = (tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[None, :]
    real = rows < tl.load(row_count)
    mask = real & (columns < WIDTH)
    sums = tl.load(hidden + rows * WIDTH + columns, mask, 0.0)
    for slot in tl.static_range(SLOTS):
        pairs = rows * SLOTS + slot
        sums += tl.load(pair_weights + pairs, real, 0.0) * tl.load(results + pairs * WIDTH + columns, mask, 0.0)
    if HAS_SHARED:
        values = tl.load(shared + rows * WIDTH + columns, mask, 0.0)
        if SHARED_LOGIT:
            values *= sigmoid(tl.load(all_logits + rows * (SHARED_LOGIT + 1) + SHARED_LOGIT, real, 0.0))
        sums += values
    tl.store(hidden + rows * WIDTH + columns, sums, mask)
