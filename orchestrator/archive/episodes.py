"""What the archive keeps of an episode: its log as Redis had it, which thus gives the same trajectories."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from typing import Self

import numpy as np
from xxhash import xxh3_64_intdigest

from orchestrator.archive.prefixes import LEAST_SAMPLE_BYTES
from orchestrator.archive.records import PREVIEW_TOKENS, Heading, Outline
from orchestrator.protocol.columns import BASIC
from orchestrator.protocol.episodes import Drawn, Episode, Turn, pack
from orchestrator.protocol.samples import Span
from orchestrator.protocol.tokens import NO_TOKENS, Tokens

_SIZE = np.dtype("<u4")


@dataclass(frozen=True)
class EpisodeLog:
    id: str
    settings: str
    """As JSON."""
    entries: Sequence[bytes]

    @cached_property
    def episode(self) -> Episode:
        episode = Episode.of(self.id, self.settings, list(self.entries))
        episode.has_ended = True
        return episode

    @cached_property
    def turns(self) -> list[tuple[Turn, Drawn]]:
        """The turns that the agent got, or else all that ended."""
        ended = [(turn, turn.drawn) for turn in self.episode.turns.values() if turn.drawn]
        return [(turn, drawn) for turn, drawn in ended if turn.answer] or ended

    def pack(self) -> tuple[str, bytes]:
        """Return JSON with its settings and previews, and its entries behind their sizes."""
        return self._pack(self.entries, [])

    def pack_apart(self) -> tuple[tuple[str, bytes], list[bytes]]:
        """Pack it without its long samples, and return those beside it, in the bytes that their rollouts have."""
        drawn = {pack(turn.id, turn.drawn): turn.drawn.tokens for turn in self.episode.turns.values() if turn.drawn}
        entries, cuts, samples = list(self.entries), [], []
        for place, entry in enumerate(self.entries):
            tokens = drawn.get(entry, NO_TOKENS)
            sample = Tokens({name: tokens.columns[name] for name in BASIC}).pack()
            if len(sample) >= LEAST_SAMPLE_BYTES:
                before, _, after = entry.partition(sample)
                entries[place] = before + after
                cuts.append((place, len(before)))
                samples.append(sample)
        return self._pack(entries, cuts), samples

    def _pack(self, entries: Sequence[bytes], cuts: list[tuple[int, int]]) -> tuple[str, bytes]:
        previews: list[list[int]] = [[], []]
        if self.turns:
            (first, _), (_, last) = self.turns[0], self.turns[-1]
            prompt = first.token_ids()[: first.prompt_size]
            previews = [prompt[-PREVIEW_TOKENS:].tolist(), last.tokens.token_ids[:PREVIEW_TOKENS].tolist()]
        sizes = np.array([len(entry) for entry in entries], _SIZE)
        header = {"settings": self.settings, "entries": len(sizes), "previews": previews, "cuts": cuts}
        return json.dumps(header), zlib.compress(b"".join([sizes.tobytes(), *entries]), 1)

    @classmethod
    def unpack(cls, episode_id: str, header: str, packed: bytes, samples: Sequence[bytes] = ()) -> Self:
        fields, data = json.loads(header), zlib.decompress(packed)
        sizes = np.frombuffer(data, _SIZE, fields["entries"])
        starts = np.cumsum([sizes.nbytes, *sizes.tolist()]).tolist()
        entries = [data[start:end] for start, end in pairwise(starts)]
        for (place, at), sample in zip(fields["cuts"], samples, strict=True):
            entries[place] = b"".join([entries[place][:at], sample, entries[place][at:]])
        return cls(episode_id, fields["settings"], entries)


def previews_in(header: str) -> tuple[list[int], list[int]]:
    """Return the last ids of an episode's first prompt, and the first of its last reply."""
    prompt_end, output_start = json.loads(header)["previews"]
    return prompt_end, output_start


@dataclass(frozen=True, kw_only=True)
class EndedEpisode:
    task: str
    """The name by which the backlog knows it."""
    log: EpisodeLog
    ended_at: float
    expired: bool
    default_policy: str
    """The served model's name."""

    def heading(self) -> Heading:
        """An episode is outlined as one sample, which has the tokens of all its turns."""
        settings, drawn = self.log.episode.settings, [drawn for _, drawn in self.log.turns]
        ids = b"".join(one.tokens.token_ids.tobytes() for one in drawn)
        ending = (drawn[-1].finish_reason, drawn[-1].stop_reason) if drawn else (None, None)
        return Heading(
            kind="episodes",
            id=self.log.id,
            ended_at=self.ended_at,
            policy=settings.policy or self.default_policy,
            policy_id=settings.policy_id,
            tags=settings.tags,
            group=settings.group,
            index=settings.index,
            group_size=settings.n,
            unanswered=[turn.id for turn in self.log.episode.turns.values() if not turn.answer],
            expired=self.expired,
            turns=len(drawn),
            drawn_digest=xxh3_64_intdigest(ids) if ids and ending[0] != "abort" else None,
            prompt_length=0,
            samples=[Outline(sum(len(one.tokens) for one in drawn), _joined_spans(drawn), *ending)],
        )


def _joined_spans(turns: list[Drawn]) -> list[Span]:
    spans: list[Span] = []
    every = (span for turn in turns for span in turn.weight_versions)
    for _, (first, *others) in groupby(every, lambda span: (span["version"], span.get("run"))):
        start = spans[-1]["end"] if spans else 0
        spans.append(
            first | {"start": start, "end": start + sum(one["end"] - one["start"] for one in (first, *others))}
        )
    return spans
