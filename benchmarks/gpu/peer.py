"""What the engine is compared with: PyTorch's copies and matmuls, and transformers' `generate` or a plain loop."""

import importlib.util
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from benchmarks.gpu.models import INTERPRETED
from orchestrator.checkpoints.architecture import EMBEDDING, OUTPUT_HEAD, Architecture

DEVICE = "cpu" if INTERPRETED else "cuda"


def seconds(call: Callable[[], object], repeats: int) -> float:
    """The time of one call, after one that warms up."""

    def run(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    run(1)
    return run(repeats)


def bandwidth() -> float:
    """Bytes a second that a large copy reads and writes."""
    source = torch.zeros(1 << (24 if INTERPRETED else 31), dtype=torch.uint8, device=DEVICE)
    target = torch.empty_like(source)
    return 2 * len(source) / seconds(lambda: target.copy_(source), 20)


def random(*shape: int) -> Any:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE) / shape[-1] ** 0.5


def matmul_seconds(rows: int, inputs: int, outputs: int, repeats: int) -> float:
    left, right = random(rows, inputs), random(outputs, inputs)
    return seconds(lambda: functional.linear(left, right), repeats)


def give_back() -> None:
    if DEVICE == "cuda":
        torch.cuda.empty_cache()


@torch.inference_mode()
def groups(config: dict[str, Any], prompts: list[list[int]], n: int, tokens: int) -> tuple[str, float]:
    """The peer's name, and its seconds for `n` samples of each prompt."""
    if importlib.util.find_spec("transformers"):
        name, generate = "transformers' generate", _transformers(config)
    else:
        name, generate = "a plain PyTorch loop", _PlainModel(Architecture.from_config(config)).generate
    ids = torch.tensor(prompts, device=DEVICE).repeat_interleave(n, 0)
    generate(ids[:2, :8], 2).tolist()
    start = time.perf_counter()
    output = generate(ids, tokens).tolist()
    elapsed = time.perf_counter() - start
    assert len(output[0]) == ids.shape[1] + tokens
    return name, elapsed


def _transformers(config: dict[str, Any]) -> Callable[[Any, int], Any]:
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.bfloat16).eval()
    plain = {"do_sample": True, "top_k": None, "eos_token_id": None, "pad_token_id": 0}
    return lambda ids, tokens: model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, **plain)


class _PlainModel:
    """A Qwen3 decoder with one dense KV cache for the whole batch."""

    def __init__(self, model: Architecture) -> None:
        self._model = model
        self._weights = {name: random(*shape) for name, shape in model.tensor_shapes().items()}

    def generate(self, ids: Any, tokens: int) -> Any:
        model, (batch, length) = self._model, ids.shape
        shape = (len(model.layers), 2, batch, model.layers[0].attention.num_kv_heads, length + tokens, model.head_dim)
        cache, start = torch.empty(shape, dtype=torch.bfloat16, device=DEVICE), 0
        for _ in range(tokens):
            drawn = torch.multinomial(self._logits(ids[:, start:], start, cache).float().softmax(-1), 1)
            ids, start = torch.cat([ids, drawn], 1), ids.shape[1]
        return ids

    def _logits(self, ids: Any, start: int, cache: Any) -> Any:
        model, end = self._model, start + ids.shape[1]
        frequencies = model.rope_theta ** -(torch.arange(0, model.head_dim, 2, device=DEVICE) / model.head_dim)
        angles = torch.arange(start, end, device=DEVICE)[:, None] * frequencies
        cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()

        def linear(rows: Any, name: str) -> Any:
            return functional.linear(rows, self._weights[f"{name}.weight"])

        def norm(rows: Any, name: str) -> Any:
            return functional.rms_norm(rows, rows.shape[-1:], self._weights[f"{name}.weight"], model.rms_norm_eps)

        def heads(rows: Any, name: str) -> Any:
            return linear(rows, f"{name}_proj").unflatten(-1, (-1, model.head_dim)).transpose(1, 2)

        def rotated(rows: Any, name: str) -> Any:
            low, high = norm(heads(rows, name), f"{name}_norm").chunk(2, -1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

        hidden = self._weights[EMBEDDING][ids]
        for index, (keys, values) in enumerate(cache):
            layer = f"model.layers.{index}"
            rows, attention = norm(hidden, f"{layer}.input_layernorm"), f"{layer}.self_attn"
            keys[:, :, start:end] = rotated(rows, f"{attention}.k")
            values[:, :, start:end] = heads(rows, f"{attention}.v")
            operands = rotated(rows, f"{attention}.q"), keys[:, :, :end], values[:, :, :end]
            mixed = functional.scaled_dot_matmul_attention(*operands, is_causal=not start, enable_gqa=True)
            hidden = hidden + linear(mixed.transpose(1, 2).flatten(2), f"{attention}.o_proj")
            rows = norm(hidden, f"{layer}.post_attention_layernorm")
            inner = functional.silu(linear(rows, f"{layer}.mlp.gate_proj")) * linear(rows, f"{layer}.mlp.up_proj")
            hidden = hidden + linear(inner, f"{layer}.mlp.down_proj")
        head = self._weights[EMBEDDING if model.tied_embeddings else OUTPUT_HEAD]
        return functional.linear(norm(hidden[:, -1], "model.norm"), head)
