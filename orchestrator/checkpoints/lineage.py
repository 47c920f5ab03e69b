"""Whether the model that an adapter's config names is the one that the fleet serves.

Only names are compared. A folder may be called anything, and a relative path looks like a hub id. So a name says which
model it is only if it has a size, as `Qwen2.5-1.5B` does, or is a variant of the other, as `X` is of `X-Instruct`.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple, Self

from orchestrator.errors import InvalidCheckpoint

_SNAPSHOT = re.compile(r"(?:^|/)models--([^/]+?)--([^/]+)(?:/snapshots/[^/]+)?/?$")
_HUB_ID = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)(?:@.+)?")
_USUAL = re.compile(
    r"(model|checkpoint|ckpt|out|output|weight|run|save|result|data|tmp|experiment|pretrained|local|policy)s?"
)
"""These words name no model and no organisation."""
_SIZED = re.compile(r"(.+?)[-_ ](\d+(?:\.\d+)?[mb])(?:[-_ ](.*))?", re.IGNORECASE)
_PACKAGING = {"", "meta", "hf", "pt", "paddle", "unsloth", "bnb", "4bit", "8bit", "awq", "gptq", "bf16", "fp16", "fp8"}
_VARIANTS = {"base", "instruct", "chat", "it", "thinking"}


def _words(text: str) -> list[str]:
    return [word for word in re.split(r"[-_ ]+", text.lower()) if word not in _PACKAGING]


class _Name(NamedTuple):
    """Of `Qwen/Qwen2.5-1.5B-Instruct`, these are `qwen`, `Qwen2.5`, `1.5b` and `instruct`."""

    organisation: str | None
    family: str
    size: str | None
    rest: frozenset[str]

    @classmethod
    def read(cls, given: str) -> Self:
        hub = _SNAPSHOT.search(given) or _HUB_ID.fullmatch(given)
        if hub and not all(map(_USUAL.fullmatch, _words(hub[1]) or [""])):
            organisation, name = hub[1].lower(), hub[2]
        else:
            organisation, name = None, given.rstrip("/").rpartition("/")[2].rpartition("--")[2]
        if sized := _SIZED.fullmatch(name[-255:]):
            return cls(organisation, sized[1], sized[2].lower(), frozenset(_words(sized[3] or "")))
        return cls(organisation, "", None, frozenset(_words(name)))

    @property
    def model(self) -> str:
        return "".join([*_words(self.family), self.size or ""]).replace(".", "")

    def differs(self, other: "_Name") -> bool:
        unshared = self.rest ^ other.rest
        if not (self.size and other.size):
            if self.organisation and self.organisation == other.organisation:
                return bool(unshared or self.model != other.model)
            unshared -= {self.organisation, other.organisation, "base"}
            is_related = any(not _USUAL.fullmatch(word) for word in self.rest & other.rest)
            return is_related and bool(unshared) and unshared <= _VARIANTS
        if self.organisation and other.organisation:
            return bool(unshared or self.model != other.model)
        # A folder's name may begin with the organisation, and may end with anything.
        if self.model.endswith(other.model) or other.model.endswith(self.model):
            return bool(unshared) and unshared <= _VARIANTS
        return self._is_exact(other) and other._is_exact(self)

    def _is_exact(self, other: "_Name") -> bool:
        """A folder called `qwen-1.5b` may hold any Qwen. One called `Qwen-1.5B` or `qwen2-1.5b` says which."""
        numbered = re.findall(r"([a-z]{3,})-?\d", self.family.lower())
        is_numbered = any(word in other.model for word in numbered)
        return bool(self.organisation or is_numbered or re.search("[A-Z][a-z]", self.family))


def check_trained_on(named: str, served: Sequence[str], label: str) -> None:
    """`served` has the names of the version `label`, the most telling first. Names after a hub id are ignored."""
    theirs = _Name.read(named)
    for name in served:
        ours = _Name.read(name)
        if ours.differs(theirs):
            raise InvalidCheckpoint(
                f"adapter_config.json: base_model_name_or_path is {named[:200]!r}, but the adapter would lie over "
                f"version {label!r} of {name!r}; serve the model that it was trained on, or name its `base`",
                "base",
            )
        if ours.organisation or (ours.model, ours.rest) == (theirs.model, theirs.rest):
            return
