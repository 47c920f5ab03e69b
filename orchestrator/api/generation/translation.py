"""Makes a rollout of sampling values as FastDeploy and vLLM read them. The task itself takes only plain ones."""

from typing import Annotated

from pydantic import Field, SkipValidation, ValidationError

from orchestrator.api.http.bodies import Fields, Json
from orchestrator.errors import InvalidRequest
from orchestrator.protocol.constraints import respelled
from orchestrator.protocol.rollouts import LogprobsMode, Rollout

LOGPROB_FLAGS = ("temp_scaled_logprobs", "top_p_normalized_logprobs")

_SEEDS = 2**63
_RANDOM_SEED = -1
_PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty", "min_tokens")
Seed = Annotated[int, Field(ge=-_SEEDS, lt=_SEEDS)]


class PeerSampling(Fields):
    """The fields that have values, or names, which a rollout does not take."""

    top_p: float = Field(default=1, ge=0, le=1)
    seed: Seed | None = None
    """A token's random number follows the seed, its sample and its position. -1 is random, which is the default."""
    stop: SkipValidation[str | list[str] | None] = None
    temp_scaled_logprobs: bool | None = None
    """FastDeploy's flag for log-probabilities after the temperature. It chooses `logprobs_mode`."""
    top_p_normalized_logprobs: bool | None = None
    """FastDeploy's flag for log-probabilities after `top_p`. It chooses `logprobs_mode`."""


def plain_seed(seed: int) -> int:
    """Map a negative seed to the one that has the same lower 63 bits."""
    return seed + _SEEDS if seed < 0 else seed


def translate(fields: Json, foreign: PeerSampling, fleet_mode: LogprobsMode | None) -> Rollout:
    """Values are converted where nothing is lost, so `"3"` and `3.0` are 3."""
    seed = fields.get("seed", _RANDOM_SEED)
    given = fields | {"seed": None if seed == _RANDOM_SEED else plain_seed(seed)}
    if foreign.top_p == 0:
        given["top_p"] = None
    if isinstance(stop := fields.get("stop"), str | list):
        given["stop"] = [one for one in ([stop] if isinstance(stop, str) else stop) if one != ""]
    given = {name: value for name, value in given.items() if value is not None and name not in LOGPROB_FLAGS}
    try:
        rollout = Rollout.model_validate(respelled(given), strict=False)
    except ValidationError as error:
        raise InvalidRequest.from_validation(error) from None
    if "logprobs" in given and foreign.model_fields_set.intersection(LOGPROB_FLAGS):
        rollout = rollout.model_copy(update={"logprobs_mode": _flagged_mode(rollout, foreign)})
    return _greedy(rollout, fleet_mode) if foreign.top_p == 0 else rollout


def _greedy(rollout: Rollout, fleet_mode: LogprobsMode | None) -> Rollout:
    """Always take the likeliest token. The temperature stays only if the log-probabilities asked for depend on it."""
    if rollout.settled(fleet_mode).logprobs_mode == "tempered_logprobs":
        return rollout.model_copy(update={"top_k": 1})
    if rollout.logprobs_mode == "processed_logprobs":
        return rollout.model_copy(update={"top_k": 1, "temperature": rollout.temperature or 1.0})
    return rollout.model_copy(update={"temperature": 0.0})


def _flagged_mode(rollout: Rollout, foreign: PeerSampling) -> LogprobsMode:
    """Find the mode that gives what FastDeploy's two flags ask for, and refuse the request if none does.

    FastDeploy starts from the model's own scores. One flag divides them by the temperature, and the other keeps the
    `top_p` of the result. Neither applies a penalty, `top_k` or `min_p`, as the modes here do.
    """
    warmed = rollout.temperature not in (0, 1)
    mode: LogprobsMode = "raw_logprobs"
    flag, obstacles = "temp_scaled_logprobs", []
    if foreign.top_p_normalized_logprobs and foreign.top_p < 1:
        mode, flag = "processed_logprobs", "top_p_normalized_logprobs"
        if foreign.top_p:  # With top_p 0 one token is left, whatever else is set.
            obstacles = _in_effect(rollout, *_PENALTIES, "min_p")
            obstacles += ["top_k"] * (rollout.top_k > 0) + ["temperature 0"] * (rollout.temperature == 0)
            obstacles += ["a temperature, unless temp_scaled_logprobs is true"] * (
                warmed and not foreign.temp_scaled_logprobs
            )
    elif foreign.temp_scaled_logprobs and warmed:
        mode, obstacles = "tempered_logprobs", _in_effect(rollout, *_PENALTIES)
    if obstacles:
        raise InvalidRequest(f"{flag}: cannot be combined with {obstacles[0]}; choose a logprobs_mode instead", flag)
    if rollout.logprobs_mode not in (None, mode):
        raise InvalidRequest(f"logprobs_mode: {' and '.join(LOGPROB_FLAGS)} ask for {mode} here", "logprobs_mode")
    return mode


def _in_effect(rollout: Rollout, *names: str) -> list[str]:
    return [name for name in names if getattr(rollout, name) != Rollout.model_fields[name].default]
