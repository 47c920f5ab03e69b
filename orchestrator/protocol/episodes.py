"""An episode as it is stored: a log that gains a few entries for each turn.

An entry is a length, a header as JSON, and packed data. A turn stores only the ids and the text that are new.
"""

import struct
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import orjson
from pydantic_core import from_json, to_json

from orchestrator.protocol.columns import EXPERTS, ID
from orchestrator.protocol.episode_settings import TURN_SAMPLING, EpisodeSettings
from orchestrator.protocol.rollouts import Sampling
from orchestrator.protocol.samples import FinishReason, Span, StopReason
from orchestrator.protocol.sharing import Copy, Rope, find_copies, without
from orchestrator.protocol.tokens import Tokens
from orchestrator.protocol.turn_experts import ExpertRange, Ranges, extended, within

Branched = Literal["retry", "branch", "history", "template", "tools", "unanswered"]

_USUAL_SAMPLING = Sampling().model_dump_json(include=TURN_SAMPLING)
_NO_IDS = np.empty(0, ID)
_SIZE = struct.Struct("<I")
_TURN_BYTES = 4096
"""About the memory that a turn takes in a reader, besides its columns."""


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


class Asked(NamedTuple):
    """What a turn's request held besides its prompt. The texts are JSON."""

    sampling: bytes = b"null"
    """The settings that draw the turn, where they differ from the defaults."""
    tools: bytes = b"null"
    messages: bytes = b"[]"
    thread: str = ""
    """A digest of the chat's first messages. Turns that have the same are likely to share most of the rest."""
    is_prefilled: bool = False
    """Whether the reply goes on from the last message, and so takes its place."""
    experts_lender: str | None = None
    """A turn whose routed experts count for this one too, between its parent's and its own."""


class _Sharing(NamedTuple):
    """How an `Opening`'s entry draws on earlier turns. Redis format 5 had none, and kept no messages."""

    bases: Sequence[str] = ()
    id_copies: Sequence[Copy] = ()
    text_copies: Sequence[Copy] = ()
    text_bytes: int = 0
    """The entry ends with this many bytes of text."""
    text_ends: Sequence[int] = (0, 0, 0)
    """Where the sampling, the tools and the messages end in the turn's text. Its reply follows them."""
    thread: str = ""
    is_prefilled: bool = False
    experts_lender: str | None = None


def _entry(kind: str, turn_id: str, fields: Sequence[object], *data: bytes | memoryview) -> bytes:
    header = orjson.dumps([kind, turn_id, *fields])
    return b"".join([_SIZE.pack(len(header)), header, *data])


def pack(turn_id: str, part: Opening | Drawn | Answer | Unsent, reply: bytes = b"") -> bytes:
    """`reply` is an `Answer`'s message. `Episode.pack_opening` packs an opening with its messages."""
    if isinstance(part, Opening):
        return _entry("Opening", turn_id, part[:-1], part.token_ids.astype(ID).tobytes())
    if isinstance(part, Drawn):
        return pack_in_pieces(turn_id, part, sys.maxsize)[0]
    return _entry(type(part).__name__, turn_id, part, reply)


def pack_in_pieces(turn_id: str, drawn: Drawn, size: int) -> list[bytes]:
    """Masks and routed experts take megabytes, so all but the last `size` bytes go ahead of the entry, in pieces."""
    data = memoryview(drawn.tokens.pack())
    *ahead, last = [data[start : start + size] for start in range(0, len(data) or 1, size)]
    entries = [_entry("Piece", turn_id, (), piece) for piece in ahead]
    return [*entries, _entry("Drawn", turn_id, (*drawn[:-1], *drawn.tokens.layout), last)]


