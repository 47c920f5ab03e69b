"""Cuts an episode's tree of turns into trajectories, so that each drawn token has its loss in exactly one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from orchestrator.protocol.episodes import Branched, Drawn, Episode, Turn


class Path(NamedTuple):
    """The turns whose tokens have their loss in one trajectory. The first one's ancestors are only its context."""

    turns: list[tuple[Turn, Drawn]]
    branched: Branched | None

    def to_json(self, listed: Callable[[np.ndarray], object]) -> dict[str, Any]:
        last, ending = self.turns[-1]
        token_ids = last.token_ids()
        end = len(token_ids) - sum(len(turn.opening.token_ids) + len(drawn.token_ids) for turn, drawn in self.turns)
        if ending.finish_reason != "abort" and not ending.is_closed(last.opening.closing):
            token_ids = np.concatenate([token_ids, np.array(last.opening.closing, token_ids.dtype)])
        loss_mask, logprobs = np.zeros(len(token_ids), np.uint8), np.zeros(len(token_ids))
        spans, turns = [], []
        for turn, drawn in self.turns:
            start = end + len(turn.opening.token_ids)
            end = start + len(drawn.token_ids)
            loss_mask[start:end], logprobs[start:end] = 1, drawn.logprobs
            spans += [one | {"start": start + one["start"], "end": start + one["end"]} for one in drawn.weight_versions]
            reasons = {"finish_reason": drawn.finish_reason, "stop_reason": drawn.stop_reason}
            turns.append({"start": start, "end": end, **reasons, "task_id": turn.id})
        return {
            "token_ids": listed(token_ids),
            "loss_mask": listed(loss_mask),
            "logprobs": listed(logprobs),
            "weight_versions": spans,
            "turns": turns,
            "branched": self.branched,
        }


def paths(episode: Episode) -> list[Path]:
    """A turn lengthens its parent's trajectory if no other has done so. Running turns are left out.

    Turns that the agent never got, or that drew nothing, choose last. So an agent that had to send a request again
    still has one trajectory for the conversation that it saw.
    """
    ended = [(turn, turn.drawn) for turn in episode.turns.values() if turn.drawn]
    parents = {turn.parent for turn in episode.turns.values()}

    def is_spare(turn: Turn, drawn: Drawn) -> bool:
        return turn not in parents and not (turn.answer and len(drawn.token_ids))

    found: list[Path] = []
    by_last_turn: dict[Turn | None, Path] = {}
    prompts: set[str] = set()
    for turn, drawn in sorted(ended, key=lambda pair: is_spare(*pair)):
        opening = turn.opening
        path = None if opening.reason in ("template", "tools") else by_last_turn.pop(turn.parent, None)
        if path is None:
            is_retry = opening.text_digest in prompts
            if is_retry and is_spare(turn, drawn) and not len(drawn.token_ids):
                continue
            reason = "unanswered" if not turn.answer else "retry" if is_retry else opening.reason
            found.append(path := Path([], reason if found else None))
        path.turns.append((turn, drawn))
        by_last_turn[turn] = path
        prompts.add(opening.text_digest)
    return found


def summary(episode: Episode) -> dict[str, Any]:
    """The fields that come beside the trajectories."""
    running = sum(turn.drawn is None for turn in episode.turns.values())
    return {"id": episode.id, **episode.settings.model_dump(exclude={"policy_id"}), "running_turns": running}
