"""How a decoding step's time grows with its rows, as this engine has measured it."""

import math

import numpy as np

_DOUBLINGS = np.arange(14)
_FIRST_GUESS, _WEIGHT_OF_GUESS = 0.15, 0.2
"""Rows that were not tried lately seem cheap, so they are tried again now and then."""
_KEPT = 0.998
"""With each step, the earlier measurements keep this much of their weight."""
_NOISE = 0.3
"""Two steps whose times differ by more than their rows can explain, and this, are disregarded. One of them stalled."""


def _doublings(rows: np.ndarray) -> np.ndarray:
    """How much of each doubling of the rows lies below these numbers."""
    return np.asarray(np.clip(np.log2(rows)[..., None] - _DOUBLINGS, 0, 1))


class StepCost:
    """Each doubling of the rows multiplies the time by 2 to a power: 0 while rows are free, and 1 at the worst.

    The powers are fitted, by least squares, to the ratios between neighbouring steps. Those ratios leave out what
    changes slowly, such as the length of the contexts and the load of the machine.
    """

    def __init__(self) -> None:
        self._powers = np.full(len(_DOUBLINGS), _FIRST_GUESS)
        self._products, self._moments = np.zeros((len(_DOUBLINGS), len(_DOUBLINGS))), np.zeros(len(_DOUBLINGS))
        self._last: tuple[int, float] | None = None

    def relative(self, rows: np.ndarray) -> np.ndarray:
        """Return the times of steps with these numbers of rows, as multiples of the first."""
        logarithms = _doublings(rows) @ self._powers
        return np.asarray(np.exp2(logarithms - logarithms[0]))

    def note(self, rows: int, seconds: float) -> None:
        now = rows, math.log2(seconds)
        (fewer, first), (more, second) = sorted((self._last or now, now))
        self._last = now
        self._products *= _KEPT
        self._moments *= _KEPT
        if fewer < more and -_NOISE <= second - first <= math.log2(more / fewer) + _NOISE:
            between = np.subtract(*_doublings(np.array([more, fewer])))
            self._products += np.outer(between, between)
            self._moments += between * (second - first)
        products = self._products + _WEIGHT_OF_GUESS * np.eye(len(_DOUBLINGS))
        self._powers = np.linalg.solve(products, self._moments + _WEIGHT_OF_GUESS * _FIRST_GUESS).clip(0, 1)
