"""Converts what earlier releases stored into today's form. Each function is called where that data is opened."""

from collections.abc import Mapping
from typing import Any

from orchestrator.errors import InvalidRequest

# Redis format 4 and archive format 1


def rollout_arguments(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A rollout was continued by a task for each sample, whose prompt ended with that sample's `drawn` tokens.

    Such a task becomes an ordinary rollout of its longer prompt, unless its settings tell a prompt from an output. Its
    log numbers the samples from `first_sample` on, which `LogReader` undoes.
    """
    fields, continues = dict(stored), stored.get("continues")
    if not isinstance(continues, dict) or continues.keys().isdisjoint(("first_sample", "drawn")):
        return fields
    drawn, first_sample = continues.get("drawn", 0), continues.get("first_sample", 0)
    reads_output = any(map(fields.get, ("presence_penalty", "frequency_penalty", "structured_outputs")))
    if drawn and (
        reads_output or (fields.get("repetition_includes_prompt") is False and "repetition_penalty" in fields)
    ):
        raise InvalidRequest(
            "continues: an earlier release continued one sample here, and its penalties or grammar need the first "
            "part of that sample; continue the first result again",
            "continues",
        )
    if fields.get("max_tokens"):
        fields["max_tokens"] = max(fields["max_tokens"] - drawn, 1)
    fields |= {"continues": None, "min_tokens": max(fields.get("min_tokens", 0) - drawn, 0)}
    # The tasks of one rollout share a seed, and would now all draw as its first sample.
    return fields | {"seed": (fields.get("seed", 0) + first_sample) % 2**63}


def lacks_credential(episode_id: str) -> bool:
    """An episode had a random id, which a UUID's version digit shows, and its `base_url` held that id."""
    return episode_id[12:13] == "4"


def complete_result(result: dict[str, Any], task_id: str) -> None:
    """A rollout's result had no `id`."""
    result.setdefault("id", task_id)
