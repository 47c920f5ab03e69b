"""Divides a sample's text into reasoning, content and tool calls. A whole reply and a stream use one parser."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

from orchestrator.text.formats import (
    CALL_END,
    CALL_START,
    FUNCTION_END,
    FUNCTION_START,
    PYTHON_TAG,
    THINK_END,
    THINK_START,
    Call,
    CallFormat,
    Schema,
    read_call,
)
from orchestrator.text.messages import Message
from orchestrator.text.xml_calls import read_arguments

Reasoning = Literal["none", "optional", "open", "begun"]
"""Whether a sample cannot reason, may begin by reasoning, or goes on with reasoning that its prompt opened or began."""

_IN_CALL = re.compile(rf'\\.|["\n]|{CALL_START}|{CALL_END}|{THINK_END}')
_BEFORE_BARE_CALL = re.compile(rf"[\s;]*(?:{re.escape(PYTHON_TAG)}\s*)?(?=\{{)")
_OPENERS = {None: (), "hermes": (CALL_START,), "xml": (CALL_START, FUNCTION_START), "llama": (PYTHON_TAG,)}
_BLANKS = " \t\r\n"


@dataclass(frozen=True)
class ReplyRules:
    """What to look for in the samples of one request. By default all of the text is content."""

    reasoning: Reasoning = "none"
    calls: CallFormat | None = None
    tools: Mapping[str, Schema] = field(default_factory=dict)
    """The tools that may be called, each with the schema of its arguments."""
    parallel: bool = True
    is_enforced: bool = False
    """Whether a grammar checks the calls. It leaves the reasoning free, so nothing in there counts as one."""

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
        self._content, self._reasoning = _Field(_BLANKS if rules.calls else ""), _Field("\n")
        self._calls: list[Message] = []
        self._unread, self._ended, self._stop = "", False, ""
        self._held: list[str] = []
        """The text that has been read but not yet given to a field."""
        self._in_string = False
        self._is_reasoning = False
        """Whether the reasoning's closing tag is still to come."""
        first = {
            "none": self._answer,
            "optional": self._before_reasoning,
            "open": self._reasoning_start,
            "begun": self._in_reasoning,
        }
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
        """As in vLLM, a call ends the reasoning. A mention of its tag does not."""
        self._is_reasoning = True
        may_call = self._rules.calls in ("hermes", "xml") and not self._rules.is_enforced
        found = self._read_until([THINK_END, CALL_START] if may_call else [THINK_END], self._reasoning)
        return self._after_marker(found)

    def _after_reasoning(self) -> "_State | None":
        self._is_reasoning = False
        self._unread = self._unread.lstrip("\n")
        if not self._unread:
            return None
        return self._answer

    def _answer(self) -> "_State | None":
        found = self._begins_with("{") if self._rules.calls == "llama" else False
        if found is None:
            return None
        self._content.add(self._release())
        return self._in_bare_calls if found else self._in_content

    def _in_content(self) -> "_State | None":
        markers = list(_OPENERS[self._rules.calls]) if self._may_call else []
        return self._after_marker(self._read_until(markers + [THINK_END] * self._is_reasoning, self._content))

    def _after_marker(self, marker: str) -> "_State | None":
        if marker == THINK_END:
            return self._after_reasoning
        if not marker:
            return None
        self._held = [marker]
        return {CALL_START: self._after_tag, FUNCTION_START: self._in_function, PYTHON_TAG: self._in_bare_calls}[marker]

    def _in_bare_calls(self) -> "_State | None":
        self._held.append(self._take(len(self._unread)))
        if not self._ended:
            return None
        text, end = self._release(), 0
        while self._may_call and (gap := _BEFORE_BARE_CALL.match(text, end)):
            if not (found := read_call(text, gap.end())) or not self._accept(found[0]):
                break
            end = found[1]
        self._content.add("" if end and not text[end:].strip(";" + _BLANKS) else text[end:])
        return None

    def _after_tag(self) -> "_State | None":
        is_xml = self._rules.calls == "xml"
        found = self._begins_with(FUNCTION_START if is_xml else "{")
        if not found:
            return None if found is None else self._no_call()
        if is_xml:
            self._held.append(self._take(len(FUNCTION_START)))
        self._in_string = False
        return self._in_function if is_xml else self._in_json

    def _in_json(self) -> "_State | None":
        """Markers inside a JSON string belong to it. A line break ends a string, as it cannot be in a valid one."""
        scanned = 0
        for match in _IN_CALL.finditer(self._unread):
            found, scanned = match[0], match.end()
            if found in ('"', "\n"):
                self._in_string = found == '"' and not self._in_string
            elif found[0] == "<" and not self._in_string:
                self._held.append(self._take(match.start()))
                break
        else:
            if not self._ended:
                self._held.append(self._take(max(scanned, len(self._unread) - len(CALL_END) + 1)))
                return None
            self._held.append(self._take(len(self._unread)))
        body = "".join(self._held[1:]).strip()
        call = read_call(body)
        return self._after_call if call and call[1] == len(body) and self._accept(call[0]) else self._no_call()

    def _in_function(self) -> "_State | None":
        """As in vLLM, only the tags of a function end it, so a value may hold any other marker."""
        body = _Field("")
        found = self._read_until([FUNCTION_END, FUNCTION_START], body)
        self._held.append(body.take())
        if not found and not self._ended:
            return None
        name, is_named, text = "".join(self._held).partition(FUNCTION_START)[2].partition(">")
        before_end, has_end, rest = text.rpartition(CALL_END)
        if has_end and found != FUNCTION_END and rest.strip() in ("", CALL_START):
            text = before_end
        elif not found and self._stop.strip() not in (FUNCTION_END, CALL_END):
            return self._no_call()  # The sample was cut off, perhaps in the middle of a value.
        schema = self._rules.tools.get(name.strip())
        is_call = is_named and schema is not None and self._accept(Call(name.strip(), read_arguments(text, schema)))
        if not is_call or found == FUNCTION_START:
            self._unread = found + self._unread
        return self._after_call if is_call else self._no_call()

    def _after_call(self) -> "_State | None":
        """As in vLLM, the closing tag may be missing."""
        found = self._begins_with(CALL_END)
        if found is None:
            return None
        blanks = self._release()
        self._unread = self._unread.removeprefix(CALL_END) if found else blanks + self._unread
        return self._in_content

    def _no_call(self) -> "_State":
        """Give what was held to the field that it interrupted."""
        if self._is_reasoning and not self.num_calls:
            self._reasoning.add(self._held.pop(0))
            self._unread = self._release() + self._unread
            return self._in_reasoning
        self._content.add(self._release())
        return self._in_content

    @property
    def _may_call(self) -> bool:
        return self._rules.parallel or not self.num_calls

    def _accept(self, call: Call) -> bool:
        if call.name not in self._rules.tools:
            return False
        call_id = "call_" + hashlib.sha256(f"{self._key}/{self.num_calls}".encode()).hexdigest()[:24]
        self._calls.append({"index": self.num_calls, "id": call_id, "type": "function", "function": call._asdict()})
        self.num_calls += 1
        self._held = []
        self._content.drop_blanks()
        return True

    def _begins_with(self, *markers: str) -> bool | None:
        """Hold the leading white space, and say whether a marker comes next. None means that it is too early to say."""
        self._held.append(self._take(len(self._unread) - len(self._unread.lstrip())))
        if self._unread.startswith(markers):
            return True
        return None if not self._ended and any(marker.startswith(self._unread) for marker in markers) else False

    def _read_until(self, markers: Sequence[str], into: _Field) -> str:
        """Add the text before the first marker to a field. Skip and return that marker, if one is there."""
        found = _any_of(*markers).search(self._unread) if markers and "<" in self._unread else None
        end = found.start() if found else len(self._unread)
        start = self._unread.rfind("<", -len(PYTHON_TAG))  # Every marker begins so, and none is longer.
        if not (found or self._ended) and start >= 0 and any(one.startswith(self._unread[start:]) for one in markers):
            end = start
        into.add(self._take(end))
        return self._take(len(found[0])) if found else ""

    def _take(self, length: int) -> str:
        taken, self._unread = self._unread[:length], self._unread[length:]
        return taken

    def _release(self) -> str:
        held, self._held = self._held, []
        return "".join(held)


@cache
def _any_of(*markers: str) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))


_State = Callable[[], "_State | None"]
