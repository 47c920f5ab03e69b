"""Divides a sample's text into reasoning, content and tool calls. A whole reply and a stream use one parser."""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from orchestrator.text.formats import CALL_END, CALL_START, PYTHON_TAG, THINK_END, THINK_START, CallFormat, read_call
from orchestrator.text.messages import Message

Reasoning = Literal["none", "optional", "open"]
"""Whether a sample cannot reason, may begin by reasoning, or begins inside the reasoning that its prompt opened."""

_IN_CALL = re.compile(rf'\\.|["\n]|{CALL_START}|{CALL_END}')


@dataclass(frozen=True)
class ReplyRules:
    """What to look for in the samples of one request. By default all of the text is content."""

    reasoning: Reasoning = "none"
    calls: CallFormat | None = None
    names: Sequence[str] = ()
    """The tools that may be called."""
    parallel: bool = True

    def message(self, text: str, key: str, stop: str = "") -> Message:
        """Return the assistant's message for a whole sample.

        The ids of its calls follow from `key`. `stop` is the stop string or token that ended it, if one did.
        """
        message: Message = {"role": "assistant", "content": None} | ReplyParser(self, key).finish(text, stop)
        for call in message.get("tool_calls", ()):
            del call["index"]
        return message


class _Field:
    """Collects a field's text. It holds back the blanks at its end, since a marker may yet follow and remove them."""

    def __init__(self, blanks: str) -> None:
        self._blanks = blanks
        self._ready: list[str] = []
        self._held: list[str] = []

    def add(self, text: str) -> None:
        if body := text.rstrip(self._blanks):
            self.release_blanks()
            self._ready.append(body)
        if len(body) < len(text):
            self._held.append(text[len(body) :])

    def release_blanks(self) -> None:
        self._ready += self._held
        self._held = []

    def drop_blanks(self) -> None:
        self._held = []

    def take(self) -> str:
        ready, self._ready = self._ready, []
        return "".join(ready)


