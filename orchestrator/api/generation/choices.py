"""The reply of `choices` and `usage` that completions, chat and vLLM's token route share."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterable

from orchestrator.api.generation.bodies import Options
from orchestrator.api.generation.deltas import Delta, TextRules
from orchestrator.api.generation.experts import as_npy
from orchestrator.api.generation.logprobs import prompt_logprobs, token_names
from orchestrator.api.generation.models import ServedModel
from orchestrator.api.generation.request import Generation
from orchestrator.api.http.bodies import Json
from orchestrator.api.http.events import Event
from orchestrator.protocol.rollouts import Rollout


class Choices(Generation):
    id_prefix: str
    kind: str
    chunk_kind: str

    def __init__(self, options: Options, served: ServedModel, rollouts: list[Rollout]) -> None:
        # The reply's id is also the name by which to abort it.
        self.id = options.request_id or f"{self.id_prefix}-{uuid.uuid4().hex}"
        rules = TextRules(
            served.text, rollouts[0].stop, options.include_stop_str_in_output, options.skip_special_tokens
        )
        super().__init__(rollouts, [self.id] * len(rollouts), rules, stream=options.stream)
        self.naming = token_names(served.text, options.return_tokens_as_token_ids)
        self._options = options
        self._model, self._created, self.max_model_len = served.name, int(time.time()), served.max_model_len
        self._prompt_tokens = sum(len(rollout.prompt_token_ids) for rollout in rollouts)
        self._completion_tokens = 0

    @abstractmethod
    def content(self, delta: Delta) -> Json:
        """The fields of a choice that differ between routes."""

    def head(self) -> Json:
        """The fields that start the reply, or each event of a stream."""
        return {"id": self.id, "created": self._created, "model": self._model}

    def choice(self, delta: Delta) -> Json:
        rollout = self.rollouts[delta.prompt]
        content = self.content(delta)
        choice = {
            "index": delta.prompt * rollout.n + delta.sample,
            **content,
            "finish_reason": content.get("finish_reason", delta.finish_reason),
            "stop_reason": delta.stop_reason,
            "task_id": self.task_ids[delta.prompt],
        }
        if rollout.return_sampling_mask:
            choice["sampling_mask"] = delta.tokens.to_json("sampling_mask")
        if rollout.return_routed_experts:
            choice["routed_experts"] = as_npy(delta.experts)
        if self._options.shows_ids:
            choice["prompt_token_ids"] = rollout.prompt_token_ids if delta.first else None
            choice["token_ids"] = choice["completion_token_ids"] = delta.tokens.to_json("token_ids")
            choice["weight_versions"] = delta.weight_versions
        return choice

    def scores(self, delta: Delta) -> Json:
        """The prompt's log-probabilities, and the version that gave them."""
        scores = delta.prompt_scores
        fields = {
            "prompt_logprobs": prompt_logprobs(self.rollouts[delta.prompt].prompt_token_ids, scores, self.naming),
            "prompt_weight_version": scores.version if scores else None,
        }
        return fields | {"prompt_weight_run": scores.run} if scores and scores.run else fields

    def prompt_fields(self, delta: Delta) -> Json:
        """The top-level fields about the prompt, for routes that take only one."""
        return {}

    def document(self, deltas: list[Delta]) -> Json:
        self._completion_tokens = sum(len(delta.tokens) for delta in deltas)
        choices = self.by_delta(deltas, self.choice)
        document = self.head() | {"object": self.kind, "choices": choices, "usage": self._usage()}
        return document | self.prompt_fields(deltas[0])

    def events(self, delta: Delta) -> Iterable[Event]:
        self._completion_tokens += len(delta.tokens)
        event = self.head() | {"object": self.chunk_kind, "choices": [self.choice(delta)]}
        if self._options.stream_options.include_usage:
            event["usage"] = self._usage() if self._options.stream_options.continuous_usage_stats else None
        yield event | self.prompt_fields(delta) if delta.first else event

    def last_events(self) -> Iterable[Json]:
        if self._options.stream_options.include_usage:
            yield self.head() | {"object": self.chunk_kind, "choices": [], "usage": self._usage()}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
        }
