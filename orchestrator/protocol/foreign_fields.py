"""Request fields of other servers that would change a result, and so are refused instead of ignored."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter, ValidationError

from orchestrator.errors import InvalidRequest

Harmless = Mapping[str, tuple[object, ...]]
"""Maps each unsupported field to the values that are accepted because they change nothing.

`null` is always accepted.
"""

UNSUPPORTED: Harmless = {
    # OpenAI
    "audio": (),
    "function_call": ("none",),
    "functions": ([],),
    "modalities": (["text"], []),
    "suffix": ("",),
    "verbosity": (),
    "web_search_options": (),
    # vLLM
    "bad_words": ([],),
    "chat_template": (),
    "content_parts": ([],),
    "ec_transfer_params": ({},),
    "extra_args": ({},),
    "features": (),
    "guided_decoding": ({},),
    "guided_whitespace_pattern": (),
    "include_reasoning": (True,),
    "kv_transfer_params": ({},),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "lora_request": (),
    "mm_payload": ("tensors",),
    "prompt_embeds": (),
    "prompt_logprob_start": (0,),
    "prompt_logprob_token_ids": (),
    "repetition_detection": (),
    "return_prompt_text": (False,),
    "return_token_offsets": (False,),
    "structural_tag": ("",),
    "thinking_token_budget": (),
    "trace_decode_token_ids": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    # FastDeploy
    "bad_words_token_ids": ([],),
    "collect_metrics": (False,),
    "disable_chat_template": (False,),
    "disaggregate_info": ({},),
    "include_draft_logprobs": (False,),
    "logits_processors_args": ({},),
    "reasoning_max_tokens": (),
    "response_max_tokens": (),
    # SGLang
    "audio_data": ([],),
    "beam_width": (1,),
    "bidir_prefix_len": (0,),
    "bootstrap_host": (),
    "bootstrap_room": (),
    "custom_logit_processor": (),
    "custom_params": ({},),
    "decision_layout": (),
    "doc_split_options": (),
    "encoder_handoff": (),
    "image_data": ([],),
    "input_embeds": (),
    "lora_id": (),
    "lora_path": (),
    "max_thinking_tokens": (),
    "multi_item_delimiter_indices": (),
    "positional_embed_overrides": (),
    "require_reasoning": (False,),
    "return_bytes": (False,),
    "return_cached_tokens_details": (False,),
    "return_entropy": (False,),
    "return_flat_raw_output_top_logprobs": (False,),
    "return_flat_raw_sampling_mask": (False,),
    "return_flat_raw_top_logprobs": (False,),
    "return_hidden_states": (False,),
    "return_indexer_topk": (False,),
    "return_input_ids_in_sglext": (False,),
    "return_meta_info": (False,),
    "return_output_ids_in_sglext": (False,),
    "return_spec_tokens_details": (False,),
    "sampling_logprobs_mode": ("selected",),
    "session_params": (),
    "stop_regex": ([],),
    "stop_regex_strs": ([],),
    "stop_strs": ([],),
    "token_ids_logprob": ([],),
    "token_ids_logprob_rows": ([],),
    "token_indices_to_pool": (),
    "video_data": ([],),
}

UNSUPPORTED_OVER_HTTP: Harmless = {
    "background": (False,),
    "completion_token_ids": ([],),
    "generated_token_ids": ([],),
    "reasoning": ({}, {"enabled": False}),
    "task": (),
    "thinking": (),
    "watermark": ({}, {"enabled": False}),
}
"""More such fields. In a file of prompts, these names are more likely to be columns of the data set."""

OTHER_SPELLINGS: Harmless = {
    "max_completion_tokens": (),
    "max_new_tokens": (),
    "min_new_tokens": (0,),
    "no_stop_trim": (False,),
    "sampling_seed": (),
    "temp_scaled_logprobs": (),
    "top_p_normalized_logprobs": (),
}
"""Other names for supported fields. Each is refused wherever it is not understood."""


def _is_among(value: object, harmless: tuple[object, ...]) -> bool:
    """The other servers also read `"false"` and `"0"` as a flag or a number."""
    for kind in {type(one) for one in harmless} & {bool, int} if isinstance(value, str) else ():
        with suppress(ValidationError):
            return TypeAdapter(kind).validate_python(value) in harmless
    return value in harmless


def refuse_unsupported(body: Mapping[str, Any], unsupported: Harmless = UNSUPPORTED) -> None:
    for name, value in body.items():
        if value is not None and name in unsupported and not _is_among(value, unsupported[name]):
            raise InvalidRequest(f"{name}: not supported", name)