class ReplyParser:
    """Follows one growing sample. However its text is divided, the deltas add up to the same message.

    A call is held back until it is complete, because a malformed one has to come out as content. Each state is a method
    that reads from `_unread`, and returns the next state, or None if it needs more text.
    """

    def __init__(self, rules: ReplyRules, key: str) -> None:
        self.num_calls = 0
        self._rules, self._key = rules, key
        self._content, self._reasoning = _Field(" \t\r\n" if rules.calls else ""), _Field("\n")
        self._calls: list[Message] = []
        self._unread, self._ended, self._stop = "", False, ""
        self._held: list[str] = []
        """The text that has been read but not yet given to a field."""
        self._in_string = False
        first = {"none": self._answer, "optional": self._before_reasoning, "open": self._reasoning_start}
        self._state: _State = first[rules.reasoning]

    def feed(self, text: str) -> Message:
        """Return the fields that `text` adds to the message, as the `delta` of an OpenAI stream."""
        self._read(text)
        return self._delta()

    def finish(self, text: str, stop: str = "") -> Message:
        """Feed the last of the text. A message that has no calls always has `content`, even if that is empty."""
        self._ended, self._stop = True, stop
        self._read(text)
        if self.num_calls:
            return self._delta()
        self._content.release_blanks()
        return {"content": ""} | self._delta()

    def _read(self, text: str) -> None:
        self._unread += text
        while following := self._state():
            self._state = following

    def _delta(self) -> Message:
        reasoning, calls, self._calls = self._reasoning.take(), self._calls, []
        # vLLM's clients read `reasoning`. SGLang's, FastDeploy's and older vLLM's read `reasoning_content`.
        fields = {"content": self._content.take(), "reasoning": reasoning, "reasoning_content": reasoning}
        return {name: value for name, value in (fields | {"tool_calls": calls}).items() if value}

    def _before_reasoning(self) -> "_State | None":
        found = self._begins_with(THINK_START)
        if found is None:
            return None
        if found:
            self._held, self._unread = [], self._unread.removeprefix(THINK_START)
            return self._reasoning_start
        self._unread = self._release() + self._unread
        return self._answer

    def _reasoning_start(self) -> "_State | None":
        self._unread = self._unread.lstrip("\n")
        return self._in_reasoning if self._unread else None

    def _in_reasoning(self) -> "_State | None":
        return self._after_reasoning if self._read_until(THINK_END, self._reasoning) else None

    def _after_reasoning(self) -> "_State | None":
        self._unread = self._unread.lstrip("\n")
        return self._answer if self._unread else None

    def _answer(self) -> "_State | None":
        if self._rules.calls == "hermes":
            return self._between_calls
        found = self._begins_with("{", PYTHON_TAG) if self._rules.calls == "llama" else False
        if found is None:
            return None
        self._content.add(self._release())
        return self._in_bare_call if found else self._in_content

    def _in_content(self) -> None:
        self._content.add(self._take(len(self._unread)))

    def _in_bare_call(self) -> "_State | None":
        self._held.append(self._take(len(self._unread)))
        if not self._ended:
            return None
        text = self._release()
        rest = self._accept(text.removeprefix(PYTHON_TAG), allow_rest=True)
        self._unread = text if rest is None else rest
        return self._in_content

    def _between_calls(self) -> "_State | None":
        if self.num_calls and not self._rules.parallel:
            return self._in_content
        return self._in_tagged_call if self._read_until(CALL_START, self._content) else None

    def _in_tagged_call(self) -> "_State | None":
        """Markers inside a JSON string belong to it. A line break ends a string, as it cannot be in a valid one."""
        scanned = 0
        for match in _IN_CALL.finditer(self._unread):
            found, scanned = match[0], match.end()
            if found in ('"', "\n"):
                self._in_string = found == '"' and not self._in_string
            elif found == CALL_END and not self._in_string:
                body = self._take(scanned).removesuffix(CALL_END)
                return self._end_call(self._release() + body, CALL_END, is_closed=True)
            elif found == CALL_START and not self._in_string:
                return self._end_call(self._release() + self._take(match.start()), "", is_closed=False)
        if not self._ended:
            self._held.append(self._take(max(scanned, len(self._unread) - len(CALL_END) + 1)))
            return None
        # A request may stop at the closing marker, which is then cut from the text.
        is_closed = self._stop.strip() == CALL_END
        return self._end_call(self._release() + self._take(len(self._unread)), "", is_closed)

    def _end_call(self, body: str, ending: str, is_closed: bool) -> "_State":
        if not is_closed or self._accept(body, allow_rest=False) is None:
            self._content.add(CALL_START + body + ending)
        return self._between_calls

    def _accept(self, text: str, allow_rest: bool) -> str | None:
        """Add the call that `text` begins with and return the text after it, or None if there is no valid call."""
        if not (found := read_call(text)):
            return None
        call, rest = found
        if call.name not in self._rules.names or (rest.strip() and not allow_rest):
            return None
        call_id = "call_" + hashlib.sha256(f"{self._key}/{self.num_calls}".encode()).hexdigest()[:24]
        self._calls.append({"index": self.num_calls, "id": call_id, "type": "function", "function": call._asdict()})
        self.num_calls += 1
        self._content.drop_blanks()
        return rest

    def _begins_with(self, *markers: str) -> bool | None:
        """Hold the leading white space, and say whether a marker comes next. None means that it is too early to say."""
        self._held.append(self._take(len(self._unread) - len(self._unread.lstrip())))
        if self._unread.startswith(markers):
            return True
        return None if not self._ended and any(marker.startswith(self._unread) for marker in markers) else False

    def _read_until(self, marker: str, field: _Field) -> bool:
        """Give `field` the text before `marker`. Return whether the marker was found, and so skipped."""
        before, found, self._unread = self._unread.partition(marker)
        start = before.rfind(marker[0], -len(marker))
        if not found and not self._ended and start >= 0 and marker.startswith(before[start:]):
            before, self._unread = before[:start], before[start:]
        field.add(before)
        return bool(found)

    def _take(self, length: int) -> str:
        taken, self._unread = self._unread[:length], self._unread[length:]
        return taken

    def _release(self) -> str:
        held, self._held = self._held, []
        return "".join(held)


_State = Callable[[], "_State | None"]
