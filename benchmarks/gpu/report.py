"""Sets the figures against their targets."""

import math
from collections.abc import Iterable
from functools import partial

from benchmarks.gpu.models import INTERPRETED
from benchmarks.gpu.results import Results
from benchmarks.gpu.workloads import ADAPTERS, DECODING, LONG_PROMPT, RANK


def report(title: str, parts: Iterable[str], results: Results, *, brief: bool = False) -> str:
    """A brief report lists only the results that failed."""
    lines = [f"# {title}", ""]
    if INTERPRETED:
        lines += ["This is a rehearsal on tiny shapes, and its speeds mean nothing.", ""]
    lines += ["| Figure | Found | Target | Verdict |", "|---|---|---|---|"]
    lines += [f"| {' | '.join(row)} |" for row in _rows(results)]
    failed = [result for result in results if result.failed]
    unfinished = [part for part in parts if part not in results.finished]
    lines += ["", f"Steps: {len(list(results))}. Failed: {len(failed)}. Unfinished: {', '.join(unfinished) or 'none'}."]
    return "\n".join([*lines, "", *(f"- {result}" for result in (failed if brief else results)), ""])


def _rows(results: Results) -> list[tuple[str, str, str, str]]:
    def value(part: str, step: str, name: str) -> float:
        """A value that has not been measured is NaN, and so is all that follows from it."""
        result = results.get(part, step)
        return result.values.get(name, math.nan) if result else math.nan

    def row(name: str, found: float, target: float, form: str) -> tuple[str, str, str, str]:
        if math.isnan(found):
            return name, "", form.format(target), "not measured"
        return name, form.format(found), form.format(target), "met" if found >= target else "missed"

    ours, rows = partial(value, "engine"), []
    for sequences in DECODING:
        rate = ours(f"decoding {sequences}", "GB") / ours(f"decoding {sequences}", "ms") * 1e3
        share = rate / value("limits", "bandwidth", "GB/s")
        rows.append(row(f"Decoding {sequences}, of what the bandwidth allows", share, 0.75, "{:.1%}"))
    share = ours("prefill", "TFLOP") / ours("prefill", "ms") * 1e3 / value("limits", "tensor cores", "TFLOP/s")
    rows.append(row(f"A prefill of {LONG_PROMPT:,} tokens, of the tensor cores' rate", share, 0.7, "{:.1%}"))
    share = ours("adapters", "tokens/s") / ours("groups", "tokens/s")
    rows.append(row(f"{ADAPTERS} adapters of rank {RANK}, of the base's tokens per second", share, 0.85, "{:.1%}"))
    times = ours("groups", "tokens/s") / value("peer", "groups", "tokens/s")
    rows.append(row("Groups, against transformers' `generate`", times, 10, "{:.1f} times"))
    for way in ("in a crowd", "scored"):
        found = {True: ("equal", "met"), False: ("different", "missed")}.get(ours("bits", way), ("", "not measured"))
        rows.append((f"Bits alone and {way}", found[0], "equal", found[1]))
    return rows
