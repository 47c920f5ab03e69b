"""Kernels that read a packed matrix: the embedding, the matmul, and the matmul with a stack of matrices."""

from workers.backends.cpu.lora import expand
from workers.backends.cpu.pairs import half_of, put
from workers.backends.cpu.rows import sigmoid
from workers.backends.cpu.simd import (
    Floats,
    Ints,
    exp,
    floats,
    ints,
    kernel,
    larger,
    load,
    prefetch_to_write,
    real,
    skip,
    smaller,
    splat,
    store,
)
from workers.backends.cpu.target import BUNDLE, LANES, LINE, PANEL, PANEL_ROWS, PREFETCH_STEP, STREAMS
from workers.backends.cpu.tiles import PAIRS, multiply_panel, panel_word, words_per_turn

REPLACE, ADD, GATE = range(3)
"""What `matmul` does with its sums. Only matmuls read what `GATE` gives, so that is stored in the compute dtype."""

BAND = 96
"""One pass over a matrix multiplies a band of at most this many rows."""
BAND_SIZE = 3
"""A table of a stack's bands has their number, and then for each its matrix, its first row and its height."""
_CACHED_WORDS = 100_000
"""This many words of a band stay in the second-level cache beside the weights. Longer rows are taken in pieces."""
_MOST_PANELS = 8
"""A piece of a band is multiplied by at most this many panels while it is in the cache."""
SCRATCH_FLOATS = _MOST_PANELS * BAND * PANEL
"""What `matmul` needs on each thread, for the sums that wait for the next piece."""

_Matrix = tuple[int, int, int]
"""A packed matrix's address, the turns in each of its panels, and its form."""
_Rows = tuple[int, int, int, int]
"""The address and stride of a matmul's results, and those of its inputs."""
_Ending = tuple[int, int, int, int]
"""What is done with the sums: the address of a bias or 0, the action, and a `Clamp` or zeros."""
PanelAt = tuple[Floats, int]
"""A place in a panel's first stream, and the words from one stream to the next."""

_words_per_turn = kernel(words_per_turn)


def count_pieces(band: int, turns: int) -> int:
    return (band * turns * STREAMS + _CACHED_WORDS - 1) // _CACHED_WORDS


_count_pieces = kernel(count_pieces)


