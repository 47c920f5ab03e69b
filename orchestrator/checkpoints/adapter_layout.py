"""Works out which pairs of A and B an adapter must have, and which stored matrix each of them changes.

PEFT adapts a linear module, or a parameter of any module. Under transformers 4, every expert has modules of its own.
Under transformers 5, a layer's experts have two parameters between them, and a router has one.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from orchestrator.checkpoints.adapter_config import MAX_RANK, MERGE_INSTEAD, AdapterConfig, refuse
from orchestrator.checkpoints.architecture import EMBEDDING, Architecture
from orchestrator.checkpoints.names import SINGLE_EXPERT, own_name, single_experts
from orchestrator.checkpoints.weight_specs import ExpertMatmul, Shapes
from orchestrator.errors import InvalidCheckpoint

ADAPTS_EMBEDDINGS = f"adapts the embeddings, which is not supported; leave embed_tokens out, or {MERGE_INSTEAD}"
NOT_A_HALF = "is not the lora_A or lora_B weight of one of this model's linear layers"

_CONVERTED_FAMILIES = {"qwen3_moe", "ernie4_5_moe", "glm4_moe", "glm4_moe_lite", "deepseek_v3"}
"""In these, PEFT takes the names of transformers 4's experts and routers to mean the parameters that replaced them."""
_FUSED = re.compile(r".*\.experts(\.base_layer)?")


@dataclass(frozen=True)
class Pair:
    """One A and its B, as PEFT saves them."""

    module: str
    """Its tensors are `<module>.lora_A.weight` and `<module>.lora_B.weight`."""
    stored_as: str
    outputs: int
    inputs: int
    experts: int = 1
    """A pair for fused experts has `rank` rows of A and columns of B for each."""
    place: tuple[int, int] | None = None
    """A pair for one expert's module has the expert's id here, and its first output in the stored matrix."""
    rank: int = 0
    scale: float = 0.0

    @property
    def shapes(self) -> Shapes:
        width = self.experts * self.rank
        return {
            f"{self.module}.lora_A.weight": (width, self.inputs),
            f"{self.module}.lora_B.weight": (self.outputs, width),
        }


class _Offered(NamedTuple):
    """What the trainer's model offers PEFT, by the names that a config is matched with."""

    modules: dict[str, Pair]
    parameters: dict[str, Pair]
    routers: set[str]
    fixed: list[str]
    """The parameters that no adapter of ours can change."""


class PeftTarget(NamedTuple):
    """How PEFT adapts a stored matrix under transformers 5."""

    key: str
    """The name that a config's targets and patterns are matched with."""
    is_parameter: bool
    pair: Pair


def peft_targets(architecture: Architecture, adapted: Collection[str]) -> dict[str, PeftTarget]:
    """Return a target for each of `linear_shapes`. The pairs are named as in an adapter that changes `adapted`."""
    offered = _offered(architecture, (), separate_experts=False)
    chosen = _nested({key: pair for key, pair in offered.parameters.items() if pair.stored_as in adapted})
    targets = {}
    for key, pair in (offered.parameters | chosen).items():
        is_linear = pair.module in offered.modules and pair.module not in offered.routers
        targets[pair.stored_as] = PeftTarget(pair.module if is_linear else key, not is_linear, pair)
    return targets


def linear_shapes(architecture: Architecture) -> Shapes:
    """Return the shape of each matrix that an adapter may change. A tied output head is one of them."""
    return {name: shape for matmul in architecture.lora_targets for name, shape in matmul.adaptable.items()}


def adapted_pairs(
    source: Path | str, config: AdapterConfig, architecture: Architecture, saved: Collection[str]
) -> list[Pair]:
    """Return an adapter's pairs, once its config agrees with `saved`, the modules for which it has tensors."""
    pairs = targeted_pairs(config, architecture, saved)
    targets = {pair.module for pair in pairs}
    if extra := [name for name in saved if name not in targets]:
        offered = _offered(architecture, saved, separate_experts=True)
        known = {pair.module for pair in (*offered.modules.values(), *offered.parameters.values())}
        for name in extra:
            if name.removesuffix(".base_layer") not in known:
                raise InvalidCheckpoint(f"{source}: tensor {name}.lora_* {NOT_A_HALF}")
    missing = sorted(targets.difference(saved))
    if missing and not any(map(_FUSED.fullmatch, extra)):
        raise InvalidCheckpoint(f"{source} has no tensors for {_some(missing)}, which its config targets")
    if extra:
        hint = "; only target_parameters says which of the experts' parameters these adapt"
        raise InvalidCheckpoint(
            f"{source} has tensors for {_some(extra)}, which its config does not target"
            + hint * any(map(_FUSED.fullmatch, extra))
        )
    return pairs


