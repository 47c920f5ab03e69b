"""Turns samples into deltas. A stream sends many deltas for a sample, and a plain reply sends one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.protocol.columns import EXPERTS
from orchestrator.protocol.experts import PackedExperts
from orchestrator.protocol.samples import FinishReason, Span, StopReason, add_span
from orchestrator.protocol.tokens import NO_TOKENS, ScoredPrompt, Segment, Tokens
from orchestrator.text.model_text import ModelText


@dataclass(frozen=True)
class TextRules:
    model: ModelText
    stop: list[str]
    keep_stop: bool = False
    """Whether the text includes the string or token that ended it. The ids always do."""
    skip_special_tokens: bool = True


class Delta(NamedTuple):
    """Consecutive tokens of one sample. Positions count from the sample's first token."""

    prompt: int
    sample: int
    first: bool
    text: str
    tokens: Tokens
    weight_versions: Sequence[Span]
    finish_reason: FinishReason | None
    stop_reason: StopReason
    prompt_scores: ScoredPrompt | None
    experts: PackedExperts | None
    """The whole sample's routed experts come with its last delta, as in vLLM and SGLang. `tokens` has none."""

    def without_output(self) -> "Delta":
        """Return the delta as it would be with `max_tokens` 0."""
        experts = self.experts and PackedExperts(self.experts.rows(0, max(self.experts.num_rows - len(self.tokens), 0)))
        bare = self._replace(text="", tokens=NO_TOKENS, weight_versions=[], experts=experts)
        return bare._replace(finish_reason="length", stop_reason=None) if self.finish_reason == "stop" else bare

    @staticmethod
    def join(deltas: Sequence["Delta"]) -> "Delta":
        spans: list[Span] = []
        for span in (span for delta in deltas for span in delta.weight_versions):
            add_span(spans, span)
        text, tokens = "".join(delta.text for delta in deltas), Tokens.join([delta.tokens for delta in deltas])
        return deltas[-1]._replace(first=deltas[0].first, text=text, tokens=tokens, weight_versions=spans)


def _trim(text: str, last_token_at: int, stop: str, rules: TextRules) -> str:
    """End the text at the stop string that the last token completed. `min_tokens` may have allowed earlier ones."""
    start = text.find(stop, max(last_token_at - len(stop) + 1, 0))
    if start < 0:
        start = text.rfind(stop)
    return text if start < 0 else text[: start + len(stop) * rules.keep_stop]


class DeltaTracker:
    """Follows one sample, and keeps only its routed experts. However it is divided, its deltas give the same text."""

    def __init__(self, prompt: int, index: int, rules: TextRules, prompt_ids: Sequence[int]) -> None:
        self._prompt, self._index, self._rules = prompt, index, rules
        tokenizer = rules.model.tokenizer
        self._decoder = tokenizer.stream(rules.skip_special_tokens, prompt_ids) if tokenizer else None
        self._holdback = max(map(len, rules.stop), default=1) - 1
        self._held = ""
        self._begun = False
        self._experts: list[PackedExperts] = []

    def advance(self, segment: Segment, scores: ScoredPrompt | None) -> Delta:
        first, self._begun = not self._begun, True
        whole = None
        if segment.tokens.experts:
            self._experts.append(segment.tokens.columns.pop(EXPERTS.name))
        if self._experts and segment.finish_reason:
            whole, self._experts = PackedExperts.join(self._experts), []
        return Delta(self._prompt, self._index, first, self._text(segment), *segment, scores, whole)

    def _text(self, segment: Segment) -> str:
        if self._decoder is None:
            return ""
        token_ids, has_stopped = segment.tokens.token_ids.tolist(), segment.finish_reason == "stop"
        if has_stopped and isinstance(segment.stop_reason, str):
            before = self._held + self._decoder.extend(token_ids[:-1])
            last_token_at = len(before) + len(self._decoder.held())
            return _trim(before + self._decoder.finish(token_ids[-1:]), last_token_at, segment.stop_reason, self._rules)
        if segment.finish_reason is not None:
            shown = token_ids[:-1] if has_stopped and not self._rules.keep_stop else token_ids
            return self._held + self._decoder.finish(shown)
        # The end of the text may yet turn out to begin a stop string.
        text = self._held + self._decoder.extend(token_ids)
        safe = max(len(text) - self._holdback, 0)
        self._held = text[safe:]
        return text[:safe]
