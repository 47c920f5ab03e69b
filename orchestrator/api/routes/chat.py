"""`/v1/chat/completions`, with the model's own template."""

from collections.abc import Iterable
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from orchestrator.api.generation.choices import Choices, Options
from orchestrator.api.generation.deltas import Delta
from orchestrator.api.generation.fields import SAMPLING, parse_rollout, sampling_fields
from orchestrator.api.generation.logprobs import chat_logprobs
from orchestrator.api.generation.models import served_model
from orchestrator.api.generation.request import generate
from orchestrator.api.http.bodies import Fields, Json
from orchestrator.api.http.context import Context, Services
from orchestrator.errors import InvalidRequest
from orchestrator.protocol.foreign_fields import UNSUPPORTED, refuse_unsupported
from orchestrator.protocol.rollouts import MAX_TOP_LOGPROBS
from orchestrator.text.model_text import ModelText

_IN_METADATA = SAMPLING | UNSUPPORTED.keys() | {"chat_template_kwargs", "prompt_token_ids", "return_token_ids"}
_IN_METADATA |= {"completion_token_ids", "generated_token_ids"}

router = APIRouter()


class _Metadata(Fields):
    metadata: Json = Field(default_factory=dict)


class _Options(Options):
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: list[Json] | None = None
    tool_choice: Any = None


def _prompt(asked: _Options, body: Json, text: ModelText) -> list[int]:
    if asked.tool_choice != "none" and (asked.tools or asked.tool_choice not in (None, "auto")):
        raise InvalidRequest(
            'tool_choice: tool calls are not parsed; send tools with "none" and read the calls from the text',
            "tool_choice",
        )
    return text.read_chat(body)


def _with_metadata(body: Json) -> Json:
    """FastDeploy also reads request fields from `metadata`, and the body's own win. Other keys are only labels."""
    metadata = _Metadata.parse(body).metadata
    fields = {name: value for name, value in metadata.items() if name in _IN_METADATA}
    fields |= {name: value for name, value in body.items() if value is not None}
    variables = fields.get("chat_template_kwargs") or {}
    if metadata.get("enable_thinking") is not None and isinstance(variables, dict):
        fields["chat_template_kwargs"] = {"enable_thinking": metadata["enable_thinking"]} | variables
    return fields


class Chat(Choices):
    id_prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, services: Services, body: Json) -> None:
        body = _with_metadata(body)
        self._asked = asked = _Options.parse(body)
        served = served_model(services.client, body)
        refuse_unsupported(body, {"echo": (False,)})
        if asked.top_logprobs and not asked.logprobs:
            raise InvalidRequest("top_logprobs: needs logprobs to be true", "top_logprobs")
        fields = sampling_fields(body, ["max_completion_tokens"]) | served.weights
        fields["logprobs"] = asked.top_logprobs if asked.logprobs else None
        request_names = {}
        if body.get("max_completion_tokens") is not None:
            fields["max_tokens"], request_names["max_tokens"] = body["max_completion_tokens"], "max_completion_tokens"
        source = next((name for name in ("prompt_token_ids", "input_ids") if body.get(name) not in (None, [])), None)
        fields["prompt_token_ids"] = body[source] if source else _prompt(asked, body, served.text)
        request_names["prompt_token_ids"] = source or "messages"
        super().__init__(asked, served, [parse_rollout(services.client, fields, request_names, served.max_model_len)])

    def events(self, delta: Delta) -> Iterable[Json]:
        # A choice's first event has only the role, because OpenAI's package would count its tokens twice.
        if delta.first:
            yield from super().events(delta.without_output()._replace(finish_reason=None, stop_reason=None))
        yield from super().events(delta._replace(first=False))

    def content(self, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": delta.text} if delta.first else {"content": delta.text}
        if self._asked.shows_ids:  # FastDeploy's clients look for the ids here.
            message["prompt_token_ids"] = self.rollouts[0].prompt_token_ids if delta.first else None
            message["completion_token_ids"] = delta.tokens.ids_json()
        logprobs = None
        if self._asked.logprobs:
            logprobs = {"content": chat_logprobs(delta.tokens, self.naming)}
        return {"delta" if self.stream else "message": message, "logprobs": logprobs}

    def prompt_fields(self, delta: Delta) -> Json:
        rollout = self.rollouts[0]
        fields = {} if rollout.prompt_logprobs is None else self.scores(delta)
        return fields | {"prompt_token_ids": rollout.prompt_token_ids} if self._asked.return_token_ids else fields


@router.post("/v1/chat/completions")
async def chat_completions(request: Request, services: Context) -> Response:
    return await generate(request, services, Chat)
