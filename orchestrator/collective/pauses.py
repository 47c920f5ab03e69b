"""Remembers the pause under which a trainer sends, so that its successor can end that pause and no other."""

import hashlib
from contextlib import suppress
from pathlib import Path

from orchestrator.store.uploads import Uploads


class TrainersPause:
    """The mark is kept in a file, because the death of the API is one way for a trainer to be left in its pause."""

    def __init__(self, store_root: Path, policy: str) -> None:
        self._path = Uploads(store_root).root / f".pause-{hashlib.sha256(policy.encode()).hexdigest()}"
        self.latest: str | None = None
        """The mark of the last pause that found generation running. It may be anybody's."""

    def claim(self) -> None:
        """A trainer that pauses for each update has begun a transfer, so the latest pause is its own."""
        if self.latest:
            with suppress(OSError):  # The transfer itself reports a full disk.
                self._path.write_text(self.latest)

    def take(self) -> str | None:
        """Forget the trainer's pause, and return its mark."""
        self.latest = mark = None
        with suppress(OSError):
            mark = self._path.read_text()
            self._path.unlink()
        return mark
