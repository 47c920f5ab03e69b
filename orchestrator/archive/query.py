"""Which rollouts or episodes a page of the archive lists, in which order, and from where."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Generic, Literal, NamedTuple, Self, TypeVar

from pydantic import ConfigDict, Field, field_validator

from orchestrator.archive.index import EVERY, Place, Term, of_kind
from orchestrator.archive.records import Kind
from orchestrator.protocol.policies import RESERVED_NAMES
from orchestrator.protocol.rollouts import Label, Name
from orchestrator.protocol.validation import Checked

MAX_LIMIT = 1000

_Text = Annotated[str, Field(max_length=4096)]
_CURSOR = re.compile(r"at~(\d{1,18})(?:~(-?\d+(?:\.\d+)?(?:e-?\d+)?))?", re.ASCII)


T = TypeVar("T")


class Page(NamedTuple, Generic[T]):
    rollouts: list[T]
    next: str | None
    """The `after` of the next page, unless this is the last."""


class Cursor(NamedTuple):
    """The place of a page's last rollout. It stays valid after that rollout has been evicted."""

    place: Place
    is_scored: bool
    """Whether the place is among the rollouts that have the score by which the list is sorted."""

    def __str__(self) -> str:
        rank, number = self.place
        return f"at~{number}~{rank!r}".replace("+", "") if self.is_scored else f"at~{number}"

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = _CURSOR.fullmatch(text)
        if match is None or math.isinf(rank := float(match[2] or 0)):
            return None
        return cls(Place(rank, int(match[1])), match[2] is not None)


class Listing(Checked):
    """A row must pass every filter. It has a version, a run or a finish reason if any of its samples has."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    tag: list[_Text] = Field(default=[], max_length=64)
    """Only those with this tag, written as `name:text`. It may be repeated."""
    policy: Name | None = None
    """Only this policy's. `default` and the served model's name mean the default policy."""
    version: Label | None = None
    """Only those with a token from a version of this label."""
    run: int | None = Field(default=None, ge=0, lt=2**31)
    """Only those with a token from a version of this run."""
    finish_reason: Literal["stop", "length", "abort", "error"] | None = None
    """Only those with a sample, or a last turn, that ended in this way. `error` lists the rollouts that failed."""
    episode: _Text | None = None
    """Only the episode with this id, or its turns."""
    sort: _Text | None = None
    """Sorts by a score's mean: `name` puts the lowest first, and `-name` the highest. Those without it come last."""
    order: Literal["oldest", "newest"] = "oldest"
    """Which come first."""
    after: _Text | None = None
    """The list begins after the one with this id, or at a page's `next`."""
    limit: int = Field(default=100, ge=1)
    """The most on a page. A page never has more than 1,000, and ends after about 8 MiB of tokens."""

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        """`None` and the empty text select the default."""
        return cls.check({name: value for name, value in fields.items() if value not in (None, "")})

    @field_validator("tag")
    @classmethod
    def _tags_have_names(cls, tags: list[str]) -> list[str]:
        if any(tag.find(":") < 1 for tag in tags if tag):
            raise ValueError("write each as name:text")
        return [tag for tag in tags if tag]

    @field_validator("sort")
    @classmethod
    def _sort_has_a_name(cls, sort: str | None) -> str | None:
        if sort is not None and sort.removeprefix("-")[:1] in ("", "-"):
            raise ValueError("give a score's name, or -name for the highest first")
        return sort

    @property
    def kind(self) -> Kind | None:
        return None

    @property
    def score(self) -> str | None:
        return self.sort and self.sort.removeprefix("-")

    def terms(self) -> list[Term]:
        terms: list[Term] = [("tag", *tag.split(":", 1)) for tag in self.tag]
        policy = RESERVED_NAMES[0] if self.policy in RESERVED_NAMES else self.policy
        named: dict[str, str | int | None] = {"policy": policy, "finish_reason": self.finish_reason}
        named |= self.model_dump(include={"episode", "request_id", "session_id", "group"})
        if self.version is not None and self.run is not None:
            terms.append(("version", self.version, self.run))
        else:
            named |= {"version": self.version, "run": self.run}
        terms += [(name, value) for name, value in named.items() if value is not None]
        return [of_kind(self.kind, term) for term in terms or [EVERY]]

    def follow(self, read_page: Callable[[Self], Page[T]]) -> Iterator[T]:
        """Yield up to `limit` rollouts, reading each page only when it is needed."""
        left, after = self.limit, self.after
        while left > 0:
            rollouts, after = read_page(self.model_copy(update={"after": after, "limit": min(left, MAX_LIMIT)}))
            yield from rollouts
            left = left - len(rollouts) if after else 0


class Query(Listing):
    request_id: _Text | None = None
    """Only the rollouts of the HTTP reply with this id."""
    session_id: _Text | None = None
    """Only the rollouts that were sent with this session id."""
    same_prompt_as: _Text | None = None
    """Only the rollouts that have the same prompt as the one with this id."""


class EpisodeQuery(Listing):
    group: _Text | None = None
    """Only the episodes of the group with this id."""

    @property
    def kind(self) -> Kind:
        return "episodes"
