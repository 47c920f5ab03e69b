"""`/v1/completions`."""

from typing import Any

from fastapi import APIRouter, Request, Response

from orchestrator.api.generation import places
from orchestrator.api.generation.bodies import CompletionBody
from orchestrator.api.generation.choices import Choices
from orchestrator.api.generation.deltas import Delta
from orchestrator.api.generation.fields import parse_rollout, split_prompts
from orchestrator.api.generation.logprobs import completion_logprobs, with_prompt_ids
from orchestrator.api.generation.models import served_model
from orchestrator.api.generation.request import generate
from orchestrator.api.http.bodies import Json
from orchestrator.api.http.context import Context, Services
from orchestrator.api.http.schemas import takes
from orchestrator.protocol.rollouts import Rollout
from orchestrator.protocol.tokens import Tokens

DEFAULT_MAX_TOKENS = 16

router = APIRouter()


class Completion(Choices):
    id_prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, services: Services, body: Json) -> None:
        self._asked = asked = places.read(CompletionBody, body)
        served = served_model(services.client, asked)
        field = "prompt" if body.get("prompt_token_ids") in (None, []) else "prompt_token_ids"
        prompts = split_prompts(body.get(field), field, services.settings.max_prompts)
        self._echoed = [prompt if asked.echo and isinstance(prompt, str) else None for prompt in prompts]
        own = {"logprobs": asked.logprobs}
        if asked.echo and asked.logprobs is not None:
            own["prompt_logprobs"] = max(asked.logprobs, asked.prompt_logprobs or 0)
        self.prompt_only = asked.max_tokens == 0 and (asked.echo or asked.prompt_logprobs is not None)
        if self.prompt_only:
            own["max_tokens"] = 1
        usual = None if "max_tokens" in body else DEFAULT_MAX_TOKENS
        experts = services.settings.enable_return_routed_experts
        self._offsets: dict[tuple[int, int], int] = {}

        def rollout(prompt: Any) -> Rollout:
            if isinstance(prompt, str):
                prompt = served.text.encode(prompt, add_special_tokens=asked.add_special_tokens)
            fields, request_names = own | {"prompt_token_ids": prompt}, {"prompt_token_ids": field}
            return parse_rollout(
                services.client, served, asked, fields, request_names, usual_tokens=usual, usual_experts=experts
            )

        super().__init__(asked, served, [rollout(prompt) for prompt in prompts])

    def content(self, delta: Delta) -> Json:
        echo = self._asked.echo and delta.first
        content = {
            "text": self._prompt_text(delta.prompt) + delta.text if echo else delta.text,
            "logprobs": None if self._asked.logprobs is None else self._logprobs(delta, echo),
        }
        return content | self.scores(delta) if delta.first and self._asked.prompt_logprobs is not None else content

    def _prompt_text(self, index: int) -> str:
        if text := self._echoed[index]:
            return text
        return self.rules.model.decode(self.rollouts[index].prompt_token_ids, skip_special_tokens=False)

    def _logprobs(self, delta: Delta, echo: bool) -> Json:
        tokens = delta.tokens
        if echo:
            prompt, scores = self.rollouts[delta.prompt].prompt_token_ids, delta.prompt_scores
            # A rollout that is aborted before its first token has no scores.
            echoed = with_prompt_ids(scores, prompt) if scores else Tokens.unscored(prompt)
            tokens = Tokens.join([echoed.with_width(self._asked.logprobs or 0), tokens])
        key = delta.prompt, delta.sample
        shown, self._offsets[key] = completion_logprobs(tokens, self.naming, self._offsets.get(key, 0))
        return shown


@router.post("/v1/completions")
@takes(CompletionBody)
async def completions(request: Request, services: Context) -> Response:
    """Sample from one prompt or several, as OpenAI's completions do."""
    return await generate(request, services, Completion)
