"""The values that an update changes, as an engine takes them. An engine needs no reader of files for this."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np


class Change(NamedTuple):
    """The new values of one piece of a tensor."""

    first: int
    """Where the piece begins in the flat tensor."""
    positions: np.ndarray
    """These rise, and count from `first`."""
    values: np.ndarray


Changes = Callable[[str], Iterator[Change]]
"""Gives the changes of the tensor with this name, of which a later one wins. Several threads may call it at once."""
