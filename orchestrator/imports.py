"""Imports without garbage collections, which find almost nothing there and take over a third of the time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing(*, freeze: bool) -> Iterator[None]:
    """With `freeze`, no later collection scans what exists by then. Only a program's own start may ask for that."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if freeze:
            gc.freeze()
        if was_enabled:
            gc.enable()
