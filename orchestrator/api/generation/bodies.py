"""The bodies of the generation routes. A route reads exactly the fields of its type, and `/openapi.json` lists them."""

from collections.abc import Container
from typing import Annotated, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, SkipValidation, create_model

from orchestrator.api.generation.tools import ToolFields
from orchestrator.api.generation.translation import PeerSampling, Seed
from orchestrator.api.http.bodies import Fields, Json
from orchestrator.protocol.constraints import SPELLINGS
from orchestrator.protocol.rollouts import (
    MAX_TOP_LOGPROBS,
    Labels,
    LogprobsMode,
    Priority,
    Rollout,
    Routing,
    Sampling,
    TokenId,
    WeightsChoice,
)
from orchestrator.text.model_text import ChatOptions

_Ids = list[TokenId]
_RequestId = Annotated[str, Field(min_length=1, max_length=1024)]
_Position = Annotated[int, Field(ge=0, lt=2**31)]
_Top = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


def _passed_on(*checkers: type[BaseModel], without: Container[str] = ()) -> Json:
    """Borrow the fields of the types that check them later. A body hands their values on as they are."""
    fields = {name: field for one in checkers for name, field in one.model_fields.items() if name not in without}
    return {name: Annotated[field.annotation, field, SkipValidation] for name, field in fields.items()}


_KINDS: Json = {"json": Json | str, "choice": list[str]}
_SPELLINGS: Json = {
    name: Annotated[
        _KINDS.get(key, str) | None, Field(None, description=f"`{key}` of `structured_outputs`."), SkipValidation
    ]
    for name, key in SPELLINGS.items()
}
_SAMPLING = _passed_on(Sampling, Routing, without={"logprobs", "prompt_logprobs", "session_id"}) | _SPELLINGS
_Sampling = create_model("_Sampling", __base__=Fields, **_SAMPLING)
_Pin = create_model("_Pin", __base__=Fields, **_passed_on(WeightsChoice))
_Labels = create_model("_Labels", __base__=Fields, **_passed_on(Labels))
_Template = create_model("_Template", __base__=Fields, **_passed_on(ChatOptions, ToolFields))


def _describe_as_in_rollouts(schema: Json) -> None:
    """A field that has no description of its own here means what it does in a rollout."""
    for name, field in schema["properties"].items():
        if "description" not in field:
            field["description"] = Rollout.model_fields[name].description


class Weights(_Pin):
    model_config = ConfigDict(json_schema_extra=_describe_as_in_rollouts)

    model: str = ""
    """A policy's name, or an adapter's folder in `--weights-dir`. The served name or none is the default policy."""
    policy: str = ""
    lora_path: str = ""
    """SGLang names a loaded adapter by this field."""


class _Anywhere(Weights, _Labels):
    """A route that has `sampling_params` reads these fields both inside and beside them."""

    priority: Priority = 0
    cache_salt: str = ""
    extra_key: str = ""
    """SGLang also keeps cached prefixes apart by this field."""
    return_sampling_mask: bool | None = None
    return_routed_experts: bool | None = None
    """Adds `routed_experts`, in base64: to a choice as a `.npy` file, and to SGLang's `meta_info` as int32."""
    routed_experts_start: _Position | None = None
    routed_experts_prompt_start: _Position | None = None
    """vLLM's name for `routed_experts_start`. It also asks for routed experts, if the model has any."""
    routed_experts_start_len: int | None = Field(default=None, ge=-1, lt=2**31)
    """SGLang's name for `routed_experts_start`. -1 is the prompt's last token."""


class SamplingFields(_Anywhere, PeerSampling, _Sampling):
    response_format: SkipValidation[Json | None] = None
    """OpenAI's way to ask for JSON. Its `type` is `text`, `json_object` or `json_schema`."""


class Body(_Anywhere):
    session_id: SkipValidation[str | None] = None
    stream: bool = False
    """Sends the reply as server-sent events."""


Params = TypeVar("Params", bound=SamplingFields)


def with_outer(params: Params, body: Body) -> Params:
    """Add the fields that came beside `sampling_params`, which win over those inside."""
    return params.model_copy(update=body.given(params.names()))


class StreamOptions(Fields):
    include_usage: bool | None = None
    """Adds a last event with `usage`."""
    continuous_usage_stats: bool | None = None
    """Adds that `usage` to every event."""


class Options(Fields):
    """The fields that shape a reply of `choices`, but do not affect what is sampled."""

    request_id: str = Field(default="", max_length=1024, validation_alias=AliasChoices("request_id", "rid"))
    """The reply's `id`, by which it can be aborted. It may be reused, and is random by default. `rid` is the same."""
    stream: bool = False
    """Sends the reply as server-sent events."""
    stream_options: StreamOptions = StreamOptions()
    """What a stream says about `usage`."""
    skip_special_tokens: bool = True
    """Leaves special tokens out of the text, and so out of the search for stop strings."""
    include_stop_str_in_output: bool = False
    """Keeps the string or token that ended a sample in its text. The ids always have it."""
    return_token_ids: bool = False
    """Adds `prompt_token_ids`, `token_ids` and `weight_versions` to each choice."""
    return_weight_versions: bool = False
    """The same as `return_token_ids`."""
    return_tokens_as_token_ids: bool = False
    """Log-probabilities name a token as `token_id:N`."""
    return_prompt_token_ids: bool = False
    """SGLang's way to ask for the prompt's ids in the reply."""

    @property
    def shows_ids(self) -> bool:
        return self.return_token_ids or self.return_weight_versions or self.return_prompt_token_ids


