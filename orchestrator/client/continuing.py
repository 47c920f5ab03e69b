"""Goes on with the aborted samples of a result.

The result holds all that this takes, so its record need not exist any more. Its tokens become the log of a new task,
which a worker takes up as it does a rollout that has lost its worker. That task's result, and its row in the archive,
are thus the whole rollout, under the first task's id.
"""

from collections.abc import Mapping
from typing import Any

from orchestrator.client import prompts
from orchestrator.client.handle import Handle
from orchestrator.client.prompts import Prompt, plain
from orchestrator.client.shapes import RolloutResult
from orchestrator.client.submitting import Submitter
from orchestrator.errors import Conflict, InvalidRequest
from orchestrator.protocol.continuation import AbortedResult
from orchestrator.protocol.deferred import unlisted
from orchestrator.protocol.rollouts import Rollout
from orchestrator.protocol.samples import can_go_on

_NOT_ARGUMENTS = ("policy_id", "commits")


def can_continue(result: object) -> bool:
    """Return whether any of a result's samples can go on."""
    if not isinstance(result, Mapping):
        raise _refusal(f"give what generate or a handle's result() returned, not a {type(result).__name__}")
    if "packed" in result:
        raise _refusal("its samples are still packed in Redis; read them with client.handle(task_id).result()")
    samples = result.get("samples")
    if not isinstance(samples, list) or not all(isinstance(one, dict) and "finish_reason" in one for one in samples):
        raise _refusal("give a rollout's whole result, with its samples as they came")
    return any(can_go_on(sample["finish_reason"], sample.get("stop_reason")) for sample in samples)


def start_rollout(
    client: Submitter, task_id: str, prompt: Prompt | None, sampling: Mapping[str, Any]
) -> Handle[RolloutResult]:
    """Send a new rollout, or go on with the result that `sampling` has as `continues`."""
    if (result := sampling.get("continues")) is None:
        return client.send_rollout(prompts.arguments(prompt, sampling, client.text), task_id)
    if prompt is not None or len(sampling) > 1:
        raise InvalidRequest("continues: a rollout keeps its prompt and settings, so give no others", "continues")
    if not can_continue(result):
        return Handle.of_result(client, dict(result))
    rollout = _rollout_of(result)
    fleet = client.check(rollout)
    assert fleet.model is not None
    policy = client.find_policy(rollout.policy or fleet.model.name)[1]
    if result["continuation"].get("policy_id", policy.id) != policy.id:
        raise Conflict("result: its policy has been dropped, and another one has that name now", "result")
    try:
        earlier = AbortedResult.check({**result, "samples": list(map(unlisted, result["samples"]))})
        commit = 0 if rollout.weight_version else policy.commit
        entries = earlier.entries(rollout, fleet.model.vocab_size, commit, fleet.model.experts)
    except InvalidRequest as error:
        raise _refusal(error.message) from None

    arguments = rollout.model_dump(exclude_defaults=True)
    arguments["policy"] = rollout.policy  # Left out, it would mean the policy of a client that has one.
    if rollout.weight_version and (span := earlier.first_span):  # The bare label may mean a later run's version by now.
        arguments["run"] = span.run
    continues = arguments["continues"] = arguments.get("continues", {}) | {"leg": rollout.continues.leg + 1}
    continues |= {"id": result.get("id"), "log_length": len(entries), "log_bytes": sum(map(len, entries))}
    offered = {worker.dtype for worker in fleet.workers}
    if rollout.continues.arithmetic and offered and offered.isdisjoint((rollout.continues.arithmetic, None)):
        continues |= {"arithmetic": None, "mixes_arithmetic": True}
    with client.results.prefilled(task_id, entries):
        handle = client.send_rollout(arguments, task_id)
    handle.id = continues["id"] or task_id
    return handle


def _refusal(cause: str) -> InvalidRequest:
    return InvalidRequest(f"result: {cause}", "result")


def _rollout_of(result: Mapping[str, Any]) -> Rollout:
    if not isinstance(result.get("continuation"), Mapping):
        raise _refusal("it has an aborted sample but no `continuation`; keep that field with the samples")
    if result.get("prompt_token_ids") is None:
        raise _refusal("it has no prompt_token_ids, which a full Redis leaves out; put the prompt's ids back")
    fields = {name: plain(value) for name, value in result["continuation"].items() if name not in _NOT_ARGUMENTS}
    return Rollout.parse(fields | {"prompt_token_ids": plain(result["prompt_token_ids"])})
