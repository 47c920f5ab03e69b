"""Splits an episode's tree of turns into trajectories, so that each token that the agent got has its loss in one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import orjson

from orchestrator.protocol import json_pieces
from orchestrator.protocol.columns import COLUMNS, EXPERTS, ID
from orchestrator.protocol.episodes import Branched, Drawn, Episode, Turn
from orchestrator.protocol.experts import PackedExperts
from orchestrator.protocol.masks import PackedMasks
from orchestrator.protocol.turn_experts import gather


class Path(NamedTuple):
    """The turns whose tokens have their loss in one trajectory. The first one's ancestors are only its context."""

    turns: list[tuple[Turn, Drawn]]
    branched: Branched | None

    @property
    def last(self) -> Turn:
        return self.turns[-1][0]

    @property
    def closing(self) -> list[int]:
        """The template's ids that end the last message, unless its turn drew them or was aborted."""
        turn, drawn = self.turns[-1]
        return [] if drawn.finish_reason == "abort" or turn.is_closed else turn.opening.closing

    @property
    def length(self) -> int:
        return self.last.prompt_size + len(self.turns[-1][1].tokens) + len(self.closing)

    @property
    def size(self) -> int:
        """The number of its tokens, of the lists and ids in its sampling masks, and of its routed experts."""
        ids = [int(drawn.tokens.masks.counts.sum()) for _, drawn in self.turns if drawn.tokens.masks]
        row_size = next((one.stored.row_size for one in self.last.expert_ranges if one.stored), 0)
        return (1 + bool(ids) + row_size) * self.length + sum(ids)

    @property
    def names(self) -> list[str]:
        """Its lists that have an item for each token."""
        found = {name for _, drawn in self.turns for name in drawn.tokens.columns} - {EXPERTS.name}
        found |= {EXPERTS.name} if self.last.expert_ranges else set()
        return [*(name for name in COLUMNS if name in found), "loss_mask"]

    def column(self, name: str) -> Any:
        if name == "token_ids":
            return np.concatenate([self.last.token_ids(), np.array(self.closing, ID)])
        if name == EXPERTS.name:  # Its context has rows too, which other trajectories' turns may have stored.
            ranges = self.last.expert_ranges
            return PackedExperts(gather(ranges, ranges[0].start, self.length - 1))
        if name == "loss_mask":
            mask = np.zeros(self.length, np.uint8)
            for turn, drawn in self.turns:
                mask[turn.prompt_size :][: len(drawn.tokens)] = self.branched != "unanswered"
            return mask
        having = [
            (turn.prompt_size, one.tokens.columns[name]) for turn, one in self.turns if name in one.tokens.columns
        ]
        return COLUMNS[name].spread(having, self.length)

    def outline(self) -> dict[str, Any]:
        """All of a trajectory but its tokens and its messages."""
        spans, turns = [], []
        for turn, drawn in self.turns:
            start, end = turn.prompt_size, turn.prompt_size + len(drawn.tokens)
            spans += [one | {"start": start + one["start"], "end": start + one["end"]} for one in drawn.weight_versions]
            reasons = {"finish_reason": drawn.finish_reason, "stop_reason": drawn.stop_reason}
            turns.append({"start": start, "end": end, **reasons, "task_id": turn.id, "sampling": turn.sampling()})
        return {"weight_versions": spans, "turns": turns, "branched": self.branched}

    def to_json(self, listed: Callable[[Any], object]) -> dict[str, Any]:
        lists = {name: listed(self.column(name)) for name in self.names}
        return lists | self.outline() | {"messages": orjson.Fragment(self.last.messages())}

    def to_compact_json(self) -> dict[str, Any]:
        """The ids are ranges of the episode's, and each turn has the other columns of the tokens that it drew."""
        outline = self.outline()
        for listed, (_, drawn) in zip(outline["turns"], self.turns, strict=True):
            listed |= {name: drawn.tokens.to_json(name) for name in drawn.tokens.columns if name != "token_ids"}
        if ranges := self.last.expert_ranges:
            outline["routed_expert_ranges"] = [(one.turn_id, one.start, one.end) for one in ranges]
        return {"token_ranges": self.last.ids.ranges // ID.itemsize, "closing_token_ids": self.closing} | outline


def paths(episode: Episode) -> list[Path]:
    """A turn lengthens its parent's trajectory if no other has done so. Running turns are left out.

    An unanswered turn is a trajectory of its own. These come last, after the turns that drew nothing. So an agent that
    had to send a request again still has one trajectory for the conversation that it saw.
    """
    ended = [(turn, turn.drawn) for turn in episode.turns.values() if turn.drawn]
    parents = {turn.parent for turn in episode.turns.values()}
    unanswered = {turn for turn, _ in ended if not turn.answer and turn not in parents}

    def is_empty(turn: Turn, drawn: Drawn) -> bool:
        return turn not in parents and not len(drawn.tokens)

    found: list[Path] = []
    by_last_turn: dict[Turn | None, Path] = {}
    prompts: set[str] = set()
    for turn, drawn in sorted(ended, key=lambda pair: (pair[0] in unanswered, is_empty(*pair))):
        opening = turn.opening
        stands_alone = turn in unanswered or opening.reason in ("template", "tools")
        path = None if stands_alone else by_last_turn.pop(turn.parent, None)
        if path is None:
            is_retry = opening.text_digest in prompts
            if is_retry and is_empty(turn, drawn):
                continue
            reason = ("retry" if is_retry else opening.reason) if found else None
            found.append(path := Path([], "unanswered" if turn in unanswered else reason))
        path.turns.append((turn, drawn))
        by_last_turn[turn] = path
        prompts.add(opening.text_digest)
    return found


def summary(episode: Episode, parse: Callable[[bytes], object] = orjson.Fragment) -> dict[str, Any]:
    """The fields that come beside the trajectories. The chat is that of the latest turn that the agent got."""
    turns = list(episode.turns.values())
    latest = next((turn for turn in reversed(turns) if turn.answer), turns[-1] if turns else None)
    return {
        "id": episode.id,
        **episode.settings.model_dump(exclude={"policy_id", "n"}),
        "running_turns": sum(turn.drawn is None for turn in turns),
        "messages": parse(latest.messages()) if latest else [],
        "tools": parse(latest.tools()) if latest else None,
    }


def _in_pieces(values: Any) -> object:
    if isinstance(values, PackedExperts):
        return EXPERTS.to_json(values)
    if isinstance(values, PackedMasks):
        return json_pieces.ragged_array(values.counts + 1, lambda rows: values[rows].tolist())
    return json_pieces.array(len(values), values.__getitem__)


def document(episode: Episode, compact: bool = False) -> dict[str, Any]:
    """An episode for `json_pieces.encode`. Trajectories repeat each other's context, so each is made as it is sent."""
    found = paths(episode)

    def render(rows: slice) -> object:
        return [path.to_compact_json() if compact else path.to_json(_in_pieces) for path in found[rows]]

    shared = {"token_ids": _in_pieces(np.frombuffer(bytes(episode.ids.pool), ID))} if compact else {}
    return summary(episode) | shared | {"trajectories": json_pieces.array(len(found), render, json_pieces.PIECE_ITEMS)}
