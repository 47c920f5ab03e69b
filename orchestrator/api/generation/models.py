"""Which weights a request names. A `model` is a policy, and the served model's name means the default one."""

from typing import NamedTuple, Self

from orchestrator.api.generation.bodies import Weights
from orchestrator.api.http.bodies import Json
from orchestrator.client import Client
from orchestrator.errors import InvalidRequest, NotFound, Unavailable
from orchestrator.protocol.policies import RESERVED_NAMES
from orchestrator.protocol.rollouts import WeightsChoice
from orchestrator.protocol.state import ModelInfo
from orchestrator.text.model_text import ModelText

ANY_MODEL = ("", *RESERVED_NAMES)
"""These also mean the default policy, because FastDeploy's examples name the model `"default"` or `"null"`."""
PIN_FIELDS = [name for name in WeightsChoice.model_fields if name != "policy"]


class UnknownModel(NotFound):
    name: str

    @classmethod
    def called(cls, name: str, served: str, field: str = "model") -> Self:
        error = cls(f"{field}: this fleet serves {served!r}, not {name[:200]!r}; /v1/models lists its policies", field)
        error.name = name
        return error


class ServedModel(NamedTuple):
    name: str
    max_model_len: int
    vocab_size: int
    has_experts: bool
    version: str
    text: ModelText
    weights: Json
    """The fields by which a rollout names these weights."""


def served_model(client: Client, asked: Weights) -> ServedModel:
    """Find the policy that a request names."""
    fleet = client.snapshot()
    if fleet.state is None or fleet.model is None or fleet.max_model_len is None:
        raise Unavailable.not_started()
    field, name = _chosen(asked, fleet.model)
    key, state = fleet.model.policy_key(name), fleet.state
    if key not in state.policies:  # The policy may be newer than the snapshot.
        state = client.fleet.state() or state
    if key not in state.policies:
        raise UnknownModel.called(name, fleet.model.name, field)
    weights = asked.given(PIN_FIELDS) | ({"policy": key} if key else {})
    version = str(weights.get("weight_version", state.policies[key].version.label))
    has_experts = fleet.model.experts is not None
    return ServedModel(name, fleet.max_model_len, fleet.model.vocab_size, has_experts, version, client.text(), weights)


def _chosen(names: Weights, served: ModelInfo) -> tuple[str, str]:
    """Return the field that names the policy, and the name."""
    # OpenAI's clients must send a `model`, so the served model's name gives way to the other two fields.
    model = names.model if served.policy_key(names.model) else ""
    named = {"model": model, "policy": names.policy, "lora_path": names.lora_path}
    given = {field: name for field, name in named.items() if name}
    if len(set(given.values())) > 1:
        raise InvalidRequest(f"{' and '.join(given)} name different policies; give one", list(given)[-1])
    return next(iter(given.items()), ("model", served.name))
