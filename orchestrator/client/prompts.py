"""Converts a trainer's prompts and sampling fields into the arguments of `regatta.generate`."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel, TypeAdapter, ValidationError

from orchestrator.client.chats import SHAREGPT, as_prompt, warn_once
from orchestrator.errors import InvalidRequest
from orchestrator.protocol.constraints import CONSTRAINT_FIELDS, GRAMMAR_FIELDS, grammar_field
from orchestrator.protocol.foreign_fields import OTHER_SPELLINGS, UNSUPPORTED, refuse_unsupported
from orchestrator.protocol.rollouts import Labels, Routing, Sampling, Tags, WeightsChoice, fields_of
from orchestrator.protocol.spelling import WRAPPERS, Place
from orchestrator.text.model_text import ChatOptions, ModelText

Ids = Sequence[int] | np.ndarray
Prompt = str | Ids | Sequence[Mapping[str, Any]]
"""Text, token ids or chat messages."""

PROMPT_FIELDS = ("prompt", "messages", "prompt_token_ids")
_WEIGHTS = fields_of(WeightsChoice)
"""Data sets have columns with these names too, so only the call itself chooses its weights."""
_SAMPLING = frozenset({*fields_of(Sampling, Routing, Labels), *CONSTRAINT_FIELDS}) - _WEIGHTS
ROW_FIELDS = frozenset({*PROMPT_FIELDS, *_SAMPLING, *ChatOptions.model_fields})
"""The fields of a row that have a meaning here. The others, such as an answer, belong to the trainer."""

# These are refused instead of being left to the trainer, or a user would think that they worked.
_UNSUPPORTED = {**UNSUPPORTED, **OTHER_SPELLINGS, "best_of": (1,), "tool_choice": ("none", "auto")}
_ROW = Place(
    # A row whose prompt is misspelt has none, and a misspelt session changes no token.
    {*ROW_FIELDS, *OTHER_SPELLINGS} - {*PROMPT_FIELDS, "session_id"},
    dict.fromkeys(_WEIGHTS, "the call chooses the weights, and not a row; rename the field if it is your own")
    | dict.fromkeys(WRAPPERS, "its fields belong in the row itself")
    | dict.fromkeys(("continues", "include_stop_str_in_output", "top_logprobs"), "not read from a row"),
    foreign={*ROW_FIELDS, *_UNSUPPORTED},
)
_LARGEST_EXACT_FLOAT = 2**53
_TAGS: TypeAdapter[dict[str, str]] = TypeAdapter(Tags)


class _RowSampling(Routing, Sampling):
    """The fields that a row may set, apart from its prompt and its tags."""


def plain(value: Any) -> Any:
    """Convert NumPy, PyTorch and Paddle values, and the `openai` package's messages, to what JSON can carry."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()  # pandas keeps a chat as an array of dicts, which may hold further arrays.
    elif hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, BaseModel):
        value = value.model_dump()
    if isinstance(value, Mapping):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [item if type(item) is int else plain(item) for item in value]
    return value


def is_gap(value: object) -> bool:
    """Whether a row leaves this field out. pandas writes a gap as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def encode(prompt: Prompt, text: Callable[[], ModelText], /, **options: Any) -> list[int]:
    """Return a prompt's token ids. `text` loads the tokenizer, so it is called only for text and chat messages."""
    given, options = plain(prompt), plain(options)
    if _is_chat(given):
        return text().encode_chat(given, **options)
    add_special_tokens = options.pop("add_special_tokens", True)
    if options:
        name = next(iter(options))
        raise InvalidRequest(f"{name}: only chat messages go through the chat template", name)
    if isinstance(given, str):
        if add_special_tokens not in (True, False):
            raise InvalidRequest("add_special_tokens: must be true or false", "add_special_tokens")
        return text().encode(given, add_special_tokens=bool(add_special_tokens))
    if not isinstance(given, list):
        kind = type(prompt).__name__
        raise InvalidRequest(f"prompt: give text, token ids or a list of chat messages, not {kind}", "prompt")
    if given and isinstance(given[0], str | list):
        raise InvalidRequest("prompt: this is a list of prompts; give one, or use generate_many", "prompt")
    return given


def arguments(prompt: Prompt | None, sampling: Mapping[str, Any], text: Callable[[], ModelText]) -> dict[str, Any]:
    fields = {name: _whole(plain(value)) for name, value in sampling.items()}
    if prompt is None:
        return fields
    if "prompt_token_ids" in fields:
        raise InvalidRequest("give a prompt or prompt_token_ids, not both", "prompt")
    return fields | {"prompt_token_ids": encode(prompt, text)}


