"""Prometheus metrics of the archive's state, and of the health of the newest versions."""

from collections.abc import Iterator, Sequence
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from orchestrator.archive.health import VersionHealth
from orchestrator.ledger.backlog import MISS_CAUSES, ArchiveState

_LABELS = ("policy", "run", "version")
_GAUGES = {
    "rollouts": "Rollouts that count under this version.",
    "samples": "Their samples that were not aborted.",
    "output_length": "Mean tokens in a sample.",
    "cut_off_share": "The share of samples that a length limit ended.",
    "negative_logprob": "Mean negative log-probability of a token.",
    "alike_share": "The share of groups whose samples all have the same tokens.",
    "version_lag": "Mean commits between a rollout's first and last tokens.",
}
_SCORE_GAUGES = {
    "mean": "Mean of a score that the trainer recorded.",
    "tied_share": "The share of groups whose samples all got the same score.",
}


def archive_metrics(archive: ArchiveState) -> Iterator[Metric]:
    for name, meaning, value in (
        ("bytes", "What the archive takes on disk.", archive["bytes"]),
        ("max_bytes", "Its bound, or 0 if it is off.", archive["max_bytes"]),
        ("rollouts", "Rollouts that it holds.", archive["rollouts"]),
        ("backlog_rollouts", "Ended rollouts that wait in Redis to be archived.", archive["backlog"]),
        ("lag_seconds", "How long the oldest of them has waited.", archive["lag_seconds"]),
        ("failing", "1 while the archive cannot be written.", archive["error"] is not None),
    ):
        yield GaugeMetricFamily(f"regatta_archive_{name}", meaning, value)
    missed = CounterMetricFamily("regatta_archive_missed", "Ended rollouts that were never archived.", labels=["cause"])
    for cause in MISS_CAUSES:
        missed.add_metric([cause], archive["missed"].get(cause, 0))
    yield missed


def policy_metrics(versions: Sequence[VersionHealth]) -> Iterator[Metric]:
    labelled: list[tuple[list[str], Any]] = [
        ([one["policy"], str(one["run"]), one["version"]], one) for one in versions
    ]
    scores = [([*labels, name], score) for labels, one in labelled for name, score in one["scores"].items()]
    for prefix, meanings, names, rows in (
        ("regatta_policy", _GAUGES, _LABELS, labelled),
        ("regatta_policy_score", _SCORE_GAUGES, (*_LABELS, "score"), scores),
    ):
        for figure, meaning in meanings.items():
            gauge = GaugeMetricFamily(f"{prefix}_{figure}", meaning, labels=names)
            for labels, row in rows:
                if row[figure] is not None:
                    gauge.add_metric(labels, row[figure])
            yield gauge
