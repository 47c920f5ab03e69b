"""Every setting. Each is a flag (`--max-num-seqs`) and an environment variable (`REGATTA_MAX_NUM_SEQS`)."""

import os
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import Literal

from pydantic import Field, SecretStr, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from orchestrator.protocol.rollouts import LogprobsMode

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def variable(name: str) -> str:
    return f"REGATTA_{name.upper()}"


def _networks(text: str | None) -> list[IPv4Network | IPv6Network]:
    return [ip_network(part) for part in (text or "").replace(",", " ").split()]


class _Section(BaseSettings):
    """A description gives the unit. It gives the default only where the field's own is not a value to show."""

    model_config = SettingsConfigDict(
        env_prefix=variable(""),
        env_ignore_empty=True,
        frozen=True,
        secrets_dir=os.environ.get("REGATTA_SECRETS_DIR") or None,
    )


class ConnectionSettings(_Section):
    """Every command reads these, to find the fleet."""

    redis_url: SecretStr | None = Field(
        None, description="The fleet's Redis: redis://, rediss:// or unix://. Default: the one of `regatta up`."
    )
    api_key: SecretStr | None = Field(
        None, description="The API's bearer key, and Flower's password. Without one, only the fleet's user is served."
    )
    api_url: str | None = Field(
        None, pattern=r"^https?://", description="The API's URL, for episodes, the archive and transfers of weights."
    )
    data_dir: Path = Field(
        default_factory=lambda: Path.home() / ".local/share/regatta",
        description="The folder for versions, the archive and the private Redis. Default: ~/.local/share/regatta.",
    )

    @property
    def store_dir(self) -> Path:
        return self.data_dir / "store"

    @property
    def plain_api_key(self) -> str | None:
        return self.api_key.get_secret_value() if self.api_key else None


class CoordinatorSettings(_Section):
    """`regatta coordinator` reads the model and the limits, which hold for the whole fleet."""

    model: str = Field(DEFAULT_MODEL, description="The model: an id on the Hugging Face hub, or a folder.")
    revision: str | None = Field(None, description="The branch, tag or commit of a hub model. Default: main.")
    served_model_name: str | None = Field(None, description="The model's name in requests. Default: --model.")
    chat_template: Path | None = Field(None, description="A Jinja file that replaces the model's chat template.")
    weights_dir: Path | None = Field(
        None, description="The only folder that updates may read. One without a path reads the subfolder of its label."
    )
    logprobs_mode: LogprobsMode | None = Field(
        None,
        description="The distribution that log-probabilities describe, for rollouts that do not choose. "
        "Default: processed_logprobs, or tempered_logprobs on SGLang's /generate.",
    )
    keep_versions: int = Field(3, ge=1, description="How many versions are kept for rollback, the served one included.")
    max_queued: int = Field(20_000, ge=1, description="The most rollouts that may wait for a worker.")
    max_queued_bytes: int = Field(2**30, ge=1, description="The most bytes of Redis's memory for waiting rollouts.")
    result_ttl: int = Field(3600, ge=1, description="Seconds for which Redis keeps a rollout's result.")
    rollout_timeout: float = Field(21_600, gt=0, description="Seconds after which a rollout ends with what it has.")
    episode_ttl: int = Field(3600, ge=1, le=2**31, description="Seconds for which an episode outlives its last turn.")
    max_episodes: int = Field(20_000, ge=1, description="The most episodes that may be open at once.")
    max_episode_bytes: int = Field(2**27, ge=1, description="Bytes beyond which an episode takes no more turns.")
    archive_bytes: int | None = Field(
        None, ge=0, description="The most bytes for the archive. 0 turns it off. Default: a quarter of the free disk."
    )
    lease: float = Field(5, ge=1, description="Seconds of silence after which a process counts as dead.")


class EngineSettings(_Section):
    """`regatta worker` reads these, which choose an engine's device and divide its memory."""

    device: str = Field("auto", pattern=r"^(auto|cpu|gpu(:\d+)?)$", description="The device: auto, cpu, gpu or gpu:N.")
    kernels: Literal["auto", "portable", "cpu", "cuda"] = Field(
        "auto", description="The back end. auto is cpu on a CPU. On a GPU it is cuda, or portable if cuda cannot run."
    )
    no_kernel_check: bool = Field(
        False, description="Do not check the cuda kernels at the start. The worker is then not bit-exact."
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="The dtype of the weights in memory. auto never rounds the checkpoint's."
    )
    compute: Literal["float32", "bfloat16"] = Field(
        "float32", description="The compute dtype of the cpu back end. bfloat16 also rounds the matrices and the KV."
    )
    tensor_parallel_size: int = Field(
        1,
        ge=1,
        description="How many ranks divide each worker's model: GPUs, or processes on a CPU. It changes no bit.",
    )
    threads: int | None = Field(
        None, ge=1, description="Compute threads for each engine, which its ranks divide. Default: one for each core."
    )
    cpu_share: float = Field(1, gt=0, le=1, description="The fraction of the cores to use if --threads is not set.")
    memory_share: float = Field(
        1, gt=0, le=1, description="The fraction of the default KV pool to take, on a device that workers share."
    )
    device_workers: int = Field(1, ge=1, description="How many workers share this GPU. The first leaves room for all.")
    max_num_seqs: int | None = Field(
        None, ge=1, description="The most sequences that one engine runs at once. Default: 256 with cuda, or else 64."
    )
    max_model_len: int | None = Field(
        None, ge=2, description="The most tokens of prompt and output. Default: the model's, or what the KV pool holds."
    )
    max_num_batched_tokens: int | None = Field(
        None, ge=1, description="The most tokens that one step computes. Default: 4096 with cuda, or else 512."
    )
    speculation: Literal["auto", "off"] = Field(
        "auto", description="Whether a step's free rows try draft tokens. Drafts never change a sample."
    )
    block_size: int = Field(16, ge=1, description="Tokens in a KV block.")
    num_kv_blocks: int | None = Field(
        None,
        ge=1,
        description="KV blocks for each engine's full attention, or else its window. Default: by free memory.",
    )
    weights_memory: int | None = Field(
        None,
        ge=1,
        description="Bytes for each rank's weights, pins, adapters and next update. Default: by free memory.",
    )


