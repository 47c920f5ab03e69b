"""How a decoding step's time grows with its rows, as this engine has measured it."""

import math

import numpy as np

_DOUBLINGS = np.arange(14)
_KNOTS = 2.0 ** np.arange(len(_DOUBLINGS) + 1)
_FIRST_GUESS, _WEIGHT_OF_GUESS = 0.05, 0.05
"""Rows that were not tried lately seem cheap, so they are tried again now and then."""
_KEPT = 0.998
"""With each step, the earlier measurements keep this much of their weight."""
_NOISE = 0.3
"""Two steps whose times differ by more than their rows can explain, and this, are disregarded. One of them stalled."""
_FIT_INTERVAL = 12
"""A fit takes about as long for this many steps as for one."""
_MOST_REPEATS = 6


class StepCost:
    """Each doubling of the rows multiplies the time by 2 to a power: 0 while rows are free, and 1 at the worst.

    The powers are fitted, by least squares, to the ratios between neighbouring steps. Those ratios leave out what
    changes slowly, such as the length of the contexts and the load of the machine.
    """

    def __init__(self) -> None:
        self.idle_share = 0.04
        """The share of a step for which the device waits for the host, unless steps overlap."""
        self._times = np.exp2(_FIRST_GUESS * np.arange(len(_KNOTS)))
        self._products, self._moments = np.zeros((len(_DOUBLINGS), len(_DOUBLINGS))), np.zeros(len(_DOUBLINGS))
        self._steps: list[tuple[int, float, float]] = []
        self._repeats = 0

    def is_stuck_at(self, rows: int) -> bool:
        """Steps of equal rows teach nothing, so a limit that seemed cheap to fill would be filled for ever."""
        return self._repeats >= _MOST_REPEATS and rows == self._steps[-1][0]

    def relative(self, rows: np.ndarray) -> np.ndarray:
        """Return the times of steps with these numbers of rows, as multiples of the first."""
        times = np.interp(rows, _KNOTS, self._times)
        return np.asarray(times * ((1 - self.idle_share) / times[0]) + self.idle_share)

    def note(self, rows: int, idle_seconds: float, seconds: float) -> None:
        """A step took `idle_seconds` to start, and then `seconds`. Drafting is in the first, and is no cost of rows."""
        self._repeats = self._repeats + 1 if self._steps and self._steps[-1][0] == rows else 0
        self._steps.append((rows, math.log2(seconds), idle_seconds / (idle_seconds + seconds)))
        if len(self._steps) > _FIT_INTERVAL:
            self._fit()

    def _fit(self) -> None:
        rows, logarithms, idle_shares = np.array(self._steps).T
        del self._steps[:-1]
        self.idle_share = max(sorted(idle_shares)[len(rows) // 2], 0.01)
        between, growth = np.diff(np.clip(np.log2(rows)[:, None] - _DOUBLINGS, 0, 1), axis=0), np.diff(logarithms)
        doublings = between.sum(1)
        between *= (abs(growth - doublings / 2) <= abs(doublings) / 2 + _NOISE)[:, None]
        self._products = _KEPT**_FIT_INTERVAL * self._products + between.T @ between
        self._moments = _KEPT**_FIT_INTERVAL * self._moments + growth @ between
        products = self._products + _WEIGHT_OF_GUESS * np.eye(len(_DOUBLINGS))
        powers = np.linalg.solve(products, self._moments + _WEIGHT_OF_GUESS * _FIRST_GUESS).clip(0, 1)
        self._times[1:] = np.exp2(powers.cumsum())
