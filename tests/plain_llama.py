"""A Llama forward pass in float64 with no cache. It is the tests' oracle, so it shares no code with Regatta."""

import copy
import json
import re
from pathlib import Path

import numpy as np


def logprobs(folder, token_ids):
    """[positions, vocab]: row i is the distribution of the token that follows token_ids[i]."""
    return PlainLlama(folder).logprobs(token_ids)


class PlainLlama:
    """Holds the weights, for scoring many sequences or outliving the folder."""

    def __init__(self, folder):
        # A GPU host may lack these two, and gives `of_tensors` its weights.
        import ml_dtypes  # noqa: F401  (It teaches NumPy, and so safetensors, about bfloat16.)
        from safetensors.numpy import load_file

        tensors = load_file(Path(folder, "model.safetensors"))
        config = json.loads(Path(folder, "config.json").read_text())
        self._hold(config, {name: tensor.astype(np.float64) for name, tensor in tensors.items()})

    @classmethod
    def of_tensors(cls, config, weights):
        model = cls.__new__(cls)
        model._hold(config, weights)
        return model

    def _hold(self, config, weights):
        if config["model_type"] == "ernie4_5" or config.get("rope_scaling") or config.get("rope_parameters"):
            raise ValueError("the oracle knows only Llama, Qwen2 and Qwen3, without rope scaling")
        self.config, self.weights, self.lora = config, weights, {}

    def with_adapter(self, folder):
        """The same weights under the LoRA adapter of a PEFT folder, which may be deleted afterwards."""
        import ml_dtypes  # noqa: F401
        from safetensors.numpy import load_file

        config = json.loads(Path(folder, "adapter_config.json").read_text())
        tensors = load_file(Path(folder, "adapter_model.safetensors"))
        lora = {}
        for name in (name for name in tensors if name.endswith(".lora_A.weight")):
            module = name.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
            a, b = (tensors[name.replace("lora_A", half)].astype(np.float64) for half in ("lora_A", "lora_B"))
            patterns = (config.get("alpha_pattern") or {}).items()
            alphas = [alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module)]
            divisor = len(a) ** 0.5 if config.get("use_rslora") else len(a)
            lora[module] = a, b * [*alphas, config["lora_alpha"]][0] / divisor
        return self.with_lora(lora)

    def with_lora(self, lora):
        """`lora` has `(a, b)` by module, and that module's output gains `b @ a @ x`."""
        model = copy.copy(self)
        model.lora = lora
        return model

    def readings(self, token_ids):
        """Yield each result that rounding may lead to, as log-probabilities and any routed experts."""
        yield self.logprobs(token_ids), None

    def logprobs(self, token_ids):
        embedding = self.weights["model.embed_tokens.weight"]
        x = embedding[list(token_ids)].astype(np.float64)
        for index in range(self.config["num_hidden_layers"]):
            layer = f"model.layers.{index}"
            x = x + self._attention(self._norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn")
            x = x + self._mlp(self._norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
        head = embedding if self.config.get("tie_word_embeddings") else self.weights["lm_head.weight"]
        x = self._norm(x, "model.norm")
        return _log_softmax(self._product(x, head.T) + self._update(x, "lm_head"))

    def _product(self, left, right):
        return left @ right

    def _linear(self, x, name):
        product = self._product(x, self.weights[f"{name}.weight"].T) + self._update(x, name)
        return product + self.weights.get(f"{name}.bias", 0)

    def _update(self, x, name):
        if name not in self.lora:
            return 0
        a, b = self.lora[name]
        return self._product(self._product(x, a.T), b.T)

    def _norm(self, x, name):
        mean_square = (x * x).mean(axis=-1, keepdims=True)
        return x / np.sqrt(mean_square + self.config["rms_norm_eps"]) * self.weights[f"{name}.weight"]

    def _mlp(self, x, name):
        gate = self._linear(x, f"{name}.gate_proj")
        return self._linear(gate / (1 + np.exp(-gate)) * self._linear(x, f"{name}.up_proj"), f"{name}.down_proj")

    def _attention(self, x, name):
        length, heads, kv_heads = len(x), self.config["num_attention_heads"], self.config["num_key_value_heads"]

        def project(which, count):
            split = self._linear(x, f"{name}.{which}_proj").reshape(length, count, -1).transpose(1, 0, 2)
            if f"{name}.{which}_norm.weight" in self.weights:
                split = self._norm(split, f"{name}.{which}_norm")
            return split.repeat(heads // count, axis=0)

        q, k, v = self._rotate(project("q", heads)), self._rotate(project("k", kv_heads)), project("v", kv_heads)
        scores = self._product(q, k.transpose(0, 2, 1)) / np.sqrt(q.shape[-1])
        scores = np.where(np.tri(length, dtype=bool), scores, -np.inf)
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed = self._product(shares, v) / shares.sum(axis=-1, keepdims=True)
        return self._linear(mixed.transpose(1, 0, 2).reshape(length, -1), f"{name}.o_proj")

    def _rotate(self, x):
        half = x.shape[-1] // 2
        angles = np.outer(np.arange(x.shape[1]), float(self.config["rope_theta"]) ** (-np.arange(half) / half))
        turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], axis=-1)


def _log_softmax(x):
    shifted = x - x.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
