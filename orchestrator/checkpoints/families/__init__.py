"""The model families that can be served. Each is one file here, and one line in `FAMILIES`."""

from typing import Protocol

from orchestrator.checkpoints.config import Config
from orchestrator.checkpoints.families import ernie4_5, llama, qwen2, qwen3, smollm3
from orchestrator.checkpoints.layers import LayerSpec


class Family(Protocol):
    @property
    def DEFAULTS(self) -> Config:
        """The values that transformers gives the keys that a config leaves out. The main sizes have no default."""

    def layers(self, config: Config) -> list[LayerSpec]:
        """`config` includes the defaults. An option that the specs cannot express must be refused by name."""


FAMILIES: dict[str, Family] = {
    "llama": llama,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "smollm3": smollm3,
    "ernie4_5": ernie4_5,
}
"""The families by their `model_type`."""
