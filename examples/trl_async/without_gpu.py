"""Replacements for the three helpers of TRL's AsyncGRPOTrainer that need a GPU."""

from types import SimpleNamespace
from typing import Any

import torch
from trl.trainer import async_grpo_trainer


def replace_helpers() -> None:
    async_grpo_trainer.get_peak_flops_per_device = lambda *_: None  # Only a utilisation metric needs it.
    async_grpo_trainer.get_target_dtype = lambda *_: None  # Attention stays in the model's own type.
    async_grpo_trainer._flash_attn = lambda *_: SimpleNamespace(flash_attn_varlen_func=_packed_attention)


def _packed_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    softmax_scale: float | None,
    window_size: tuple[int, int],
    softcap: float = 0,
    **_: Any,
) -> torch.Tensor:
    """Causal attention over segments that lie end to end in [tokens, heads, size] tensors.

    A segment's queries belong to the last of its keys. Each sees `window_size[0]` keys before its own, or all if that
    is -1.
    """
    if softcap:
        raise NotImplementedError("without a GPU, this example does not support capped scores")
    segments = zip(_split(query, cu_seqlens_q), _split(key, cu_seqlens_k), _split(value, cu_seqlens_k), strict=True)
    outputs = []
    for queries, keys, values in segments:
        rows, columns = queries.shape[2], keys.shape[2]
        visible = torch.ones(rows, columns, dtype=torch.bool).tril(columns - rows)
        if window_size[0] >= 0:
            visible = visible.triu(columns - rows - window_size[0])
        outputs.append(
            torch.nn.functional.scaled_dot_product_attention(
                queries, keys, values, visible, scale=softmax_scale, enable_gqa=True
            )
        )
    return torch.cat(outputs, dim=2)[0].transpose(0, 1)


def _split(packed: torch.Tensor, bounds: torch.Tensor) -> Any:
    """Return each segment as [1, heads, tokens, size]."""
    return packed.transpose(0, 1)[None].split(bounds.diff().tolist(), dim=2)
