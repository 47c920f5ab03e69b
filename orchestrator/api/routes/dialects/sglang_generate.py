"""SGLang's `/generate`."""

import base64
import uuid
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from orchestrator.api.generation import places
from orchestrator.api.generation.bodies import SglangBody, SglangParams, with_outer
from orchestrator.api.generation.deltas import Delta, TextRules
from orchestrator.api.generation.experts import as_int32s
from orchestrator.api.generation.fields import parse_rollout, split_prompts
from orchestrator.api.generation.logprobs import by_token, token_names, with_prompt_ids
from orchestrator.api.generation.models import ServedModel, served_model
from orchestrator.api.generation.request import Generation
from orchestrator.api.generation.translation import plain_seed
from orchestrator.api.http.bodies import Json
from orchestrator.api.http.context import Services
from orchestrator.errors import InvalidRequest
from orchestrator.protocol.rollouts import Rollout
from orchestrator.protocol.tokens import NO_TOKENS, Tokens
from orchestrator.store.journal import Journal

DEFAULT_MAX_NEW_TOKENS = 128

_SGLANG_NAMES = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "seed": "sampling_seed"}
_GREEDY_BELOW = 1e-6


def _may_be_a_policy(services: Services, name: str) -> bool:
    state, _ = services.client.find_policy()
    was_one = name in state.dropped or Journal(services.connection.store_dir).vacancy(name)
    return bool(len(state.policies) > 1 or was_one or services.on_demand.has_folder(name))


def _own_fields(asked: SglangBody, sampling: SglangParams) -> Json:
    """Return the rollout's fields that SGLang spells in its own way, or for which it has other defaults."""
    given = sampling.given(_SGLANG_NAMES.values())
    fields = {ours: given[theirs] for ours, theirs in _SGLANG_NAMES.items() if theirs in given}
    if sampling.sampling_seed == -1:  # To SGLang this is a seed like any other, and not a random one.
        fields["seed"] = plain_seed(-1)
    fields["fallback_logprobs_mode"] = sampling.fallback_logprobs_mode
    fields["repetition_includes_prompt"] = sampling.repetition_includes_prompt
    if 0 < sampling.temperature < _GREEDY_BELOW:
        fields["temperature"] = 0
    if sampling.return_sampling_mask or sampling.custom_params.return_top_p_token_ids:
        fields["return_sampling_mask"] = True
        if not sampling.given(["logprobs_mode"]):
            fields["logprobs_mode"] = "processed_logprobs"  # A trainer that replays masks normalises over them.
    if asked.return_logprob:
        fields["logprobs"] = asked.top_logprobs_num
        fields["prompt_logprobs"] = asked.top_logprobs_num if asked.logprob_start_len >= 0 else None
    return fields | {"max_tokens": 1} if sampling.max_new_tokens == 0 else fields


