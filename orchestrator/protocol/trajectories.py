"""Splits an episode's tree of turns into trajectories, so that each token that the agent got has its loss in one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from orchestrator.protocol import json_pieces
from orchestrator.protocol.columns import COLUMNS
from orchestrator.protocol.episodes import Branched, Drawn, Episode, Turn


class Path(NamedTuple):
    """The turns whose tokens have their loss in one trajectory. The first one's ancestors are only its context."""

    turns: list[tuple[Turn, Drawn]]
    branched: Branched | None

    def to_json(self, listed: Callable[[np.ndarray], object]) -> dict[str, Any]:
        last, ending = self.turns[-1]
        token_ids = last.token_ids().copy()
        if ending.finish_reason != "abort" and not ending.is_closed(last.opening.closing):
            token_ids = np.concatenate([token_ids, np.array(last.opening.closing, token_ids.dtype)])
        columns = {"token_ids": token_ids, "loss_mask": np.zeros(len(token_ids), np.uint8)}
        spans, turns = [], []
        for turn, drawn in self.turns:
            start, end = turn.prompt_size, turn.prompt_size + len(drawn.tokens)
            columns["loss_mask"][start:end] = self.branched != "unanswered"
            for name, values in drawn.tokens.columns.items():
                if name not in columns:
                    columns[name] = np.full((len(token_ids), *values.shape[1:]), COLUMNS[name].blank, values.dtype)
                columns[name][start:end] = values
            spans += [one | {"start": start + one["start"], "end": start + one["end"]} for one in drawn.weight_versions]
            reasons = {"finish_reason": drawn.finish_reason, "stop_reason": drawn.stop_reason}
            turns.append({"start": start, "end": end, **reasons, "task_id": turn.id})
        lists = {name: listed(values) for name, values in columns.items()}
        return lists | {"weight_versions": spans, "turns": turns, "branched": self.branched}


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


def summary(episode: Episode) -> dict[str, Any]:
    """The fields that come beside the trajectories."""
    running = sum(turn.drawn is None for turn in episode.turns.values())
    return {"id": episode.id, **episode.settings.model_dump(exclude={"policy_id"}), "running_turns": running}


def document(episode: Episode) -> dict[str, Any]:
    """An episode for `json_pieces.encode`. Trajectories repeat each other's context, so each is made as it is sent."""
    found = paths(episode)

    def render(rows: slice) -> object:
        return [path.to_json(lambda column: json_pieces.array(len(column), column.__getitem__)) for path in found[rows]]

    return summary(episode) | {"trajectories": json_pieces.array(len(found), render, json_pieces.PIECE_ITEMS)}
