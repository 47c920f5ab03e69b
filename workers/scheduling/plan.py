"""What one step does. A batch row exists only here, so it lasts one step."""

from collections.abc import Mapping
from operator import itemgetter
from types import MappingProxyType
from typing import NamedTuple

from workers.scheduling.sequence import Sequence

# These two are plain tuples, because a step makes hundreds of each and a named tuple takes several times as long.
Work = tuple[Sequence, int, int]
"""`(sequence, start, end)` computes the KV of `sequence.tokens[start:end]`.

`end` may lie past the known tokens. The rest are then the sequence's drafts or, with overlap scheduling, the one token
that the plan before is still drawing.
"""
Draw = tuple[Sequence, int, int]
"""`(sequence, place, position)` draws the token at `position`, from logits that `Plan.work[place]` computes."""
Copy = tuple[int, int]
"""`(source, target)` copies a block."""
Drafts = Mapping[Sequence, list[int]]
"""For some sequences, a guess at their next tokens."""
NO_DRAFTS: Drafts = MappingProxyType({})


class Plan(NamedTuple):
    """Work may read blocks that other work of the same plan fills, so a layer stores all KV before it attends."""

    work: tuple[Work, ...]
    draws: tuple[Draw, ...]
    """They are ordered by their work and then by position."""
    copies: tuple[Copy, ...]
    """Blocks to copy once the work is done."""
    drafts: Drafts = NO_DRAFTS
    """A sequence with drafts has a draw for the position of each, and one more after the last."""
    window_copies: tuple[Copy, ...] = ()

    @property
    def drawing(self) -> list[Sequence]:
        """The sequence of each draw."""
        return list(map(itemgetter(0), self.draws))

    def select(self, places: list[int]) -> "Plan":
        """Return the work at these places, in this order, with its draws and without the copies."""
        moved = {place: index for index, place in enumerate(places)}
        draws = [(one, moved[place], position) for one, place, position in self.draws if place in moved]
        draws.sort(key=itemgetter(1))
        return Plan(tuple(map(self.work.__getitem__, places)), tuple(draws), (), self.drafts)

    @staticmethod
    def joined(plans: list["Plan"]) -> "Plan":
        """Put together the parts that `select` has made of one plan."""
        whole = plans[0]
        for work, draws, copies, drafts, window_copies in plans[1:]:
            moved = tuple((one, len(whole.work) + place, position) for one, place, position in draws)
            whole = Plan(
                whole.work + work,
                whole.draws + moved,
                whole.copies + copies,
                drafts,
                whole.window_copies + window_copies,
            )
        return whole
