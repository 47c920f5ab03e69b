"""Every field of the request models of vLLM 0.35, SGLang 1.0.1 and FastDeploy, and what becomes of it here.

A field is read, refused, or without effect on a text model's result on its own server too.
"""

import pytest

from tests.api.calls import PROMPT

COMPLETIONS, CHAT, TOKENS, GENERATE = "/v1/completions", "/v1/chat/completions", "/inference/v1/generate", "/generate"
SHORT = {"max_tokens": 2, "seed": 1}
BODIES = {
    COMPLETIONS: {"prompt": PROMPT, "logprobs": 0} | SHORT,
    CHAT: {"messages": [{"role": "user", "content": "a"}], "logprobs": True} | SHORT,
    TOKENS: {"token_ids": PROMPT, "sampling_params": {"logprobs": 0} | SHORT},
    GENERATE: {"text": "a", "return_logprob": True, "sampling_params": {"max_new_tokens": 2, "sampling_seed": 1}},
}

SAMPLING = "n temperature top_p top_k min_p frequency_penalty presence_penalty repetition_penalty stop stop_token_ids "
OPENAI = SAMPLING + "model seed max_tokens min_tokens logprobs stream stream_options return_token_ids "
VLLM = {
    "read": OPENAI + "ignore_eos include_stop_str_in_output skip_special_tokens prompt_logprobs request_id cache_salt "
    "return_tokens_as_token_ids return_weight_versions add_special_tokens logit_bias allowed_token_ids "
    "response_format structured_outputs routed_experts_prompt_start priority ",
    "refused": "use_beam_search watermarking truncate_prompt_tokens logprob_token_ids "
    "bad_words return_token_offsets mm_payload kv_transfer_params "
    "ec_transfer_params vllm_xargs repetition_detection thinking_token_budget ",
    "inert": "user length_penalty spaces_between_special_tokens truncation_side session_id "
    "return_mm_kwargs stream_interval ",
}
SGLANG = {
    "read": OPENAI + "ignore_eos skip_special_tokens rid extra_key cache_salt lora_path logit_bias response_format "
    "regex ebnf return_routed_experts routed_experts_start_len priority ",
    "refused": "return_hidden_states return_cached_tokens_details "
    "return_spec_tokens_details stop_regex no_stop_trim session_params custom_params "
    "custom_logit_processor watermark bootstrap_host bootstrap_room ",
    "inert": "user session_id images_config mm_processor_kwargs bootstrap_port routed_dp_rank disagg_prefill_dp_rank ",
}
FASTDEPLOY = {
    "read": OPENAI + "prompt_logprobs temp_scaled_logprobs top_p_normalized_logprobs request_id "
    "include_stop_str_in_output prompt_token_ids response_format guided_json guided_regex guided_choice "
    "guided_grammar ",
    "refused": "include_draft_logprobs disaggregate_info bad_words bad_words_token_ids logits_processors_args "
    "collect_metrics ",
    "inert": "user include_logprobs_decode_token max_streaming_response_tokens mm_hashes trace_context ",
}
CHAT_FIELDS = "messages top_logprobs max_completion_tokens tools chat_template_kwargs "


def model(route, shared=None, nested=False, **kinds):
    fields = {kind: ((shared or {}).get(kind, "") + kinds.get(kind, "")).split() for kind in VLLM}
    return route, nested, fields


