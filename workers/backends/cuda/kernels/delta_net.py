"""The gated delta net, all in float32. Prefill and decoding run the same recurrence, one token at a time.

A layer's state has each head's S, and then its tail: the convolution's last inputs as [taps - 1, channels]. S is stored
in slices of `SLICE` values, each as [key_dim, slice], so that a program's part lies together. A kernel is given the
address of its layer in state 0, and `STATE_STRIDE` values lie between two states.

A row of `mixed` has the queries, keys and values after the convolution, and then each head's rate and decay.
"""

import triton
import triton.language as tl

from orchestrator.checkpoints.delta_net import L2_EPSILON
from workers.backends.cuda.kernels.rows import norm_scale, sigmoid

_L2_EPSILON = tl.constexpr(L2_EPSILON)


@triton.jit
def convolve(
    row_count: tl.tensor,
    row_sequences: tl.tensor,
    bounds: tl.tensor,
    sources: tl.tensor,
    taps: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    projected: tl.tensor,
    states: tl.tensor,
    mixed: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    PADDED: tl.constexpr,
    QUERY_SCALE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
) -> None:
    """Work out all that does not depend on S, for every row at once. It only reads the states."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    WIDTH: tl.constexpr = CHANNELS + HEADS * VALUE_DIM + 2 * HEADS
    index = (tl.program_id(0) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    row, head = (index // (2 * KEY_HEADS + HEADS)).to(tl.int64), index % (2 * KEY_HEADS + HEADS)
    real, value_head, dims = row < tl.load(row_count), head - 2 * KEY_HEADS, tl.arange(0, PADDED)[None, :]
    is_value = value_head >= 0
    channels = tl.where(is_value, 2 * KEY_HEADS * KEY_DIM + value_head * VALUE_DIM, head * KEY_DIM) + dims
    mask = real & (dims < tl.where(is_value, VALUE_DIM, KEY_DIM))
    sequence = tl.load(row_sequences + row, real, 0)
    first_row, source = tl.load(bounds + sequence), tl.load(sources + sequence).to(tl.int64)
    tail = states + source * STATE_STRIDE + HEADS * KEY_DIM * VALUE_DIM

    sums = tl.zeros((TILE_HEADS, PADDED), tl.float32)
    for tap in tl.static_range(TAPS):
        inputs = _inputs(
            projected, tail, source, first_row, row + (tap + 1 - TAPS), channels, mask, WIDTH, CHANNELS, TAPS
        )
        sums += inputs * tl.load(taps + tap * CHANNELS + channels, mask, 0.0)
    sums *= sigmoid(sums)
    scale = norm_scale(tl.sum(sums * sums, 1) + _L2_EPSILON)[:, None] * tl.where(head < KEY_HEADS, QUERY_SCALE, 1.0)
    in_mixed = mixed + row * (CHANNELS + 2 * HEADS)
    tl.store(in_mixed + channels, tl.where(is_value, sums, sums * scale), mask)

    real &= is_value
    b = projected + row * WIDTH + (WIDTH - 2 * HEADS) + value_head
    a = tl.load(b + HEADS, real, 0.0) + tl.load(dt_bias + value_head, real, 0.0)
    softplus = tl.where(a > 20, a, tl.log(1 + tl.exp(a)))
    decay = tl.exp(-tl.exp(tl.load(a_log + value_head, real, 0.0)) * softplus)
    tl.store(in_mixed + CHANNELS + value_head, sigmoid(tl.load(b, real, 0.0)), real)
    tl.store(in_mixed + CHANNELS + HEADS + value_head, decay, real)


@triton.jit
def _inputs(
    projected: tl.tensor,
    tail: tl.tensor,
    source: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    mask: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """The convolution's inputs at these rows. Those before the sequence's first row are in its source's tail."""
    is_new = rows >= first_row
    starts = tl.where(is_new, projected + rows * WIDTH, tail + (rows - first_row + (TAPS - 1)) * CHANNELS)
    return tl.load(starts + channels, mask & (is_new | (source >= 0)), 0.0)


