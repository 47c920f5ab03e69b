"""Whether the model that an adapter's config names is the one that the fleet serves.

Only names are compared. A hub id says which model it is, whoever mirrors it. A folder may be called anything, so it
counts as another model only if it is named as a variant of the same one, as `X` and `X-Instruct` are.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple, Self

from orchestrator.errors import InvalidCheckpoint

_SNAPSHOT = re.compile(r"(?:^|/)models--[^/]+?--([^/]+)(?:/snapshots/[^/]+)?/?$")
_HUB_ID = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)(?:@.+)?")
_USUAL_FOLDERS = re.compile(r"(model|checkpoint|ckpt|out|output|weight|run|save|result|data|tmp)s?", re.IGNORECASE)
"""A relative path that begins with one of these only looks like a hub id."""
_PACKAGING = {"meta", "hf", "pt", "paddle", "unsloth", "bnb", "4bit", "8bit", "awq", "gptq", "bf16", "fp16", "fp8"}
_VARIANTS = {"base", "instruct", "chat", "it", "thinking"}


class _Name(NamedTuple):
    words: frozenset[str]
    is_on_hub: bool

    @classmethod
    def read(cls, given: str) -> Self:
        if snapshot := _SNAPSHOT.search(given):
            name, is_on_hub = snapshot[1], True
        elif (hub_id := _HUB_ID.fullmatch(given)) and not _USUAL_FOLDERS.fullmatch(hub_id[1]):
            name, is_on_hub = hub_id[2], True
        else:
            name, is_on_hub = given.rstrip("/").rpartition("/")[2], False
        return cls(frozenset(re.split(r"[-_ ]+", name.lower())) - _PACKAGING, is_on_hub)

    def differs(self, other: "_Name") -> bool:
        is_variant = bool(self.words & other.words) and self.words ^ other.words <= _VARIANTS
        return self.words != other.words and (is_variant or (self.is_on_hub and other.is_on_hub))


def check_trained_on(named: str, served: Sequence[str], label: str) -> None:
    """`served` has the names of the version `label`, the most telling first. None after a hub id counts."""
    theirs = _Name.read(named)
    for name in served:
        ours = _Name.read(name)
        if ours.differs(theirs):
            raise InvalidCheckpoint(
                f"adapter_config.json: base_model_name_or_path is {named[:200]!r}, but the adapter would lie over "
                f"version {label!r} of {name!r}; serve the model that it was trained on, or name its `base`",
                "base",
            )
        if ours.is_on_hub or ours.words == theirs.words:
            return
