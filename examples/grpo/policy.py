"""The trainer's own Llama, in Paddle. Only its upper layers learn."""

from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.nn import functional

from orchestrator import Batch
from orchestrator.checkpoints.architecture import EMBEDDING, OUTPUT_HEAD, Architecture
from orchestrator.checkpoints.reader import open_checkpoint

Tensor = Any


class PrefixTree:
    """A batch as a tree of distinct prefixes, so a group's prompt and the system prompt are computed only once."""

    def __init__(self, batch: Batch) -> None:
        nodes: dict[tuple[int, int], int] = {}
        self.parents = np.zeros_like(batch.token_ids)
        """For each token of the batch, the node whose output predicts it."""
        for row, length in enumerate(batch.attention_mask.sum(axis=1)):
            node = -1
            for column in range(length - 1):
                node = nodes.setdefault((node, batch.token_ids[row, column]), len(nodes))
                self.parents[row, column + 1] = node
        self.token_ids = np.array([token for _, token in nodes])
        self.attends_to = np.eye(len(nodes), dtype=bool)
        for (parent, _), node in nodes.items():
            if parent >= 0:
                self.attends_to[node] |= self.attends_to[parent]
        self.positions = self.attends_to.sum(axis=1) - 1


class Policy:
    def __init__(self, folder: Path, trained_layers: int) -> None:
        self._shape = shape = Architecture.from_folder(folder)
        if shape.model_type != "llama" or shape.rope_scaling or any(".bias" in name for name in shape.tensor_shapes()):
            raise SystemExit("this example's trainer knows only Llama without biases or rope scaling")
        with open_checkpoint(folder, shape) as saved:
            self._stored = {name: np.concatenate([*one.pieces()]).reshape(one.shape) for name, one in saved.items()}
        upper = tuple(f"model.layers.{layer}." for layer in range(len(shape.layers))[-trained_layers:])
        self._weights = {
            name: paddle.to_tensor(array.astype(np.float32), stop_gradient=not name.startswith(upper))
            for name, array in self._stored.items()
        }
        self.trained = {name: weight for name, weight in self._weights.items() if not weight.stop_gradient}

    def state_dict(self) -> dict[str, Any]:
        """Return a copy that later steps do not change. Frozen weights keep the checkpoint's smaller type."""
        return self._stored | {name: weight.detach().clone() for name, weight in self.trained.items()}

    def logprobs(self, batch: Batch) -> Tensor:
        """Return the sampled tokens' log-probabilities, in the order of `batch.logprobs[batch.loss_mask]`."""
        tree = PrefixTree(batch)
        mask = paddle.to_tensor(np.where(tree.attends_to, 0, -np.inf).astype(np.float32))
        half = self._shape.rotary_dim // 2
        angles = np.outer(tree.positions, self._shape.rope_theta ** (-np.arange(half) / half))
        rotation = [paddle.to_tensor(part(angles).astype(np.float32)) for part in (np.cos, np.sin)]

        x = functional.embedding(paddle.to_tensor(tree.token_ids), self._weights[EMBEDDING])
        for layer in (f"model.layers.{index}" for index in range(len(self._shape.layers))):
            x = x + self._attention(self._norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn", mask, rotation)
            x = x + self._mlp(self._norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")

        # The head is the largest matrix, so it gets only the nodes that predict a sampled token.
        nodes, rows = np.unique(tree.parents[batch.loss_mask], return_inverse=True)
        head = self._weights[EMBEDDING if self._shape.tied_embeddings else OUTPUT_HEAD]
        logits = paddle.matmul(self._norm(paddle.gather(x, paddle.to_tensor(nodes)), "model.norm"), head, False, True)
        places = paddle.to_tensor(np.stack([rows, batch.token_ids[batch.loss_mask]], axis=1))
        return paddle.log(paddle.gather_nd(functional.softmax(logits), places))

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return paddle.matmul(x, self._weights[f"{name}.weight"], transpose_y=True)

    def _norm(self, x: Tensor, name: str) -> Tensor:
        scale = paddle.rsqrt((x * x).mean(axis=-1, keepdim=True) + self._shape.rms_norm_eps)
        return x * scale * self._weights[f"{name}.weight"]

    def _mlp(self, x: Tensor, name: str) -> Tensor:
        gated = functional.silu(self._linear(x, f"{name}.gate_proj")) * self._linear(x, f"{name}.up_proj")
        return self._linear(gated, f"{name}.down_proj")

    def _attention(self, x: Tensor, name: str, mask: Tensor, rotation: list[Tensor]) -> Tensor:
        (spec,) = self._shape.attentions
        length, size, groups = x.shape[0], spec.head_dim, spec.num_kv_heads

        def heads(which: str) -> Tensor:
            return self._linear(x, f"{name}.{which}_proj").reshape([length, -1, size]).transpose([1, 0, 2])

        def rotate(y: Tensor) -> Tensor:
            (cos, sin), (first, second) = rotation, y.chunk(2, axis=-1)
            return paddle.concat([first * cos - second * sin, second * cos + first * sin], axis=-1)

        queries = rotate(heads("q")).reshape([groups, -1, size]) * size**-0.5
        scores = paddle.matmul(queries, rotate(heads("k")), transpose_y=True).reshape([-1, length, length]) + mask
        mixed = paddle.matmul(functional.softmax(scores).reshape([groups, -1, length]), heads("v"))
        mixed = mixed.reshape([-1, length, size]).transpose([1, 0, 2]).reshape([length, -1])
        return self._linear(mixed, f"{name}.o_proj")
