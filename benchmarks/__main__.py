"""`python -m benchmarks`: measure Regatta, beside a peer where one is given, and print the figures as JSON lines."""

import argparse
import json
import signal
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

from benchmarks import (
    adapters,
    affinity,
    archiving,
    calls,
    chart,
    constraints,
    control,
    fleet,
    paging,
    placement,
    precision,
    ranks,
    real_text,
    routing,
    scaling,
    speed,
    tokens,
    turns,
    updates,
)
from benchmarks.servers import Server, regatta
from benchmarks.workloads import WORKLOADS, Figures, alternate, compare, settle
from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.hub import find_model
from orchestrator.settings import DEFAULT_MODEL
from workers.backends.geometry import KvGeometry

THROUGHPUT = [*WORKLOADS, "real_stream", "step"]
NEED_PEER = [*THROUGHPUT, "pause", "stall", "update", "error"]
NEED_PEER_COMMAND = ["memory", "start"]
NEED_EXPERTS = ["routing_groups"]
"""These run only when they are named, since the default model has no experts."""
ALONE = ["overheads", "float32", "recompute", "growth", "scale", "backlog", "recovery", "soak"]
ALONE += ["queue_memory", "slowest_call", "tenfold", "adapter_groups", "adapter_update", "adapter_growth"]
ALONE += ["schema_groups", "straggler", "speculation_cost"]
ALONE += ["prefix_hits", "hybrid_hits"]
ALONE += ["archive_pages", "placement", "ranks"]
ALONE += ["archive_groups", "archive_pace"]
ALONE += ["token_cpu", "turn_cost", "calls", "command_starts"]


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    known = NEED_PEER + NEED_PEER_COMMAND + ALONE + NEED_EXPERTS
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=f"default: all that can run, of {known}")
    peer = parser.add_mutually_exclusive_group()
    peer.add_argument(
        "--peer-url", help="any OpenAI-compatible server of the model; pause, stall and update need vLLM's routes"
    )
    peer.add_argument("--peer-command", help="starts one on 127.0.0.1; {port} is filled in")
    parser.add_argument(
        "--peer-variant",
        action="append",
        default=[],
        metavar="COMMAND",
        help="starts peer 2, 3 and so on: the peer with other settings. Each workload is compared with the fastest",
    )
    parser.add_argument("--peer-name", default="peer")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument(
        "--compute", choices=["float32", "bfloat16"], default="float32", help="the peer should have the same dtype"
    )
    parser.add_argument("--kv-gib", type=float, default=2, help="KV capacity, which the peer should have too")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="where to write an SVG of the throughput figures")
    arguments = parser.parse_args()
    possible = (
        NEED_PEER + NEED_PEER_COMMAND if arguments.peer_command else NEED_PEER if arguments.peer_url else []
    ) + ALONE
    for measure in set(arguments.measures) - {*possible, *NEED_EXPERTS}:
        parser.error(f"{measure} needs --peer-url or --peer-command" if measure in known else f"no measure {measure!r}")
    arguments.measures = list(dict.fromkeys(arguments.measures)) or possible
    return arguments