def targeted_pairs(config: AdapterConfig, architecture: Architecture, saved: Collection[str]) -> list[Pair]:
    """Return the pairs that PEFT makes of a config. The names in `saved` show how the trainer's model was built."""
    # An older PEFT may have passed over fused experts, and the config that it saved says all that it did.
    is_converted = architecture.model_type in _CONVERTED_FAMILIES and not config.is_older_than(0, 22)
    is_fused = any(map(_FUSED.fullmatch, saved))
    separate = not is_fused and (is_converted or any(map(SINGLE_EXPERT.search, saved)))
    offered = _offered(architecture, saved, separate_experts=separate)
    if is_fused:
        _check_peft_version(config, architecture)
    if is_converted and is_fused:
        config = config.for_fused_experts(list(offered.modules), offered.routers)
    if fixed := config.parameters(offered.fixed):
        raise refuse("target_parameters", f"has {fixed[0]}, which is not supported; {MERGE_INSTEAD}")
    parameters = _nested({name: offered.parameters[name] for name in config.parameters(list(offered.parameters))})

    # Only some routers were linear modules under transformers 4, so `all-linear` leaves them to the file.
    not_linear = {*offered.routers.difference(saved), architecture.head.modules[0].name}
    embedding = EMBEDDING.replace("model.", _text_model(architecture, saved)).removesuffix(".weight")
    targets = config.targets([embedding, *offered.modules], {embedding, *not_linear})
    if targets is None:
        targets = set(offered.modules).intersection(saved)
    if embedding in targets:
        raise refuse("target_modules", ADAPTS_EMBEDDINGS)
    taken = {pair.module for pair in parameters.values()}
    chosen = {name: pair for name, pair in offered.modules.items() if name in targets and name not in taken}
    if is_converted and not any(map(SINGLE_EXPERT.search, saved)):
        _check_routers(config, sorted(offered.routers.intersection(chosen)))
    chosen |= parameters
    pairs = [replace(chosen[name], **layer._asdict()) for name, layer in config.layers(list(chosen)).items()]
    order = {name: index for index, name in enumerate(linear_shapes(architecture))}
    return sorted(pairs, key=lambda pair: order[pair.stored_as])


def stored_rank(source: Path | str, pairs: list[Pair]) -> int:
    """The rank of the stored matrix that these pairs change. One expert's gate and `up` lie side by side in it."""
    ranks: dict[int, int] = {}
    for pair in pairs:
        expert = pair.place[0] if pair.place else 0
        ranks[expert] = ranks.get(expert, 0) + pair.rank
    if (rank := max(ranks.values())) > MAX_RANK:
        raise InvalidCheckpoint(
            f"{source}: {pairs[0].stored_as} would have rank {rank}, since the ranks of an expert's gate_proj and "
            f"up_proj add up, and the most that is supported is {MAX_RANK}; use an r of {MAX_RANK // 2} or less"
        )
    return rank


def _offered(architecture: Architecture, saved: Collection[str], *, separate_experts: bool) -> _Offered:
    prefix, singles = _text_model(architecture, saved), single_experts(architecture) if separate_experts else {}
    # Under transformers 4, Granite's router holds a linear module of this name.
    inner = ".layer" * any(name.endswith(".router.layer") for name in saved)
    routers = {spec.modules[0].name for spec in architecture.lora_targets if spec.writes == "router_logits"}
    offered = _Offered({}, {}, set(), [])

    def spelled(name: str) -> str:
        return re.sub(r"^model\.", prefix, name) + inner * (name in routers)

    for matmul in architecture.lora_targets:
        for name, (*_, outputs, inputs) in matmul.adaptable.items():
            if not isinstance(matmul, ExpertMatmul):
                pair = Pair(spelled(name), name, outputs, inputs)
                offered.modules[pair.module] = offered.parameters[f"{pair.module}.weight"] = pair
                continue
            experts = spelled(name).rpartition(".")[0]
            offered.parameters[spelled(name)] = Pair(experts, name, outputs, inputs, matmul.count)
            for index, (single, shape) in enumerate(singles.get(name, {}).items()):
                expert, first_output = divmod(index * shape[0], outputs)
                module = spelled(single).removesuffix(".weight")
                offered.modules[module] = Pair(module, name, shape[0], inputs, place=(expert, first_output))
    offered.routers.update(map(spelled, routers))
    offered.fixed.extend(name for name in map(spelled, architecture.tensor_shapes()) if name not in offered.parameters)
    return offered


def _text_model(architecture: Architecture, saved: Collection[str]) -> str:
    """Return the start of its layers' names. A model with a vision tower keeps its text model further down."""
    start = next((name.partition("layers.")[0] for name in saved if "layers." in name), "")
    return start if own_name(start, architecture) == "model." else "model."


def _nested(parameters: dict[str, Pair]) -> dict[str, Pair]:
    """PEFT wraps a module once for each adapted parameter, so the wrapper of `down_proj` holds that of the gate."""
    return {
        name: replace(pair, module=f"{pair.module}.base_layer")
        if name.endswith(".gate_up_proj") and f"{pair.module}.down_proj" in parameters
        else pair
        for name, pair in parameters.items()
    }


def _check_peft_version(config: AdapterConfig, architecture: Architecture) -> None:
    """PEFT used to mistake the experts' inputs for their outputs. If they are square, no shape would show that."""
    is_transposed = any(isinstance(spec, ExpertMatmul) and spec.transposed for spec in architecture.lora_targets)
    if config.is_older_than(0, 19, 1) and not (is_transposed and config.is_older_than(0, 19)):
        raise refuse(
            "peft_version",
            f"is {config.peft_version}, which adapts these experts with their inputs and outputs swapped; "
            f"train with PEFT 0.19.1 or later, or {MERGE_INSTEAD}",
        )


def _check_routers(config: AdapterConfig, routers: list[str]) -> None:
    """Only the experts' tensors would show whether PEFT took these for modules, or turned them into parameters."""
    as_modules, as_parameters = (config.layers([name + end for name in routers]) for end in ("", ".weight"))
    if list(as_modules.values()) != list(as_parameters.values()):
        raise refuse(
            "alpha_pattern or rank_pattern",
            "gives a router one scale as the module `gate` and another as the parameter `gate.weight`; "
            "pass the config that PEFT saves, or write a pattern that matches both",
        )


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
