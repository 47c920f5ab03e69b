"""The settings of an episode's turn: the trainer's win, and a trajectory must be able to explain every draw."""

from contextlib import suppress

from xxhash import xxh3_64_intdigest

from orchestrator.api.generation.experts import START_FIELDS
from orchestrator.api.generation.translation import LOGPROB_FLAGS
from orchestrator.api.http.bodies import Json
from orchestrator.client import Client
from orchestrator.protocol.constraints import GRAMMAR_FIELDS
from orchestrator.protocol.episodes import Episode
from orchestrator.protocol.rollouts import Rollout

_SPELLINGS = {
    "max_tokens": ("max_completion_tokens",),
    "logprobs_mode": LOGPROB_FLAGS,
    "structured_outputs": GRAMMAR_FIELDS,
    "routed_experts_start": START_FIELDS,
}
_MAX_MASK_IDS = 2**24
"""Inside free text a grammar allows nearly the whole vocabulary, so masks are kept unasked only up to this size."""
_MAX_MASK_BYTES = 2**24
"""Masks that nobody asked for must not take an episode to `--max-episode-bytes`, where it takes no more turns."""


def overridden(body: Json, sampling: Json) -> Json:
    """Put the trainer's `sampling` into a chat's body, in place of all that would contradict it."""
    replaced = {spelling for name in sampling for spelling in _SPELLINGS.get(name, ())}
    if isinstance(body.get("metadata"), dict):  # Its fields have been moved into the body.
        replaced.add("metadata")
    body = {name: value for name, value in body.items() if name not in replaced}
    if _number(body.get("top_p")) == 0 and sampling.keys() & {"temperature", "top_k"}:  # This spells greedy sampling.
        del body["top_p"]
    if "structured_outputs" in sampling and body.get("tool_choice") != "none":  # A forced call is a grammar too.
        body.pop("tool_choice", None)
    if "max_tokens" in sampling and (_number(body.get("min_tokens")) or 0) > sampling["max_tokens"]:
        body["min_tokens"] = sampling["max_tokens"]
    for name in ("max_tokens", "max_completion_tokens"):
        if 0 < (_number(body.get(name)) or 0) < sampling.get("min_tokens", 0):
            body[name] = sampling["min_tokens"]
    return body | sampling


def _number(given: object) -> float | None:
    """A body may spell a number as text. The rollout's check refuses whatever is none."""
    with suppress(ValueError, OverflowError):
        return float(given) if isinstance(given, str | int | float) else None
    return None


def for_episode(client: Client, rollout: Rollout, episode: Episode) -> Rollout:
    """Give each episode of a group its own seed, and keep what a trainer needs to reproduce the log-probabilities.

    Those are normalised over masks that the trajectory has, or else they are the model's own, which need none.
    """
    settings, fleet_mode = episode.settings, client.snapshot().logprobs_mode
    changes: Json = {}
    if rollout.seed is not None and settings.index:
        changes["seed"] = xxh3_64_intdigest(settings.index.to_bytes(8), rollout.seed) >> 1
    is_open = not rollout.return_sampling_mask and "return_sampling_mask" not in settings.sampling
    if not rollout.temperature:
        changes["fallback_logprobs_mode"] = "raw_logprobs"
    elif is_open and _needs_masks(rollout.settled(fleet_mode)):
        if episode.mask_bytes < _MAX_MASK_BYTES and _has_small_masks(client, rollout):
            changes["return_sampling_mask"] = True
        else:
            changes["fallback_logprobs_mode"] = "raw_logprobs"
    return rollout.model_copy(update=changes).settled(fleet_mode)


def _is_truncated(rollout: Rollout) -> bool:
    return rollout.top_p < 1 or rollout.top_k > 0 or rollout.min_p > 0


def _needs_masks(rollout: Rollout) -> bool:
    """Whether the log-probabilities are normalised over the tokens that could be drawn, and those are not all."""
    if _is_truncated(rollout):
        return rollout.logprobs_mode == "processed_logprobs"
    return rollout.logprobs_mode != "raw_logprobs" and bool(rollout.structured_outputs or rollout.allowed_token_ids)


def _has_small_masks(client: Client, rollout: Rollout) -> bool:
    fleet, grammar = client.snapshot(), rollout.structured_outputs
    assert fleet.model and fleet.max_model_len
    tokens = rollout.max_tokens or fleet.max_model_len - len(rollout.prompt_token_ids)
    if rollout.top_p < 1 or rollout.min_p or (grammar and "choice" in grammar):
        return True
    bounds = rollout.top_k, len(rollout.allowed_token_ids or ()), fleet.model.vocab_size
    return tokens * min(bound for bound in bounds if bound > 0) <= _MAX_MASK_IDS