@dataclass(eq=False)
class Turn:
    id: str
    """The task id of its rollout."""
    parent: "Turn | None"
    opening: Opening
    """Its `token_ids` are empty, since `ids` has them."""
    sharing: _Sharing
    ids: Rope
    text: Rope
    prompt_size: int
    expert_ranges: Ranges
    """Where the routed experts of its prompt and its drawn ids are."""
    drawn: Drawn | None = None
    answer: Answer | None = None

    @property
    def is_closed(self) -> bool:
        """Whether the model drew an end token: its own, the template's, or a special one that the request named."""
        if self.drawn is None or self.drawn.stop_token is None:
            return False
        is_special = self.answer is not None and not self.answer.stop
        return self.drawn.stop_reason is None or is_special or self.drawn.stop_token in self.opening.closing[:1]

    def token_ids(self) -> np.ndarray:
        """Return the whole prompt, and then the drawn ids."""
        return np.frombuffer(self.ids.read(), ID)

    def sampling(self) -> dict[str, Any] | None:
        """Return every setting that drew the turn, or `None` if an earlier release stored it."""
        stored = orjson.loads(self._text(0) or b"null")
        return None if stored is None else from_json(_USUAL_SAMPLING) | stored

    def tools(self) -> bytes:
        return self._text(1) or b"null"

    def messages(self) -> bytes:
        """Return the JSON of the messages that the agent sent, and then of the reply if it got that."""
        sent, reply = self._text(2) or b"[]", self._text(3)
        if not (self.answer and reply) or sent == b"[]":
            return sent
        if not self.sharing.is_prefilled:
            return b"%b,%b]" % (sent[:-1], reply)
        (*before, begun), added = from_json(sent), from_json(reply)
        start, rest = begun.get("content") or "", added.get("content") or ""
        content = start + rest if isinstance(start, str) else [*start, {"type": "text", "text": rest}]
        return to_json([*before, begun | added | {"content": content}])

    def _text(self, part: int) -> bytes:
        bounds = 0, *self.sharing.text_ends, self.text.size
        return self.text.cut(*bounds[part : part + 2]).read()


