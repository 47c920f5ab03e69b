"""`/v1/responses` and `/v1/messages`, which are chat completions in other words."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import numpy as np
from fastapi import APIRouter, Request, Response
from more_itertools import consume

from orchestrator.api.generation.bodies import Weights
from orchestrator.api.generation.deltas import Delta
from orchestrator.api.generation.logprobs import chat_logprobs
from orchestrator.api.generation.models import served_model
from orchestrator.api.generation.request import generate
from orchestrator.api.http.bodies import Json, answer_in_pool
from orchestrator.api.http.context import Context, Services
from orchestrator.api.http.events import Event
from orchestrator.api.http.replies import reply
from orchestrator.api.http.schemas import takes
from orchestrator.api.routes.chat import Chat
from orchestrator.api.translators import messages_request, responses_request
from orchestrator.api.translators.messages_request import MessagesBody
from orchestrator.api.translators.reply import Ending, Head, Reply
from orchestrator.api.translators.responses_request import ResponsesBody
from orchestrator.errors import InvalidRequest
from orchestrator.protocol.tokens import Tokens
from orchestrator.text.formats import THINK_END

router = APIRouter()


class Translated(Chat):
    """A chat completion whose reply another API writes."""

    always_parses = True
    framing: Reply
    _reasons = False

    def accepted(self) -> None:
        self.framing.head = Head(self.id, self.task_ids[0], self._model, self._created, self._prompt_tokens)
        super().accepted()

    def document(self, deltas: list[Delta]) -> Json:
        consume(self.events(*deltas))
        return self.framing.document()

    def events(self, delta: Delta) -> Iterable[Event]:
        writer = self.framing
        if delta.first:
            self._deltas: list[Delta] = []
            self._unshown: list[Tokens] = []
            self._addition(delta)
            yield from writer.started()
        self._deltas.append(delta)
        addition = self._addition(delta._replace(first=False)) if self.stream else self.message(delta)
        self._reasons |= "reasoning" in addition
        if self._asked.logprobs and self.stream:
            self._unshown.append(delta.tokens)
            if addition.get("content") or delta.finish_reason:
                writer.logprobs, self._unshown = chat_logprobs(Tokens.join(self._unshown), self.naming), []
        yield from writer.add(addition)
        if delta.finish_reason:
            yield from writer.finish(self._ending(Delta.join(self._deltas)))

    def content(self, delta: Delta) -> Json:
        return {"logprobs": self.logprobs(delta)}

    def _ending(self, whole: Delta) -> Ending:
        fills_context = self._prompt_tokens + len(whole.tokens) >= self.max_model_len
        choice = self.choice(whole) | self.prompt_fields(whole)
        return Ending(choice, len(whole.tokens), self._reasoning_tokens(whole.tokens), fills_context)

    def _reasoning_tokens(self, tokens: Tokens) -> int:
        if not self._reasons:
            return 0
        ids = tokens.token_ids.astype(np.int32)
        marker = np.array(self.rules.model.encode(THINK_END, add_special_tokens=False), np.int32)
        before, found, _ = ids.tobytes().partition(marker.tobytes())
        return len(before + found) // ids.itemsize


Made = TypeVar("Made", bound=Translated)
_Count = Callable[[Services, Json], int]


class Api(NamedTuple):
    translate: Callable[[Json], tuple[Json, Reply]]
    names: Mapping[str, str]

    def reader(self, read_chat: Callable[[Services, Json], Made]) -> Callable[[Services, Json], Made]:
        """Make a function that reads this API's body of one that reads a chat's."""

        def read(services: Services, body: Json) -> Made:
            fields, writer = self.translate(body)
            with self._own_names(body):
                chat = read_chat(services, fields)
            chat.framing = writer
            return chat

        return read

    async def count_tokens(self, request: Request, services: Services, count_chat: _Count) -> int:
        def count(services: Services, body: Json) -> int:
            fields, _ = self.translate(body)
            with self._own_names(body):
                return count_chat(services, fields)

        return await answer_in_pool(request, services, count)

    @contextmanager
    def _own_names(self, body: Json) -> Iterator[None]:
        """Call a field as the request does. A place inside it is dropped, since it counts the chat's messages."""
        try:
            yield
        except InvalidRequest as error:
            if error.field is None or error.field not in self.names or error.field in body:
                raise
            name, (place, _, reason) = self.names[error.field], error.message.partition(": ")
            raise type(error)(f"{name}: {reason if place.startswith(error.field) else error}", name) from None


RESPONSES = Api(responses_request.translate, responses_request.NAMES)
MESSAGES = Api(messages_request.translate, messages_request.NAMES)


def _count_chat(services: Services, body: Json) -> int:
    return len(served_model(services.client, Weights.parse(body)).text.for_agents.for_counting.read_chat(body))


@router.post("/v1/responses")
@takes(ResponsesBody)
async def responses(request: Request, services: Context) -> Response:
    """Sample the assistant's next items, as OpenAI's Responses API does.

    A chat completion's other fields, such as `seed`, work here too.
    """
    return await generate(request, services, RESPONSES.reader(Translated))


@router.post("/v1/messages")
@takes(MessagesBody)
async def messages(request: Request, services: Context) -> Response:
    """Sample the assistant's next message, as Anthropic's Messages API does.

    A chat completion's other fields, such as `seed`, work here too.
    """
    return await generate(request, services, MESSAGES.reader(Translated))


@router.post("/v1/messages/count_tokens")
@takes(MessagesBody)
async def count_message_tokens(request: Request, services: Context) -> Response:
    """Return the `input_tokens` of a request to the Messages API."""
    return reply({"input_tokens": await MESSAGES.count_tokens(request, services, _count_chat)})
