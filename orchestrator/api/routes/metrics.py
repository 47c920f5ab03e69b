"""Prometheus metrics. They all come from Redis, so every API process reports the same values."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from orchestrator.api.http.context import Context
from orchestrator.api.routes.archive_metrics import archive_metrics, policy_metrics
from orchestrator.api.routes.load import Load, share_in_use
from orchestrator.archive.health import VersionHealth
from orchestrator.ledger.fleet import Snapshot
from orchestrator.protocol.operations import ARGUMENTS, GENERATE

router = APIRouter()

# Each bucket bound here must also be one of the bounds that `observe` uses in keys.lua.
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000, 2500)
_COMMITS = (0, 1, 2.5, 5, 10, 25, 50, 100)

_OPERATIONS = [task for task in ARGUMENTS if task != GENERATE]
_STATUSES = ("SUCCESS", "FAILURE", "REVOKED")
_WORKER_STATES = ("starting", "serving", "paused", "asleep", "draining")
_WORKER_GAUGES = {
    "running": ("running_sequences", "Sequences that have a slot."),
    "waiting": ("waiting_sequences", "Sequences that a worker has taken and that wait for a slot."),
    "kv_blocks_used": ("kv_blocks_used", "KV blocks that running sequences hold."),
    "kv_blocks_total": ("kv_blocks_capacity", "KV blocks in the pool."),
}
_COUNTERS = {
    "generated_tokens": "Tokens sampled.",
    "prompt_tokens": "Prompt tokens of admitted sequences.",
    "prefix_hit_tokens": "Prompt tokens that were shared and not computed.",
    "preemptions": "Sequences that gave up their KV blocks to others.",
    "draft_tokens": "Draft tokens that steps have tried.",
    "accepted_tokens": "Draft tokens that were the token that was drawn.",
}
_VLLM_COUNTERS = {
    "generation_tokens": "generated_tokens",
    "prompt_tokens": "prompt_tokens",
    "prefix_cache_queries": "prompt_tokens",
    "prefix_cache_hits": "prefix_hit_tokens",
    "num_preemptions": "preemptions",
}
_HISTOGRAMS: dict[str, tuple[str, str, Sequence[float]]] = {
    "rollout_seconds": (f"task_seconds|{GENERATE}", "From a rollout's acceptance to its end.", _SECONDS),
    "time_to_first_token_seconds": ("time_to_first_token_seconds|", "From acceptance to first progress.", _SECONDS),
    "update_stall_seconds": ("update_stall_seconds|", "How long a swap kept a worker from stepping.", _SECONDS),
    "version_lag": ("version_lag|", "Commits between a rollout's first and last tokens.", _COMMITS),
}


@router.get("/metrics")
def metrics(services: Context) -> Response:
    """Return the fleet's metrics for Prometheus, under Regatta's names and vLLM's."""
    fleet = services.client.fleet.snapshot()
    versions = services.client.health_board.read() if fleet.archive["max_bytes"] else []
    return Response(generate_latest(FleetMetrics(fleet, versions)), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@dataclass(frozen=True, eq=False)
class FleetMetrics(Collector):
    """Every counter is there from the start, at zero, so that `rate` sees its first increase."""

    fleet: Snapshot
    versions: Sequence[VersionHealth] = ()

    def collect(self) -> Iterator[Metric]:
        yield from self._gauges()
        yield from self._workers()
        yield from self._counters()
        yield from self._histograms()
        yield from archive_metrics(self.fleet.archive)
        yield from policy_metrics(self.versions)
        yield from self._as_vllm()

    def _gauges(self) -> Iterator[Metric]:
        fleet, state = self.fleet, self.fleet.state
        for name, meaning, value in (
            ("healthy", "1 while /health answers 200.", fleet.problem() is None),
            ("paused", "1 while the fleet is paused.", bool(state and state.pause)),
            ("asleep", "1 while the fleet is asleep.", bool(state and state.asleep)),
            ("queued_rollouts", "Rollouts that wait for a worker.", fleet.queued),
            ("queued_operations", "Operations that wait for the coordinator.", fleet.queued_operations),
        ):
            yield GaugeMetricFamily(f"regatta_{name}", meaning, value)

    def _workers(self) -> Iterator[Metric]:
        workers = self.fleet.workers
        states = GaugeMetricFamily("regatta_workers", "Live workers.", labels=["state"])
        for state in _WORKER_STATES:
            states.add_metric([state], sum(worker.state == state for worker in workers))
        yield states
        meaning = "How many workers the sequences that they hold would fill."
        yield GaugeMetricFamily("regatta_worker_load", meaning, sum(map(share_in_use, workers)))
        for field, (name, meaning) in _WORKER_GAUGES.items():
            gauge = GaugeMetricFamily(f"regatta_{name}", meaning, labels=["worker"])
            for worker in workers:
                gauge.add_metric([worker.id], getattr(worker, field))
            yield gauge

    def _counters(self) -> Iterator[Metric]:
        fleet = self.fleet
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"regatta_{name}", meaning, fleet.counters.get(name, 0))
        commits = fleet.state.commit if fleet.state else 0
        yield CounterMetricFamily("regatta_commits", "Updates and rollbacks that changed the version.", commits)
        tasks = CounterMetricFamily("regatta_tasks", "Tasks that have ended.", labels=["task", "status"])
        for task in ARGUMENTS:
            for status in _STATUSES:
                tasks.add_metric([_short(task), status.lower()], int(fleet.metrics.get(f"tasks|{task}|{status}", 0)))
        yield tasks

    def _histograms(self) -> Iterator[Metric]:
        series: defaultdict[str, dict[str, float]] = defaultdict(dict)
        for field, value in self.fleet.metrics.items():
            key, _, bound = field.rpartition("|")
            series[key][bound] = float(value)
        for name, (key, meaning, bounds) in _HISTOGRAMS.items():
            yield HistogramMetricFamily(f"regatta_{name}", meaning, *_cumulative(series[key], bounds))
        meaning = "From an operation's acceptance to its end."
        operations = HistogramMetricFamily("regatta_operation_seconds", meaning, labels=["operation"])
        for task in _OPERATIONS:
            operations.add_metric([_short(task)], *_cumulative(series[f"task_seconds|{task}"], _SECONDS))
        yield operations

    def _as_vllm(self) -> Iterator[Metric]:
        """The same figures under the names that trainers read. To them the fleet is one engine."""
        load, counters = Load.of(self.fleet), self.fleet.counters
        labels = {"engine": "0", "model_name": self.fleet.model.name if self.fleet.model else ""}
        sizes = {"kv_cache_size_tokens": str(load.kv_tokens)}
        for name, meaning, value, more_labels in (
            ("num_requests_running", "Sequences that have a slot.", load.running, {}),
            ("num_requests_waiting", "Sequences and rollouts that wait.", load.waiting, {}),
            ("kv_cache_usage_perc", "The part of the KV pools in use, from 0 to 1.", load.kv_usage, {}),
            *([("cache_config_info", "The size of the KV pools, as a label.", 1, sizes)] if load.kv_tokens else []),
        ):
            gauge = GaugeMetricFamily(f"vllm:{name}", meaning)
            gauge.add_sample(gauge.name, labels | more_labels, value)
            yield gauge
        for name, ours in _VLLM_COUNTERS.items():
            counter = CounterMetricFamily(f"vllm:{name}", _COUNTERS[ours], labels=list(labels))
            counter.add_metric(list(labels.values()), counters.get(ours, 0))
            yield counter


def _cumulative(fields: Mapping[str, float], bounds: Sequence[float]) -> tuple[list[tuple[str, float]], float]:
    """Redis counts a value in one bucket, but Prometheus expects it in that bucket and in every higher one."""
    counts = {float(bound): count for bound, count in fields.items() if bound != "sum"}
    buckets = [
        (floatToGoString(top), sum(count for bound, count in counts.items() if bound <= top))  # type: ignore[no-untyped-call]
        for top in (*bounds, float("inf"))
    ]
    return buckets, fields.get("sum", 0.0)


def _short(task: str) -> str:
    return task.removeprefix("regatta.")
