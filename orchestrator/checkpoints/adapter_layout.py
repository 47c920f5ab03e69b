"""Works out which pairs of A and B an adapter must have, and which stored matrix each of them changes.

PEFT adapts a linear module, or a parameter of any module. Under transformers 4, every expert has modules of its own.
Under transformers 5, a layer's experts have two parameters between them, and a router has one.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from orchestrator.checkpoints.adapter_config import MAX_RANK, MERGE_INSTEAD, AdapterConfig, refuse
from orchestrator.checkpoints.architecture import EMBEDDING, Architecture
from orchestrator.checkpoints.weight_specs import ExpertMatmul, Shapes
from orchestrator.errors import InvalidCheckpoint

EMBEDDING_MODULE = EMBEDDING.removesuffix(".weight")
ADAPTS_EMBEDDINGS = f"adapts the embeddings, which is not supported; leave embed_tokens out, or {MERGE_INSTEAD}"
NOT_A_HALF = "is not the lora_A or lora_B weight of one of this model's linear layers"

_CONVERTED_FAMILIES = {"qwen3_moe", "ernie4_5_moe", "glm4_moe", "glm4_moe_lite", "deepseek_v3"}
"""In these, PEFT takes the names of transformers 4's experts and routers to mean the parameters that replaced them."""
_FUSED = re.compile(r".*\.experts(\.base_layer)?")
_ONE_EXPERT = re.compile(r".*\.experts\.\d+\.\w+")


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
    is_converted = architecture.model_type in _CONVERTED_FAMILIES
    is_fused = any(map(_FUSED.fullmatch, saved))
    separate = any(map(_ONE_EXPERT.fullmatch, saved)) or (is_converted and not is_fused)
    offered = _offered(architecture, saved, separate_experts=separate and not is_fused)
    if is_converted and is_fused:
        config = config.for_fused_experts(list(offered.modules), offered.routers)
    if fixed := config.parameters(offered.fixed):
        raise refuse("target_parameters", f"has {fixed[0]}, which is not supported; {MERGE_INSTEAD}")
    parameters = _nested({name: offered.parameters[name] for name in config.parameters(list(offered.parameters))})
    _check_peft_version(config, architecture, parameters.values())

    # Only some routers were linear modules under transformers 4, so `all-linear` leaves them to the file.
    not_linear = {*offered.routers.difference(saved), architecture.head.modules[0].name}
    embedding = _spelled(EMBEDDING_MODULE, saved)
    targets = config.targets([embedding, *offered.modules], {embedding, *not_linear})
    if targets is None:
        targets = set(offered.modules).intersection(saved)
    if embedding in targets:
        raise refuse("target_modules", ADAPTS_EMBEDDINGS)
    taken = {pair.module for pair in parameters.values()}
    chosen = {name: pair for name, pair in offered.modules.items() if name in targets and name not in taken}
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
    prefix = _spelled("model.", saved)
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
            if separate_experts and not matmul.transposed:
                offered.modules.update((pair.module, pair) for pair in _separate_pairs(experts, matmul))
    offered.routers.update(map(spelled, routers))
    offered.fixed.extend(name for name in map(spelled, architecture.tensor_shapes()) if name not in offered.parameters)
    return offered


def _spelled(name: str, saved: Collection[str]) -> str:
    """A model with a vision tower keeps its text model one level down."""
    is_nested = any(module.startswith("model.language_model.") for module in saved)
    return name.replace("model.", "model.language_model.", is_nested)


def _separate_pairs(experts: str, matmul: ExpertMatmul) -> Iterator[Pair]:
    outputs = matmul.modules[0].outputs
    for expert in range(matmul.count):
        for index, module in enumerate(("gate_proj", "up_proj") if matmul.gated else ("down_proj",)):
            yield Pair(
                f"{experts}.{expert}.{module}", matmul.name, outputs, matmul.inputs, 1, (expert, index * outputs)
            )


def _nested(parameters: dict[str, Pair]) -> dict[str, Pair]:
    """PEFT wraps a module once for each adapted parameter, so the wrapper of `down_proj` holds that of the gate."""
    return {
        name: replace(pair, module=f"{pair.module}.base_layer")
        if name.endswith(".gate_up_proj") and f"{pair.module}.down_proj" in parameters
        else pair
        for name, pair in parameters.items()
    }


def _check_peft_version(config: AdapterConfig, architecture: Architecture, pairs: Collection[Pair]) -> None:
    """An older PEFT took all experts to be [inputs, outputs]. If they are square, no shape would show the mistake."""
    is_transposed = any(isinstance(spec, ExpertMatmul) and spec.transposed for spec in architecture.lora_targets)
    is_old = re.match(r"0\.1[0-8]\.", config.peft_version or "")
    if is_old and not is_transposed and any(_FUSED.fullmatch(pair.module) for pair in pairs):
        raise refuse(
            "peft_version",
            f"is {config.peft_version}, which adapts these experts with their inputs and outputs swapped; "
            f"train with PEFT 0.19 or later, or {MERGE_INSTEAD}",
        )


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
