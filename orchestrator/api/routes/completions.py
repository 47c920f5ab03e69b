"""`/v1/completions`."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from orchestrator.api.generation import places
from orchestrator.api.generation.body_types import body_of
from orchestrator.api.generation.choices import Choices
from orchestrator.api.generation.deltas import Delta
from orchestrator.api.generation.fields import (
    default_max_tokens,
    parse_rollout,
    sampling_fields,
    split_prompts,
)
from orchestrator.api.generation.logprobs import completion_logprobs, with_prompt_ids
from orchestrator.api.generation.models import served_model
from orchestrator.api.generation.options import Options
from orchestrator.api.generation.request import generate
from orchestrator.api.http.bodies import Json
from orchestrator.api.http.context import Context, Services
from orchestrator.api.http.schemas import takes
from orchestrator.protocol.rollouts import MAX_TOP_LOGPROBS, Rollout
from orchestrator.protocol.tokens import Tokens

DEFAULT_MAX_TOKENS = 16

router = APIRouter()


class _Options(Options):
    logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    """Asks for log-probabilities, with this many top ones for each token. 0 gives the drawn token's alone."""
    prompt_logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    max_tokens: int | None = None
    """The most tokens in a sample: 16 if it is left out, and all that fit if it is `null`. 0 only scores the prompt."""
    min_tokens: int = 0
    echo: bool = False
    """Puts the prompt before each sample, and with `logprobs` its scores too."""
    add_special_tokens: bool = True
    """Lets the tokenizer add its own tokens, such as the one that begins a text."""


class Completion(Choices):
    id_prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, services: Services, body: Json) -> None:
        places.check_names(body, places.COMPLETION)
        self._asked = asked = _Options.parse(body)
        served = served_model(services.client, body)
        field = "prompt" if body.get("prompt_token_ids") in (None, []) else "prompt_token_ids"
        self._prompts = split_prompts(body.get(field), field, services.settings.max_prompts)
        sampling = sampling_fields(body) | served.weights | {"logprobs": asked.logprobs}
        if asked.echo and asked.logprobs is not None:
            sampling["prompt_logprobs"] = max(asked.logprobs, asked.prompt_logprobs or 0)
        self.prompt_only = asked.max_tokens == 0 and (asked.echo or asked.prompt_logprobs is not None)
        self._offsets: dict[tuple[int, int], int] = {}

        def rollout(prompt: Any) -> Rollout:
            if isinstance(prompt, str):
                prompt = served.text.encode(prompt, add_special_tokens=asked.add_special_tokens)
            fields = sampling | {"prompt_token_ids": prompt}
            if self.prompt_only:
                fields["max_tokens"] = 1
            elif "max_tokens" not in body:
                fields["max_tokens"] = default_max_tokens(DEFAULT_MAX_TOKENS, served, prompt, asked.min_tokens)
            return parse_rollout(services.client, fields, {"prompt_token_ids": field}, served.max_model_len)

        super().__init__(asked, served, [rollout(prompt) for prompt in self._prompts])

    def content(self, delta: Delta) -> Json:
        echo = self._asked.echo and delta.first
        content = {
            "text": self._prompt_text(delta.prompt) + delta.text if echo else delta.text,
            "logprobs": None if self._asked.logprobs is None else self._logprobs(delta, echo),
        }
        return content | self.scores(delta) if delta.first and self._asked.prompt_logprobs is not None else content

    def _prompt_text(self, index: int) -> str:
        prompt = self._prompts[index]
        if isinstance(prompt, str):
            return prompt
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
@takes(body_of(places.COMPLETION, _Options))
async def completions(request: Request, services: Context) -> Response:
    """Sample from one prompt or several, as OpenAI's completions do."""
    return await generate(request, services, Completion)
