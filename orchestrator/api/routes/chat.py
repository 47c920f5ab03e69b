"""`/v1/chat/completions`, with the model's own template."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from fastapi import APIRouter, Request, Response

from orchestrator.api.generation import places
from orchestrator.api.generation.bodies import ChatBody
from orchestrator.api.generation.choices import Choices
from orchestrator.api.generation.deltas import Delta
from orchestrator.api.generation.fields import parse_rollout
from orchestrator.api.generation.logprobs import chat_logprobs
from orchestrator.api.generation.models import served_model
from orchestrator.api.generation.request import generate
from orchestrator.api.generation.tools import plan_reply, tool_choice
from orchestrator.api.http.bodies import Json
from orchestrator.api.http.context import Context, Services
from orchestrator.api.http.events import Event
from orchestrator.api.http.schemas import takes
from orchestrator.errors import InvalidRequest
from orchestrator.protocol.constraints import GRAMMAR_FIELDS, grammar_field
from orchestrator.text.model_text import ModelText
from orchestrator.text.replies import ReplyParser, ReplyRules

router = APIRouter()


class Chat(Choices):
    id_prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    always_parses = False
    """Whether reasoning is taken out of the content even in a request that offers no tools."""

    def __init__(self, services: Services, body: Json) -> None:
        body = places.with_metadata(body)
        self._asked = asked = places.read(ChatBody, body)
        served = served_model(services.client, asked)
        if asked.top_logprobs and not asked.logprobs:
            raise InvalidRequest("top_logprobs: needs logprobs to be true", "top_logprobs")
        fields: Json = {"logprobs": asked.top_logprobs if asked.logprobs else None}
        request_names = {}
        if asked.max_completion_tokens is not None:
            fields["max_tokens"], request_names["max_tokens"] = asked.max_completion_tokens, "max_completion_tokens"
        source = next((name for name in ("prompt_token_ids", "input_ids") if body.get(name) not in (None, [])), None)
        tools = tool_choice(body, served.text, has_ids=source is not None)
        is_agent = bool(tools.schemas) or self.always_parses
        text = served.text.for_agents if is_agent else served.text
        fields["prompt_token_ids"] = body[source] if source else self.prompt_ids(body, text)
        request_names["prompt_token_ids"] = source or "messages"
        fields |= self.rollout_fields(body)
        experts = services.settings.enable_return_routed_experts and not self.always_parses
        parse = partial(parse_rollout, services.client, served, asked, usual_experts=experts)
        rollout = parse(fields, request_names)
        wants_reasoning = is_agent or body.get("reasoning_effort") not in (None, "none")
        # SGLang's router sends `separate_reasoning: true` with every request, so only false says anything.
        usual = wants_reasoning and body.get("separate_reasoning") is not False
        parse_reasoning = usual if asked.parse_reasoning is None else asked.parse_reasoning
        self.reply, grammar = plan_reply(body, rollout, tools, served.text, parse_reasoning)
        if grammar:
            fields |= dict.fromkeys(GRAMMAR_FIELDS) | {"structured_outputs": {"grammar": grammar}}
            request_names["structured_outputs"] = "tools" if tools.schemas else grammar_field(body) or ""
            rollout = parse(fields, request_names)
        self._parsers: dict[int, ReplyParser] = {}
        super().__init__(asked, served, [rollout])
        if self.reply != ReplyRules():
            self.rules = replace(self.rules, model=served.text.for_agents)

    def prompt_ids(self, body: Json, text: ModelText) -> Sequence[int]:
        return text.read_chat(body)

    def rollout_fields(self, body: Json) -> Json:
        """The rollout's fields that win over the request's."""
        return {}

    def message(self, delta: Delta) -> Json:
        """The assistant's message for a whole sample."""
        return self.reply.message(delta.text, self._key(delta), self._stop(delta))

    def events(self, delta: Delta) -> Iterable[Event]:
        # A choice's first event has only the role, because OpenAI's package would count its tokens twice.
        if delta.first:
            yield from super().events(
                delta.without_output()._replace(finish_reason=None, stop_reason=None, experts=None)
            )
        yield from super().events(delta._replace(first=False))

    def content(self, delta: Delta) -> Json:
        message = self._addition(delta) if self.stream else self.message(delta)
        has_calls = "tool_calls" in message or (delta.sample in self._parsers and self._parsers[delta.sample].num_calls)
        if self._asked.shows_ids:  # FastDeploy's clients look for the ids here.
            message["prompt_token_ids"] = self.rollouts[0].prompt_token_ids if delta.first else None
            message["completion_token_ids"] = delta.tokens.to_json("token_ids")
        fields = {"delta" if self.stream else "message": message, "logprobs": self.logprobs(delta)}
        return fields | {"finish_reason": "tool_calls"} if has_calls and delta.finish_reason == "stop" else fields

    def logprobs(self, delta: Delta) -> Json | None:
        return {"content": chat_logprobs(delta.tokens, self.naming)} if self._asked.logprobs else None

    def _addition(self, delta: Delta) -> Json:
        """What a stream's event adds to its message."""
        if delta.first:
            self._parsers[delta.sample] = ReplyParser(self.reply, self._key(delta))
            return {"role": "assistant", "content": None if self.reply.calls else ""}
        parser = self._parsers[delta.sample]
        added = parser.finish(delta.text, self._stop(delta)) if delta.finish_reason else parser.feed(delta.text)
        return added if self.reply.calls else {"content": ""} | added

    def _key(self, delta: Delta) -> str:
        return f"{self.task_ids[0]}/{delta.sample}"

    def _stop(self, delta: Delta) -> str:
        """The stop string or the stop token that ended a sample, as text."""
        reason = delta.stop_reason
        return self.rules.model.decode([reason]) if isinstance(reason, int) else reason or ""

    def prompt_fields(self, delta: Delta) -> Json:
        rollout = self.rollouts[0]
        fields = {} if rollout.prompt_logprobs is None else self.scores(delta)
        return fields | {"prompt_token_ids": rollout.prompt_token_ids} if self._asked.return_token_ids else fields


@router.post("/v1/chat/completions")
@takes(ChatBody)
async def chat_completions(request: Request, services: Context) -> Response:
    """Sample the assistant's next message, as OpenAI's chat completions do."""
    return await generate(request, services, Chat)