def prompt_field(row: Mapping[str, Any]) -> str:
    """Return the name of the one field that holds a row's prompt."""
    given = [name for name in PROMPT_FIELDS if not is_gap(row.get(name))]
    if not given and not is_gap(row.get(SHAREGPT)):  # Beside a prompt, this is one of the trainer's own fields.
        return SHAREGPT
    if len(given) != 1:
        found = ", ".join(repr(name) for name in given or row if not is_gap(row[name])) or "no value"
        raise InvalidRequest(f"needs exactly one of {', '.join(PROMPT_FIELDS)}; it has {found}", "prompt")
    return given[0]


def read_row(item: Prompt | Mapping[str, Any], text: Callable[[], ModelText]) -> dict[str, Any]:
    """Return the prompt's ids and the sampling fields of an item of `generate_many`, or of a row of a file."""
    row = item if isinstance(item, Mapping) else {"prompt": item}
    try:
        given = {name: plain(value) for name, value in row.items() if name in ROW_FIELDS or name in _UNSUPPORTED}
        field = prompt_field(row)
        prompt = given.pop(field) if field in given else plain(row[field])
    except RecursionError:
        raise InvalidRequest("the row is nested too deeply") from None
    given["tags"] = _tags_of(given.get("tags"))
    given = {name: value for name, value in given.items() if not is_gap(value)}
    refuse_unsupported({name: value for name, value in given.items() if name not in ROW_FIELDS}, _UNSUPPORTED)
    _ROW.check({name: value for name, value in row.items() if not (is_gap(value) or _is_blank(value))})
    if field != "prompt" and not isinstance(prompt, list):
        raise InvalidRequest(f"{field}: must be a list", field)
    if field in ("messages", SHAREGPT) or (field == "prompt" and _is_chat(prompt)):
        ids = text().read_chat(given | as_prompt(prompt, given, row.get("system") if field == SHAREGPT else None))
    else:
        # In a table that mixes text and chats, a text's row has the chats' columns too, but empty.
        options = {name: given[name] for name in ("tools", "chat_template_kwargs") if given.get(name)}
        options |= {name: given[name] for name in ("enable_thinking",) if name in given}
        ids = encode(_whole(prompt), text, add_special_tokens=given.get("add_special_tokens", True), **options)
    if not ids:
        raise InvalidRequest(f"{field}: is empty", field)
    sampling = {name: value for name, value in given.items() if name in _SAMPLING}
    if "session_id" in sampling:  # A data set may number its sessions.
        sampling["session_id"] = str(sampling["session_id"]) or None
    if chosen := grammar_field(sampling):  # A row's constraint replaces the call's, however either is spelt.
        sampling |= {name: None for name in GRAMMAR_FIELDS if name != chosen}
    else:
        sampling = {name: value for name, value in sampling.items() if name not in GRAMMAR_FIELDS}
    return sampling | _converted(sampling) | {"prompt_token_ids": ids}


def _converted(sampling: Mapping[str, Any]) -> dict[str, Any]:
    """Convert values where nothing is lost, as the HTTP routes do, so that `"3"` and `3.0` are 3."""
    names = {name for name in sampling if name in _RowSampling.model_fields} - {*GRAMMAR_FIELDS, "session_id"}
    try:
        return _RowSampling.model_validate({name: sampling[name] for name in names}, strict=False).model_dump(
            include=names
        )
    except ValidationError as error:
        raise InvalidRequest.from_validation(error) from None


def for_row(shared: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """A row's own fields replace those of the call, but its tags are added to the call's."""
    both = isinstance(shared.get("tags"), dict) and "tags" in own
    return {**shared, **own, **({"tags": shared["tags"] | own["tags"]} if both else {})}


def _tags_of(column: object) -> dict[str, str] | None:
    """Datasets have columns of this name, such as lists of topics. One that would not do as tags is left alone."""
    if not isinstance(column, dict):
        return None
    try:
        return _TAGS.validate_python({name: text for name, text in column.items() if not is_gap(text)})
    except ValidationError:
        warn_once("a row's tags are not kept with its rollout; they must be at most 64 names, each with a text")
        return None


def _is_blank(cell: object) -> bool:
    return isinstance(cell, str) and not cell.strip()


def _is_chat(prompt: object) -> bool:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], Mapping)


def _whole(value: Any) -> Any:
    """Turn 3.0 into 3. pandas stores a column of integers as floats once it has a gap."""
    if isinstance(value, list):
        return [_whole(item) if type(item) is float else item for item in value]
    return int(value) if type(value) is float and value.is_integer() and abs(value) <= _LARGEST_EXACT_FLOAT else value
