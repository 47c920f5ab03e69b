"""Episodes in Redis. lua/episodes.lua holds the transitions."""

import hashlib
import threading
from collections.abc import Iterable

from cachetools import LRUCache

from orchestrator.errors import Conflict, NotFound, Overloaded, RecordLost, RegattaError, Unavailable
from orchestrator.ledger.connection import CALL_BYTES, Connection, explain_refusal
from orchestrator.ledger.results import Results
from orchestrator.protocol.columns import BASIC, COLUMNS
from orchestrator.protocol.episode_settings import EpisodeSettings, check_id
from orchestrator.protocol.episodes import Answer, Asked, Drawn, Episode, Opening, Unsent, pack, pack_in_pieces
from orchestrator.protocol.log_reader import LogReader
from orchestrator.protocol.tokens import Segment

_CACHE_BYTES = 2**30
_REFUSALS: dict[str, tuple[type[RegattaError], str]] = {
    "unknown": (NotFound, "no open episode has the id {!r}; one ends by itself after --episode-ttl"),
    "ended": (NotFound, "episode {} has been ended, and takes no more turns"),
    "lost": (RecordLost, "Redis has lost the latest part of episode {}; send the request again"),
    "out of memory": (Unavailable, explain_refusal("maxmemory")),
    "too many episodes": (Overloaded, "there are --max-episodes episodes already; end those that you have read"),
    "too many bytes": (Conflict, "episode {} has reached --max-episode-bytes, and takes no more turns"),
    "too many turns": (Overloaded, "episode {} has 64 running turns already; try again when one has ended"),
}


def _check(answer: str, episode_id: str) -> None:
    if answer != "done":
        kind, message = _REFUSALS[answer]
        raise kind(message.format(episode_id))


def _place(episode_id: str, episode: Episode | None) -> dict[str, object]:
    start, last = episode.position if episode else (0, b"")
    return {"id": episode_id, "start": start, "last": hashlib.sha1(last).hexdigest()}


def _drawn(pages: Iterable[list[bytes]]) -> Drawn:
    log = LogReader(1, [name for name, column in COLUMNS.items() if column.in_trajectories])
    for entries in pages:
        log.feed(entries)
    tokens, spans, finish_reason, stop_reason = log.take().get(0, Segment())
    # The log of a rollout that failed, or whose record is still to be written, has no ending.
    ending = finish_reason or "abort", stop_reason
    return Drawn(spans, *ending, log.first_commits.get(0), tokens)


def _first_commit(entries: list[bytes]) -> int | None:
    """A long prompt's routed experts may fill the first entries. They are saved with the first token."""
    log = LogReader(1, BASIC)
    log.feed(entries)
    return log.first_commit


class Episodes:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._results = Results(connection)
        self._recent: LRUCache[str, Episode] = LRUCache(_CACHE_BYTES, lambda episode: min(episode.size, _CACHE_BYTES))
        self._lock = threading.Lock()

    def create(self, episode_id: str, settings: EpisodeSettings, lane: str | None = None) -> None:
        """The episode holds `lane` until it ends."""
        request = {"id": episode_id, "room": (settings.n or 1) - settings.index, "lane": lane}
        _check(self._connection.call("create_episode", request, settings.model_dump_json()), episode_id)

    def is_recent(self, episode_id: str) -> bool:
        """Whether this process has served the episode. This does not block."""
        return episode_id in self._recent

    def read_for_turn(self, episode_id: str) -> Episode:
        """Read only what the episode has gained since this process last served it. Later calls add to the object."""
        with self._lock:
            known = self._recent.get(episode_id)
        episode = self.read(episode_id, known, keeps_experts=False)
        _check("ended" if episode.has_ended else "done", episode_id)
        with self._lock:
            self._recent[episode_id] = episode
        return episode

    def end(self, episode_id: str) -> Episode:
        check_id(episode_id)
        for turn_id in self._connection.call("end_episode", {"id": episode_id}):
            self._results.ensure_ending(turn_id)
        with self._lock:
            self._recent.pop(episode_id, None)
        return self.read(episode_id)

    def first_commit(self, episode: Episode) -> int | None:
        """The commit at which the episode's first token was drawn, by a turn that may still be running."""
        with episode.lock:
            running = [turn.id for turn in episode.turns.values() if not turn.drawn]
        firsts = (self._connection.call("read_log", {"id": one, "start": 0, "size": 1}, binary=True) for one in running)
        commits = [_first_commit(entries) for entries, _ in firsts]
        return min((commit for commit in (episode.first_commit, *commits) if commit is not None), default=None)

    def open_turn(self, episode: Episode, turn_id: str, opening: Opening, asked: Asked) -> None:
        """Make an accepted rollout a turn. From here on its tokens reach the episode, whichever process dies."""
        with episode.opening_lock:
            while True:
                with episode.lock:
                    request = _place(episode.id, episode) | {"turns": len(episode.turns)}
                    entry = episode.pack_opening(turn_id, opening, asked)
                answer = self._connection.call(
                    "open_turn", request | {"turn": turn_id, "parent": opening.parent}, entry
                )
                if answer != "behind":
                    return _check(answer, episode.id)
                episode = self.read(episode.id, episode, keeps_experts=False)

    def close_turn(self, episode_id: str, turn_id: str, answer: Answer | None = None, reply: bytes = b"") -> None:
        """Copy the tokens of a turn that has ended."""
        *pieces, drawn = pack_in_pieces(turn_id, _drawn(self._results.pages(turn_id)), CALL_BYTES)
        request = {"id": episode_id, "turn": turn_id}
        for index, piece in enumerate(pieces):
            self._connection.call("add_piece", request | {"index": index}, piece)
        entries = [drawn, pack(turn_id, answer, reply)] if answer else [drawn]
        _check(self._connection.call("close_turn", request | {"pieces": len(pieces)}, *entries), episode_id)

    def unanswer_turn(self, episode_id: str, turn_id: str) -> None:
        self._connection.call("unanswer_turn", {"id": episode_id, "turn": turn_id}, pack(turn_id, Unsent()))

    def read(self, episode_id: str, episode: Episode | None = None, *, keeps_experts: bool = True) -> Episode:
        """Read what an `episode` object lacks. Without one, read all, into an object that is the caller's alone."""
        check_id(episode_id)
        while True:
            request = _place(episode_id, episode) | {"size": CALL_BYTES}
            answer = self._connection.call("read_episode", request, binary=True)
            _check("done" if answer else "unknown", episode_id)
            settings, has_ended, start, entries, more, finished = answer
            if episode is None or (settings and request["start"]):
                episode = Episode(
                    episode_id, EpisodeSettings.model_validate_json(settings), keeps_experts=keeps_experts
                )
            episode.feed(start, entries)
            episode.has_ended = bool(has_ended)
            if not more and not finished:
                return episode
            for turn_id in finished:
                self.close_turn(episode_id, turn_id.decode())
