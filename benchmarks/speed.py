"""Throughput: against the peer, against the engine called directly, and against the machine's limit."""

import json
import shutil
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.servers import Server
from benchmarks.workloads import WORKLOADS, Figures, Request, alternate, compare, prompt, settle, tokens_per_second
from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.weight_specs import ExpertMatmul
from orchestrator.protocol.rollouts import Rollout
from orchestrator.settings import EngineSettings
from tests.tiny import read_tensors


def _rate(server: Server, workload: str, **changes: float) -> float:
    settle()
    return tokens_per_second(server.http, [request._replace(**changes) for request in WORKLOADS[workload]()])


def against_peer(
    ours: Server, peer: Server, workload: str, rounds: int, limit: Callable[[], float], variants: Sequence[Server] = ()
) -> Figures:
    """`variants` are the peer with other settings. Whichever is fastest on this workload stands for it."""
    peers = {f"peer {number}": server for number, server in enumerate((peer, *variants), 1)}
    # In the middle, Regatta runs as near in time to each of them as it can.
    names = list(peers)
    names.insert(len(names) // 2, "regatta")
    servers = {name: peers.get(name, ours) for name in names}
    for server in servers.values():
        tokens_per_second(server.http, [Request(prompt(128), 8, 4) for _ in range(8)])
    rates = {name: partial(_rate, server, workload) for name, server in servers.items()}
    found = alternate(rounds, limit=limit, **rates)
    medians = {name: round(statistics.median(found[name]), 2) for name in peers}
    found["peer"] = found[max(medians, key=lambda name: medians[name])]
    return (
        compare(found, "regatta", "peer")
        | {"against the limit": compare(found, "regatta", "limit")}
        | (medians if variants else {})
    )


def limit(model: Path, compute: str, workload: str) -> float:
    """Tokens per second if nothing took time but the matmuls with the weights, at the machine's bare rates.

    Each prompt is computed once, and logits only where a token is drawn. Once its request has arrived, a sample also
    needs a step for each of its tokens, and every step reads all the weights that one token uses.
    """
    from benchmarks import limits  # Only this needs Numba in the benchmark's own process.

    shape, requests = Architecture.from_folder(model), WORKLOADS[workload]()
    used = shape.router.top_k / shape.router.num_experts if shape.router else 1
    *layers, head = (spec.size * (used if isinstance(spec, ExpertMatmul) else 1) for spec in shape.lora_targets)
    inner = sum(layers)
    decoded = sum(request.n * (request.max_tokens - 1) for request in requests)
    rows, drawing = sum(len(request.prompt) for request in requests) + decoded, len(requests) + decoded
    settle()
    step_seconds = 2 * (inner + head) / limits.bytes_read()  # The weights have 16 bits.
    multiply_adds = limits.flops(compute) / 2
    longest = max(
        one.delay + inner * len(one.prompt) / multiply_adds + (one.max_tokens - 1) * step_seconds for one in requests
    )
    seconds = max((inner * rows + head * drawing) / multiply_adds, longest)
    return sum(request.n * request.max_tokens for request in requests) / seconds


def overheads(ours: Server, model: Path, compute: str, rounds: int) -> Figures:
    from workers.engine import Engine  # Only this measurement needs Paddle in the benchmark's own process.

    # A pool that one round fills, so that the timed rounds do not pay for touching fresh memory.
    engine = Engine(
        EngineSettings.model_validate({"compute": compute, "max_model_len": 2048, "num_kv_blocks": 336}), model
    )
    engine.assign("", engine.load(read_tensors(model, engine.architecture)), None, "0", 0, keep_kv=False)

    def direct() -> float:
        settle()
        start, before = time.perf_counter(), engine.stats().generated_tokens
        for seed, request in enumerate(WORKLOADS["groups"]()):
            engine.add(str(seed), Rollout.parse({"prompt_token_ids": request.prompt, "seed": seed, **request.fields()}))
        while engine.has_work:
            engine.step_columns()
        return (engine.stats().generated_tokens - before) / (time.perf_counter() - start)

    direct()
    found = alternate(
        rounds,
        top_p=partial(_rate, ours, "groups", top_p=0.9),
        stack=partial(_rate, ours, "groups"),
        direct=direct,
        limit=partial(limit, model, compute, "groups"),
    )
    return {
        "stack against direct": compare(found, "stack", "direct"),
        "top_p 0.9 against plain": compare(found, "top_p", "stack"),
        "stack against limit": compare(found, "stack", "limit"),
    }


def float32_checkpoint(ours: Server, model: Path, scratch: Path, rounds: int) -> Figures:
    """The same weights as a trainer publishes them."""
    wide = scratch / "float32"
    wide.mkdir()
    tensors = read_tensors(model, Architecture.from_folder(model))
    save_file({name: tensor.astype(np.float32) for name, tensor in tensors}, wide / "model.safetensors")
    found: dict[str, dict[str, list[float]]] = {name: {} for name in ("groups", "one stream")}
    kinds = [("float32", wide), ("stored", model)]
    for number in range(rounds):
        # The order is reversed each round, such that the last leaves the server on its own weights.
        for kind, folder in kinds if (rounds - number) % 2 else reversed(kinds):
            ours.http.post("/v1/update_weights", content=json.dumps({"model_path": str(folder)})).raise_for_status()
            for workload, rates in found.items():
                rates.setdefault(kind, []).append(_rate(ours, workload))
    shutil.rmtree(wide)
    return {workload: compare(rates, "float32", "stored") for workload, rates in found.items()}