MODELS = {
    "vLLM CompletionRequest": model(COMPLETIONS, VLLM, read="prompt echo", refused="suffix prompt_embeds"),
    "vLLM ChatCompletionRequest": model(
        CHAT,
        VLLM,
        read=CHAT_FIELDS + "tool_choice add_generation_prompt continue_final_message documents reasoning_effort",
        refused="include_reasoning echo chat_template return_prompt_text",
        inert="parallel_tool_calls media_io_kwargs mm_processor_kwargs",
    ),
    "vLLM GenerateRequest": model(
        TOKENS,
        read="request_id token_ids sampling_params model return_token_ids output_mode stream stream_options cache_salt "
        "priority",
        refused="features content_parts kv_transfer_params ec_transfer_params",
        inert="token_offsets reasoning_ended reasoning_parser_kwargs parse_context",
    ),
    "vLLM SamplingParams": model(
        TOKENS,
        nested=True,
        read=SAMPLING + "seed ignore_eos max_tokens min_tokens logprobs prompt_logprobs detokenize skip_special_tokens "
        "include_stop_str_in_output structured_outputs logit_bias allowed_token_ids routed_experts_prompt_start",
        refused="watermarking prompt_logprob_token_ids prompt_logprob_start logprob_token_ids "
        "extra_args bad_words thinking_token_budget repetition_detection "
        "trace_decode_token_ids",
        inert="flat_logprobs spaces_between_special_tokens output_kind stream_interval skip_clone "
        "output_text_buffer_length skip_reading_prefix_cache",
    ),
    "SGLang CompletionRequest": model(
        COMPLETIONS, SGLANG, read="prompt echo json_schema", refused="best_of suffix", inert="custom_labels"
    ),
    "SGLang ChatCompletionRequest": model(
        CHAT,
        SGLANG,
        read=CHAT_FIELDS + "reasoning_effort tool_choice continue_final_message input_ids return_prompt_token_ids "
        "return_sampling_mask",
        refused="return_meta_info return_input_ids_in_sglext return_output_ids_in_sglext "
        "sampling_logprobs_mode return_flat_raw_output_top_logprobs return_flat_raw_sampling_mask "
        "reasoning thinking task doc_split_options",
        inert="parallel_tool_calls return_flat_raw_top_logprobs_b64 return_flat_raw_sampling_mask_b64 "
        "separate_reasoning stream_reasoning max_dynamic_patch min_dynamic_patch use_audio_in_video video_config",
    ),
    "SGLang GenerateReqInput": model(
        GENERATE,
        read="rid text input_ids sampling_params return_logprob logprob_start_len top_logprobs_num "
        "return_text_in_logprobs stream extra_key cache_salt return_prompt_token_ids lora_path return_sampling_mask "
        "return_routed_experts routed_experts_start_len priority",
        refused="input_embeds image_data video_data audio_data watermark token_ids_logprob token_ids_logprob_rows "
        "sampling_logprobs_mode return_flat_raw_top_logprobs return_flat_raw_output_top_logprobs "
        "return_flat_raw_sampling_mask return_hidden_states return_indexer_topk modalities "
        "session_params lora_id custom_logit_processor positional_embed_overrides decision_layout "
        "bootstrap_host bootstrap_room background require_reasoning max_thinking_tokens return_bytes return_entropy "
        "encoder_handoff multi_item_delimiter_indices token_indices_to_pool bidir_prefix_len",
        inert="session_id mm_hashes mm_routing_labels mm_content_hashes use_audio_in_video video_config "
        "return_flat_raw_top_logprobs_b64 return_flat_raw_sampling_mask_b64 log_metrics "
        "bootstrap_port bootstrap_pair_key decode_tp_size routed_dp_rank disagg_prefill_dp_rank routing_key "
        "conversation_id http_worker_ipc no_logs custom_labels external_trace_header received_time "
        "need_wait_for_mm_inputs num_items_assigned encoder_urls max_dynamic_patch min_dynamic_patch "
        "image_max_dynamic_patch video_max_dynamic_patch images_config mm_processor_kwargs kv_hints",
    ),
    "SGLang SamplingParams": model(
        GENERATE,
        nested=True,
        read=SAMPLING + "max_new_tokens min_new_tokens ignore_eos skip_special_tokens no_stop_trim sampling_seed "
        "custom_params json_schema regex ebnf logit_bias",
        refused="stop_regex beam_width structural_tag watermark stop_strs stop_regex_strs",
        inert="spaces_between_special_tokens stream_interval stop_str_max_len stop_regex_max_len is_normalized "
        "ebnf_full_assistant",
    ),
    "FastDeploy CompletionRequest": model(COMPLETIONS, FASTDEPLOY, read="prompt echo", refused="best_of suffix"),
    "FastDeploy ChatCompletionRequest": model(
        CHAT,
        FASTDEPLOY,
        read=CHAT_FIELDS + "metadata",
        refused="chat_template reasoning_max_tokens response_max_tokens structural_tag disable_chat_template "
        "completion_token_ids",
    ),
}

NONSENSE = [[[0.5]]]
"""Only `documents` takes this value, so a request with it succeeds only if the field is not looked at."""


def ask(http, route, nested, fields):
    body = BODIES[route]
    return http.post(route, json=body | ({"sampling_params": body["sampling_params"] | fields} if nested else fields))


def sampled(response):
    assert response.status_code == 200, response.text
    reply = response.json()
    return reply["choices"][0]["logprobs"] if "choices" in reply else reply["meta_info"]["output_token_logprobs"]


@pytest.mark.parametrize("name", MODELS)
def test_each_field_is_read_or_refused_unless_it_changes_nothing(http, name):
    route, nested, fields = MODELS[name]
    for kind in ("read", "refused"):
        for field in fields[kind]:
            response = ask(http, route, nested, {field: 0.5 if field == "documents" else NONSENSE})
            assert response.status_code == 400, field
            error = response.json()["error"]
            assert error["param"] == field
            assert (error["message"] == f"{field}: not supported") == (kind == "refused"), field
    inert = dict.fromkeys(fields["inert"], NONSENSE) | dict.fromkeys(fields["refused"])
    assert sampled(ask(http, route, nested, inert)) == sampled(ask(http, route, nested, {}))


@pytest.mark.parametrize("route", BODIES)
def test_a_salt_or_a_policy_beyond_its_length_is_refused(http, route):
    def answer(**fields):
        return http.post(route, json=BODIES[route] | fields)

    assert answer(cache_salt="s" * 1024).status_code == 200
    for field, length, status in (("cache_salt", 1025, 400), ("policy", 201, 404)):
        refusal = answer(**{field: "s" * length})
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (status, field)
