"""The bytes of a rollout's log, and how they are written.

A log is a list of entries, and an entry is one or more blocks. A block is a marker byte, two lengths, a `Header` as
JSON, and a row of `row_type` for each token. In a block with sampling masks, the number of bytes in the rows comes
before them and the masks' words come after them.
"""

import struct
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import orjson

from orchestrator.protocol.columns import BASIC, COLUMNS, EXPERTS, ID, MASKS, Asked, as_bytes
from orchestrator.protocol.experts import PackedExperts
from orchestrator.protocol.masks import PackedMasks
from orchestrator.protocol.samples import FinishReason, StopReason
from orchestrator.protocol.tokens import Layout, Tokens, cell_types

MAX_ENTRY_BYTES = 2**18
"""A writer starts another entry at about this size, so that no Redis call carries much."""

MARKER = 2
PREFIX = struct.Struct("<BII")
ROWS_SIZE = struct.Struct("<I")

SampleEnding = tuple[int, FinishReason, StopReason]


class Origin(NamedTuple):
    """The weights that drew some tokens."""

    version: str
    commit: int
    """The number of commits that their policy had made by then. `max_version_lag` compares it."""
    run: int = 0


class Header(NamedTuple):
    version: str
    commit: int
    layout: Layout = ()
    endings: Sequence[SampleEnding] = ()
    """The samples that end after this block's rows."""
    prompt_start: int | None = None
    """If it is set, the rows are about the prompt, and this many such rows came just before them.

    With routed experts, they belong to the samples whose first tokens follow. Otherwise they score the prompt from its
    second token on.
    """
    run: int = 0
    part: int = 0
    """Several workers may write one log. A sample's first token has the prompt's routed experts of its own part."""

    @property
    def has_masks(self) -> bool:
        return (MASKS.name,) in self.layout


@cache
def row_type(layout: Layout) -> np.dtype[np.void]:
    return np.dtype([("sample", "<u2"), ("stale_kv", "?"), *cell_types(layout)])


def block(header: Header, rows: bytes = b"", mask_words: bytes = b"") -> bytes:
    text = orjson.dumps(tuple(header))
    body = ROWS_SIZE.pack(len(rows)) + rows + mask_words if header.has_masks else rows
    return PREFIX.pack(MARKER, len(text), len(body)) + text + body


def _table(tokens: Tokens, layout: Layout, samples: object = 0, stale_kv: object = False) -> np.ndarray:
    table = np.empty(len(tokens), row_type(layout))
    table["sample"], table["stale_kv"] = samples, stale_kv
    for name, values in tokens.columns.items():
        cells = COLUMNS[name].to_cells(values)
        if cells.dtype.names:
            as_bytes(table[name])[...] = as_bytes(cells)
        else:
            table[name] = cells
    return table


class _Packed(NamedTuple):
    layout: Layout
    rows: bytes
    row_size: int
    masks: tuple[np.ndarray, list[int], list[int]] | None
    """The masks' words, and how many words and how many ids come before each row."""


class Rows:
    """Tokens of any samples, such as those of a step. They are packed once for all logs that ask for the same."""

    def __init__(self, tokens: Tokens, samples: object = 0, stale_kv: object = False) -> None:
        """`samples` and `stale_kv` have a value for each token, or one for all."""
        self._tokens, self._samples, self._stale_kv = tokens, samples, stale_kv
        self.packed: dict[Asked, _Packed] = {}

    def pack(self, asked: Asked) -> _Packed:
        given = self._tokens.columns
        further = {name: COLUMNS[name].narrowed(given[name], value) for name, value in asked if name in given}
        tokens = Tokens({name: given[name] for name in BASIC} | further)
        layout, masks = tokens.layout if further else (), tokens.masks
        table = _table(tokens, layout, self._samples, self._stale_kv)
        listed = (masks.words, masks.bounds.tolist(), [0, *masks.counts.cumsum().tolist()]) if masks else None
        packed = self.packed[asked] = _Packed(layout, table.tobytes(), table.itemsize, listed)
        return packed


