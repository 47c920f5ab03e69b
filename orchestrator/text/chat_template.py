"""A model's own chat template. It is code from the model's author, so it runs in a sandbox."""

import json
import re
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NoReturn, Self

from jinja2 import Template, TemplateError, TemplateSyntaxError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from orchestrator.errors import InvalidRequest, StartupError
from orchestrator.text.formats import CALL_START, THINK_START, CallFormat
from orchestrator.text.messages import Message, read_messages, with_calls_in_content, without_developer

_TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
_USUAL_ROLES = {"system", "user", "assistant", "tool"}
_NAMES_DEVELOPER = re.compile(r"""["']developer["']""")

# A template's format of tool calls is learnt from how it renders this chat.
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "A number."}}}
_TOOLS = [{"type": "function", "function": {"name": "offered", "description": "A tool.", "parameters": _PARAMETERS}}]
_CALL = {"id": "123456789", "type": "function", "function": {"name": "probed_tool", "arguments": {"a": 1}}}
_CHAT: list[Message] = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "", "tool_calls": [_CALL]}]
_RENDERED_CALL: dict[CallFormat, re.Pattern[str]] = {
    "hermes": re.compile(CALL_START + r'(\s*)\{[^<]*"name":\s*"probed_tool"'),
    "llama": re.compile(r'\{"name":\s*"probed_tool",\s*"parameters":'),
}


@dataclass(frozen=True, eq=False)
class ChatTemplate:
    sources: Mapping[str, str]
    """The template named `default`, and perhaps `tool_use` for requests that bring tools."""
    special_tokens: Mapping[str, str]
    keeps_calls: bool = False
    """Whether a message's calls are written in its content, where the template would leave them out."""

    @classmethod
    def from_files(cls, files: Mapping[str, str], special_tokens: Mapping[str, str]) -> Self | None:
        sources = {name: files[file] for name, file in _TEMPLATE_FILES.items() if file in files}
        return cls(sources, special_tokens) if "default" in sources else None

    @cached_property
    def call_format(self) -> CallFormat | None:
        """How the model calls a tool, or None if the template has no calls, or has them in an unknown format."""
        if self._wants_calls_in_content:
            return "hermes"
        return next((name for name, call in _RENDERED_CALL.items() if call.search(self._probe)), None)

    @property
    def call_padding(self) -> str:
        """The white space that the template writes between a call and its markers."""
        found = _RENDERED_CALL["hermes"].search(self._probe)
        return found[1] if found else "\n"

    @property
    def has_reasoning(self) -> bool:
        return any(THINK_START[1:] in source for source in self.sources.values())

    @cached_property
    def _probe(self) -> str:
        context = {"documents": None, **self.special_tokens, "tools": _TOOLS, "add_generation_prompt": False}
        try:
            return _render(self._source(context), _CHAT, context)
        except InvalidRequest:
            return ""

    @property
    def _wants_calls_in_content(self) -> bool:
        """SmolLM3's template tells the model how to call a tool, but does not render a message's `tool_calls`."""
        return CALL_START in self._probe and '"arguments"' in self._probe and "probed_tool" not in self._probe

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
        chat = read_messages(messages)
        if self.keeps_calls and self._wants_calls_in_content:
            chat = list(map(with_calls_in_content, chat))
        if not _NAMES_DEVELOPER.search(source):
            chat = without_developer(chat)
        _check_roles(source, chat, context)
        return (_render_unfinished if continue_final_message else _render)(source, chat, context)


def _render(source: str, chat: list[Message], context: Mapping[str, Any]) -> str:
    try:
        return _compile(source).render(context, messages=chat)
    except Exception as error:  # A template that meets a message it did not expect can raise anything.
        raise InvalidRequest(f"messages: the model's chat template failed: {error}", "messages") from None


def _check_roles(source: str, chat: list[Message], context: Mapping[str, Any]) -> None:
    """Refuse a role that the template skips, such as `User`. A unique marker as its content reveals that."""
    markers = {message["role"]: uuid.uuid4().hex for message in chat if message["role"] not in _USUAL_ROLES}
    if not markers:
        return
    marked = [message | {"content": markers.get(message["role"], message["content"])} for message in chat]
    text = _render(source, marked, context)
    for role, marker in markers.items():
        if marker not in text:
            raise InvalidRequest(f"messages: the model's chat template leaves out the role {role!r}", "messages")


def _render_unfinished(source: str, chat: list[Message], context: Mapping[str, Any]) -> str:
    """Put a marker after the last message's text, and cut the rendered chat there."""
    marker = uuid.uuid4().hex
    last = chat[-1] | {"content": f"{chat[-1]['content']}{marker} "}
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


@cache
def _compile(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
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
