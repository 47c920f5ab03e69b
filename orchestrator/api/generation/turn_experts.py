"""Which routed experts an episode's turn asks for: only those that its episode lacks."""

from dataclasses import dataclass

import numpy as np

from orchestrator.client import Client
from orchestrator.protocol.episodes import Episode
from orchestrator.protocol.experts import PackedExperts
from orchestrator.protocol.policies import DEFAULT
from orchestrator.protocol.rollouts import Rollout
from orchestrator.protocol.sharing import common_length
from orchestrator.protocol.turn_experts import extended, first_missing, gather, within

MAX_RENEWED_ROWS = 2048
"""A turn borrows more rows than this even from earlier weights, or each update would store its whole context again."""


@dataclass(init=False, eq=False)
class TurnExperts:
    """A turn has its parent's rows, then perhaps some of a lender's, and its own from `start` on.

    A turn whose history was edited has no parent that covers it, but an earlier turn began with the same tokens. If the
    weights that draw this turn computed that one's rows, they are what this turn would compute itself.
    """

    start: int
    kept_from: int
    """The first position whose row the episode is to have. An agent's own start must not take rows from the trainer."""
    lender: str | None = None
    _saved: np.ndarray | None = None
    """The rows of the reply that come before `start`. They count towards `--max-in-flight-bytes`."""

    def __init__(self, client: Client, episode: Episode, parent: str | None, thread: str, rollout: Rollout) -> None:
        self._parent, self._shown_from, decided = parent, rollout.routed_experts_start, episode.settings.sampling
        is_for_trainer = decided.get("return_routed_experts")
        self.kept_from = decided.get("routed_experts_start", 0) if is_for_trainer else self._shown_from
        with episode.lock:
            saved, likely = episode.turns[parent].expert_ranges if parent else (), episode.latest_drawn(thread)
        self.start = after_parent = first_missing(saved, self.kept_from)
        prompt = np.asarray(rollout.prompt_token_ids)[:-1]
        lenders = [turn for turn in likely if turn.id != parent and turn.expert_ranges]
        version = _version_for(client, rollout) if lenders else ""
        for turn in lenders:
            shared = within(turn.expert_ranges, after_parent, common_length(prompt, turn.token_ids()))
            if first_missing(shared, after_parent) - after_parent <= MAX_RENEWED_ROWS:
                shared = [one for one in shared if one.version == version]
            if (end := first_missing(shared, after_parent)) > self.start:
                self.start, self.lender = end, turn.id

    def prepare_reply(self, client: Client, episode_id: str) -> None:
        """An agent that asks for routed experts gets those of its context as they were saved."""
        if self._shown_from < self.start:
            turns = client.episode_logs.read(episode_id).turns
            parent, lender = (turns[name].expert_ranges if name else () for name in (self._parent, self.lender))
            self._saved = gather(extended(parent, lender), self._shown_from, self.start)

    def for_reply(self, own: PackedExperts) -> PackedExperts:
        if self._saved is None:
            return PackedExperts(own.rows(self._shown_from - self.start))
        return PackedExperts(np.concatenate([self._saved, own.rows()]))


def _version_for(client: Client, rollout: Rollout) -> str:
    """This reads the state itself, because a snapshot may be from just before an update."""
    state = client.fleet.state()
    policy = state.policies.get(rollout.policy or DEFAULT) if state else None
    return rollout.weight_version or (policy.version.label if policy else "")
