"""What one step does. A batch row exists only here, so it lasts one step."""

from operator import itemgetter
from typing import NamedTuple

from workers.scheduling.sequence import Sequence

# These two are plain tuples, because a step makes hundreds of each and a named tuple takes several times as long.
Work = tuple[Sequence, int, int]
"""`(sequence, start, end)` computes the KV of `sequence.tokens[start:end]`.

With overlap scheduling, the last of them may be the token that the plan before is still drawing.
"""
Draw = tuple[Sequence, int, int]
"""`(sequence, place, position)` draws the token at `position`, from logits that `Plan.work[place]` computes."""


class Plan(NamedTuple):
    """Work may read blocks that other work of the same plan fills, so a layer stores all KV before it attends."""

    work: tuple[Work, ...]
    draws: tuple[Draw, ...]
    """They are ordered by their work and then by position."""
    copies: tuple[tuple[int, int], ...]
    """Blocks to copy once the work is done, as (source, target)."""

    @property
    def drawing(self) -> list[Sequence]:
        """The sequence of each draw."""
        return list(map(itemgetter(0), self.draws))

    def select(self, places: list[int]) -> "Plan":
        """Return the work at these places, in this order, with its draws and without the copies."""
        moved = {place: index for index, place in enumerate(places)}
        draws = [(one, moved[place], position) for one, place, position in self.draws if place in moved]
        draws.sort(key=itemgetter(1))
        return Plan(tuple(map(self.work.__getitem__, places)), tuple(draws), ())
