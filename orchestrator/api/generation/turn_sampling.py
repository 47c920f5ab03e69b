"""The settings of an episode's turn: the trainer's win, and a trajectory must be able to explain every draw."""

from contextlib import suppress

from xxhash import xxh3_64_intdigest

from orchestrator.api.generation.translation import LOGPROB_FLAGS
from orchestrator.api.http.bodies import Json
from orchestrator.client import Client
from orchestrator.errors import InvalidRequest
from orchestrator.protocol.constraints import GRAMMAR_FIELDS
from orchestrator.protocol.episodes import EpisodeSettings
from orchestrator.protocol.rollouts import Rollout

_SPELLINGS = {
    "max_tokens": ("max_completion_tokens",),
    "logprobs_mode": LOGPROB_FLAGS,
    "structured_outputs": GRAMMAR_FIELDS,
}
_MAX_GRAMMAR_MASK_IDS = 2**24
"""Inside free text a grammar allows nearly the whole vocabulary, so its masks are kept unasked only up to this size."""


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


def for_episode(client: Client, rollout: Rollout, settings: EpisodeSettings) -> Rollout:
    """Give each episode of a group its own seed, and keep what a trainer needs to reproduce the log-probabilities."""
    if rollout.seed is not None and settings.index:
        seed = xxh3_64_intdigest(settings.index.to_bytes(8), rollout.seed) >> 1
        rollout = rollout.model_copy(update={"seed": seed})
    fleet = client.snapshot()
    if "return_sampling_mask" not in settings.sampling and _has_small_masks(client, rollout):
        rollout = rollout.model_copy(update={"return_sampling_mask": True})
    # Only masks say what a grammar allowed, and a greedy draw's do not. The model's own distribution needs none.
    if rollout.structured_outputs and not (rollout.return_sampling_mask and rollout.temperature):
        rollout = rollout.model_copy(update={"fallback_logprobs_mode": "raw_logprobs"})
    return rollout.settled(fleet.logprobs_mode)


def _has_small_masks(client: Client, rollout: Rollout) -> bool:
    """Whether the log-probabilities are normalised over masks that leave out tokens, and that can be kept."""
    is_truncated = rollout.top_p < 1 or rollout.top_k > 0 or rollout.min_p or rollout.allowed_token_ids
    if not (rollout.temperature and (is_truncated or rollout.structured_outputs)):
        return False
    fleet = client.snapshot()
    assert fleet.model and fleet.max_model_len
    if rollout.settled(fleet.logprobs_mode).logprobs_mode != "processed_logprobs":
        return False
    if not is_truncated:
        tokens = rollout.max_tokens or fleet.max_model_len - len(rollout.prompt_token_ids)
        return tokens * fleet.model.vocab_size <= _MAX_GRAMMAR_MASK_IDS
    with suppress(InvalidRequest):
        return bool(client.check(rollout.model_copy(update={"return_sampling_mask": True})))
    return False