@triton.jit
def recur(
    sequence_count: tl.tensor,
    bounds: tl.tensor,
    sources: tl.tensor,
    first_segments: tl.tensor,
    segments: tl.tensor,
    projected: tl.tensor,
    mixed: tl.tensor,
    states: tl.tensor,
    results: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    PADDED_KEYS: tl.constexpr,
    PADDED_TAPS: tl.constexpr,
    SLICE: tl.constexpr,
    SHARE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_STAGES: tl.constexpr,
) -> None:
    """A program keeps a slice of S in registers through all of a sequence's rows. The slices do not affect each other.

    A segment is the row after its last, and the state in which to save the result or -1. A program also saves `SHARE`
    channels of the tail. No other program touches those or its slice, so a sequence's last segment may overwrite its
    source. The grid's axes are slices, heads, and programs that take the sequences in turn.
    """
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * VALUE_DIM
    WIDTH: tl.constexpr = CHANNELS + HEADS * VALUE_DIM + 2 * HEADS
    heads = (tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None, None]
    keys, values = tl.arange(0, PADDED_KEYS)[None, :, None], tl.arange(0, SLICE)[None, None, :]
    first_value = tl.program_id(0) * SLICE
    width = tl.minimum(VALUE_DIM - first_value, SLICE) if VALUE_DIM % SLICE else SLICE
    real_heads = heads < HEADS
    real_keys, real_values = real_heads & (keys < KEY_DIM), real_heads & (values < width)
    in_state = (heads * VALUE_DIM + first_value) * KEY_DIM + keys * width + values
    in_keys, in_values = heads // (HEADS // KEY_HEADS) * KEY_DIM + keys, heads * VALUE_DIM + first_value + values

    for sequence in range(tl.program_id(2), tl.load(sequence_count), tl.num_programs(2)):
        first_row, source = tl.load(bounds + sequence), tl.load(sources + sequence).to(tl.int64)
        state = tl.load(states + source * STATE_STRIDE + in_state, real_keys & real_values & (source >= 0), 0.0)
        start = first_row
        for segment in range(tl.load(first_segments + sequence), tl.load(first_segments + sequence + 1)):
            end, target = tl.load(segments + 2 * segment), tl.load(segments + 2 * segment + 1).to(tl.int64)
            for row in tl.range(start, end, num_stages=TILE_STAGES):
                inputs = mixed + tl.full((), CHANNELS + 2 * HEADS, tl.int64) * row
                query, key = tl.load(inputs + in_keys, real_keys, 0.0), tl.load(inputs + KEYS + in_keys, real_keys, 0.0)
                value = tl.load(inputs + 2 * KEYS + in_values, real_values, 0.0)
                rate = tl.load(inputs + CHANNELS + heads, real_heads, 0.0)
                state *= tl.load(inputs + CHANNELS + HEADS + heads, real_heads, 0.0)
                state += key * (rate * (value - tl.sum(key * state, 1, keep_dims=True)))
                outputs = results + tl.full((), HEADS * VALUE_DIM, tl.int64) * row
                tl.store(outputs + in_values, tl.sum(query * state, 1, keep_dims=True), real_values)
            start = end
            if target >= 0:
                taps, part = (
                    tl.arange(0, PADDED_TAPS)[:, None],
                    tl.program_id(1) * tl.num_programs(0) + tl.program_id(0),
                )
                channels = part * SHARE + tl.arange(0, SHARE)[None, :]
                mask, tails = (taps < TAPS - 1) & (channels < CHANNELS), states + HEADS * KEY_DIM * VALUE_DIM
                rows, old = (end - (TAPS - 1) + taps).to(tl.int64), tails + source * STATE_STRIDE
                tail = _inputs(projected, old, source, first_row, rows, channels, mask, WIDTH, CHANNELS, TAPS)
                tl.debug_barrier()  # In place, one thread overwrites what another has to read first.
                tl.store(tails + target * STATE_STRIDE + taps * CHANNELS + channels, tail, mask)
                tl.store(states + target * STATE_STRIDE + in_state, state, real_keys & real_values)


@triton.jit
def norm_and_gate(
    row_count: tl.tensor,
    results: tl.tensor,
    weight: tl.tensor,
    gates: tl.tensor,
    target: tl.tensor,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    EPSILON: tl.constexpr,
    TILE_HEADS: tl.constexpr,
) -> None:
    index = (tl.program_id(0) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    row, dims = (index // HEADS).to(tl.int64), tl.arange(0, PADDED)[None, :]
    mask, places = (row < tl.load(row_count)) & (dims < VALUE_DIM), index.to(tl.int64) * VALUE_DIM + dims
    values = tl.load(results + places, mask, 0.0)
    scale = norm_scale(tl.sum(values * values, 1) / VALUE_DIM + EPSILON)[:, None]
    z = tl.load(gates + row * GATE_STRIDE + index % HEADS * VALUE_DIM + dims, mask, 0.0)
    gated = values * scale * tl.load(weight + dims, dims < VALUE_DIM, 0.0) * z * sigmoid(z)
    tl.store(target + places, gated.to(target.dtype.element_ty), mask)