class Generate(Generation):
    def __init__(self, services: Services, body: Json) -> None:
        if body.get("model") is not None and not _may_be_a_policy(services, str(body["model"])):
            body = body | {"model": None}  # SGLang ignores this field.
        self._asked = asked = places.read(SglangBody, body)
        sampling = with_outer(asked.sampling_params, asked)
        field = "text" if body.get("input_ids") is None and body.get("text") is not None else "input_ids"
        prompts = split_prompts(body.get(field), field, services.settings.max_prompts)
        if isinstance(adapters := asked.lora_path, list):
            if len(adapters) != len(prompts):
                raise InvalidRequest(f"lora_path: {len(adapters)} names for {len(prompts)} prompts", "lora_path")
            models = [served_model(services.client, sampling.model_copy(update={"lora_path": one})) for one in adapters]
        else:
            models = [served_model(services.client, sampling)] * len(prompts)
        own, request_names = _own_fields(asked, sampling), _SGLANG_NAMES | {"prompt_token_ids": field}
        # An explicit `null` asks for all the tokens that fit.
        has_length = {"max_new_tokens", "max_tokens"} & set(body.get("sampling_params") or ())
        usual = None if has_length else DEFAULT_MAX_NEW_TOKENS
        self.prompt_only = sampling.max_new_tokens == 0
        self._flat_masks = sampling.custom_params.return_top_p_token_ids

        def rollout(prompt: Any, served: ServedModel) -> Rollout:
            token_ids = served.text.encode(prompt, field=field) if isinstance(prompt, str) else prompt
            fields = own | {"prompt_token_ids": token_ids}
            return parse_rollout(
                services.client, served, sampling, fields, request_names, usual_tokens=usual, shorten=False
            )

        rollouts = list(map(rollout, prompts, models))
        aliases = asked.rid if isinstance(asked.rid, list) else [asked.rid or uuid.uuid4().hex] * len(prompts)
        if len(aliases) != len(prompts):
            raise InvalidRequest(f"rid: {len(aliases)} ids for {len(prompts)} prompts", "rid")
        text = models[0].text
        rules = TextRules(text, rollouts[0].stop, sampling.no_stop_trim, sampling.skip_special_tokens)
        super().__init__(rollouts, aliases, rules, stream=asked.stream)
        self._single = prompts[0] is body[field] and self.rollouts[0].n == 1
        self._token_text = token_names(text, False).text if asked.return_text_in_logprobs else lambda _: None
        self._versions_at_start = [served.version for served in models]
        self._so_far: dict[int, Delta] = {}

    def document(self, deltas: list[Delta]) -> object:
        return self._output(deltas[0]) if self._single else self.by_delta(deltas, self._output)

    def events(self, delta: Delta) -> Iterable[Json]:
        """Each event has the whole sample so far."""
        index = delta.prompt * self.rollouts[0].n + delta.sample
        self._so_far[index] = Delta.join([self._so_far[index], delta]) if index in self._so_far else delta
        output = self._output(self._so_far[index])
        yield output if self._single else output | {"index": index}

    def _output(self, delta: Delta) -> Json:
        prompt = self.rollouts[delta.prompt].prompt_token_ids
        meta: Json = {
            "id": self.aliases[delta.prompt],
            "finish_reason": _finish_reason(delta),
            "prompt_tokens": len(prompt),
            "completion_tokens": len(delta.tokens),
            "weight_version": self._version(delta),
            "weight_versions": delta.weight_versions,
        }
        if self._asked.return_logprob:
            meta |= self._logprobs(prompt, delta)
        if self.rollouts[0].return_sampling_mask:
            meta |= self._masks(delta.tokens)
        if delta.experts:
            start = self.rollouts[delta.prompt].routed_experts_start
            meta |= {"routed_experts": as_int32s(delta.experts), "routed_experts_start_len": start}
        output = {"text": delta.text, "output_ids": delta.tokens.to_json("token_ids"), "meta_info": meta}
        return output | {"prompt_token_ids": prompt} if self._asked.return_prompt_token_ids else output

    def _version(self, delta: Delta) -> str:
        if delta.weight_versions:
            return delta.weight_versions[-1]["version"]
        return delta.prompt_scores.version if delta.prompt_scores else self._versions_at_start[delta.prompt]

    def _masks(self, tokens: Tokens) -> Json:
        if self._flat_masks:
            masks = tokens.masks.unpack() if tokens.masks else []
            offsets = np.cumsum([0, *map(len, masks)])
            return {"top_p_token_ids": _int32s(masks), "top_p_token_offsets": _int32s([offsets])}
        meta = {
            "output_token_sampling_mask": tokens.to_json("sampling_mask"),
            "output_token_sampling_mask_length": len(tokens),
        }
        is_within_mask = self.rollouts[0].logprobs_mode == "processed_logprobs"
        return meta | {"output_token_sampling_logprobs": tokens.to_json("logprobs")} if is_within_mask else meta

    def _logprobs(self, prompt: Sequence[int], delta: Delta) -> Json:
        def rows(token_ids: list[int], logprobs: list[float]) -> list[object]:
            return list(zip(logprobs, token_ids, map(self._token_text, token_ids), strict=True))

        def drawn(tokens: Tokens) -> list[object]:
            return rows(tokens.token_ids.tolist(), tokens.logprobs.tolist())

        def tops(tokens: Tokens) -> list[list[object]]:
            return [rows(*top) for top in tokens.top_logprobs()] if tokens.width else []

        scores, start = delta.prompt_scores, self._asked.logprob_start_len
        given = with_prompt_ids(scores, prompt)[start:] if scores else NO_TOKENS
        logprobs: Json = {
            "input_token_logprobs": by_token(given, drawn),
            "output_token_logprobs": by_token(delta.tokens, drawn),
        }
        if self._asked.top_logprobs_num:
            logprobs["input_top_logprobs"] = by_token(given, lambda part: [top or None for top in tops(part)])
            logprobs["output_top_logprobs"] = by_token(delta.tokens, tops) if delta.tokens.width else []
        return logprobs


def _int32s(parts: list[np.ndarray]) -> str:
    return base64.b64encode(b"".join(part.astype("<i4").tobytes() for part in parts)).decode()


def _finish_reason(delta: Delta) -> Json | None:
    match delta.finish_reason:
        case "stop":
            matched = int(delta.tokens.token_ids[-1]) if delta.stop_reason is None else delta.stop_reason
            return {"type": "stop", "matched": matched}
        case "length":
            return {"type": "length", "length": len(delta.tokens)}
        case "abort":
            return {"type": "abort", "message": f"Aborted: {delta.stop_reason}" if delta.stop_reason else "Aborted"}
    return None
