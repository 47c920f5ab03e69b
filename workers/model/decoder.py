"""The Llama-family decoder. Its variants differ only in what their weights hold."""

from collections.abc import Container, Iterable

from workers.model.adapters import DOWN, GATE_UP, OUTPUT, QKV, SITES_PER_LAYER, head_site
from workers.model.draws import Draws
from workers.model.interface import Matrix, Rows, Step
from workers.model.weights import Weights


def run_layers(step: Step, weights: Weights, sites: Container[int] = ()) -> Rows:
    """`sites` are the products that some row's adapter changes."""

    def at(matrix: Matrix, site: int) -> Matrix:
        return step.adapted(matrix, site) if site in sites else matrix

    hidden = step.embed(weights.embedding)
    for index, layer in enumerate(weights.layers):
        first = SITES_PER_LAYER * index
        qkv = step.linear(step.norm(hidden, layer.attention_norm), at(layer.qkv, first + QKV))
        attended = step.attend(qkv, index, layer.query_norm, layer.key_norm)
        hidden = step.add_linear(hidden, attended, at(layer.output, first + OUTPUT))
        inner = step.gated_linear(step.norm(hidden, layer.mlp_norm), at(layer.gate_up, first + GATE_UP))
        hidden = step.add_linear(hidden, inner, at(layer.down, first + DOWN))
    return hidden


def run_head(
    step: Step, weights: Weights, hidden: Rows, all_draws: Iterable[Draws], sites: Container[int] = ()
) -> None:
    site = head_site(len(weights.layers))
    head = step.adapted(weights.head, site) if site in sites else weights.head
    for draws in all_draws:
        step.draw(step.norm(step.pick(hidden, draws), weights.final_norm), head, draws)
