"""Reads a generation route's body. A field of ours that the route would ignore is refused, with advice."""

from collections.abc import Collection
from typing import TypeVar

from orchestrator.api.generation.bodies import (
    ChatBody,
    CompletionBody,
    SamplingFields,
    SglangBody,
    SglangParams,
    StreamOptions,
    VllmBody,
    VllmParams,
)
from orchestrator.api.generation.fields import SAMPLING
from orchestrator.api.http.bodies import Fields, Json
from orchestrator.protocol.foreign_fields import OTHER_SPELLINGS, UNSUPPORTED, UNSUPPORTED_OVER_HTTP, refuse_unsupported
from orchestrator.protocol.rollouts import Labels
from orchestrator.protocol.spelling import WRAPPERS, Place

Shape = TypeVar("Shape", bound=Fields)

FOREIGN = {name: harmless for name, harmless in {**UNSUPPORTED, **UNSUPPORTED_OVER_HTTP}.items() if name != "lora_path"}
_OURS = {*OTHER_SPELLINGS, *CompletionBody.names(), *ChatBody.names(), *VllmBody.names(), *SglangBody.names()}
ADVICE = {
    **dict.fromkeys(_OURS, "not read by this route"),
    **dict.fromkeys(StreamOptions.names(), "belongs in stream_options"),
    **dict.fromkeys(WRAPPERS, "its fields belong in the body itself"),
}
QUERY = Place((), dict.fromkeys(ADVICE, "belongs in the body, and not in the query"))

_HARMLESS = {"metadata", "detokenize", "tool_choice", "parallel_tool_calls"}
"""These change nothing on a route that does not read them."""
_ALWAYS_GIVEN = ("return_token_ids", "return_weight_versions")
_INSIDE, _OUTSIDE = "belongs in sampling_params", "belongs at the top of the body"


def _place(
    read: Collection[str], others: Collection[str] = (), advice: str = "", harmless: Collection[str] = ()
) -> Place:
    """`others` are the fields of another place in the same request, and `advice` points there."""
    return Place(read, ADVICE | dict.fromkeys(others, advice), {*FOREIGN, *_HARMLESS, *harmless})


def _known(shape: type[SamplingFields]) -> set[str]:
    """`read` refuses the other spellings that a route does not understand, unless their values change nothing."""
    return {*shape.names(), *OTHER_SPELLINGS}


_PLACES: dict[type[Fields], Place] = {
    CompletionBody: _place(_known(CompletionBody), ["input_ids"], "not supported"),
    ChatBody: _place({*_known(ChatBody), "echo"}),
    VllmBody: _place(VllmBody.names(), _known(VllmParams), _INSIDE, ["add_special_tokens"]),
    VllmParams: _place(_known(VllmParams), VllmBody.names(), _OUTSIDE),
    SglangBody: _place(SglangBody.names(), _known(SglangParams), _INSIDE, _ALWAYS_GIVEN),
    SglangParams: _place(_known(SglangParams), SglangBody.names(), _OUTSIDE, _ALWAYS_GIVEN),
}
_STREAM_OPTIONS = _place(StreamOptions.names(), _known(ChatBody), _OUTSIDE)
_ALSO_IN_METADATA = {"chat_template_kwargs", "enable_thinking", "logprobs", "top_logprobs", "return_token_ids"}
_METADATA = _place(
    SAMPLING.difference(Labels.model_fields) | _ALSO_IN_METADATA | {"prompt_token_ids"},
    _known(ChatBody),
    f"{_OUTSIDE}; a label in metadata is a text",
    [*Labels.model_fields, "session_id"],  # Proxies and agents keep `tags` of their own there.
)
_FROM_METADATA = {*_METADATA.read, *UNSUPPORTED, "completion_token_ids", "generated_token_ids"}
_PROMPT_FIELDS = {"messages", "tools", "documents", "chat_template_kwargs", "metadata"}
_PROMPT_FIELDS |= {"prompt", "text", "prompt_token_ids", "input_ids", "token_ids"}


def read(shape: type[Shape], fields: Json) -> Shape:
    """Parse a body, or its `sampling_params`. The result outlives the body, so it has None for the prompt's fields."""
    _PLACES[shape].check(fields)
    if isinstance(options := fields.get("stream_options"), dict):
        _STREAM_OPTIONS.check(options)
    names = shape.names()
    unread = {name: value for name, value in fields.items() if name not in names}
    refuse_unsupported(unread, FOREIGN)
    if issubclass(shape, SamplingFields):
        refuse_unsupported(unread, {**OTHER_SPELLINGS, "best_of": (1, fields.get("n")), "echo": (False,)})
    elif isinstance(params := fields.get("sampling_params"), dict):
        # They are read apart, so that an error names the field inside them.
        fields = fields | {"sampling_params": read(VllmParams if shape is VllmBody else SglangParams, params)}
    return shape.parse(fields).model_copy(update=dict.fromkeys(_PROMPT_FIELDS.intersection(names)))


def with_metadata(body: Json) -> Json:
    """Add the fields that FastDeploy reads from a chat's `metadata`. A text there is one of OpenAI's labels."""
    if not isinstance(metadata := body.get("metadata"), dict):
        return body
    metadata = {name: value for name, value in metadata.items() if not isinstance(value, str)}
    _METADATA.check(metadata)
    fields = {name: value for name, value in metadata.items() if name in _FROM_METADATA}
    return fields | {name: value for name, value in body.items() if value is not None}
