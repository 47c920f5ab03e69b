"""Reads PEFT's `adapter_config.json`: what an adapter changes, and the rank and scale of each."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from orchestrator.checkpoints.patterns import matching_names
from orchestrator.errors import InvalidCheckpoint, InvalidRequest

MAX_RANK = 128
MERGE_INSTEAD = "merge the adapter into the model and publish the whole weights"

_SMALLEST_SCALE = 2.0**-126
"""Anything less may be 0 in float32."""
_NO_EFFECT = {
    # These describe the adapter.
    *("auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "runtime_config"),
    # These matter only in training, or only beside an option that is refused.
    *("lora_dropout", "megatron_config", "megatron_core", "qalora_group_size", "ensure_weight_tying"),
    *("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"),
    # PEFT itself ignores this for a linear layer.
    "fan_in_fan_out",
}
_FEATURES = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "alora_invocation_tokens": "activated LoRA (aLoRA)",
    "modules_to_save": "training whole modules",
    "trainable_token_indices": "training embeddings",
    "lora_bias": "a bias in the adapter",
    "layer_replication": "repeating layers",
}
_INITIALISATIONS_THAT_KEEP_THE_BASE = {"gaussian", "eva", "orthogonal", "mica", "nora"}
_FUSED_PARAMETERS = {"gate": "gate.weight", "up_proj": "gate_up_proj", "down_proj": "down_proj"}
_DOUBLED = r".*\.gate_up_proj"

_Rank = Annotated[int, Field(ge=1)]
_Alpha = Annotated[float, Field(allow_inf_nan=False)]


class LoraLayer(NamedTuple):
    rank: int
    scale: float


class AdapterConfig(BaseModel):
    """The fields of PEFT's `LoraConfig` that decide what the adapter computes."""

    model_config = ConfigDict(extra="allow", frozen=True)

    peft_type: str = "LORA"
    peft_version: str | None = None
    task_type: str | None = None
    # PEFT has defaults for these two, but always saves them. A guess would scale the adapter wrongly in silence.
    r: _Rank
    lora_alpha: _Alpha
    use_rslora: bool | None = Field(default=None, strict=True)
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, _Alpha] | None = None
    target_modules: list[str] | str | None = None
    target_parameters: list[str] | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None
    bias: str | None = None
    init_lora_weights: bool | str | None = None

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        """Refuse, by name, whatever would make PEFT compute something other than plain LoRA."""
        if str(kind := given.get("peft_type", "LORA")).upper() != "LORA":
            raise refuse("peft_type", f"{kind!r} is not supported (only LORA)")
        try:
            config = cls.model_validate(given)
        except ValidationError as error:
            raise InvalidCheckpoint(f"adapter_config.json: {InvalidRequest.from_validation(error)}") from None
        if config.task_type not in (None, "CAUSAL_LM"):
            raise refuse("task_type", f"{config.task_type!r} is not supported (only CAUSAL_LM)")
        if config.bias not in (None, "none"):
            raise refuse("bias", f"{config.bias!r} is not supported (only 'none'); {MERGE_INSTEAD}")
        start = config.init_lora_weights
        if isinstance(start, str) and start.lower() not in _INITIALISATIONS_THAT_KEEP_THE_BASE:
            raise refuse(
                "init_lora_weights",
                f"{start!r} is not supported, because it changes the base model; convert the adapter to plain LoRA "
                f"with save_pretrained(path_initial_model_for_weight_conversion=...), or {MERGE_INSTEAD}",
            )
        for key, value in (config.model_extra or {}).items():
            # An empty config switches a variant on with its defaults.
            if key not in _NO_EFFECT and (value or (value == {} and key.endswith(("_config", "_bdlora")))):
                feature = _FEATURES.get(key, "that option")
                raise refuse(key, f"is set, and {feature} is not supported; {MERGE_INSTEAD}")
        return config

    def is_older_than(self, *version: int) -> bool:
        """Return whether the PEFT that wrote it is. PEFT has saved its version since 0.18."""
        numbers = re.findall(r"\d{1,9}", self.peft_version or "")
        return bool(numbers) and tuple(map(int, numbers[:3])) < version

    def for_fused_experts(self, modules: Sequence[str], routers: Collection[str]) -> Self:
        """Turn targets among transformers 4's experts and routers into parameters, as PEFT does before it adapts.

        A config that PEFT saved has been through this already, and a second time changes nothing.
        """
        wanted, blocks = self.target_modules or [], [router.rpartition(".")[0] for router in routers]
        if isinstance(wanted, str):
            experts = [f"{block}.experts.{name}_proj" for block in blocks for name in ("gate", "up", "down")]
            # PEFT leaves no name out of `all-linear` here, so it adapts the parameters even if they are excluded.
            config = self.model_copy(update={"exclude_modules": None}) if _is_all_linear(wanted) else self
            found = config.targets([*modules, *experts], ["lm_head"]) or ()
            wanted = sorted({name.rpartition(".")[2] for name in found})
        parameters, fused = self.target_parameters or [], []
        for target in wanted:
            start, dot, last = target.rpartition(".")
            if last in _FUSED_PARAMETERS and (last != "up_proj" or f"{start}{dot}gate_proj" in wanted):
                fused.append(f"{start}{dot}{_FUSED_PARAMETERS[last]}")
        changes: dict[str, Any] = {"target_modules": wanted, "target_parameters": parameters + fused}
        if _selected("target_modules", fused, tuple(f"{block}.experts.gate_up_proj" for block in blocks)):
            changes["rank_pattern"] = {**(self.rank_pattern or {}), _DOUBLED: 2 * self.r}
            changes["alpha_pattern"] = {**(self.alpha_pattern or {}), _DOUBLED: 2 * self.lora_alpha}
        return self.model_copy(update=changes)

    def parameters(self, names: Sequence[str]) -> list[str]:
        """Return the parameters that PEFT would adapt. No exclusion or choice of layers applies to them."""
        found = _selected("target_parameters", self.target_parameters or [], tuple(names))
        return [name for name in names if name in found]

    def targets(self, modules: Sequence[str], not_linear: Collection[str]) -> set[str] | None:
        """Return the modules that PEFT would adapt, or `None` if the config leaves that to the adapter's file."""
        names, wanted = tuple(modules), self.target_modules
        if wanted is None:
            return None
        if _is_all_linear(wanted):
            found = set(names).difference(not_linear)
        else:
            found = _selected("target_modules", wanted, names)
        if isinstance(wanted, list) and self.layers_to_transform not in (None, []):
            found &= {*wanted, *self._in_chosen_layers(names)}  # A module's full name overrides the choice of layers.
        return found - _selected("exclude_modules", self.exclude_modules or [], names)

    def layers(self, modules: Sequence[str]) -> dict[str, LoraLayer]:
        ranks = _by_pattern("rank_pattern", self.rank_pattern or {}, tuple(modules))
        alphas = _by_pattern("alpha_pattern", self.alpha_pattern or {}, tuple(modules))
        layers = {}
        for module in modules:
            if (rank := ranks.get(module, self.r)) > MAX_RANK:
                key = "rank_pattern" if module in ranks else "r"
                reason = f"gives {module} rank {rank}, and the most that is supported is {MAX_RANK}"
                if module.endswith(".gate_up_proj") and rank == 2 * self.r:
                    reason += f"; PEFT doubles r for an expert's fused gate and up, so use {MAX_RANK // 2} or less"
                raise refuse(key, reason)
            scale = alphas.get(module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)
            if abs(scale) < _SMALLEST_SCALE:
                raise refuse(
                    "alpha_pattern" if module in alphas else "lora_alpha",
                    f"gives {module} the scale 0, so its training would have no effect; set the alpha that it was "
                    "trained with, which verl's model merger may leave out",
                )
            layers[module] = LoraLayer(rank, scale)
        return layers

    def _in_chosen_layers(self, names: tuple[str, ...]) -> set[str]:
        chosen, lists = self.layers_to_transform, self.layers_pattern or "layers"
        numbers = {str(number) for number in (chosen if isinstance(chosen, list) else [chosen])}
        patterns = (lists,) if isinstance(lists, str) else tuple(lists)
        in_a_layer = set[str]().union(*matching_names("layers_pattern", patterns, names, r"(?:^|.*?\.)%s\.\d+\."))
        return {name for name in in_a_layer if next(filter(str.isdigit, name.split("."))) in numbers}


def _is_all_linear(wanted: list[str] | str) -> bool:
    return isinstance(wanted, str) and wanted.lower() == "all-linear"


def _selected(key: str, wanted: list[str] | str, names: tuple[str, ...]) -> set[str]:
    """A string is a regular expression for the whole name, and a list holds the ends of names."""
    if isinstance(wanted, str):
        return set(matching_names(key, (wanted,), names, whole=True)[0])
    ends = set(wanted)
    return {name for name in names if any(name.split(".", cut)[-1] in ends for cut in range(name.count(".") + 1))}


def _by_pattern(key: str, values: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """Give each module the value of the first pattern that matches the end of its name."""
    matches = zip(matching_names(key, tuple(values), names, r"(.*\.)?(%s)$"), values.values(), strict=True)
    return {name: value for matched, value in reversed(list(matches)) for name in matched}


def refuse(key: str, reason: str) -> InvalidCheckpoint:
    return InvalidCheckpoint(f"adapter_config.json: {key} {reason}")
