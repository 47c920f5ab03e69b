"""The decoder of every family. What differs between families and layers is in the layer specs and the weights."""

from collections.abc import Iterable

from workers.model.draws import Draws
from workers.model.interface import LayerStep, Rows, Step
from workers.model.weights import Layer, Weights


def run_layers(step: Step, weights: Weights) -> Rows:
    hidden = step.embed(weights.embedding)
    for index, layer in enumerate(weights.layers):
        hidden = run_layer(step, hidden, layer, index)
    return hidden


def run_layer(step: LayerStep, hidden: Rows, layer: Layer, index: int) -> Rows:
    qkv = step.linear(step.norm(hidden, layer["attention_norm"]), layer["qkv"])
    attended = step.attend(qkv, index, layer.get("query_norm"), layer.get("key_norm"))
    hidden = step.add_linear(hidden, attended, layer["output"])
    inner = step.gated_linear(step.norm(hidden, layer["mlp_norm"]), layer["gate_up"])
    return step.add_linear(hidden, inner, layer["down"])


def run_head(step: Step, weights: Weights, hidden: Rows, all_draws: Iterable[Draws]) -> None:
    for draws in all_draws:
        step.draw(step.norm(step.pick(hidden, draws), weights.final_norm), weights.head, draws)