def plan_tasks(rows: int, turns: int, num_panels: int, threads: int) -> tuple[int, int, int, int]:
    """Divide a matmul. Returns the number of tasks, the rows in a band, and the tasks and pieces of each band."""
    band = -(-rows // -(-rows // BAND))
    pieces = count_pieces(band, turns)
    parts = num_panels if pieces == 1 else min(-(-num_panels // (_MOST_PANELS * threads)) * threads, num_panels)
    return -(-rows // band) * parts, band, parts, pieces


@kernel
def _stream(matrix: _Matrix, panel: int, stream: int, turn: int) -> Floats:
    panels, turns, form = matrix
    run = (panel // BUNDLE * STREAMS + stream) * BUNDLE + panel % BUNDLE
    return skip(floats(panels), (run * turns + turn) * _words_per_turn(form))


@kernel
def _panel_at(matrix: _Matrix, panel: int, turn: int) -> PanelAt:
    _, turns, form = matrix
    return _stream(matrix, panel, 0, turn), BUNDLE * turns * _words_per_turn(form)


@kernel
def first_read(task: int, arguments: tuple[int, ...]) -> PanelAt:
    """Where a task of `matmul` begins to read its matrix. `arguments` are that kernel's, from `target` on."""
    parts, _, panels, turns, form, num_panels = arguments[6:12]
    return _panel_at((panels, turns, form), task % parts * num_panels // parts, 0)


@kernel
def embed(
    row: int,
    target: int,
    stride: int,
    token_ids: int,
    panels: int,
    turns: int,
    form: int,
    width: int,
    scale: int,
    first: int,
    end: int,
) -> None:
    """This reads the packed matrix, so that tied embeddings need no second copy.

    The matrix has the tokens from `first` up to `end`. Any other is another rank's, and gets zeros.
    """
    if not first <= ints(token_ids)[row] < end:
        for k in range(width):
            floats(target)[row * stride + k] = 0.0
        return
    panel, column = divmod(ints(token_ids)[row] - first, PANEL)
    for k in range(width):
        turn, stream = divmod(k // 2 if form == PAIRS else k, STREAMS)
        word = panel_word(_stream((panels, turns, form), panel, stream, 0), form, turn, column)
        floats(target)[row * stride + k] = (half_of(word, k % 2) if form == PAIRS else word) * real(scale)


@kernel
def _finish(outputs: Floats, stride: int, tile: Floats, count: int, panel: int, ending: _Ending, per_word: int) -> None:
    """Add the bias to some rows' sums for one panel, and store them as the action says."""
    bias, action, alpha, limit = ending
    for row in range(count):
        target, low, high = skip(outputs, row * stride), load(tile, row * PANEL), load(tile, row * PANEL + LANES)
        if bias:
            low, high = low + load(floats(bias), panel * PANEL), high + load(floats(bias), panel * PANEL + LANES)
        if action == GATE:
            if limit:
                low, high = smaller(low, splat(real(limit))), smaller(high, splat(real(limit)))
                gated = low * sigmoid(splat(real(alpha)) * low) * (larger(high, splat(-real(limit))) + splat(1.0))
            else:
                gated = low / (splat(1.0) + exp(splat(0.0) - low)) * high
            put(target, panel * LANES, gated, per_word)
            continue
        if action == ADD:
            low, high = low + load(target, panel * PANEL), high + load(target, panel * PANEL + LANES)
        store(target, panel * PANEL, low)
        store(target, panel * PANEL + LANES, high)


@kernel
def _multiply(
    scratch: Floats,
    then: PanelAt,
    arrays: _Rows,
    top: int,
    height: int,
    pieces: int,
    matrix: _Matrix,
    num_panels: int,
    first: int,
    end: int,
    ending: _Ending,
    lora: tuple[int, int, int, int],
) -> None:
    """Multiply one band of rows by the panels from `first` up to `end`. `lora` is what `expand` takes, or zeros."""
    (target, target_stride, source, stride), (_, all_turns, form), action = arrays, matrix, ending[1]
    per_word = 2 if form == PAIRS else 1
    tiles, width = (height + PANEL_ROWS - 1) // PANEL_ROWS, LANES // per_word if action == GATE else PANEL
    # Each tile prefetches its share of the next weights, so that memory is read while the tile computes.
    shares = max(tiles // PREFETCH_STEP, 1)
    pace = (_words_per_turn(form) + shares - 1) // shares
    for piece in range(pieces):
        start, stop = piece * all_turns // pieces, (piece + 1) * all_turns // pieces
        turns, is_last = stop - start, stop == all_turns
        for panel in range(first, end):
            following, turn = (panel + 1, start) if panel + 1 < end else (first, stop)
            coming, gap = then if is_last and panel + 1 == end else _panel_at(matrix, following, turn)
            (weights, apart), row = _panel_at(matrix, panel, start), 0
            for done in range(tiles):
                count = (height - row) // (tiles - done)
                tile = skip(scratch, ((panel - first) * height + row) * PANEL if pieces > 1 else 0)
                inputs = skip(floats(source), (top + row) * stride + start * STREAMS)
                outputs = skip(floats(target), (top + row) * target_stride)
                ahead = skip(coming, done % PREFETCH_STEP * gap + done // PREFETCH_STEP * pace * turns)
                for offset in range(count if is_last else 0):  # The outputs may be in another core's cache, or in none.
                    for k in range(panel * width, (panel + 1) * width, LINE):
                        prefetch_to_write(skip(outputs, offset * target_stride + k))
                multiply_panel(tile, start, count, inputs, stride, turns, weights, apart, form, ahead, gap, pace)
                if is_last and lora[0]:
                    low, high = (panel, num_panels + panel) if action == GATE else (2 * panel, 2 * panel + 1)
                    expand(tile, top + row, count, low, high, per_word, lora)
                if is_last:
                    _finish(outputs, target_stride, tile, count, panel, ending, per_word)
                row += count


@kernel
def matmul(
    task: int,
    scratch: Floats,
    then: PanelAt,
    target: int,
    target_stride: int,
    source: int,
    stride: int,
    rows: int,
    band: int,
    parts: int,
    pieces: int,
    panels: int,
    turns: int,
    form: int,
    num_panels: int,
    bias: int,
    action: int,
    shrunk: int,
    shrunk_stride: int,
    adapters: int,
    record: int,
) -> None:
    """Multiply one band of rows by one part of the matrix's panels. `shrunk` is what `lora.shrink` made, or 0.

    `then` is the first read of the task that this thread expects next.
    """
    top, part = task // parts * band, task % parts
    first, end, height = part * num_panels // parts, (part + 1) * num_panels // parts, min(band, rows - top)
    arrays, lora = (target, target_stride, source, stride), (shrunk, shrunk_stride, adapters, record)
    ending = (bias, action, 0, 0)
    _multiply(scratch, then, arrays, top, height, pieces, (panels, turns, form), num_panels, first, end, ending, lora)


def stack_tasks(most_bands: int, num_panels: int) -> int:
    return -(-most_bands * num_panels // BUNDLE)


@kernel
def _band_at(bands: int, stack: _Matrix, num_panels: int, unit: int) -> tuple[Ints, _Matrix]:
    """A unit is one panel for one band. Returns its band's entry in the table, and that band's matrix."""
    (panels, turns, form), entry = stack, ints(bands + 8 * (1 + BAND_SIZE * (unit // num_panels)))
    words = (num_panels + -num_panels % BUNDLE) * STREAMS * turns * _words_per_turn(form)
    return entry, (panels + 4 * words * entry[0], turns, form)


@kernel
def first_stack_read(task: int, arguments: tuple[int, ...]) -> PanelAt:
    """Like `first_read`. Before the rows are sorted this reads an older table, and so only gives a useless guess."""
    tasks, bands, panels, turns, form, num_panels = arguments[4:10]
    unit = task * ints(bands)[0] * num_panels // tasks
    return _panel_at(_band_at(bands, (panels, turns, form), num_panels, unit)[1], unit % num_panels, 0)


@kernel
def stack_matmul(
    task: int,
    scratch: Floats,
    then: PanelAt,
    target: int,
    target_stride: int,
    source: int,
    stride: int,
    tasks: int,
    bands: int,
    panels: int,
    turns: int,
    form: int,
    num_panels: int,
    bias: int,
    action: int,
    alpha: int,
    limit: int,
    shrunk: int,
    shrunk_stride: int,
    adapters: int,
    record: int,
) -> None:
    """Like `matmul`, for rows that are sorted by their matrix. A matrix that has no band is never read.

    The number of bands is known only now, so each task takes its share of however many units there are.
    """
    arrays, lora = (target, target_stride, source, stride), (shrunk, shrunk_stride, adapters, record)
    units, stack = ints(bands)[0] * num_panels, (panels, turns, form)
    unit, last = task * units // tasks, (task + 1) * units // tasks
    while unit < last:
        (entry, matrix), first = _band_at(bands, stack, num_panels, unit), unit % num_panels
        end = min(first + last - unit, num_panels)
        unit += end - first
        coming = then if unit == last else _panel_at(_band_at(bands, stack, num_panels, unit)[1], 0, 0)
        ending = (bias + 4 * PANEL * num_panels * entry[0] if bias else 0, action, alpha, limit)
        pieces = _count_pieces(entry[2], turns)
        _multiply(scratch, coming, arrays, entry[1], entry[2], pieces, matrix, num_panels, first, end, ending, lora)
