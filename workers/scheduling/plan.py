"""What one step does. A batch row exists only here, so it lasts one step."""

from operator import itemgetter
from typing import NamedTuple

from workers.scheduling.sequence import Sequence

new_tuple = tuple.__new__
"""Makes a named tuple in a third of the time that its class takes, which counts when a step has hundreds."""


class Work(NamedTuple):
    """Compute the KV of `sequence.tokens[start:end]`.

    In a plan that was made ahead, this may be the one token that the plan before is still drawing.
    """

    sequence: Sequence
    start: int
    end: int


class Draw(NamedTuple):
    """Draw the next token of `sequence` from the logits of the last token of `Plan.work[source]`."""

    sequence: Sequence
    source: int


class Plan(NamedTuple):
    """Work may read blocks that other work of the same plan fills, so a layer stores all KV before it attends."""

    work: tuple[Work, ...]
    draws: tuple[Draw, ...]
    copies: tuple[tuple[int, int], ...]
    """Blocks to copy once the work is done, as (source, target)."""

    def select(self, places: list[int]) -> "Plan":
        """The work at these places, in this order, with its draws and without the copies."""
        moved = {place: index for index, place in enumerate(places)}
        draws = [new_tuple(Draw, (sequence, moved[source])) for sequence, source in self.draws if source in moved]
        return Plan(tuple(map(self.work.__getitem__, places)), tuple(sorted(draws, key=itemgetter(1))), ())

    @staticmethod
    def joined(plans: list["Plan"]) -> "Plan":
        whole = plans[0]
        for work, draws, copies in plans[1:]:
            moved = tuple(new_tuple(Draw, (sequence, len(whole.work) + source)) for sequence, source in draws)
            whole = Plan(whole.work + work, whole.draws + moved, whole.copies + copies)
        return whole