def _measures(arguments: argparse.Namespace, folder: Path, servers: ExitStack) -> dict[str, Callable[[], Figures]]:
    model, rounds = find_model(arguments.model), arguments.rounds
    shape = Architecture.from_folder(model)
    compute = arguments.compute
    block_bytes = sum(KvGeometry(shape, 16, compute).unit_bytes[:2])
    flags = f"--max-model-len 2048 --num-kv-blocks {int(arguments.kv_gib * 2**30) // block_bytes} --compute {compute}"

    def running(server: Server) -> Server:
        servers.callback(server.stop)
        server.start()
        return server

    def restart(server: Server) -> float:
        server.stop()
        settle()
        return server.start()

    def stall() -> Figures:
        timed = running(
            regatta(folder, "timed", arguments.model, f"{flags} --engine benchmarks.timed_engine:TimedEngine")
        )
        figures = control.update_stall(timed, peer(), model, rounds)
        timed.stop()
        return figures

    def workload(name: str) -> Figures:
        if name in WORKLOADS:
            figures = speed.against_peer(
                ours(), peer(), name, rounds, partial(speed.limit, model, compute, name), variants()
            )
        else:
            figures = getattr(real_text, name)(ours(), [peer(), *variants()], rounds)
        if name == [measure for measure in arguments.measures if measure in THROUGHPUT][-1]:
            for variant in variants():
                variant.stop()
        return figures

    def both(measure: Callable[[Server], float], rounds: int) -> Figures:
        return compare(
            alternate(rounds, regatta=partial(measure, ours()), peer=partial(measure, peer())), "regatta", "peer"
        )

    def unstarted_peer() -> Server | None:
        has_peer = arguments.peer_command or arguments.peer_url
        return Server(folder, "calls-peer", arguments.peer_command, arguments.peer_url) if has_peer else None

    ours = cache(lambda: running(regatta(folder, "regatta", arguments.model, flags)))
    plain = cache(lambda: running(regatta(folder, "plain", arguments.model, f"{flags} --speculation off")))
    peer = cache(lambda: running(Server(folder, "peer", arguments.peer_command, arguments.peer_url)))
    commands = enumerate(arguments.peer_variant, 2)
    variants = cache(lambda: [running(Server(folder, f"peer-{number}", command)) for number, command in commands])
    return {
        **{name: partial(workload, name) for name in THROUGHPUT},
        "straggler": lambda: real_text.straggler(ours(), plain()),
        "speculation_cost": lambda: real_text.speculation_cost(ours(), plain(), rounds),
        "pause": lambda: control.idle_pause(ours(), peer(), rounds),
        "stall": stall,
        "update": lambda: updates.cycle(ours(), peer(), model, folder, rounds),
        "memory": lambda: both(Server.mebibytes, 1),
        "start": lambda: both(restart, rounds),
        "overheads": lambda: speed.overheads(ours(), model, compute, rounds),
        "error": lambda: precision.errors(model, regatta=ours(), peer=peer()),
        "recompute": lambda: control.recompute(ours(), model, rounds),
        "float32": lambda: speed.float32_checkpoint(ours(), model, folder, rounds),
        "growth": lambda: scaling.growth(model, rounds),
        "adapter_groups": lambda: adapters.adapter_groups(ours(), model, folder, rounds),
        "adapter_update": lambda: adapters.adapter_update(ours(), model, folder, rounds),
        "adapter_growth": lambda: adapters.adapter_growth(ours(), model, folder, rounds),
        "schema_groups": lambda: constraints.schema_groups(ours(), rounds),
        "archive_groups": partial(archiving.archive_groups, folder, arguments.model, flags, rounds),
        "archive_pace": partial(archiving.archive_pace, folder),
        "prefix_hits": partial(affinity.prefix_hits, folder),
        "hybrid_hits": partial(affinity.prefix_hits, folder, "qwen3_5_moe"),
        "routing_groups": lambda: routing.routing_groups(ours(), rounds),
        "placement": partial(placement.placement, folder),
        "ranks": partial(ranks.ranks, folder, arguments.model, flags, rounds),
        "archive_pages": partial(paging.archive_pages, folder, rounds),
        "token_cpu": lambda: tokens.token_cpu(folder, model, rounds),
        "calls": lambda: calls.calls(folder, arguments.model, flags, rounds, unstarted_peer()),
        "command_starts": partial(calls.command_starts, rounds),
        "turn_cost": lambda: turns.turn_cost(folder, model, rounds),
        **{one.__name__: partial(one, folder) for one in (tokens.queue_memory, tokens.slowest_call, tokens.tenfold)},
        **{
            measure.__name__: partial(measure, folder)
            for measure in (fleet.scale, fleet.backlog, fleet.recovery, fleet.soak)
        },
    }


def main() -> None:
    arguments, figures = _parse(), {}
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The servers are then stopped, as after a Ctrl-C.
    with tempfile.TemporaryDirectory(prefix="regatta-benchmark-") as folder, ExitStack() as servers:
        measures = _measures(arguments, Path(folder), servers)
        for name in arguments.measures:
            figures[name] = measures[name]()
            print(json.dumps({name: figures[name]}), flush=True)
    if arguments.chart and figures.keys() & WORKLOADS:
        arguments.chart.write_text(chart.draw(figures, arguments.peer_name, arguments.compute))


main()
