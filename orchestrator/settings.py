"""Every setting. Each is a flag (`--max-num-seqs`) and an environment variable (`REGATTA_MAX_NUM_SEQS`)."""

from pathlib import Path
from typing import Literal

from pydantic import Field, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict

from orchestrator.rollouts import LogprobsMode

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class _Section(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="REGATTA_", env_ignore_empty=True, frozen=True)


class EngineSettings(_Section):
    device: str = Field(default="auto", pattern=r"^(auto|cpu|gpu(:\d+)?)$", description="auto, cpu, gpu or gpu:N.")
    kernels: Literal["auto", "portable", "cpu"] = Field(
        default="auto", description="Kernel back end. auto is cpu on a CPU and portable on a GPU."
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto", description="Type of the weights in memory. auto never rounds the checkpoint's."
    )
    threads: int | None = Field(default=None, ge=1, description="Compute threads per engine. Default: every core.")
    max_num_seqs: int = Field(default=64, ge=1, description="Most sequences that one engine runs at once.")
    max_model_len: int | None = Field(
        default=None, ge=2, description="Longest prompt plus output. Default: the model's, or what the KV pool holds."
    )
    max_num_batched_tokens: int = Field(default=512, ge=1, description="Most tokens computed in one step.")
    block_size: int = Field(default=16, ge=1, description="Tokens per KV block.")
    num_kv_blocks: int | None = Field(default=None, ge=1, description="KV blocks per engine. Default: from free memory.")
    logprobs_mode: LogprobsMode = Field(
        default="processed_logprobs", description="Log-probabilities for rollouts that do not choose."
    )


class ConnectionSettings(_Section):
    redis_url: SecretStr | None = Field(default=None, description="The fleet's Redis: redis://, rediss:// or unix://.")
    data_dir: Path = Field(
        default_factory=lambda: Path.home() / ".local/share/regatta",
        description="Folder for the version store and the private Redis. Default: ~/.local/share/regatta.",
    )
