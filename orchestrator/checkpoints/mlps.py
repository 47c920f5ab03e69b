"""The specs of a layer's second half: one MLP, or a mixture of experts."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

from orchestrator.checkpoints.config import Config, count, refuse
from orchestrator.checkpoints.weight_specs import Clamp, ExpertMatmul, Matmul, Module, Norm, Vector, WeightSpec


@dataclass(frozen=True)
class Mlp:
    intermediate_size: int
    bias: bool = False

    @classmethod
    def from_config(cls, config: Config, *, bias: bool = False) -> Self:
        return cls(count(config, "intermediate_size"), bias)

    def weights(self, layer: str, norm: Norm) -> dict[str, WeightSpec]:
        return self.matmuls(f"{layer}.mlp", norm.size, "hidden")

    def matmuls(self, name: str, hidden: int, writes: str) -> dict[str, WeightSpec]:
        inner = self.intermediate_size
        gate, up = Module(f"{name}.gate_proj", inner), Module(f"{name}.up_proj", inner)
        return {
            "gate_up": Matmul((gate, up), hidden, self.bias, "gated", gated=True),
            "down": Matmul((Module(f"{name}.down_proj", hidden),), inner, self.bias, writes),
        }


@dataclass(frozen=True)
class Router:
    """How a token's logits choose its experts, and weight them.

    An expert's score is the softmax or the sigmoid of the logits. Its key is its score plus its choice bias, or its
    logit if there is no such bias. The experts with the highest keys are chosen, and of equal keys the lower id comes
    first. They are listed, and their results are added, in that order.
    """

    num_experts: int
    top_k: int
    sigmoid: bool = False
    bias: bool = False
    """Whether the logits have a bias."""
    choice_bias: bool = False
    num_groups: int = 1
    top_groups: int = 1
    """Only the experts of this many groups can be chosen. A group's key is the sum of its two highest."""
    least_total: float | None = 0.0
    """The chosen scores are divided by their sum, or by this if it is more. `None` leaves them as they are."""
    scale: float = 1.0
    """Last, the weights are multiplied by this."""

    @classmethod
    def from_config(cls, config: Config, experts_key: str, top_k_key: str = "num_experts_per_tok", **more: Any) -> Self:
        router = cls(count(config, experts_key), count(config, top_k_key), **more)
        size, rest = divmod(router.num_experts, router.num_groups)
        if rest or (size < 2 and router.num_groups > 1):
            raise refuse("n_group", f"{router.num_groups} must divide {experts_key} into groups of two or more")
        if router.top_groups > router.num_groups:
            raise refuse("topk_group", f"{router.top_groups} is more than n_group ({router.num_groups})")
        if router.top_k > (most := size * router.top_groups):
            raise refuse(top_k_key, f"{router.top_k} is more than the {most} experts that can be chosen")
        if router.num_experts >= 2**15:
            raise refuse(experts_key, f"{router.num_experts} is not supported (at most {2**15 - 1})")
        return router


class MixtureNames(NamedTuple):
    """The names of a mixture's modules in transformers 5. All but the first are inside the first."""

    block: str = "mlp"
    router: str = "gate"
    choice_bias: str = "gate.e_score_correction_bias"
    choice_bias_axes: tuple[int, ...] = ()
    """The axes that it has before the experts'."""
    shared: str = "shared_experts"


@dataclass(frozen=True)
class Mixture:
    router: Router
    expert_size: int
    shared: Mlp | None = None
    """Every token goes through this too. Its result is added after those of the chosen experts."""
    shared_gate: bool = False
    """Whether that result is multiplied by a sigmoid. Its logit follows the experts' in a row of the router's."""
    clamp: Clamp | None = None
    """It marks gpt-oss's experts, which also have biases and are stored transposed."""
    names: MixtureNames = MixtureNames()  # noqa: RUF009

    def weights(self, layer: str, norm: Norm) -> dict[str, WeightSpec]:
        names, hidden, experts = self.names, norm.size, self.router.num_experts
        name, is_clamped = f"{layer}.{names.block}", self.clamp is not None
        gates = [Module(f"{name}.{names.router}", experts)]
        gates += [Module(f"{name}.shared_expert_gate", 1)] * self.shared_gate
        choice_bias = Vector(f"{name}.{names.choice_bias}", (*names.choice_bias_axes, experts))
        stack = partial(ExpertMatmul, bias=is_clamped, count=experts, transposed=is_clamped)
        gate_up = (Module(f"{name}.experts.gate_up_proj", self.expert_size),) * 2
        down = (Module(f"{name}.experts.down_proj", hidden),)
        return {
            "router": Matmul(tuple(gates), hidden, self.router.bias, "router_logits", keeps_type=True),
            **({"choice_bias": choice_bias} if self.router.choice_bias else {}),
            "experts_gate_up": stack(gate_up, hidden, writes="experts_gated", gated=True, clamp=self.clamp),
            "experts_down": stack(down, self.expert_size, writes="experts_results"),
            **(self.shared.matmuls(f"{name}.{names.shared}", hidden, "shared") if self.shared else {}),
        }
