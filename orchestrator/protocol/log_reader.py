"""Turns the entries of a rollout's log into a segment of tokens for each sample."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby, pairwise
from operator import itemgetter

import numpy as np
import orjson

from orchestrator.protocol import earlier_formats
from orchestrator.protocol.columns import BASIC, COLUMNS, EXPERTS
from orchestrator.protocol.log_format import MARKER, PREFIX, ROWS_SIZE, Header, row_type
from orchestrator.protocol.samples import FinishReason, SavedSample, Span, StopReason, add_span
from orchestrator.protocol.tokens import ScoredPrompt, Segment, Tokens, cell_types

_FIRST_PROMPT_TOKEN = Tokens.unscored([0])


@lru_cache(maxsize=256)
def _parse_header(text: bytes) -> Header:
    version, commit, layout, *rest = earlier_formats.header_fields(orjson.loads(text))
    return Header(version, commit, tuple(map(tuple, layout)), *rest)


def _blocks(entries: Iterable[bytes]) -> Iterator[tuple[Header, bytes, bytes]]:
    """Yield the header, the rows and the masks' words of each block."""
    for entry in entries:
        if entry[0] != MARKER:
            entry = earlier_formats.entry_of_chunks(entry)
        end = 0
        while end < len(entry):
            _, header_size, body_size = PREFIX.unpack_from(entry, end)
            header_at = end + PREFIX.size
            rows_at = header_at + header_size
            end = masks_at = rows_at + body_size
            header = _parse_header(entry[header_at:rows_at])
            if header.layout and header.has_masks:
                (rows_size,) = ROWS_SIZE.unpack_from(entry, rows_at)
                rows_at += ROWS_SIZE.size
                masks_at = rows_at + rows_size
            yield header, entry[rows_at:masks_at], entry[masks_at:end]


@dataclass(slots=True)
class _Untaken:
    parts: list[Tokens] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)


