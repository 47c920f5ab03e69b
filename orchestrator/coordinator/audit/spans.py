"""The unit of an audit's work: a sample's consecutive tokens that one version drew."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from orchestrator.archive.records import Heading
from orchestrator.protocol import earlier_formats
from orchestrator.protocol.rollouts import Rollout, Sampling


class VersionName(NamedTuple):
    policy: str
    version: str
    run: int
    policy_id: str
    store_id: str


class ArchivedSpan(NamedTuple):
    rollout_id: str
    sample: int
    start: int
    end: int
    version: VersionName
    is_stale: bool
    compute_dtype: str | None

    @property
    def length(self) -> int:
        return self.end - self.start


def spans_of(heading: Heading) -> Iterator[ArchivedSpan]:
    for index, sample in enumerate(heading.samples):
        for span in sample.weight_versions:
            name = VersionName(heading.policy, span["version"], span.get("run", 0), heading.policy_id, heading.store_id)
            is_stale = span.get("stale_kv", False)
            yield ArchivedSpan(heading.id, index, span["start"], span["end"], name, is_stale, heading.arithmetic)


def rescoring(rollout: Rollout, output: list[int], start: int = 0, compute_dtype: str | None = None) -> dict[str, Any]:
    """Return the arguments of a rollout that scores `output[start:]`. `output` begins a sample of `rollout`."""
    rollout, earlier = earlier_formats.unfolded(rollout)
    output, start = [*earlier, *output], len(earlier) + start
    rescore = {
        "prompt_length": len(rollout.prompt_token_ids),
        "start": start,
        "last_token_id": output[-1],
        "min_tokens": rollout.min_tokens,
        "arithmetic": compute_dtype,
    }
    settings = rollout.arguments(Sampling) | {"min_tokens": 0, "stop": []}
    settings |= {"return_sampling_mask": False, "return_routed_experts": False}
    settings |= {"n": 1, "max_tokens": 1, "logprobs": 0, "prompt_logprobs": 0, "rescore": rescore}
    return settings | {"prompt_token_ids": rollout.prompt_token_ids + output[:-1]}
