"""Everything that runs without a model: the client, the coordinator, the API and the command line.

A trainer imports the names below from here. They load on first use, so that other roles start without the client.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from orchestrator.imports import importing

if TYPE_CHECKING:
    from orchestrator.client.batch import Batch, pad
    from orchestrator.client.episode_shapes import EpisodeAddress, EpisodeGroup, EpisodeResult, Trajectory
    from orchestrator.client.handle import Handle
    from orchestrator.client.shapes import ArchivedRollout, RolloutResult, SampleResult, UpdateResult
    from orchestrator.client.stream import RolloutStream
    from orchestrator.client.trainer import Client

__all__ = [
    "ArchivedRollout",
    "Batch",
    "Client",
    "EpisodeAddress",
    "EpisodeGroup",
    "EpisodeResult",
    "Handle",
    "RolloutResult",
    "RolloutStream",
    "SampleResult",
    "Trajectory",
    "UpdateResult",
    "pad",
]

_HOMES = {"Batch": "batch", "pad": "batch", "Client": "trainer", "Handle": "handle", "RolloutStream": "stream"}
_HOMES |= dict.fromkeys(("EpisodeAddress", "EpisodeGroup", "EpisodeResult", "Trajectory"), "episode_shapes")

if not TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with importing(freeze=False):
            return getattr(import_module(f"{__name__}.client.{_HOMES.get(name, 'shapes')}"), name)
