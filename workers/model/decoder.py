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
    mixed = _mix_tokens(step, step.norm(hidden, layer["attention_norm"]), layer, index)
    hidden = step.add_linear(hidden, mixed, layer["output"])
    normed = step.norm(hidden, layer["mlp_norm"])
    inner = step.gated_linear(normed, layer["gate_up"]) if "gate_up" in layer else None
    if "router" not in layer:
        return step.add_linear(hidden, inner, layer["down"])
    shared = None if inner is None else step.linear(inner, layer["down"])
    return step.add_experts(hidden, normed, step.linear(normed, layer["router"]), shared, index, layer)


def _mix_tokens(step: LayerStep, normed: Rows, layer: Layer, index: int) -> Rows:
    if "qkv" in layer:
        return step.attend(step.linear(normed, layer["qkv"]), index, layer)
    if "projection" in layer:
        return step.recur(step.linear(normed, layer["projection"]), index, layer)
    latent = step.linear(normed, layer["latent"])
    if "query_down" in layer:
        normed = step.norm(step.linear(normed, layer["query_down"]), layer["query_norm"])
    queries = step.head_linear(step.linear(normed, layer["query"]), layer["keys_up"])
    return step.head_linear(step.attend_latent(queries, latent, index, layer), layer["values_up"])


def run_head(step: Step, weights: Weights, hidden: Rows, all_draws: Iterable[Draws]) -> None:
    for draws in all_draws:
        step.draw(step.norm(step.pick(hidden, draws), weights.final_norm), weights.head, draws)
