"""Which fields each generation route reads, and where. Any other of ours would be ignored there, so it is refused."""

from collections.abc import Collection

from orchestrator.api.generation.fields import SAMPLING
from orchestrator.api.generation.options import Options, StreamOptions
from orchestrator.api.http.bodies import Json
from orchestrator.protocol.foreign_fields import OTHER_SPELLINGS, UNSUPPORTED, UNSUPPORTED_OVER_HTTP
from orchestrator.protocol.rollouts import Labels, WeightsChoice, fields_of
from orchestrator.protocol.spelling import WRAPPERS, Place
from orchestrator.text.model_text import ChatOptions

_WEIGHTS = {"model", "lora_path", *fields_of(WeightsChoice)}
_LABELS = fields_of(Labels)
_SALTS = {"cache_salt", "extra_key"}
_ANY_BODY = {*_WEIGHTS, *_SALTS, *_LABELS, "session_id", "request_id", "rid", "stream", "return_sampling_mask"}
_SAMPLING = {*SAMPLING, *OTHER_SPELLINGS, *_SALTS, *_WEIGHTS}
"""`sampling_fields` refuses the other spellings that a route does not understand."""
_OPTIONS = {*Options.model_fields}

_COMPLETION = {
    *_ANY_BODY,
    *_SAMPLING,
    *_OPTIONS,
    "prompt",
    "prompt_token_ids",
    "logprobs",
    "echo",
    "add_special_tokens",
}
_CHAT = _COMPLETION - {"prompt"} | {*ChatOptions.model_fields, "messages", "input_ids", "metadata", "top_logprobs"}
_CHAT |= {"tool_choice", "parallel_tool_calls", "parse_reasoning"}
_VLLM_OPTIONS = {*_OPTIONS, "rid", "output_mode", "detokenize"}
_VLLM = {*_ANY_BODY, *_VLLM_OPTIONS, "token_ids", "sampling_params"}
_VLLM_SAMPLING = {*_SAMPLING, *_VLLM_OPTIONS, "logprobs"}
_SGLANG = {*_ANY_BODY, "text", "input_ids", "sampling_params", "return_prompt_token_ids"}
_SGLANG |= {"return_logprob", "logprob_start_len", "top_logprobs_num", "return_text_in_logprobs"}
_SGLANG_SAMPLING = _SAMPLING - {"prompt_logprobs"} | {"custom_params"}
_ALSO_IN_METADATA = {"chat_template_kwargs", "enable_thinking", "logprobs", "top_logprobs", "return_token_ids"}
IN_METADATA = SAMPLING - _LABELS | _ALSO_IN_METADATA | {"prompt_token_ids"}
"""FastDeploy also reads these from a chat's `metadata`. Proxies and agents keep `tags` of their own there."""

_HARMLESS = {"metadata", "detokenize", "tool_choice", "parallel_tool_calls"}
"""These change nothing on a route that does not read them."""
_ADVICE = {
    **dict.fromkeys(_COMPLETION | _CHAT | _VLLM | _SGLANG, "not read by this route"),
    **dict.fromkeys(StreamOptions.model_fields, "belongs in stream_options"),
    **dict.fromkeys(WRAPPERS, "its fields belong in the body itself"),
}
_FOREIGN = {*UNSUPPORTED, *UNSUPPORTED_OVER_HTTP} - {"lora_path"}
"""`refuse_foreign` decides on these."""


def _place(
    read: Collection[str], others: Collection[str] = (), advice: str = "", harmless: Collection[str] = ()
) -> Place:
    """`others` are the fields of another place in the same request, and `advice` points there."""
    return Place(read, _ADVICE | dict.fromkeys(others, advice), {*_FOREIGN, *_HARMLESS, *harmless})


_INSIDE, _OUTSIDE = "belongs in sampling_params", "belongs at the top of the body"
_ALWAYS_GIVEN = ("return_token_ids", "return_weight_versions")

COMPLETION = _place(_COMPLETION, ["input_ids"], "not supported")
CHAT = _place(_CHAT)
METADATA = _place(IN_METADATA, _CHAT, f"{_OUTSIDE}; a label in metadata is a text", [*_LABELS, "session_id"])
_STREAM_OPTIONS = _place(StreamOptions.model_fields, _CHAT, _OUTSIDE)
VLLM = _place(_VLLM, _VLLM_SAMPLING, _INSIDE, ["add_special_tokens"])
VLLM_SAMPLING = _place(_VLLM_SAMPLING, _VLLM, _OUTSIDE)
SGLANG = _place(_SGLANG, _SGLANG_SAMPLING, _INSIDE, _ALWAYS_GIVEN)
SGLANG_SAMPLING = _place(_SGLANG_SAMPLING, _SGLANG, _OUTSIDE, _ALWAYS_GIVEN)
TOKENIZE = Place({*ChatOptions.model_fields, *_WEIGHTS, "prompt", "messages", "return_token_strs"}, foreign=_ADVICE)
"""A caller may send a whole request here, to count its tokens."""
QUERY = Place((), dict.fromkeys(_ADVICE, "belongs in the body, and not in the query"))
DETOKENIZE = Place({*_WEIGHTS, "tokens", "skip_special_tokens"})


def check_names(body: Json, place: Place) -> None:
    place.check(body)
    if isinstance(options := body.get("stream_options"), dict):
        _STREAM_OPTIONS.check(options)
