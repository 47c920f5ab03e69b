"""An episode as it is stored: its settings, and a log that gains up to four entries for each turn.

An entry is a length, a header as JSON, and packed columns. A turn stores only the ids that it adds to its parent's.
"""

import secrets
import struct
import threading
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import orjson
from pydantic import Field

from orchestrator.protocol.columns import ID
from orchestrator.protocol.rollouts import Arguments, Integer, Name, Tags
from orchestrator.protocol.samples import FinishReason, Span, StopReason
from orchestrator.protocol.tokens import Tokens

Branched = Literal["retry", "branch", "history", "template", "tools", "unanswered"]

BASE_PATH = "/v1/episodes/{episode_id}/v1"
"""A `base_url` has the credential in place of the id. It ends in `/v1`, because some clients insist on that."""
CREDENTIAL = "agent-[0-9a-f]+"

_HEADER_SIZE = struct.Struct("<I")
_TURN_BYTES = 2048
"""About the memory that a turn takes in a reader, besides its columns."""


def new_credential() -> str:
    return f"agent-{secrets.token_hex(24)}"


def id_for(credential: str) -> str:
    """An episode's id is a hash of its credential. So the credential is stored nowhere, and any API can check it."""
    return uuid.uuid5(uuid.NAMESPACE_URL, credential).hex


class NewEpisode(Arguments):
    policy: Name | None = None
    """The policy that draws every turn. Without it, that is the default policy."""
    tags: Tags = Field(default={})
    """Up to 64 names, each with a text, which every turn has in the archive."""
    max_version_lag: Integer | None = Field(default=None, ge=0, lt=2**31)
    """The most updates that the episode's tokens may span. Beyond that a turn ends as `abort`, with `stale`."""


class EpisodeSettings(NewEpisode):
    policy_id: str
    """A policy's name may be dropped and used afresh. Its id tells the two apart."""


class Opening(NamedTuple):
    """A turn's prompt. It is stored as soon as the turn's rollout has been accepted."""

    parent: str | None
    """The turn whose prompt and drawn ids come before `token_ids`."""
    reason: Branched
    """Why the turn begins a trajectory, if it does."""
    text_size: int
    text_digest: str
    """With `text_size`, this identifies the whole prompt as the template rendered it."""
    options_digest: str
    closing: list[int]
    """The ids with which the template ends an assistant's message."""
    token_ids: np.ndarray


class Drawn(NamedTuple):
    """A turn's sample, which any process copies from the rollout's log once that has ended."""

    weight_versions: Sequence[Span]
    finish_reason: FinishReason
    stop_reason: StopReason
    first_commit: int | None
    tokens: Tokens

    @property
    def stop_token(self) -> int | None:
        """The last id, if drawing it is what ended the sample."""
        by_token = self.finish_reason == "stop" and not isinstance(self.stop_reason, str)
        return int(self.tokens.token_ids[-1]) if by_token and len(self.tokens) else None

    def is_closed(self, closing: list[int]) -> bool:
        """Whether the model drew the end of its message. A request's own stop token may be the line break after it."""
        return self.stop_token in (closing if self.stop_reason is None else closing[:1])


class Answer(NamedTuple):
    """What the agent was told, in the form in which a later history is compared with it."""

    history_digest: str
    """This covers the turn's messages and its reply."""
    text_size: int
    text_digest: str
    stop: str
    """The text of the stop string or stop token, which the ids have and the reply leaves out."""


class Unsent(NamedTuple):
    """Takes a turn's `Answer` back. That is stored before the reply's end is sent, and the sending may then fail."""


def pack(turn_id: str, part: Opening | Drawn | Answer | Unsent) -> bytes:
    fields: Sequence[object] = part
    columns = b""
    if isinstance(part, Opening):
        fields, columns = part[:-1], part.token_ids.astype(ID).tobytes()
    elif isinstance(part, Drawn):
        fields, columns = (*part[:-1], *part.tokens.layout), part.tokens.pack()
    header = orjson.dumps([type(part).__name__, turn_id, *fields])
    return _HEADER_SIZE.pack(len(header)) + header + columns


@dataclass(eq=False)
class Turn:
    id: str
    """The task id of its rollout."""
    parent: "Turn | None"
    opening: Opening
    drawn: Drawn | None = None
    answer: Answer | None = None

    def token_ids(self) -> np.ndarray:
        """Return the whole prompt, and then the drawn ids."""
        parts, turn = [], self
        while True:
            parts += [turn.drawn.tokens.token_ids, turn.opening.token_ids] if turn.drawn else [turn.opening.token_ids]
            if turn.parent is None:
                return np.concatenate(parts[::-1])
            turn = turn.parent


class Episode:
    """The tree of turns in an episode's log. Feeding it costs time in proportion to the new entries only."""

    def __init__(self, episode_id: str, settings: EpisodeSettings) -> None:
        self.id, self.settings = episode_id, settings
        self.turns: dict[str, Turn] = {}
        """In the order of their acceptance."""
        self.answered: dict[str, list[Turn]] = {}
        """By `Answer.history_digest`, oldest first."""
        self.first_commit: int | None = None
        self.position = 0, b""
        """The number of entries so far, and the last one."""
        self.lock = threading.Lock()
        """Hold this to go through `turns` while another thread may feed."""
        self.size = _TURN_BYTES
        self.has_ended = False

    def feed(self, start: int, entries: list[bytes]) -> None:
        """Add a page of the log, which begins at index `start`. Another thread may have added some of it already."""
        with self.lock:
            for entry in entries[self.position[0] - start :]:
                self._add(entry)
                self.position = self.position[0] + 1, entry
                self.size += len(entry)

    def _add(self, entry: bytes) -> None:
        start = _HEADER_SIZE.size + _HEADER_SIZE.unpack_from(entry)[0]
        kind, turn_id, *fields = orjson.loads(entry[_HEADER_SIZE.size : start])
        if kind == "Opening":
            opening = Opening._make([*fields, np.frombuffer(entry, ID, offset=start)])
            self.turns[turn_id] = Turn(turn_id, self.turns[opening.parent] if opening.parent else None, opening)
            self.size += _TURN_BYTES
        elif kind == "Drawn":
            tokens = Tokens.unpack(memoryview(entry)[start:], layout=tuple(map(tuple, fields[4:])))
            drawn = self.turns[turn_id].drawn = Drawn._make([*fields[:4], tokens])
            if drawn.first_commit is not None and (self.first_commit is None or drawn.first_commit < self.first_commit):
                self.first_commit = drawn.first_commit
        elif kind == "Unsent":
            turn = self.turns[turn_id]
            assert turn.answer
            digest, turn.answer = turn.answer.history_digest, None
            self.answered[digest] = [other for other in self.answered[digest] if other is not turn]
        else:
            answer = self.turns[turn_id].answer = Answer._make(fields)
            self.answered.setdefault(answer.history_digest, []).append(self.turns[turn_id])
