"""FastDeploy's launch flags. One that changes nothing here is accepted, and any other is refused with its reason."""

from collections.abc import Callable
from functools import partial
from typing import Any

import click

from orchestrator.cli.options import flag
from orchestrator.errors import StartupError

# Each of these tables maps the names of some flags to the reason that the user is given.
_IGNORED_SWITCHES = {
    "dynamic_load_weight": "weights can always be updated",
    "enable_logprob": "log-probabilities are always available",
    "enable_prefix_caching no_enable_prefix_caching": "the cache never changes a result",
    "enable_chunked_prefill": "prompts are always computed in chunks",
    "use_cudagraph use_warmup": "the back end prepares itself",
    "enable_custom_all_reduce disable_custom_all_reduce disable_sequence_parallel_moe use_internode_ll_two_stage "
    "shutdown_comm_group_if_worker_idle no_shutdown_comm_group_if_worker_idle": "ranks exchange in one way only",
    "guided_decoding_disable_any_whitespace": "each request has its own whitespace options",
}
_IGNORED_VALUES = {
    "graph_optimization_config load_choices": "the back end prepares itself",
    "metrics_port": "/metrics is on --port",
    "engine_worker_queue_port cache_queue_port": "the roles talk through Redis",
    "max_concurrency": "requests wait in a queue, which --max-queued bounds",
    "max_logprobs": "the limit on top log-probabilities is fixed, and a request beyond it is refused",
    "swap_space": "KV is computed again instead of being swapped",
    "kv_cache_ratio static_decode_blocks max_num_partial_prefills max_long_partial_prefills "
    "long_prefill_token_threshold": "the scheduler needs no such tuning",
    "mm_processor_kwargs limit_mm_per_prompt max_encoder_cache max_processor_cache": "only text models are served",
    "guided_decoding_backend": "llguidance is always available",
    "tool_call_parser": "the format of tool calls follows from the chat template",
}
_REFUSED = {
    # A trainer that shares its weights through memory would never learn that the fleet does not read them.
    "load_strategy": "weights are never read from a trainer's memory; "
    "give each checkpoint's folder to /v1/update_weights",
    "data_parallel_size": "use --workers for more replicas",
    "enable_expert_parallel": "--tensor-parallel-size divides every expert among the ranks",
    "ips": "start `regatta worker` on each further host",
    "max_waiting_time": "a request waits until --rollout-timeout",
    "gpu_memory_utilization": "size the KV pool with --memory-share or --num-kv-blocks",
    "num_gpu_blocks_override": "use --num-kv-blocks, which counts blocks of --block-size tokens",
    "quantization": "weights are not quantised; --dtype chooses their type",
    "tokenizer": "the tokenizer comes from the folder of --model",
    "enable_mm": "only text models are served",
    "splitwise_role innode_prefill_ports": "every worker does both prefill and decode",
    "tool_parser_plugin": "the format of tool calls follows from the chat template",
    "reasoning_parser": "reasoning is taken from the text of any chat that has tools or `parse_reasoning`",
    "speculative_config": "speculative decoding is not supported",
    "early_stop_config enable_early_stop": "samples are not stopped for repeating themselves",
    "config": "settings are flags or REGATTA_ variables, not a file",
}
_HARMLESS = {
    "load_strategy": ("normal", "rsync"),
    "data_parallel_size": ("1",),
    "max_waiting_time": ("-1",),
    "quantization": ("none",),
    "splitwise_role": ("mixed",),
}
"""A flag that is otherwise refused is ignored with one of these values."""


def _check(reason: str, is_refused: bool, _: click.Context, option: click.Parameter, value: str | None) -> None:
    if value is None:
        return
    given = f"{flag(str(option.name))} {value}".strip()
    if is_refused and value.lower() not in _HARMLESS.get(str(option.name), ()):
        raise StartupError(f"{given} is not supported: {reason}")
    click.echo(f"Note: {given} has no effect: {reason}.", err=True)


def with_fastdeploy_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags without listing them in --help, and without passing them to the command."""
    for names, reason in (_IGNORED_SWITCHES | _IGNORED_VALUES | _REFUSED).items():
        check = partial(_check, reason, names in _REFUSED)
        for name in names.split():
            # Where a value is optional, Click takes one such as -1 for the next option.
            needs_value = names in _IGNORED_VALUES or name in _HARMLESS
            optional: dict[str, Any] = {} if needs_value else {"is_flag": False, "flag_value": ""}
            command = click.option(flag(name), hidden=True, expose_value=False, callback=check, **optional)(command)
    return command
