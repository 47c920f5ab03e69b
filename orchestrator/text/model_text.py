"""Turns a trainer's text and chats into the served model's token ids. HTTP, the client and files all come here."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, Field

from orchestrator.checkpoints.hub import read_base
from orchestrator.errors import InvalidRequest
from orchestrator.protocol.spelling import Place
from orchestrator.protocol.validation import Checked
from orchestrator.text.chat_template import ChatTemplate, Effort
from orchestrator.text.formats import MARKERS, THINK_END, THINK_START, CallFormat
from orchestrator.text.messages import read_tool
from orchestrator.text.replies import Reasoning
from orchestrator.text.tokenizer import MAX_COUNTED, Tokenizer

_PROMPT_END = 64
"""This many tokens at the end of a prompt usually hold all that it has of the assistant's turn."""
_VARIABLES = Place(["enable_thinking", "add_generation_prompt", "continue_final_message"])
"""A template may have variables of any other name."""


class ChatOptions(Checked):
    """The fields beside `messages` that shape a chat's prompt."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    tools: list[dict[str, Any]] | None = None
    """The functions that the model may call, in OpenAI's form."""
    documents: list[Any] | None = None
    """Documents for a chat template that quotes them."""
    add_generation_prompt: bool | None = None
    """Ends the prompt by opening the assistant's turn. It is on unless `continue_final_message` is."""
    continue_final_message: bool = False
    """Ends the prompt inside the last message, so that the model continues it."""
    add_special_tokens: bool = False
    """Lets the tokenizer add its start token, besides any that the template wrote."""
    enable_thinking: bool | None = Field(default=None, exclude=True)
    """Switches reasoning on or off, in a template that has this variable."""
    reasoning_effort: Effort | None = Field(default=None, exclude=True)
    """The template gets the nearest effort that it knows. `none` switches `enable_thinking` off, and any other on."""
    chat_template_kwargs: dict[str, Any] = Field(default={})
    """Further variables for the chat template."""


class ModelText:
    def __init__(self, base: Path, max_model_len: Callable[[], int | None] = lambda: None) -> None:
        """`max_model_len` is asked each time, because it changes with the workers."""
        self._limit = max_model_len
        files = read_base(base)
        self.tokenizer = Tokenizer.from_files(files)
        self.template = ChatTemplate.from_files(files, self.tokenizer.named_tokens if self.tokenizer else {})

    def encode(self, text: str, *, add_special_tokens: bool = True, field: str = "prompt") -> list[int]:
        """An error names the request's `field` that the text came from."""
        if self.tokenizer is None:
            raise InvalidRequest("prompt: the model has no tokenizer.json; send token ids", "prompt")
        try:
            return self.tokenizer.encode(text, add_special_tokens, self._limit())
        except InvalidRequest as error:
            if error.field is None:
                raise
            raise type(error)(field + error.message.removeprefix(error.field), field) from None

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], /, **keywords: Any) -> list[int]:
        """A keyword is one of `ChatOptions`, or else a variable for the template."""
        variables = {name: value for name, value in keywords.items() if name not in ChatOptions.model_fields}
        options = read_options(keywords)
        text = self._render(messages, options, variables)
        return self.encode(text, add_special_tokens=options.add_special_tokens, field="messages")

    def read_chat(self, fields: Mapping[str, Any]) -> list[int]:
        """Encode the chat in a request's body or a file's row. Only `messages` and `ChatOptions` are looked at."""
        options = {name: fields[name] for name in ChatOptions.model_fields if name in fields}
        return self.encode_chat(fields.get("messages", []), **options)

    def render_chat(self, fields: Mapping[str, Any]) -> str:
        """Return the text that `read_chat` encodes."""
        return self._render(fields.get("messages", []), read_options(fields), {})

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True, prompt: Sequence[int] = ()) -> str:
        """Return the text that the ids add to the text of `prompt`. It is empty for a model without a tokenizer."""
        return self.tokenizer.decode(token_ids, skip_special_tokens, prompt) if self.tokenizer else ""

    @property
    def call_format(self) -> CallFormat | None:
        return self.template.call_format if self.template and self.tokenizer else None

    @property
    def call_padding(self) -> str:
        return self.template.call_padding if self.template else ""

    @cached_property
    def for_agents(self) -> Self:
        """A copy whose decoding keeps the tags of calls and reasoning."""
        shown = copy.copy(self)
        shown.tokenizer = self.tokenizer and self.tokenizer.showing(MARKERS)
        vars(shown).pop("for_counting", None)
        return shown

    @cached_property
    def for_counting(self) -> Self:
        """A copy that also encodes texts beyond the context, since a caller counts tokens in order to shorten one."""
        wider = copy.copy(self)
        vars(wider).pop("for_agents", None)
        wider._limit = lambda: max(self._limit() or 0, MAX_COUNTED)
        return wider

    def reasoning_after(self, prompt: Sequence[int]) -> Reasoning:
        """Whether a sample of this prompt reasons. The prompt may end anywhere in the assistant's turn."""
        if self.template is None or not self.template.has_reasoning:
            return "none"
        header, size = self.template.reply_header, _PROMPT_END
        end = self.decode(prompt[-size:], skip_special_tokens=False)
        while header not in end and size < len(prompt):
            size *= 8
            end = self.decode(prompt[-size:], skip_special_tokens=False)
        if end.rstrip().endswith((THINK_START, THINK_END)):
            return "open" if end.rstrip().endswith(THINK_START) else "none"
        begun = end.rpartition(header)[2].strip() if header and header in end else ""
        if not begun:
            return "optional"
        return "begun" if begun.rfind(THINK_START) > begun.rfind(THINK_END) else "none"

    def _render(self, messages: Any, options: ChatOptions, variables: dict[str, Any]) -> str:
        if self.template is None:
            raise InvalidRequest("messages: the model has no chat template; send a prompt", "messages")
        variables = variables | options.chat_template_kwargs
        if options.reasoning_effort is not None:
            variables["reasoning_effort"] = self.template.nearest_effort(options.reasoning_effort)
        _VARIABLES.check(variables)
        if reserved := variables.keys() & {"messages", "self", "chat_template"}:
            raise InvalidRequest(f"chat_template_kwargs: {min(reserved)} cannot be set here", "chat_template_kwargs")
        standard: dict[str, Any] = {
            "tools": options.tools or None,
            "documents": options.documents,
            "add_generation_prompt": options.add_generation_prompt,
            "continue_final_message": options.continue_final_message,
        }
        return self.template.render(messages, **standard | variables)


def read_options(fields: Mapping[str, Any]) -> ChatOptions:
    options = ChatOptions.check({name: value for name, value in fields.items() if value is not None})
    if options.tools:
        options.tools = [read_tool(tool, f"tools[{index}]") for index, tool in enumerate(options.tools)]
    if options.enable_thinking is not None:
        options.chat_template_kwargs.setdefault("enable_thinking", options.enable_thinking)
    if options.reasoning_effort is not None:
        options.chat_template_kwargs["reasoning_effort"] = options.reasoning_effort
        options.chat_template_kwargs.setdefault("enable_thinking", options.reasoning_effort != "none")
    return options