class Episode:
    """The tree of turns in an episode's log. Feeding it costs time in proportion to the new entries only."""

    def __init__(self, episode_id: str, settings: EpisodeSettings, *, keeps_experts: bool = True) -> None:
        self.id, self.settings = episode_id, settings
        self.keeps_experts = keeps_experts
        """Routed experts take hundreds of bytes for a token, and to open a turn it is enough to know where they are."""
        self.position = 0, b""
        """The number of entries so far, and the last one."""
        self.entries: list[bytes] = []
        """The log, if it was given whole. An API holds thousands of open episodes, and those go without."""
        self.turns: dict[str, Turn] = {}
        """In the order of their acceptance."""
        self.answered: dict[str, list[Turn]] = {}
        """By `Answer.history_digest`, oldest first."""
        self.ids, self._text = Rope(bytearray()), Rope(bytearray())
        """These are empty. Every turn's ropes grow from them, and so share their pools."""
        self._latest: dict[str | None, Turn] = {}
        """The latest turn of each thread, and under `None` of all."""
        self._latest_drawn: dict[str | None, Turn] = {}
        self._pieces: dict[str, list[memoryview]] = {}
        self.mask_bytes = 0
        self.first_commit: int | None = None
        self.lock = threading.Lock()
        """Hold this to go through `turns` while another thread may feed."""
        self.opening_lock = threading.Lock()
        """A process opens one turn at a time, so that each can share what the one before has stored."""
        self.size = _TURN_BYTES
        self.has_ended = False

    @classmethod
    def of(cls, episode_id: str, settings: str | bytes, entries: list[bytes]) -> Self:
        episode = cls(episode_id, EpisodeSettings.model_validate_json(settings))
        episode.feed(0, entries)
        episode.entries = entries
        return episode

    def latest_drawn(self, thread: str) -> list[Turn]:
        """Return the latest turn that has ended, in this thread and in all."""
        return list(dict.fromkeys(filter(None, map(self._latest_drawn.get, (thread, None)))))

    def pack_opening(self, turn_id: str, opening: Opening, asked: Asked) -> bytes:
        """Leave out what the likeliest earlier turns have, wherever an edit of the history has moved it."""
        likely = self.turns.get(opening.parent or ""), self._latest.get(asked.thread), self._latest.get(None)
        bases = list(dict.fromkeys(filter(None, likely)))
        ids, texts = opening.token_ids.astype(ID).tobytes(), (asked.sampling, asked.tools, asked.messages)
        text, ends = b"".join(texts), list(accumulate(map(len, texts)))
        id_copies = find_copies(ids, [base.ids.read() for base in bases], ID.itemsize)
        text_copies = find_copies(text, [base.text.read() for base in bases])
        ids, text, names = without(ids, id_copies), without(text, text_copies), [base.id for base in bases]
        sharing = _Sharing(names, id_copies, text_copies, len(text), ends, *asked[3:])
        return _entry("Opening", turn_id, (*opening[:-1], *sharing), ids, text)

    def feed(self, start: int, entries: list[bytes]) -> None:
        """Add a page of the log, which begins at index `start`. Another thread may have added some of it already."""
        with self.lock:
            for entry in entries[self.position[0] - start :]:
                self._add(entry)
                self.position = self.position[0] + 1, entry
                self.size += len(entry)

    def _add(self, entry: bytes) -> None:
        start = _SIZE.size + _SIZE.unpack_from(entry)[0]
        (kind, turn_id, *fields), data = orjson.loads(entry[_SIZE.size : start]), memoryview(entry)[start:]
        if kind == "Opening":
            self._open(turn_id, Opening._make([*fields[:6], _NO_IDS]), _Sharing(*fields[6:]), data)
            return
        turn = self.turns[turn_id]
        if kind == "Piece":
            self._pieces.setdefault(turn_id, []).append(data)
        elif kind == "Drawn":
            if ahead := self._pieces.pop(turn_id, None):
                data = memoryview(b"".join([*ahead, data]))
            length = max((span["end"] for span in fields[0]), default=0)
            drawn = Drawn._make([*fields[:4], Tokens.unpack(data, length, tuple(map(tuple, fields[4:])))])
            drawn = self._with_experts_placed(turn, drawn)
            self._latest_drawn[turn.sharing.thread] = self._latest_drawn[None] = turn
            turn.ids, turn.drawn = turn.ids.extended(drawn.tokens.token_ids.tobytes()), drawn
            self.mask_bytes += drawn.tokens.masks.words.nbytes if drawn.tokens.masks else 0
            if drawn.first_commit is not None and (self.first_commit is None or drawn.first_commit < self.first_commit):
                self.first_commit = drawn.first_commit
        elif kind == "Unsent":
            assert turn.answer
            digest, turn.answer = turn.answer.history_digest, None
            self.answered[digest] = [other for other in self.answered[digest] if other is not turn]
        else:
            turn.text, turn.answer = turn.text.extended(data), Answer._make(fields)
            self.answered.setdefault(turn.answer.history_digest, []).append(turn)

    def _with_experts_placed(self, turn: Turn, drawn: Drawn) -> Drawn:
        if not (experts := drawn.tokens.experts):
            return drawn
        end, (first, *later) = turn.prompt_size + len(drawn.tokens) - 1, drawn.weight_versions
        start, version = end - experts.num_rows, None if later or first.get("stale_kv") else first["version"]
        lent = self.turns[name].expert_ranges if (name := turn.sharing.experts_lender) else ()
        own = ExpertRange(start, end, turn.id, version, experts if self.keeps_experts else None, start)
        turn.expert_ranges = extended(extended(turn.expert_ranges, within(lent, 0, start)), [own])
        if self.keeps_experts:
            return drawn
        self.size -= experts.num_rows * experts.cells[0].nbytes
        rest = Tokens({name: values for name, values in drawn.tokens.columns.items() if name != EXPERTS.name})
        # The columns are views of the whole entry, which only a copy lets go of.
        return drawn._replace(tokens=Tokens.unpack(memoryview(rest.pack()), len(rest), rest.layout))

    def _open(self, turn_id: str, opening: Opening, sharing: _Sharing, data: memoryview) -> None:
        parent, bases = self.turns[opening.parent] if opening.parent else None, [self.turns[n] for n in sharing.bases]
        middle = len(data) - sharing.text_bytes
        ids = (parent or self).ids.extended(data[:middle], sharing.id_copies, [base.ids for base in bases])
        text = self._text.extended(data[middle:], sharing.text_copies, [base.text for base in bases])
        turn = Turn(
            turn_id,
            parent,
            opening,
            sharing,
            ids,
            text,
            ids.size // ID.itemsize,
            parent.expert_ranges if parent else (),
        )
        self.turns[turn_id] = self._latest[sharing.thread] = self._latest[None] = turn
        self.size += _TURN_BYTES + ids.ranges.nbytes + text.ranges.nbytes