class LogWriter:
    """Collects one rollout's new tokens, in order, and turns them into entries."""

    def __init__(self, asked: Asked = (), part: int = 0) -> None:
        self.num_mask_ids = 0
        """The number of ids in the sampling masks that it has been given."""
        self._asked = asked
        self._part = part if EXPERTS.name in dict(asked) else 0  # Readers take blocks with equal headers together.
        self._blocks: list[bytes] = []
        self._open: tuple[Origin, Layout] = Origin("", 0), ()
        """The origin and the layout of the rows that are in no block yet."""
        self._rows: list[bytes] = []
        self._mask_words: list[bytes] = []
        self._endings: list[SampleEnding] = []
        self._prompt_experts: np.ndarray | None = None

    def add(self, origin: Origin, rows: Rows, start: int, end: int) -> None:
        """Add the rows from `start` up to `end`, with the columns that this log has asked for."""
        layout, packed, size, masks = rows.packed.get(self._asked) or rows.pack(self._asked)
        if (origin, layout) != self._open:
            self._close_block()
            self._open = origin, layout
        self._rows.append(packed[start * size : end * size])
        if masks:
            words, words_before, ids_before = masks
            self._mask_words.append(words[words_before[start] : words_before[end]].tobytes())
            self.num_mask_ids += ids_before[end] - ids_before[start]

    def end(self, origin: Origin, ending: SampleEnding) -> None:
        if origin != self._open[0]:
            self._close_block()
            self._open = origin, ()
        self._endings.append(ending)

    def add_prompt_scores(self, origin: Origin, scores: Tokens) -> None:
        """Add the scores of each prompt token after the first. They must come before the first token of sample 0."""
        self._add_prompt_rows(origin, scores)

    def add_prompt_experts(self, origin: Origin, rows: np.ndarray) -> None:
        """Call this just before adding a sample's first token. Samples that have the same rows share them."""
        last, self._prompt_experts = self._prompt_experts, rows
        if last is not rows and (last is None or not np.array_equal(last, rows)):
            unused = Tokens.unscored(np.zeros(len(rows), ID))
            self._add_prompt_rows(origin, Tokens(unused.columns | {EXPERTS.name: PackedExperts(rows)}))

    def take(self) -> list[bytes]:
        """Return the entries for everything that was added since the last call."""
        self._close_block()
        entries: list[bytes] = []
        for one in self._blocks:
            if entries and len(entries[-1]) + len(one) <= MAX_ENTRY_BYTES:
                entries[-1] += one
            else:
                entries.append(one)
        self._blocks = []
        return entries

    def _add_prompt_rows(self, origin: Origin, tokens: Tokens) -> None:
        self._close_block()
        header = Header(origin.version, origin.commit, tokens.layout, prompt_start=0, run=origin.run, part=self._part)
        self._add_blocks(header, _table(tokens, header.layout).tobytes())

    def _close_block(self) -> None:
        if self._rows or self._endings:
            (version, commit, run), layout = self._open
            header = Header(version, commit, layout, self._endings, None, run, self._part)
            self._add_blocks(header, b"".join(self._rows), b"".join(self._mask_words))
            self._rows, self._mask_words, self._endings = [], [], []

    def _add_blocks(self, header: Header, rows: bytes, mask_words: bytes = b"") -> None:
        """Split rows into blocks. An ending stays with its sample's last token, since entries are saved singly.

        Otherwise a worker that continued from between the two would draw past a stop, and a stream would show it.
        """
        if len(rows) + len(mask_words) <= MAX_ENTRY_BYTES:
            self._blocks.append(block(header, rows, mask_words))
            return
        table = np.frombuffer(rows, row_type(header.layout))
        mask_at = np.zeros(len(table) + 1, np.int64)
        if header.has_masks:
            mask_at[1:] = table[MASKS.name]["size"].cumsum() * PackedMasks.WORD.itemsize
        bytes_before, bounds = mask_at + np.arange(len(mask_at)) * table.itemsize, [0]
        while bounds[-1] < len(table):
            fitting = bytes_before.searchsorted(bytes_before[bounds[-1]] + MAX_ENTRY_BYTES, "right") - 1
            bounds.append(max(int(fitting), bounds[-1] + 1))
        last_rows = {sample: row for row, sample in enumerate(table["sample"].tolist())} if header.endings else {}
        for first, end in pairwise(bounds):
            endings = [ending for ending in header.endings if first <= last_rows.get(ending[0], 0) < end]
            part = header._replace(endings=endings, prompt_start=None if header.prompt_start is None else first)
            self._blocks.append(block(part, table[first:end].tobytes(), mask_words[mask_at[first] : mask_at[end]]))
