"""Makes a mixture of experts in transformers 5 use the experts that the fleet used."""

import re
from functools import partial
from typing import Any

import torch

_ROUTER = re.compile(r"\.layers\.(\d+)\.(?:mlp|block_sparse_moe)\.(?:gate|router)$")


class RoutingReplay:
    """Make it before PEFT wraps the model, and set `experts` before each forward pass."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.experts: torch.Tensor | None = None
        """`Batch.routed_experts`, or `None` to let the routers choose. Keep it until the backward pass has ended."""
        self.own_choices: dict[int, torch.Tensor] = {}
        """What each layer's router chose by itself in the last pass, as [rows * tokens, k]."""
        for name, module in model.named_modules():
            if match := _ROUTER.search(name):
                module.register_forward_hook(partial(self._route, int(match[1])))

    def differing(self, experts: torch.Tensor) -> torch.Tensor:
        """Return, as [rows, tokens], whether a router chose other experts than these in any layer of the last pass."""
        own = torch.stack(list(self.own_choices.values()), dim=1).unflatten(0, experts.shape[:2])
        given = experts[:, :, list(self.own_choices)]
        return ((own.sort().values != given.sort().values) & (given >= 0)).flatten(2).any(-1)

    def _route(self, layer: int, router: Any, _: Any, output: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        logits, own_weights, own = output
        self.own_choices[layer] = own
        if self.experts is None:
            return output
        given = self.experts[:, :, layer].flatten(0, 1).to(own)
        chosen = torch.where(given >= 0, given, own)  # Padding and a row's last token have no experts.
        return logits, _weights(router, logits.float(), chosen).to(own_weights.dtype), chosen


def _weights(router: Any, logits: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    """The weights come from the trainer's own logits, so the router still gets its gradient."""
    is_sigmoid = hasattr(router, "e_score_correction_bias")  # DeepSeek's and GLM's routers hold this themselves.
    weights = (logits.sigmoid() if is_sigmoid else logits.softmax(-1)).gather(-1, chosen)
    if getattr(router, "norm_topk_prob", True):
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * getattr(router, "routed_scaling_factor", 1.0)
