"""A Qwen3.5 mixture in float64 with no cache. Like `PlainLlama`, it shares no code with Regatta."""

import numpy as np

from tests.plain_llama import PlainLlama

TIE = 1e-4
"""Two router logits that are this close may come out in either order in float32."""


def _sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def _silu(x):
    return x * _sigmoid(x)


class PlainHybrid(PlainLlama):
    def readings(self, token_ids):
        """After the model's own reading, yield one for each near tie, in which the other expert is chosen."""
        self._ties = []
        yield self._reading(token_ids, None)
        for tie in list(self._ties):
            yield self._reading(token_ids, tie)

    def _reading(self, token_ids, swapped):
        self._swapped, self._experts = swapped, []
        return self.logprobs(token_ids), np.stack(self._experts, axis=1)

    def _norm(self, x, name, offset=1):
        mean_square = (x * x).mean(axis=-1, keepdims=True)
        return x / np.sqrt(mean_square + self.config["rms_norm_eps"]) * (offset + self.weights[f"{name}.weight"])

    def _mlp(self, x, name):
        logits, top = self._linear(x, f"{name}.gate"), self.config["num_experts_per_tok"]
        order = np.argsort(-logits)
        last_in, first_out = np.take_along_axis(logits, order[:, top - 1 : top + 1], 1).T
        self._ties += [(name, row) for row in np.flatnonzero(last_in - first_out < TIE)]
        if self._swapped and self._swapped[0] == name:
            order[self._swapped[1], top - 1] = order[self._swapped[1], top]
        self._experts.append(chosen := order[:, :top])
        shares = np.zeros_like(logits)
        np.put_along_axis(shares, chosen, np.exp(np.take_along_axis(logits, chosen, 1)), 1)
        gate, up = np.split(x @ self._stack(f"{name}.experts", "gate_up_proj", ".base_layer").mT, 2, axis=-1)
        results = (_silu(gate) * up) @ self._stack(f"{name}.experts", "down_proj", "").mT
        routed = np.einsum("te,eth->th", shares / shares.sum(1, keepdims=True), results)
        shared = super()._mlp(x, f"{name}.shared_expert")
        return routed + shared * _sigmoid(self._linear(x, f"{name}.shared_expert_gate"))

    def _stack(self, name, parameter, wrapper):
        """PEFT keeps every expert's LoRA in one pair of matrices. `with_adapter` took all their ranks for one."""
        stack = self.weights[f"{name}.{parameter}"]
        if name + wrapper not in self.lora:
            return stack
        (a, b), (count, outputs, inputs) = self.lora[name + wrapper], stack.shape
        return stack + count * b.reshape(outputs, -1, count).transpose(2, 0, 1) @ a.reshape(count, -1, inputs)

    def _attention(self, x, name):
        if f"{name}.q_proj.weight" not in self.weights:
            return self._delta_net(x, name.replace("self_attn", "linear_attn"))
        return super()._attention(x, name)

    def _linear(self, x, name):
        """Each head of `q_proj` has a query and then a gate, which scales what goes into `o_proj`."""
        if name.endswith("o_proj"):
            x = x * _sigmoid(self._gates)
        result = super()._linear(x, name)
        if name.endswith("q_proj"):
            halves = result.reshape(len(x), self.config["num_attention_heads"], 2, -1)
            result, self._gates = (halves[:, :, half].reshape(len(x), -1) for half in range(2))
        return result

    def _rotate(self, x):
        turning, rest = np.split(x, [x.shape[-1] // 4], axis=-1)
        return np.concatenate([super()._rotate(turning), rest], axis=-1)

    def _delta_net(self, x, name):
        length, heads, key_dim = len(x), self.config["linear_num_value_heads"], self.config["linear_key_head_dim"]
        inputs, z, b, a = (self._linear(x, f"{name}.in_proj_{part}") for part in ("qkv", "z", "b", "a"))
        taps = self.weights[f"{name}.conv1d.weight"][:, 0].T
        padded = np.pad(inputs, ((len(taps) - 1, 0), (0, 0)))
        mixed = _silu(sum(padded[index : index + length] * tap for index, tap in enumerate(taps)))
        width = self.config["linear_num_key_heads"] * key_dim
        queries, keys, values = np.split(mixed, [width, 2 * width], axis=1)

        def unit(vectors):
            split = vectors.reshape(length, -1, 1, key_dim).repeat(heads * key_dim // width, axis=1)
            return split / np.sqrt((split * split).sum(-1, keepdims=True) + 1e-6)

        rates = np.exp(self.weights[f"{name}.A_log"]) * np.logaddexp(0, a + self.weights[f"{name}.dt_bias"])
        decays, steps = np.exp(-rates)[..., None, None], _sigmoid(b)[..., None, None]
        values = values.reshape(length, heads, 1, -1)
        state, results = np.zeros((heads, key_dim, values.shape[-1])), []
        for query, key, value, decay, step in zip(unit(queries), unit(keys), values, decays, steps, strict=True):
            state = state * decay
            state += key.mT * (step * (value - key @ state))
            results.append(query @ state / key_dim**0.5)
        normed = self._norm(np.array(results), f"{name}.norm", offset=0).reshape(z.shape)
        return self._linear(normed * _silu(z), f"{name}.out_proj")
