"""Turns the entries of a rollout's log into a run of tokens for each sample."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from operator import itemgetter

import numpy as np

from orchestrator.protocol.columns import Run, Scored, ScoredPrompt, add_span
from orchestrator.protocol.log_format import Header, blocks, row_type
from orchestrator.protocol.masks import WORD, PackedMasks
from orchestrator.protocol.rollouts import MAX_SAMPLES
from orchestrator.protocol.samples import Chunk, FinishReason, PromptScores, Sample, Span, StopReason

_FIRST_PROMPT_TOKEN = Scored.unscored([0])


@dataclass(slots=True)
class _Untaken:
    parts: list[Scored] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)


class LogReader:
    """Feed it a log page by page. Each call costs time in proportion to that page only."""

    def __init__(self, n: int = MAX_SAMPLES, *, keep_alternatives: bool = True, keep_masks: bool = True) -> None:
        self.n = n
        self.lengths: dict[int, int] = {}
        """The number of tokens so far, for each sample that has any."""
        self.endings: dict[int, tuple[FinishReason, StopReason]] = {}
        self.first_commits: dict[int, int] = {}
        self.last_commit = 0
        self.versions: set[str] = set()
        self.num_logprobs = 0
        """How many log-probabilities have been read, those of alternatives and of the prompt included."""
        self.num_mask_ids = 0
        self.prompt: ScoredPrompt | None = None
        """The prompt's scores, once sample 0 has a token. Their `token_ids` are not meaningful."""
        self._keep_alternatives, self._keep_masks = keep_alternatives, keep_masks
        self._prompt_parts: list[Scored] = []
        self._prompt_source = "", 0
        self._untaken: dict[int, _Untaken] = {}

    @property
    def version_lag(self) -> int:
        """The number of commits between the first token and the last."""
        return self.last_commit - min(self.first_commits.values(), default=self.last_commit)

    @property
    def unfinished(self) -> list[int]:
        return [index for index in range(self.n) if index not in self.endings]

    def feed(self, entries: Iterable[bytes]) -> None:
        for header, same in groupby(blocks(entries), itemgetter(0)):
            _, pieces, mask_words = zip(*same, strict=True)
            layout = row_type(header.width, header.has_masks)
            if header.prompt_start is not None:
                self._add_prompt_scores(header, np.frombuffer(pieces[-1], layout))
            elif rows := b"".join(pieces):
                self._add_tokens(header, np.frombuffer(rows, layout), b"".join(mask_words))
            for index, finish_reason, stop_reason in header.endings:
                if (index := index % self.n) not in self.endings:  # A sample's first ending stands.
                    self.endings[index] = finish_reason, stop_reason
                    self._untaken.setdefault(index, _Untaken())

    def take(self) -> dict[int, Run]:
        """Return what each sample has gained since the last call, in the order of the samples."""
        untaken, self._untaken, runs = self._untaken, {}, {}
        for index in sorted(untaken):
            new = untaken.pop(index)
            runs[index] = Run(Scored.join(new.parts), new.spans, *self.endings.get(index, (None, None)))
        return runs

    def forget_tokens(self) -> None:
        """Free the tokens that are not taken yet, and keep no more alternatives or masks. Counts and endings stay."""
        self._untaken, self._keep_alternatives, self._keep_masks = {}, False, False

    def take_samples(self, n: int) -> list[Sample]:
        """Return the whole log so far, as an engine's `add` expects it."""
        samples = [Sample() for _ in range(n)]
        for index, (tokens, spans, *ending) in self.take().items():
            lists = tokens.token_ids.tolist(), tokens.logprobs.tolist(), tokens.top_lists()
            samples[index] = Sample(*lists, list(spans), *ending)  # type: ignore[arg-type]
            samples[index].first_commit = self.first_commits.get(index)
        samples[0].prompt_scores, samples[0].num_mask_ids = self._listed_prompt_scores(), self.num_mask_ids
        return samples

    def chunks(self, entries: Iterable[bytes]) -> list[Chunk]:
        """Feed these entries, and return their tokens as chunks."""
        chunks = []
        for entry in entries:
            self.feed([entry])
            for index, run in self.take().items():
                for span in run.weight_versions:
                    offset = run.weight_versions[0]["start"]
                    part = run.tokens[span["start"] - offset : span["end"] - offset]
                    lists = part.token_ids.tolist(), part.logprobs.tolist(), part.top_lists()
                    chunks.append(Chunk(index, *lists, span["version"], self.last_commit, "stale_kv" in span))
                    if index == span["start"] == 0:
                        chunks[-1] = chunks[-1]._replace(prompt_scores=self._listed_prompt_scores())
                if not run.weight_versions:
                    chunks.append(Chunk(index, [], [], [], "", self.last_commit))
                chunks[-1] = chunks[-1]._replace(finish_reason=run.finish_reason, stop_reason=run.stop_reason)
        return chunks

    def _listed_prompt_scores(self) -> PromptScores | None:
        if self.prompt is None:
            return None
        tokens, version, run = self.prompt
        logprobs = [None, *tokens.logprobs[1:].tolist()]
        scores = PromptScores(logprobs=logprobs, top_logprobs=tokens.top_lists(), version=version)
        return scores | {"run": run} if run else scores

    def _columns(self, rows: np.ndarray) -> Scored:
        self.num_logprobs += len(rows) + rows["top"].size
        top = rows["top"] if self._keep_alternatives else rows["top"][:, :0]
        return Scored(rows["token_id"].copy(), rows["logprob"].copy(), top["token_id"].copy(), top["logprob"].copy())

    def _add_prompt_scores(self, header: Header, rows: np.ndarray) -> None:
        # A worker that died before sample 0 had a token may have left earlier scores, which these replace.
        if header.prompt_start == 0:
            self._prompt_parts, self._prompt_source = [_FIRST_PROMPT_TOKEN], (header.version, header.run)
        self._prompt_parts.append(self._columns(rows))

    def _add_tokens(self, header: Header, rows: np.ndarray, mask_words: bytes) -> None:
        samples = rows["sample"] % self.n
        counts, order, masks = np.bincount(samples), samples.argsort(kind="stable"), None
        if header.has_masks:
            self.num_mask_ids += int(rows["mask_count"].sum())
            if self._keep_masks:
                words = np.frombuffer(mask_words, WORD)
                masks = PackedMasks.of_sizes(rows["mask_count"], rows["mask_size"], words).take(order)
        rows = rows.take(order)
        tokens, stale_kv = self._columns(rows), rows["stale_kv"]
        tokens.masks = masks
        any_stale = stale_kv.any()
        self.versions.add(header.version)
        self.last_commit, end = header.commit, 0
        for index, count in enumerate(counts.tolist()):
            if not count:
                continue
            start, end, length = end, end + count, self.lengths.get(index, 0)
            self.lengths[index] = length + count
            if not length:
                self.first_commits[index] = header.commit
            new = self._untaken.get(index) or self._untaken.setdefault(index, _Untaken())
            new.parts.append(tokens[start:end])
            turns = (np.flatnonzero(np.diff(stale_kv[start:end])) + 1).tolist() if any_stale else ()
            for first, last in pairwise((0, *turns, count)):
                span: Span = {"version": header.version, "start": length + first, "end": length + last}
                if any_stale and stale_kv[start + first]:
                    span["stale_kv"] = True
                if header.run:
                    span["run"] = header.run
                add_span(new.spans, span)
        if self._prompt_parts and 0 in self.lengths:
            self.prompt, self._prompt_parts = ScoredPrompt(Scored.join(self._prompt_parts), *self._prompt_source), []
