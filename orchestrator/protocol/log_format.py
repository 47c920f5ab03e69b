"""The bytes of a rollout's log, and how a worker writes them.

A log is a list of entries, and an entry is one or more blocks. A block is a marker byte, two lengths, a `Header` as
JSON, and a row of `row_type` for each token. In a block with sampling masks, the number of bytes in the rows comes
before them and the masks' words come after them. An entry of Redis format 1 is a JSON list of chunks instead.
"""

import json
import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import orjson

from orchestrator.protocol.masks import WORD, PackedMasks
from orchestrator.protocol.samples import Chunk, FinishReason, PromptScores, StopReason, TopLogprobs

MAX_ENTRY_BYTES = 2**18
"""A writer starts another entry at about this size, so that no Redis call carries much."""

_MARKER = 2
_PREFIX = struct.Struct("<BII")
_ROWS_SIZE = struct.Struct("<I")
_EMPTY_PLACE = (0, -math.inf)

SampleEnding = tuple[int, FinishReason, StopReason]


class Source(NamedTuple):
    """The weights that drew some tokens."""

    version: str
    commit: int
    run: int = 0


class Header(NamedTuple):
    """Redis format 2 stored only the first five fields."""

    version: str
    commit: int
    width: int
    """The number of places for alternatives in each row."""
    endings: Sequence[SampleEnding] = ()
    """The samples that end after this block's rows."""
    prompt_start: int | None = None
    """If it is set, the rows score the prompt, from its token `prompt_start + 1` on."""
    run: int = 0
    has_masks: bool = False


@cache
def row_type(width: int, has_masks: bool = False) -> np.dtype[np.void]:
    """The named columns of a token."""
    place = [("token_id", "<i4"), ("logprob", "<f8")]
    mask = [("mask_count", "<u4"), ("mask_size", "<u4")] if has_masks else []
    return np.dtype([("sample", "<u2"), ("stale_kv", "?"), *place, ("top", place, (width,)), *mask])


@cache
def _row_struct(width: int) -> struct.Struct:
    return struct.Struct("<H?id" + "id" * width)


def pack_rows(
    columns: Sequence[np.ndarray],
    width: int,
    samples: object = 0,
    stale_kv: object = False,
    masks: PackedMasks | None = None,
) -> bytes:
    """Pack the columns of token ids, log-probabilities, and the ids and log-probabilities of alternatives."""
    token_ids, logprobs, top_ids, top_logprobs = columns
    rows = np.empty(len(token_ids), row_type(width, masks is not None))
    if masks:
        rows["mask_count"], rows["mask_size"] = masks.counts, masks.sizes
    rows["sample"], rows["stale_kv"], rows["token_id"], rows["logprob"] = samples, stale_kv, token_ids, logprobs
    if width:
        rows["top"]["token_id"], rows["top"]["logprob"] = top_ids[:, :width], top_logprobs[:, :width]
    return rows.tobytes()


def _places(top: TopLogprobs, width: int) -> Iterable[float]:
    return chain.from_iterable(top if len(top) == width else [*top, *[_EMPTY_PLACE] * width][:width])


def block(header: Header, rows: bytes = b"", mask_words: bytes = b"") -> bytes:
    text = orjson.dumps(tuple(header))
    body = _ROWS_SIZE.pack(len(rows)) + rows + mask_words if header.has_masks else rows
    return _PREFIX.pack(_MARKER, len(text), len(body)) + text + body