class WorkerSettings(_Section):
    """`regatta worker` reads these, which say how it runs its engine."""

    step_timeout: float = Field(300, gt=0, description="Seconds after which a step counts as hung.")
    engine: str = Field("workers.engine:Engine", description="The engine's class, as module:name.")


class ListenSettings(_Section):
    """`regatta api` and `regatta flower` read these, which say who can reach them."""

    host: str = Field("127.0.0.1", description="The address on which the API and Flower listen.")
    allow_open: bool = Field(False, description="Without --api-key, serve anyone, also beyond loopback.")


class ApiSettings(ListenSettings):
    """`regatta api` reads its port and its limits."""

    port: int = Field(8000, ge=1, le=65_535, description="The API's port.")
    max_body_bytes: int = Field(16 * 2**20, ge=1024, description="The most bytes in a request's JSON body.")
    max_in_flight_bytes: int = Field(
        2**31, ge=1, description="The most bytes of one API process's memory for requests that it has not answered."
    )
    max_prompts: int = Field(256, ge=1, description="The most prompts in one request.")
    enable_return_routed_experts: bool = Field(
        False, description="As in vLLM, replies with choices have a mixture's routed experts unless a request declines."
    )
    collective_python: Path | None = Field(
        None, description="A Python with PyTorch that joins trainers' process groups. Default: the API's own."
    )
    collective_hosts: str | None = Field(
        None, description="Addresses and networks, with commas between, where any caller's process group may be."
    )
    collective_timeout: float = Field(
        300, gt=0, le=86_400, description="Seconds after which a silent transfer over a process group has failed."
    )
    packed_layout: Literal["auto", "whole", "split"] = Field(
        "auto", description="How the trainer's vLLM packs tensors: whole up to 0.34, then split. Only gloo shows which."
    )

    @field_validator("collective_hosts")
    @classmethod
    def _are_networks(cls, hosts: str | None) -> str | None:
        _networks(hosts)
        return hosts

    @property
    def collective_networks(self) -> list[IPv4Network | IPv6Network]:
        return _networks(self.collective_hosts)


class FlowerSettings(_Section):
    """`regatta flower` reads these."""

    flower_port: int = Field(5555, ge=1, le=65_535, description="Flower's port.")
    flower_max_tasks: int = Field(10_000, ge=1, description="How many of the newest tasks Flower remembers.")


class JoinSettings(_Section):
    """`regatta up`, `regatta join` and `regatta slurm` read this, and pass on the settings of the roles they run."""

    workers: int = Field(1, ge=1, description="How many workers to run on a machine. Each is a replica of the model.")


class UpSettings(JoinSettings):
    """`regatta up` and `regatta slurm` read these."""

    no_flower: bool = Field(False, description="Do not start Flower.")
    redis_memory: int | None = Field(
        None, ge=2**24, description="Bytes that the private Redis may use. Default: a quarter of the memory."
    )


class SlurmSettings(_Section):
    """Only `regatta slurm` reads this."""

    trainer_gpus: int | None = Field(
        None,
        ge=0,
        description="The job's first GPUs, which get no worker. Default: a node's, or half a lone one's.",
    )


class PublishedSettings(_Section):
    """Only `regatta connection` reads these. They are for a fleet behind published ports or a proxy."""

    published_redis: str | None = Field(
        None, description="The host:port at which trainers reach Redis. Default: that of --redis-url."
    )
    published_api: str | None = Field(
        None, pattern=r"^https?://", description="The URL at which trainers reach the API. Default: --api-url."
    )


SECTIONS = [one for section in _Section.__subclasses__() for one in (section, *section.__subclasses__())]
"""Every class of settings above, in the order of this file."""


# Pydantic lists the fields of the last base first, and --help follows that order.
class NodeSettings(WorkerSettings, EngineSettings, ConnectionSettings, JoinSettings):
    """Everything that `regatta join` reads."""


class FleetSettings(NodeSettings, FlowerSettings, UpSettings, ApiSettings, CoordinatorSettings):
    """Everything that `regatta up` reads."""
