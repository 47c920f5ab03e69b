"""The Llama-family decoder. Its variants differ only in what their weights hold."""

from collections.abc import Container, Iterable

from workers.model.adapters import DOWN, GATE_UP, OUTPUT, QKV, SITES_PER_LAYER, head_site
from workers.model.draws import Draws
from workers.model.interface import LayerStep, Matrix, Rows, Step
from workers.model.weights import Layer, Weights


def run_layers(step: Step, weights: Weights, sites: Container[int] = ()) -> Rows:
    """`sites` are the products that some row's adapter changes."""
    hidden = step.embed(weights.embedding)
    for index, layer in enumerate(weights.layers):
        hidden = run_layer(step, hidden, layer, index, sites)
    return hidden


def run_layer(step: LayerStep, hidden: Rows, layer: Layer, index: int, sites: Container[int]) -> Rows:
    def at(matrix: Matrix, product: int) -> Matrix:
        site = SITES_PER_LAYER * index + product
        return step.adapted(matrix, site) if site in sites else matrix

    qkv = step.linear(step.norm(hidden, layer.attention_norm), at(layer.qkv, QKV))
    attended = step.attend(qkv, index, layer.query_norm, layer.key_norm)
    hidden = step.add_linear(hidden, attended, at(layer.output, OUTPUT))
    inner = step.gated_linear(step.norm(hidden, layer.mlp_norm), at(layer.gate_up, GATE_UP))
    return step.add_linear(hidden, inner, at(layer.down, DOWN))


def run_head(
    step: Step, weights: Weights, hidden: Rows, all_draws: Iterable[Draws], sites: Container[int] = ()
) -> None:
    site = head_site(len(weights.layers))
    head = step.adapted(weights.head, site) if site in sites else weights.head
    for draws in all_draws:
        step.draw(step.norm(step.pick(hidden, draws), weights.final_norm), head, draws)
