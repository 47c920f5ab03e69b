"""A model's own chat template. It is code from the model's author, so it runs in a sandbox."""

import json
import re
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property
from itertools import takewhile
from pathlib import Path
from types import BuiltinMethodType
from typing import Any, Literal, NoReturn, Self, get_args

from jinja2 import Template, TemplateError, TemplateSyntaxError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from orchestrator.errors import InvalidRequest, StartupError
from orchestrator.text.delivery import Chat, deliverable
from orchestrator.text.formats import (
    CALL_START,
    FUNCTION_START,
    THINK_END,
    THINK_START,
    CallFormat,
    json_text,
    split_reasoning,
)
from orchestrator.text.messages import (
    REASONING_NAMES,
    Message,
    read_messages,
    with_reasoning_apart,
    with_reasoning_in_content,
    without_developer,
)

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_EFFORTS: tuple[Effort, ...] = get_args(Effort)
MAX_TOOLS = 2048
"""Some templates take time in proportion to the square of the number of tools."""

_TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
_NAMES_DEVELOPER = re.compile(r"""["']developer["']""")
_DICT_ATTRIBUTES = frozenset(dir(dict))
_PLAIN_ATTRIBUTES: dict[type, set[str]] = {
    str: {"startswith", "endswith", "strip", "lstrip", "rstrip", "split"},
    dict: {"get", "items"},
    LoopContext: {"index", "index0", "first", "last", "previtem", "nextitem"},
}

# A template's format of tool calls is learnt from how it renders this chat.
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "A number."}}}
_TOOLS = [{"type": "function", "function": {"name": "offered", "description": "A tool.", "parameters": _PARAMETERS}}]
_CALL = {"id": "123456789", "type": "function", "function": {"name": "probed_tool", "arguments": {"a": 1}}}
_ASK: Message = {"role": "user", "content": "Hi"}
_CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RENDERED_CALL: dict[CallFormat, re.Pattern[str]] = {
    "hermes": re.compile(CALL_START + r'(\s*)\{[^<]*"name":\s*"probed_tool"'),
    "llama": re.compile(r'\{"name":\s*"probed_tool",\s*"parameters":'),
    "xml": re.compile(rf"{CALL_START}\s*{FUNCTION_START}probed_tool>\s*<parameter=a>"),
}


