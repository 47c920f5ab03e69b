"""Every setting. Each is a flag (`--max-num-seqs`) and an environment variable (`REGATTA_MAX_NUM_SEQS`)."""

import os
from pathlib import Path
from typing import Literal

from pydantic import Field, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict

from orchestrator.protocol.rollouts import LogprobsMode

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class _Section(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="REGATTA_",
        env_ignore_empty=True,
        frozen=True,
        secrets_dir=os.environ.get("REGATTA_SECRETS_DIR") or None,
    )


class EngineSettings(_Section):
    device: str = Field(default="auto", pattern=r"^(auto|cpu|gpu(:\d+)?)$", description="auto, cpu, gpu or gpu:N.")
    kernels: Literal["auto", "portable", "cpu", "cuda"] = Field(
        default="auto", description="Kernel back end. auto is cpu on a CPU; on a GPU, cuda or else portable."
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto", description="Type of the weights in memory. auto never rounds the checkpoint's."
    )
    compute: Literal["float32", "bfloat16"] = Field(
        default="float32", description="Arithmetic of the cpu back end. bfloat16 also rounds the matrices and the KV."
    )
    threads: int | None = Field(default=None, ge=1, description="Compute threads per engine. Default: every core.")
    cpu_share: float = Field(default=1, gt=0, le=1, description="Part of the cores to use when --threads is not set.")
    memory_share: float = Field(
        default=1, gt=0, le=1, description="Part of the default KV pool to take, on a device that workers share."
    )
    device_workers: int = Field(
        default=1, ge=1, description="Workers on this GPU, so that the first leaves room for the rest."
    )
    max_num_seqs: int = Field(default=64, ge=1, description="Most sequences that one engine runs at once.")
    max_model_len: int | None = Field(
        default=None, ge=2, description="Longest prompt plus output. Default: the model's, or what the KV pool holds."
    )
    max_num_batched_tokens: int = Field(default=512, ge=1, description="Most tokens computed in one step.")
    block_size: int = Field(default=16, ge=1, description="Tokens per KV block.")
    num_kv_blocks: int | None = Field(default=None, ge=1, description="KV blocks per engine. Default: by free memory.")
    weights_memory: int | None = Field(
        default=None,
        ge=1,
        description="Bytes for an engine's served weights, pins, adapters and next update. Default: by free memory.",
    )


class ConnectionSettings(_Section):
    redis_url: SecretStr | None = Field(default=None, description="The fleet's Redis: redis://, rediss:// or unix://.")
    api_key: SecretStr | None = Field(default=None, description="Bearer key of the API, and Flower's password.")
    api_url: str | None = Field(
        default=None,
        pattern=r"^https?://",
        description="The fleet's API, for episodes, the archive, and weights without the coordinator's disk.",
    )
    data_dir: Path = Field(
        default_factory=lambda: Path.home() / ".local/share/regatta",
        description="Folder for versions, the archive and the private Redis. Default: ~/.local/share/regatta.",
    )

    @property
    def store_dir(self) -> Path:
        return self.data_dir / "store"


class CoordinatorSettings(_Section):
    model: str = Field(default=DEFAULT_MODEL, description="Hugging Face hub id, or a folder.")
    revision: str | None = Field(default=None, description="Branch, tag or commit of a hub model. Default: main.")
    served_model_name: str | None = Field(default=None, description="Name that requests use. Default: --model.")
    chat_template: Path | None = Field(default=None, description="A Jinja file that replaces the model's template.")
    weights_dir: Path | None = Field(
        default=None, description="The only folder that updates may read; <version> in it is the default checkpoint."
    )
    logprobs_mode: LogprobsMode | None = Field(
        default=None,
        description="Log-probabilities for rollouts that do not choose. "
        "Default: processed_logprobs, or tempered_logprobs on SGLang's /generate.",
    )
    keep_versions: int = Field(default=3, ge=1, description="Versions kept for rollback, the current one included.")
    max_queued: int = Field(default=20_000, ge=1, description="Most rollouts that may wait for a worker.")
    max_queued_bytes: int = Field(
        default=2**30, ge=1, description="Most bytes of Redis's memory that waiting rollouts may take."
    )
    result_ttl: int = Field(default=3600, ge=1, description="Seconds for which a rollout's result is kept.")
    rollout_timeout: float = Field(
        default=21_600, gt=0, description="Seconds after which a rollout ends with the tokens that it has."
    )
    episode_ttl: int = Field(
        default=3600, ge=1, le=2**31, description="Seconds for which an episode is kept after its last turn."
    )
    max_episodes: int = Field(default=20_000, ge=1, description="Most episodes that may be open at once.")
    max_episode_bytes: int = Field(default=2**24, ge=1, description="Size beyond which an episode takes no more turns.")
    archive_bytes: int | None = Field(
        default=None,
        ge=0,
        description="Most bytes of disk for the archive of prompts and samples. 0 keeps none. "
        "Default: a quarter of the free disk.",
    )
    lease: float = Field(default=5, ge=1, description="Seconds of silence after which a process counts as dead.")


class WorkerSettings(_Section):
    step_timeout: float = Field(default=300, gt=0, description="Seconds after which a step counts as hung.")
    engine: str = Field(
        default="workers.engine:Engine", description="The engine class, as module:name. Tests use lighter ones."
    )


class ListenSettings(_Section):
    host: str = Field(default="127.0.0.1", description="Address that the API and Flower listen on.")
    allow_open: bool = Field(default=False, description="Without --api-key, serve anyone, also beyond loopback.")


class ApiSettings(ListenSettings):
    port: int = Field(default=8000, ge=1, le=65_535, description="Port of the API.")
    max_body_bytes: int = Field(default=16 * 2**20, ge=1024, description="Largest JSON request.")
    max_prompts: int = Field(default=256, ge=1, description="Most prompts in one completion request.")


class FlowerSettings(_Section):
    flower_port: int = Field(default=5555, ge=1, le=65_535, description="Port of Flower.")
    flower_max_tasks: int = Field(default=10_000, ge=1, description="Most recent tasks that Flower remembers.")


class UpSettings(_Section):
    workers: int = Field(default=1, ge=1, description="Model replicas to run.")
    no_flower: bool = Field(default=False, description="Do not start Flower.")
    redis_memory: int | None = Field(
        default=None, ge=2**24, description="Bytes that the private Redis may use. Default: a quarter of the memory."
    )


class PublishedSettings(_Section):
    published_redis: str | None = Field(
        default=None, description="host:port at which trainers reach Redis, if that differs from --redis-url."
    )
    published_api: str | None = Field(
        default=None, pattern=r"^https?://", description="URL at which trainers reach the API. Default: --api-url."
    )