class ChoiceFields(Options, SamplingFields):
    logprobs: _Top | None = None
    """Asks for log-probabilities, with this many top ones for each token. 0 gives the drawn token's alone."""
    prompt_logprobs: _Top | None = None


class CompletionBody(ChoiceFields, Body):
    prompt: SkipValidation[str | _Ids | list[str | _Ids] | None] = None
    """Text, token ids, or a list of either. Each prompt becomes one rollout of `n` samples."""
    prompt_token_ids: SkipValidation[_Ids | list[_Ids] | None] = None
    """Token ids in place of `prompt`. They are never decoded and encoded again."""
    max_tokens: int | None = None
    """The most tokens in a sample: 16 if it is left out, and all that fit if it is `null`. 0 only scores the prompt."""
    echo: bool = False
    """Puts the prompt before each sample, and with `logprobs` its scores too."""
    add_special_tokens: bool = True
    """Lets the tokenizer add its own tokens, such as the one that begins a text."""


class ChatBody(ChoiceFields, Body, _Template):
    messages: SkipValidation[list[Json] | None] = None
    """A chat, which the model's own template renders."""
    prompt_token_ids: SkipValidation[_Ids | None] = None
    """Token ids in place of `messages`. They are never decoded and encoded again."""
    input_ids: SkipValidation[_Ids | None] = None
    """SGLang's name for `prompt_token_ids`."""
    logprobs: bool = False
    """Asks for each token's log-probability."""
    top_logprobs: _Top = 0
    """With `logprobs`, the number of top log-probabilities for each token."""
    max_completion_tokens: SkipValidation[int | None] = None
    """OpenAI's newer name for `max_tokens`."""
    tool_choice: SkipValidation[str | Json] = "auto"
    """`none`, `auto`, `required`, or `{"type": "function", "function": {"name": ...}}` for one function."""
    parse_reasoning: bool | None = None
    """Whether reasoning is taken out of the content. It is by default with tools, an effort or an episode."""
    metadata: Json = Field(default_factory=dict)
    """As in FastDeploy, this may hold sampling fields. The body's own win, and a text is only a label."""


class _VllmOptions(Options):
    output_mode: Literal["tokens", "text"] = "tokens"
    """With `text`, a choice also has its text."""
    detokenize: bool = True
    """This must be true for the `output_mode` `text`."""
    return_sampling_mask: bool | None = None
    """Adds `sampling_mask` to each choice. By default it comes with `top_k` or `top_p`, if it is sure to fit."""


class VllmParams(_VllmOptions, ChoiceFields):
    pass


class VllmBody(_VllmOptions, Body):
    token_ids: SkipValidation[_Ids | None] = None
    """The prompt's token ids."""
    sampling_params: VllmParams = Field(default_factory=VllmParams)
    """How the prompt is sampled. A choice has log-probabilities only if `logprobs` is given."""


class _CustomParams(Fields):
    """slime's build of SGLang takes this parameter. Others are for logit processors, which are not supported."""

    model_config = ConfigDict(extra="forbid")

    return_top_p_token_ids: bool = False
    """Gives the masks as `top_p_token_ids` and `top_p_token_offsets`."""


class SglangParams(SamplingFields):
    max_new_tokens: int | None = None
    """The most tokens in a sample: 128 if it is left out, and all that fit with `null`. 0 only scores the prompt."""
    min_new_tokens: int = 0
    """SGLang's name for `min_tokens`."""
    temperature: float = 1
    """Divides the logits. Below 0.000001 it is greedy."""
    sampling_seed: Seed | None = None
    """SGLang's name for `seed`. Here -1 is a seed like any other."""
    no_stop_trim: bool = False
    """Keeps the string or token that ended a sample in its text."""
    skip_special_tokens: bool = True
    """Leaves special tokens out of the text, and so out of the search for stop strings."""
    repetition_includes_prompt: bool = False
    fallback_logprobs_mode: LogprobsMode = "tempered_logprobs"
    custom_params: _CustomParams = _CustomParams()
    """slime's way to ask for sampling masks."""


class SglangBody(Body):
    text: SkipValidation[str | list[str] | None] = None
    """The prompt as text, or a list of prompts."""
    input_ids: SkipValidation[_Ids | list[_Ids] | None] = None
    """The prompt's token ids, or a list of prompts."""
    rid: _RequestId | list[_RequestId] | None = Field(default=None, validation_alias=AliasChoices("rid", "request_id"))
    """The id by which the request can be aborted, or a list with one for each prompt. `request_id` is the same."""
    sampling_params: SglangParams = Field(default_factory=SglangParams)
    """How every prompt is sampled."""
    lora_path: str | list[str | None] = ""  # type: ignore[assignment]
    """A loaded adapter's name, or a list with one for each prompt."""
    return_logprob: bool = False
    """Adds `output_token_logprobs` to `meta_info`, with a row `[logprob, id, text]` for each token."""
    logprob_start_len: int = Field(default=-1, ge=-1)
    """The prompt is scored from this position on. With -1 it is not scored."""
    top_logprobs_num: _Top = 0
    """The number of top log-probabilities for each token."""
    return_text_in_logprobs: bool = False
    """Fills in the text of each row, which is otherwise `null`."""
    return_prompt_token_ids: bool = False
    """Adds `prompt_token_ids` to the reply."""
    return_sampling_mask: bool | None = None
    """Adds `output_token_sampling_mask` to `meta_info`, and normalises the log-probabilities over it."""
