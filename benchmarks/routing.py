"""What returning routed experts costs through the whole stack, in tokens per second."""

from functools import partial

from benchmarks.servers import Server
from benchmarks.workloads import WORKLOADS, Figures, alternate, compare, settle, tokens_per_second


def routing_groups(ours: Server, rounds: int) -> Figures:
    """`groups` with the experts of every token, the prompts' included, against the same without."""

    def rate(asks: bool) -> float:
        settle()
        return tokens_per_second(ours.http, [one._replace(routed_experts=asks) for one in WORKLOADS["groups"]()])

    rate(True)
    return compare(alternate(rounds, routing=partial(rate, True), plain=partial(rate, False)), "routing", "plain")
