"""What one step of an engine produces."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from orchestrator.protocol.samples import FinishReason, StopReason
from workers.engine.masks import Masks
from workers.model.draws import Drawn

SampleKey = tuple[str, int]
"""A rollout's id in the engine, and the index of one of its samples."""
Ending = tuple[FinishReason, StopReason]


class StepOutput(NamedTuple):
    """`samples`, `drawn`, `stale_kv`, `masks` and `experts` have a row for each new token, in each sample's order."""

    versions: Mapping[str, tuple[str, int]]
    """For each lane, the label of the version that ran in this step, and the number of its commit."""
    samples: list[SampleKey]
    drawn: Drawn
    stale_kv: list[bool]
    masks: Masks | None
    """It is `None` if no row's rollout asked for sampling masks."""
    endings: dict[SampleKey, Ending]
    """The samples that have ended, with or without a last token."""
    prompt_scores: dict[str, Drawn]
    """A rollout's entry comes with the first token of its sample 0, and has a row for each scored prompt token."""
    overflowed: list[str]
    """The rollouts that the engine has dropped because their logits were not finite."""
    experts: np.ndarray | None = None
    """For each new token, the routed experts of the token before it, as `pack_rows` gives them.

    It is `None` if no row's rollout asked for them. The rows of those that did not ask may hold anything.
    """
    prompt_experts: Mapping[int, np.ndarray] = MappingProxyType({})
    """By the row of such a sample's first token, its prompt's packed rows from `routed_experts_start` on."""
