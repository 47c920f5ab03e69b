"""The request fields of other servers: which reach a rollout, and which are refused."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from orchestrator.api.bodies import Json
from orchestrator.client import Client
from orchestrator.errors import InvalidRequest, NotFound, Unavailable
from orchestrator.model_text import ModelText
from orchestrator.rollouts import Rollout

Harmless = Mapping[str, tuple[object, ...]]
"""Unsupported fields, each with the values that change nothing. `null` never does."""

_SAMPLING = frozenset(Rollout.model_fields) - {"prompt_token_ids", "logprobs"}

_UNSUPPORTED: Harmless = {
    # OpenAI
    "audio": (),
    "function_call": ("none",),
    "functions": ([],),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "reasoning_effort": (),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "verbosity": (),
    "web_search_options": (),
    # vLLM
    "allowed_token_ids": (),
    "bad_words": ([],),
    "chat_template": (),
    "content_parts": ([],),
    "continue_final_message": (False,),
    "ec_transfer_params": ({},),
    "extra_args": ({},),
    "features": (),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "kv_transfer_params": ({},),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "lora_request": (),
    "mm_payload": (),
    "prompt_embeds": (),
    "prompt_logprob_start": (0,),
    "prompt_logprob_token_ids": (),
    "repetition_detection": (),
    "return_token_offsets": (False,),
    "structural_tag": (),
    "structured_outputs": (),
    "thinking_token_budget": (),
    "trace_decode_token_ids": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    # FastDeploy
    "bad_words_token_ids": ([],),
    "disable_chat_template": (False,),
    "include_draft_logprobs": (False,),
    "logits_processors_args": ({},),
    "reasoning_max_tokens": (),
    "response_max_tokens": (),
    "temp_scaled_logprobs": (False,),
    "top_p_normalized_logprobs": (False,),
    # SGLang
    "audio_data": ([],),
    "custom_logit_processor": (),
    "custom_params": ({},),
    "ebnf": (),
    "image_data": ([],),
    "input_embeds": (),
    "json_schema": (),
    "lora_path": (),
    "max_thinking_tokens": (),
    "regex": (),
    "return_entropy": (False,),
    "return_hidden_states": (False,),
    "return_routed_experts": (False,),
    "return_sampling_mask": (False,),
    "session_params": (),
    "stop_regex": ([],),
    "token_ids_logprob": ([],),
    "video_data": ([],),
}


class Served(NamedTuple):
    name: str
    max_model_len: int
    version: str
    text: ModelText


def served_model(client: Client, asked: str | None = None) -> Served:
    fleet = client.snapshot()
    if fleet.state is None or fleet.model is None or fleet.max_model_len is None:
        raise Unavailable("the fleet has not started: no coordinator has announced a model")
    check_model(asked, fleet.model.name)
    return Served(fleet.model.name, fleet.max_model_len, fleet.state.version.label, client.text())


def check_model(asked: str | None, served: str) -> None:
    if asked not in (None, "", "default", served):
        raise NotFound(f"model: this fleet serves {served!r}, not {asked!r}", "model")


def refuse_unsupported(body: Json, unsupported: Harmless = _UNSUPPORTED) -> None:
    for name, value in body.items():
        if value is not None and name in unsupported and value not in unsupported[name]:
            raise InvalidRequest(f"{name}: not supported", name)


def sampling_fields(body: Json) -> Json:
    """The arguments of a rollout that a request spells as the task does. The task checks their values."""
    refuse_unsupported(body)
    refuse_unsupported(body, {"best_of": (1, body.get("n"))})
    return {name: value for name, value in body.items() if name in _SAMPLING}


def split_prompts(given: object, field: str, limit: int) -> list[str | list[int]]:
    """Text, ids, or a list of either. The task checks the ids."""
    prompts: list[Any] = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
    if len(prompts) > limit:
        raise InvalidRequest(f"{field}: {len(prompts)} prompts are more than --max-prompts ({limit})", field)
    if not all(prompt and isinstance(prompt, str | list) for prompt in prompts):
        raise InvalidRequest(f"{field}: give text, token ids or a list of either, and none of them empty", field)
    return prompts


def default_max_tokens(usual: int, served: Served, prompt: list[int], min_tokens: int) -> int:
    """A limit that the caller did not choose must not be the reason for a refusal."""
    return max(min(usual, served.max_model_len - len(prompt)), min_tokens, 1)


def parse_rollout(client: Client, fields: Json, spelled: Mapping[str, str]) -> Rollout:
    """A rollout that the fleet can run. `spelled` has the request's own names for fields, which a refusal uses."""
    try:
        rollout = Rollout.parse(fields)
        client.check(rollout)
    except InvalidRequest as error:
        if error.field is None or error.field not in spelled:
            raise
        name = spelled[error.field]
        raise InvalidRequest(name + error.message.removeprefix(error.field), name) from None
    return rollout
