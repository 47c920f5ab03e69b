"""The Llama-family decoder. Its variants differ only in what their weights hold."""

from workers.model.choice import Choice, Chosen
from workers.model.kernels.interface import Step
from workers.model.weights import Weights


def decode(step: Step, weights: Weights, choices: list[Choice]) -> list[Chosen]:
    hidden = step.embed(weights.embedding)
    for index, layer in enumerate(weights.layers):
        qkv = step.linear(step.norm(hidden, layer.attention_norm), layer.qkv)
        attended = step.attend(qkv, index, layer.query_norm, layer.key_norm)
        hidden = step.add_linear(hidden, attended, layer.output)
        inner = step.gated_linear(step.norm(hidden, layer.mlp_norm), layer.gate_up)
        hidden = step.add_linear(hidden, inner, layer.down)
    if not choices:
        return step.finish(None, choices)
    logits = step.linear(step.norm(step.logit_rows(hidden), weights.final_norm), weights.head)
    return step.finish(logits, choices)
