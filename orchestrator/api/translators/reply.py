"""What the two APIs' replies share: a chat's message as a list of parts, which a stream opens and closes in turn."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import orjson

from orchestrator.api.http.bodies import Json
from orchestrator.api.http.events import Event, Framing

TextField = Literal["reasoning", "content"]
_TEXT_FIELDS: tuple[TextField, ...] = ("reasoning", "content")


class Head(NamedTuple):
    """What is known before the first token."""

    id: str
    task_id: str
    model: str
    created: int
    input_tokens: int


class Ending(NamedTuple):
    choice: Json
    """The chat's choice without its message. It has `finish_reason`, and Regatta's own fields."""
    output_tokens: int
    reasoning_tokens: int
    fills_context: bool


class Reply(Framing, ABC):
    """Turns the additions to a chat's message into events. A whole reply is one addition, whose events are dropped.

    The calls come last, so that the parts are the same however the text was divided.
    """

    head: Head
    ending_of_sample: Ending | None = None
    logprobs: object = ()
    """The log-probabilities of the tokens that have come since the last text, in a stream that asks for them."""

    def __init__(self) -> None:
        self.parts: list[Any] = []
        """The parts that have been closed."""
        self._field: TextField | None = None
        self._texts: list[str] = []
        self._calls: list[Json] = []

    def add(self, addition: Json) -> Iterator[Event]:
        for field in _TEXT_FIELDS:
            if text := addition.get(field):
                yield from self._switch(field)
                self._texts.append(text)
                yield self.text_added(field, text)
        self._calls += addition.get("tool_calls", ())

    def finish(self, ending: Ending) -> Iterator[Event]:
        self.ending_of_sample = ending
        if not self._calls:  # A client that is given no text, not even an empty one, may send no message back.
            yield from self._switch("content")
        yield from self._switch(None)
        for call in self._calls:
            yield from self.called(call["id"], call["function"]["name"], call["function"]["arguments"])
        yield from self.finished(ending)

    def _switch(self, field: TextField | None) -> Iterator[Event]:
        if field == self._field:
            return
        if self._field:
            yield from self.text_closed(self._field, "".join(self._texts))
        self._field, self._texts = field, []
        if field:
            yield from self.text_opened(field)

    def frame(self, event: Event) -> Iterator[bytes]:
        yield b"event: %b\n" % event["type"].encode()
        yield from super().frame(event)

    @abstractmethod
    def started(self) -> Iterable[Event]: ...

    @abstractmethod
    def text_opened(self, field: TextField) -> Iterable[Event]: ...

    @abstractmethod
    def text_added(self, field: TextField, text: str) -> Event: ...

    @abstractmethod
    def text_closed(self, field: TextField, text: str) -> Iterable[Event]:
        """Add the text to `parts`."""

    @abstractmethod
    def called(self, call_id: str, name: str, arguments: str) -> Iterable[Event]:
        """Add the call to `parts`."""

    @abstractmethod
    def finished(self, ending: Ending) -> Iterable[Event]: ...

    @abstractmethod
    def document(self) -> Json:
        """Return the reply as it stands."""


def as_written(arguments: str) -> Any:
    """Embed a call's JSON without parsing it, which could round its numbers. An event must stay on one line."""
    return orjson.Fragment(arguments.replace("\n", " ").replace("\r", " "))