@dataclass(frozen=True, eq=False)
class ChatTemplate:
    sources: Mapping[str, str]
    """The template named `default`, and perhaps `tool_use` for requests that bring tools."""
    special_tokens: Mapping[str, str]

    @classmethod
    def from_files(cls, files: Mapping[str, str], special_tokens: Mapping[str, str]) -> Self | None:
        sources = {name: files[file] for name, file in _TEMPLATE_FILES.items() if file in files}
        return cls(sources, special_tokens) if "default" in sources else None

    @cached_property
    def call_format(self) -> CallFormat | None:
        """How the model calls a tool, or None if the template has no calls, or has them in an unknown format."""
        probe = self._probe(_ASK, _CALLING)
        # SmolLM3's template tells the model how to call a tool, but does not render a message's `tool_calls`.
        if CALL_START in probe and '"arguments"' in probe and "probed_tool" not in probe:
            return "hermes"
        return next((name for name, call in _RENDERED_CALL.items() if call.search(probe)), None)

    @cached_property
    def call_padding(self) -> str:
        """The white space that the template writes between a call and its markers."""
        found = _RENDERED_CALL["hermes"].search(self._probe(_ASK, _CALLING))
        return found[1] if found else "\n"

    @cached_property
    def has_reasoning(self) -> bool:
        return any(THINK_START[1:] in source for source in self.sources.values())

    @cached_property
    def reply_header(self) -> str:
        """The text that opens the assistant's turn, without any reasoning."""
        before, prompt = self._probe(_ASK), self._probe(_ASK, add_generation_prompt=True)
        shared = sum(1 for _ in takewhile(bool, map(str.__eq__, before, prompt)))
        return prompt[shared:].partition(THINK_START)[0].strip()

    @cached_property
    def _opens_reasoning(self) -> bool:
        return self._probe(_ASK, add_generation_prompt=True).rstrip().endswith(THINK_START)

    @cached_property
    def _reads_reasoning(self) -> bool:
        """Whether the template takes reasoning from a field. SmolLM3's expects it in the content."""
        return "probed_thought" in self._probe(_ASK, _CALLING | dict.fromkeys(REASONING_NAMES, "probed_thought"))

    @cached_property
    def _efforts(self) -> list[Effort]:
        return [
            one
            for one in _EFFORTS
            if self._probe(_ASK, add_generation_prompt=True, reasoning_effort=one, enable_thinking=one != "none")
        ]

    def nearest_effort(self, asked: Effort) -> Effort:
        """Harnesses send an effort by default, and some templates fail at any but their own few. A tie goes up."""
        place = _EFFORTS.index(asked)
        return min(reversed(self._efforts), key=lambda one: abs(_EFFORTS.index(one) - place), default=asked)

    def _probe(self, *messages: Message, **variables: Any) -> str:
        context = {"documents": None, **self.special_tokens, "tools": _TOOLS, "add_generation_prompt": False}
        try:
            return _render(self._source(context), list(messages), context | variables)
        except InvalidRequest:
            return ""

    def _source(self, context: Mapping[str, Any]) -> str:
        return self.sources["tool_use" if context["tools"] is not None and "tool_use" in self.sources else "default"]

    def render(
        self,
        /,
        messages: Sequence[Mapping[str, Any]],
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> str:
        """The text has its special tokens already, so encode it with `add_special_tokens=False`.

        By default it ends by opening the assistant's turn. With `continue_final_message` it ends inside the last turn.
        """
        if add_generation_prompt is None:
            add_generation_prompt = not continue_final_message
        if add_generation_prompt and continue_final_message:
            raise InvalidRequest(
                "continue_final_message: add_generation_prompt must then be false", "continue_final_message"
            )
        context = {"tools": None, "documents": None, **self.special_tokens, **variables}
        context["add_generation_prompt"] = add_generation_prompt
        source = self._source(context)
        if not all(isinstance(context[name], list | tuple | None) for name in ("tools", "documents")):
            raise InvalidRequest("chat_template_kwargs: tools and documents must be lists", "chat_template_kwargs")
        if len(context["tools"] or ()) > MAX_TOOLS:
            raise InvalidRequest(f"tools: a prompt may list at most {MAX_TOOLS}", "tools")
        read = read_messages(messages)
        if not _NAMES_DEVELOPER.search(source):
            read = without_developer(read)
        if self.has_reasoning and self._reads_reasoning:
            read = [with_reasoning_apart(message, self._opens_reasoning) for message in read]
        elif self.has_reasoning:
            read = list(map(with_reasoning_in_content, read))
        thought = _unfinished_reasoning(read[-1]) if continue_final_message and len(read) > 1 else None
        if thought is not None:  # A template would close the reasoning, or write an empty one before it.
            read, continue_final_message, context["add_generation_prompt"] = read[:-1], False, True

        def write(chat: Chat) -> str:
            filled = context | {"tools": chat.tools, "documents": chat.documents}
            return (_render_unfinished if chat.is_continued else _render)(source, chat.messages, filled)

        chat = Chat(read, context["tools"], context["documents"], self.call_format, continue_final_message)
        text = write(deliverable(chat, write))
        if thought is not None and text.rstrip().endswith(THINK_START):
            return text + thought.lstrip().removeprefix(THINK_START).removeprefix(text.rpartition(THINK_START)[2])
        return text + (thought or "")


def _unfinished_reasoning(message: Message) -> str | None:
    content = message["content"]
    if message["role"] != "assistant" or "tool_calls" in message or message.get("reasoning"):
        return None
    return content if split_reasoning(content) and THINK_END not in content else None


def _render(source: str, chat: list[Message], context: Mapping[str, Any]) -> str:
    try:
        return _compile(source).render(context, messages=chat)
    except Exception as error:  # A template that meets a message it did not expect can raise anything.
        raise InvalidRequest(f"messages: the model's chat template failed: {error}", "messages") from None


def _render_unfinished(source: str, chat: list[Message], context: Mapping[str, Any]) -> str:
    """Put a marker after the last message's text, and cut the rendered chat there."""
    marker = uuid.uuid4().hex
    content = chat[-1]["content"]
    last = chat[-1] | {"content": f"{content if isinstance(content, str) else json_text(content)}{marker} "}
    text, found, rest = _render(source, [*chat[:-1], last], context).rpartition(marker)
    if not found:
        raise InvalidRequest(
            "continue_final_message: the model's chat template leaves the last message out", "continue_final_message"
        )
    # If the space after the marker is gone, the template trims messages, and would have trimmed this one.
    return text if rest.startswith(" ") else text.rstrip()


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for loss masks. It adds nothing to the output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's checks take most of a long chat's time. What templates do for every message is safe without them."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _PLAIN_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        if kind is Namespace and not attribute.startswith("_"):
            with suppress(AttributeError):
                return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) is BuiltinMethodType and function.__name__ in _PLAIN_ATTRIBUTES.get(
            type(function.__self__), ()
        ):
            return function(
                *args, **{name: value for name, value in kwargs.items() if name not in ("_loop_vars", "_block_vars")}
            )
        return super().call(context, function, *args, **kwargs)


@cache
def _compile(source: str) -> Template:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _reject
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment.from_string(source)


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    layout = {name: options[name] for name in ("separators", "sort_keys") if name in options}
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


def _reject(message: str) -> NoReturn:
    raise TemplateError(message)


def read_template(path: Path) -> str:
    """Read and check the file of --chat-template: Jinja, or JSON that holds it as `chat_template`."""
    try:
        content = path.read_bytes()
        source = content.decode(json.detect_encoding(content))
        with suppress(ValueError, AttributeError):
            source = _default_template(json.loads(source).get("chat_template"))
        if "messages" not in meta.find_undeclared_variables(_compile(source).environment.parse(source)):
            raise ValueError("it is not a template that reads `messages`")
    except OSError as error:
        raise StartupError(f"--chat-template {path} cannot be read: {error.strerror}") from None
    except TemplateSyntaxError as error:
        raise StartupError(f"--chat-template {path}, line {error.lineno}: {error.message}") from None
    except ValueError as error:
        raise StartupError(f"--chat-template {path}: {error}") from None
    return source


def with_template(files: Mapping[str, str], source: str) -> dict[str, str]:
    """Return a model's files with `source` as their only template."""
    others = {name: text for name, text in files.items() if name not in _TEMPLATE_FILES.values()}
    return others | {_TEMPLATE_FILES["default"]: source}


def _default_template(given: object) -> str:
    """A tokenizer_config.json holds one template, or a list of named ones."""
    if isinstance(given, list):
        given = next((entry.get("template") for entry in given if entry.get("name") == "default"), None)
    return given if isinstance(given, str) else ""
