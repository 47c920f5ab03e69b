"""Converts what earlier releases stored into today's form. Each function is called where that data is opened."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from orchestrator.protocol.columns import MASKS, TOP
from orchestrator.protocol.log_format import LogWriter, Origin, Rows
from orchestrator.protocol.rollouts import MAX_TOP_LOGPROBS, Arguments, Rollout, Routing
from orchestrator.protocol.tokens import Tokens

# Redis format 1


def entry_of_chunks(entry: bytes) -> bytes:
    """An entry of a log was a JSON list of chunks, each with consecutive tokens of one sample."""
    log = LogWriter(((TOP.name, MAX_TOP_LOGPROBS),))
    for sample, token_ids, logprobs, tops, version, commit, stale_kv, finish, stop, scores in json.loads(entry):
        if scores:
            prompt = _listed([0] * len(scores["logprobs"]), scores["logprobs"], scores["top_logprobs"])
            log.add_prompt_scores(Origin(scores["version"], commit), prompt[1:])
        log.add(Origin(version, commit), Rows(_listed(token_ids, logprobs, tops), sample, stale_kv), 0, len(token_ids))
        if finish:
            log.end(Origin(version, commit), (sample, finish, stop))
    return b"".join(log.take())


def _listed(token_ids: list[int], logprobs: list[float | None], tops: list[list[object]]) -> Tokens:
    top = {TOP.name: TOP.parse(tops, len(tops), max(1, *map(len, tops)), 2**31)} if tops else {}
    return Tokens({"token_ids": np.array(token_ids), "logprobs": np.array(logprobs, np.float64), **top})


# Redis formats 1 to 3


def fleet_state(stored: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 had one series of versions, at the top level. Format 3 had only the order of each drop."""
    if "policies" not in stored:
        default = {name: stored[name] for name in ("version", "commit", "kv_cache", "kept", "next_number")}
        return stored | {"policies": {"": default | {"id": ""}}}
    orders = {name: {"run_order": one} for name, one in stored.get("dropped", {}).items() if isinstance(one, int)}
    return stored | {"dropped": stored["dropped"] | orders} if orders else stored


# Redis formats 2 to 4


def operation_effect(stored: dict[str, Any]) -> dict[str, Any]:
    """A drop or an unpin noted its lanes as `lines`, and a drop noted no `run` at first."""
    return {"run": 0, "lanes": stored["lines"]} | stored if "lines" in stored else stored


def header_fields(stored: list[Any]) -> list[Any]:
    """A block's header had a number of top log-probabilities for a layout, and later a last flag for masks."""
    if not isinstance(width := stored[2], int):
        return stored
    layout = [[TOP.name, width]] * (width > 0) + [[MASKS.name]] * any(stored[6:])
    return [*stored[:2], layout, *stored[3:6]]


# Redis format 4 and archive format 1


class _FoldedRollout(Rollout):
    """A rollout was continued by a task for each sample, whose prompt ended with that sample's `drawn` tokens.

    They count as output in every rule, but the task's log, result and archived sample have only the later tokens.
    """

    drawn: int

    def arguments(self, *parts: type[Arguments]) -> dict[str, Any]:
        """The archive keeps `drawn` beside the routing, where its format 1 has it."""
        return super().arguments(*parts) | ({"continues": {"drawn": self.drawn}} if Routing in parts else {})


def stored_rollout(stored: Mapping[str, Any]) -> Rollout:
    continues = stored.get("continues")
    if not isinstance(continues, dict):
        return Rollout.parse(stored)
    continues = dict(continues)
    fields = {**stored, "continues": continues}
    if first_sample := continues.pop("first_sample", 0):  # These tasks share a seed, and must not all draw as sample 0.
        fields["seed"] = (stored.get("seed", 0) + first_sample) % 2**63
    drawn = continues.pop("drawn", 0)
    return _FoldedRollout.parse(fields | {"drawn": drawn}) if drawn else Rollout.parse(fields)


def unfolded(rollout: Rollout) -> tuple[Rollout, list[int]]:
    """Return a rollout with its true prompt, and the output of its one sample that came before its own tokens."""
    if not isinstance(rollout, _FoldedRollout):
        return rollout, []
    prompt, output = rollout.prompt_token_ids[: -rollout.drawn], rollout.prompt_token_ids[-rollout.drawn :]
    return Rollout.parse(rollout.model_dump(exclude={"drawn"}) | {"prompt_token_ids": prompt}), output.tolist()


def sample_index(number: Any, n: int) -> Any:
    """The log of such a task numbered its `n` samples from `first_sample` on. `number` may be an array."""
    return number % n


def lacks_credential(episode_id: str) -> bool:
    """An episode had a random id, which a UUID's version digit shows, and its `base_url` held that id."""
    return episode_id[12:13] == "4"


def complete_result(result: dict[str, Any], task_id: str) -> None:
    """A rollout's result had no `id`."""
    result.setdefault("id", task_id)