class LogWriter:
    """Collects one rollout's new tokens, in order, and turns them into entries."""

    def __init__(self, width: int, *, has_masks: bool = False) -> None:
        self.width, self.has_masks = width, has_masks
        self._blocks: list[bytes] = []
        self._open = Source("", 0), 0
        """The source and the width of the rows that are in no block yet."""
        self._rows: list[bytes] = []
        self._mask_words: list[bytes] = []
        self._endings: list[SampleEnding] = []

    def add_rows(self, source: Source, width: int, rows: bytes) -> None:
        if (source, width) != self._open:
            self._close_block()
            self._open = source, width
        self._rows.append(rows)

    def add_masks(self, words: np.ndarray) -> None:
        """Add the packed masks of the rows that were added last."""
        self._mask_words.append(words.tobytes())

    def end(self, source: Source, ending: SampleEnding) -> None:
        self.add_rows(source, self._open[1], b"")
        self._endings.append(ending)

    def add_prompt_scores(self, source: Source, width: int, rows: bytes) -> None:
        """Add the scores of the whole prompt. They must come before the first token of sample 0."""
        self._close_block()
        self._add_blocks(Header(source.version, source.commit, width, prompt_start=0, run=source.run), rows)

    def add_chunks(self, chunks: Iterable[Chunk], run: int = 0) -> int:
        """Add what an engine's `step` returned. Returns how many samples that ended."""
        ended, pack_plain = 0, _row_struct(0).pack
        for sample, token_ids, logprobs, tops, version, commit, stale_kv, finish, stop, scores in chunks:
            source = self._open[0]
            if source != (version, commit, run):
                source = Source(version, commit, run)
            if scores:
                self._add_listed_scores(scores, source)
            if len(tops) == 1 and self._open == (source, len(tops[0])):
                pack = _row_struct(len(tops[0])).pack
                self._rows.append(pack(sample, stale_kv, token_ids[0], logprobs[0], *chain.from_iterable(tops[0])))
            elif tops:
                width = self.width or max(map(len, tops))
                pack = _row_struct(width).pack
                for token_id, logprob, top in zip(token_ids, logprobs, tops, strict=True):
                    row = pack(sample, stale_kv, token_id, logprob, *_places(top, width))
                    self.add_rows(source, width, row)
            elif len(token_ids) == 1 and self._open == (source, 0):  # This is by far the usual chunk.
                self._rows.append(pack_plain(sample, stale_kv, token_ids[0], logprobs[0]))
            else:
                for token_id, logprob in zip(token_ids, logprobs, strict=True):
                    self.add_rows(source, 0, pack_plain(sample, stale_kv, token_id, logprob))
            if finish is not None:
                self.end(source, (sample, finish, stop))
                ended += 1
        return ended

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

    def _add_listed_scores(self, scores: PromptScores, source: Source) -> None:
        logprobs, tops = scores["logprobs"], scores["top_logprobs"]
        width = max(1, *map(len, tops)) if tops else 0
        pack = _row_struct(width).pack
        rows = (
            pack(0, False, 0, logprobs[place], *_places(tops[place] if tops else [], width))
            for place in range(1, len(logprobs))
        )
        self.add_prompt_scores(source._replace(version=scores["version"]), width, b"".join(rows))

    def _close_block(self) -> None:
        if self._rows:
            (version, commit, run), width = self._open
            header = Header(version, commit, width, self._endings, None, run, self.has_masks)
            self._add_blocks(header, b"".join(self._rows), b"".join(self._mask_words))
            self._rows, self._mask_words, self._endings = [], [], []

    def _add_blocks(self, header: Header, rows: bytes, mask_words: bytes = b"") -> None:
        """Cut rows into blocks. An ending stays with its sample's last token, since entries are saved and read singly.

        Otherwise a worker that continued from between the two would draw past a stop, and a stream would show it.
        """
        if len(rows) + len(mask_words) <= MAX_ENTRY_BYTES:
            self._blocks.append(block(header, rows, mask_words))
            return
        table = np.frombuffer(rows, row_type(header.width, header.has_masks))
        mask_at = np.zeros(len(table) + 1, np.int64)
        if header.has_masks:
            mask_at[1:] = table["mask_size"].cumsum() * WORD.itemsize
        bytes_before, cuts = mask_at + np.arange(len(mask_at)) * table.itemsize, [0]
        while cuts[-1] < len(table):
            fitting = bytes_before.searchsorted(bytes_before[cuts[-1]] + MAX_ENTRY_BYTES, "right") - 1
            cuts.append(max(int(fitting), cuts[-1] + 1))
        last_rows = {sample: row for row, sample in enumerate(table["sample"].tolist())} if header.endings else {}
        for first, end in pairwise(cuts):
            endings = [ending for ending in header.endings if first <= last_rows.get(ending[0], 0) < end]
            part = header._replace(endings=endings, prompt_start=None if header.prompt_start is None else first)
            self._blocks.append(block(part, table[first:end].tobytes(), mask_words[mask_at[first] : mask_at[end]]))


def encode_chunks(chunks: Iterable[Chunk]) -> bytes:
    """One entry that holds these chunks."""
    writer = LogWriter(0)
    writer.add_chunks(chunks)
    return b"".join(writer.take())


@lru_cache(maxsize=256)
def _parse_header(text: bytes) -> Header:
    return Header(*orjson.loads(text))


def blocks(entries: Iterable[bytes]) -> Iterator[tuple[Header, bytes, bytes]]:
    """Yield the header, the rows and the masks' words of each block, from entries of any format."""
    for entry in entries:
        if entry[0] != _MARKER:
            entry = encode_chunks(Chunk(*fields) for fields in json.loads(entry))
        end = 0
        while end < len(entry):
            _, header_size, body_size = _PREFIX.unpack_from(entry, end)
            header_at = end + _PREFIX.size
            rows_at = header_at + header_size
            end = masks_at = rows_at + body_size
            header = _parse_header(entry[header_at:rows_at])
            if header.has_masks:
                (rows_size,) = _ROWS_SIZE.unpack_from(entry, rows_at)
                rows_at += _ROWS_SIZE.size
                masks_at = rows_at + rows_size
            yield header, entry[rows_at:masks_at], entry[masks_at:end]
