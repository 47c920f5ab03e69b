"""FastDeploy's launch flags. One that changes nothing here is accepted, and any other is refused with its reason."""

from collections.abc import Callable
from typing import Any, NamedTuple

import click

from orchestrator.cli.options import flag
from orchestrator.errors import StartupError


class _Rule(NamedTuple):
    reason: str
    harmless: tuple[str, ...] | None = ()
    """The values that are accepted, or `None` if every value is."""
    switch: bool = False
    """Whether the flag may come without a value."""


def _rules(names: str, reason: str, harmless: tuple[str, ...] | None = (), switch: bool = False) -> dict[str, _Rule]:
    return dict.fromkeys(names.split(), _Rule(reason, harmless, switch))


_ANY = None
_NO_SPLIT = "a model runs on one device; use --workers for more replicas"
_NO_DISAGGREGATION = "every worker does both prefill and decode"
_NO_MEDIA = "only text models are served"
_OWN_GUIDES = "llguidance is always available, and each request has its own whitespace options"
_OWN_PARSER = "the format of tool calls follows from the chat template"
_OWN_SCHEDULER = "the scheduler needs no such tuning"

_FLAGS = {
    **_rules("dynamic_load_weight", "weights can always be updated", _ANY, switch=True),
    **_rules("enable_logprob", "log-probabilities are always available", _ANY, switch=True),
    **_rules("enable_prefix_caching no_enable_prefix_caching", "the cache never changes a result", _ANY, switch=True),
    **_rules("enable_chunked_prefill", "prompts are always computed in chunks", _ANY, switch=True),
    **_rules("use_cudagraph use_warmup", "the back end prepares itself", _ANY, switch=True),
    **_rules(
        "enable_custom_all_reduce disable_custom_all_reduce disable_sequence_parallel_moe use_internode_ll_two_stage "
        "shutdown_comm_group_if_worker_idle no_shutdown_comm_group_if_worker_idle",
        "workers do not exchange tensors",
        _ANY,
        switch=True,
    ),
    **_rules("guided_decoding_disable_any_whitespace", _OWN_GUIDES, _ANY, switch=True),
    **_rules("graph_optimization_config load_choices", "the back end prepares itself", _ANY),
    **_rules("metrics_port", "/metrics is on --port", _ANY),
    **_rules("engine_worker_queue_port cache_queue_port", "the roles talk through Redis", _ANY),
    **_rules("max_concurrency", "requests wait in a queue, which --max-queued bounds", _ANY),
    **_rules("max_logprobs", "the limit on top log-probabilities is fixed, and a request beyond it is refused", _ANY),
    **_rules("swap_space", "KV is computed again instead of being swapped", _ANY),
    **_rules(
        "kv_cache_ratio static_decode_blocks max_num_partial_prefills max_long_partial_prefills "
        "long_prefill_token_threshold",
        _OWN_SCHEDULER,
        _ANY,
    ),
    **_rules("mm_processor_kwargs limit_mm_per_prompt max_encoder_cache max_processor_cache", _NO_MEDIA, _ANY),
    # A trainer that shares its weights through memory would never learn that the fleet does not read them.
    **_rules(
        "load_strategy",
        "weights are never read from a trainer's memory; give each checkpoint's folder to /v1/update_weights",
        ("normal", "rsync"),
    ),
    **_rules("tensor_parallel_size data_parallel_size", _NO_SPLIT, ("1",)),
    **_rules("enable_expert_parallel", _NO_SPLIT, switch=True),
    **_rules("ips", "start `regatta worker` on each further host"),
    **_rules("max_waiting_time", "a request waits until --rollout-timeout", ("-1",)),
    **_rules("gpu_memory_utilization", "size the KV pool with --memory-share or --num-kv-blocks"),
    **_rules("num_gpu_blocks_override", "use --num-kv-blocks, which counts blocks of --block-size tokens"),
    **_rules("quantization", "weights are not quantised; --dtype chooses their type", ("none",)),
    **_rules("tokenizer", "the tokenizer comes from the folder of --model"),
    **_rules("enable_mm", _NO_MEDIA, switch=True),
    **_rules("splitwise_role", _NO_DISAGGREGATION, ("mixed",)),
    **_rules("innode_prefill_ports", _NO_DISAGGREGATION),
    **_rules("guided_decoding_backend", _OWN_GUIDES, _ANY),
    **_rules("tool_call_parser", _OWN_PARSER, _ANY),
    **_rules("tool_parser_plugin", _OWN_PARSER),
    **_rules("reasoning_parser", "reasoning is taken from the text of any chat that has tools or `parse_reasoning`"),
    **_rules("speculative_config", "speculative decoding is not supported"),
    **_rules("early_stop_config", "samples are not stopped for repeating themselves"),
    **_rules("enable_early_stop", "samples are not stopped for repeating themselves", switch=True),
    **_rules("config", "settings are flags or REGATTA_ variables, not a file"),
}


def _check(_: click.Context, option: click.Parameter, value: str | None) -> None:
    if value is None:
        return
    rule = _FLAGS[str(option.name)]
    given = f"{flag(str(option.name))} {value}".strip()
    if rule.harmless is not None and value.lower() not in rule.harmless:
        raise StartupError(f"{given} is not supported: {rule.reason}")
    click.echo(f"Note: {given} has no effect: {rule.reason}.", err=True)


def with_fastdeploy_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags without listing them in --help, and without passing them to the command."""
    for name, rule in _FLAGS.items():
        optional: dict[str, Any] = {"is_flag": False, "flag_value": ""} if rule.switch else {}
        command = click.option(flag(name), hidden=True, expose_value=False, callback=_check, **optional)(command)
    return command
