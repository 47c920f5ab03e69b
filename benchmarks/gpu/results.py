"""The results so far, which are on disk as soon as they are known."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

Values = dict[str, Any]
"""What a step found. A value of `False` is a check that failed."""


class Result(NamedTuple):
    part: str
    step: str
    seconds: float
    values: Values
    error: str | None = None

    @property
    def failed(self) -> bool:
        return self.error is not None or any(value is False for value in self.values.values())

    def __str__(self) -> str:
        found = "; ".join(f"{name}: {_short(value)}" for name, value in self.values.items())
        return f"{self.part}, {self.step}: {'FAILED: ' * self.failed}{self.error or found or 'passed'}"


def _short(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


class Results:
    def __init__(self, folder: Path, name: str, report: Callable[["Results"], str]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._name, self._report = folder, name, report
        saved = json.loads(self.path("json").read_text()) if self.path("json").exists() else {}
        self._results = {(one["part"], one["step"]): Result(**one) for one in saved.get("results", ())}
        self.finished: set[str] = set(saved.get("finished", ()))
        """The parts that have no step left."""

    def __iter__(self) -> Iterator[Result]:
        return iter(self._results.values())

    def path(self, suffix: str) -> Path:
        return self._folder / f"{self._name}.{suffix}"

    def get(self, part: str, step: str) -> Result | None:
        return self._results.get((part, step))

    def add(self, result: Result) -> None:
        self._results[result.part, result.step] = result
        self._save()

    def finish(self, part: str) -> None:
        self.finished.add(part)
        self._save()

    def forget(self, parts: Collection[str], pattern: re.Pattern[str]) -> None:
        for result in [result for result in self if result.part in parts and pattern.search(str(result))]:
            del self._results[result.part, result.step]
            self.finished.discard(result.part)
        self._save()

    def _save(self) -> None:
        saved = {"finished": sorted(self.finished), "results": [result._asdict() for result in self]}
        for suffix, text in (("json", json.dumps(saved, indent=1)), ("md", self._report(self))):
            self.path("new").write_text(text)
            self.path("new").replace(self.path(suffix))