class LogReader:
    """Feed it the log of `n` samples page by page. Each call costs time in proportion to that page only."""

    def __init__(self, n: int, keep: Container[str] = COLUMNS) -> None:
        """`keep` names the columns that `take` returns, and includes the basic ones."""
        self.n = n
        self.lengths: dict[int, int] = {}
        """The number of tokens so far, for each sample that has any."""
        self.endings: dict[int, tuple[FinishReason, StopReason]] = {}
        self.first_commits: dict[int, int] = {}
        self.first_commit: int | None = None
        """The commit of the log's first rows, which may be about the prompt."""
        self.last_commit = 0
        self.versions: set[str] = set()
        self.counts = Counter[str]()
        """For each column, kept or not, how many items have been read. Those about the prompt are included."""
        self.prompt: ScoredPrompt | None = None
        """The prompt's scores, once sample 0 has a token. Their `token_ids` are not meaningful."""
        self._keep = keep
        self._prompt_parts: list[Tokens] = []
        self._prompt_weights = "", 0
        self._prompt_experts = defaultdict[int, list[np.ndarray]](list)
        self._num_prompt_experts = Counter[int]()
        """Both are by the part that wrote them."""
        self._untaken: dict[int, _Untaken] = {}

    @property
    def version_lag(self) -> int:
        """The number of commits between the first token and the last."""
        return self.last_commit - min(self.first_commits.values(), default=self.last_commit)

    @property
    def unfinished(self) -> list[int]:
        return [index for index in range(self.n) if index not in self.endings]

    def feed(self, entries: Iterable[bytes]) -> None:
        for header, same in groupby(_blocks(entries), itemgetter(0)):
            _, pieces, mask_words = zip(*same, strict=True)
            if self.first_commit is None and pieces[0]:
                self.first_commit = header.commit
            if header.prompt_start is not None:
                table = np.frombuffer(pieces[-1], row_type(header.layout))
                has_experts = any(name == EXPERTS.name for name, *_ in header.layout)
                (self._add_prompt_experts if has_experts else self._add_prompt_scores)(header, table)
            elif rows := b"".join(pieces):
                self._add_tokens(header, np.frombuffer(rows, row_type(header.layout)), b"".join(mask_words))
            for number, finish_reason, stop_reason in header.endings:
                index = earlier_formats.sample_index(number, self.n)
                if index not in self.endings:  # A sample's first ending stands.
                    self.endings[index] = finish_reason, stop_reason
                    self._untaken.setdefault(index, _Untaken())

    def take(self) -> dict[int, Segment]:
        """Return what each sample has gained since the last call, in the order of the samples."""
        untaken, self._untaken, segments = self._untaken, {}, {}
        for index in sorted(untaken):
            new = untaken.pop(index)
            segments[index] = Segment(Tokens.join(new.parts), new.spans, *self.endings.get(index, (None, None)))
        return segments

    def forget_tokens(self) -> None:
        """Free the tokens that are not taken yet, and keep only basic columns from now on. Counts and endings stay."""
        self._untaken, self._keep = {}, BASIC
        self._prompt_experts.clear()

    def take_saved(self) -> list[SavedSample]:
        """Return the whole log so far, as an engine's `add` expects it."""
        saved = [SavedSample()] * self.n
        for index, (tokens, _, finish_reason, _) in self.take().items():
            token_ids = array("i", tokens.token_ids.tobytes())
            saved[index] = SavedSample(token_ids, finish_reason, self.first_commits.get(index))
        return saved

    def _tokens(self, header: Header, rows: np.ndarray, order: np.ndarray, mask_words: bytes = b"") -> Tokens:
        columns = {}
        for name, _, _ in cell_types(header.layout):
            column, cells = COLUMNS[name], rows[name]
            self.counts[name] += column.count(cells)
            if name in self._keep:
                columns[name] = column.from_cells(cells, mask_words, order)
        return Tokens(columns)

    def _add_prompt_scores(self, header: Header, rows: np.ndarray) -> None:
        # A worker that died before sample 0 had a token may have left earlier scores, which these replace.
        if header.prompt_start == 0:
            self._prompt_parts, self._prompt_weights = [_FIRST_PROMPT_TOKEN], (header.version, header.run)
        self._prompt_parts.append(self._tokens(header, rows, np.arange(len(rows))))

    def _add_prompt_experts(self, header: Header, rows: np.ndarray) -> None:
        if header.prompt_start == 0:
            self._prompt_experts[header.part], self._num_prompt_experts[header.part] = [], 0
        self._num_prompt_experts[header.part] += EXPERTS.count(rows[EXPERTS.name])
        if EXPERTS.name in self._keep:
            self._prompt_experts[header.part].append(rows[EXPERTS.name])

    def _begin_sample(self, index: int, header: Header, tokens: Tokens) -> None:
        self.first_commits[index] = header.commit
        if count := self._num_prompt_experts[header.part]:  # A result lists them for each sample.
            self.counts[EXPERTS.name] += count
        if tokens.experts:
            if len(pieces := self._prompt_experts[header.part]) != 1:
                pieces[:] = [np.concatenate([tokens.experts.cells[:0], *pieces])]
            tokens.experts.prompt = pieces[0]

    def _add_tokens(self, header: Header, rows: np.ndarray, mask_words: bytes) -> None:
        samples = earlier_formats.sample_index(rows["sample"], self.n)
        counts, order = np.bincount(samples), samples.argsort(kind="stable")
        tokens = self._tokens(header, rows, order, mask_words)
        stale_kv = rows["stale_kv"][order] if rows["stale_kv"].any() else None
        self.versions.add(header.version)
        self.last_commit, end = max(self.last_commit, header.commit), 0
        for index, count in enumerate(counts.tolist()):
            if not count:
                continue
            start, end, length = end, end + count, self.lengths.get(index, 0)
            self.lengths[index] = length + count
            new = self._untaken.get(index) or self._untaken.setdefault(index, _Untaken())
            new.parts.append(tokens[start:end])
            if not length:
                self._begin_sample(index, header, new.parts[-1])
            changes = () if stale_kv is None else (np.flatnonzero(np.diff(stale_kv[start:end])) + 1).tolist()
            for first, last in pairwise((0, *changes, count)):
                span: Span = {"version": header.version, "start": length + first, "end": length + last}
                if stale_kv is not None and stale_kv[start + first]:
                    span["stale_kv"] = True
                if header.run:
                    span["run"] = header.run
                add_span(new.spans, span)
        if self._prompt_parts and 0 in self.lengths:
            self.prompt, self._prompt_parts = ScoredPrompt(Tokens.join(self._prompt_parts), *self._prompt_weights), []
