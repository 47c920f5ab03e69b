"""Goes on with the aborted samples of a result.

The result holds all that this takes, so its record need not exist any more. Each sample that has tokens goes on in a
rollout of its own, which is thus never larger than one prompt of `max_model_len` ids. The new tokens are then joined
to the old ones here, so earlier log-probabilities, alternatives and masks do not travel through Redis again.
"""

import asyncio
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import groupby
from typing import Any, cast

from orchestrator.client.handle import Handle, new_task_id
from orchestrator.client.prompts import plain
from orchestrator.client.shapes import RolloutResult
from orchestrator.client.stream import RolloutStream
from orchestrator.client.tasks import TaskClient
from orchestrator.errors import Conflict, InvalidRequest
from orchestrator.protocol.columns import add_span
from orchestrator.protocol.operations import GENERATE
from orchestrator.protocol.rollouts import Rollout

_BY_TOKEN = ("token_ids", "logprobs", "top_logprobs", "sampling_mask")


def continue_rollout(client: TaskClient, result: RolloutResult) -> RolloutResult:
    continuation = _Continuation(result)
    with continuation.start(client) as rollouts:
        for index, rest in rollouts:
            continuation.join(index, rest)
    return continuation.whole(client)


async def continue_rollout_async(client: TaskClient, result: RolloutResult) -> RolloutResult:
    continuation = await asyncio.to_thread(_Continuation, result)
    # Sending takes time in proportion to the result, so it is kept off the event loop.
    thread = ThreadPoolExecutor(1, "regatta")
    starting = thread.submit(continuation.start, client)
    thread.shutdown(wait=False)
    try:
        async for index, rest in await asyncio.wrap_future(starting):
            continuation.join(index, rest)
    finally:
        starting.add_done_callback(_cancel_started)
    return continuation.whole(client)


def _cancel_started(starting: Future[RolloutStream]) -> None:
    if not starting.cancelled() and starting.exception() is None:
        starting.result().cancel()


class _Continuation:
    """The rollouts that finish one result, and a copy of that result which gains their tokens."""

    def __init__(self, result: Mapping[str, Any]) -> None:
        self._samples = _samples_of(result)
        self._result = dict(result)
        self._rollouts: list[tuple[list[int], dict[str, Any]]] = []
        """For each rollout to send, the places of its samples in the result, and its arguments."""
        if not any(map(_is_aborted, self._samples)):
            return
        rollout = _rollout_of(result, self._samples)
        # Neighbours without tokens share a rollout, so one that was aborted in the queue goes back as it came.
        for is_untouched, group in groupby(range(rollout.n), lambda place: _is_untouched(self._samples[place])):
            places = [place for place in group if _is_aborted(self._samples[place])]
            for together in [places] if is_untouched else [[place] for place in places]:
                self._rollouts.append((together, self._arguments(rollout, together)))

    def start(self, client: TaskClient) -> RolloutStream:
        began_with = self._result["continuation"] if self._rollouts else {}
        if "policy_id" in began_with and client.find_policy(began_with.get("policy"))[1].id != began_with["policy_id"]:
            raise Conflict("result: its policy has been dropped, and another one has that name now", "result")

        def send(arguments: dict[str, Any]) -> Handle[RolloutResult]:
            handle = client.submit_as(new_task_id(), GENERATE, arguments)
            handle.discard_when_read = True
            return cast("Handle[RolloutResult]", handle)

        return RolloutStream(client.tickets, lambda _, one: partial(send, one[1]), self._rollouts, len(self._rollouts))

    def join(self, index: int, rest: Mapping[str, Any]) -> None:
        for place, sample in zip(self._rollouts[index][0], rest["samples"], strict=True):
            self._samples[place] = _joined(self._samples[place], sample)
        if "prompt_logprobs" in rest:
            self._result["prompt_logprobs"] = rest["prompt_logprobs"]

    def whole(self, client: TaskClient) -> RolloutResult:
        if not any(map(_is_aborted, self._samples)):
            self._result.pop("continuation", None)
        whole = self._result | {"samples": self._samples}
        if task_id := client.receipts.find(self._result):  # The first rollout has all the samples, so it takes scores.
            client.receipts.note(whole, task_id)
        return cast(RolloutResult, whole)

    def _arguments(self, rollout: Rollout, places: list[int]) -> dict[str, Any]:
        drawn = plain(self._samples[places[0]]["token_ids"])
        continues = {"first_sample": rollout.indexes[places[0]], "drawn": rollout.continues.drawn + len(drawn)}
        arguments = rollout.model_dump(exclude={"prompt_token_ids"}, exclude_defaults=True)
        arguments |= {"prompt_token_ids": rollout.prompt_token_ids + drawn, "n": len(places), "continues": continues}
        if any(continues.values()):
            arguments.pop("prompt_logprobs", None)
        return arguments | {"policy": rollout.policy}


def _is_aborted(sample: Mapping[str, Any]) -> bool:
    return bool(sample["finish_reason"] == "abort")


def _is_untouched(sample: Mapping[str, Any]) -> bool:
    return _is_aborted(sample) and not len(sample["token_ids"])


def _refusal(cause: str) -> InvalidRequest:
    return InvalidRequest(f"result: {cause}", "result")


def _samples_of(result: object) -> list[dict[str, Any]]:
    if not isinstance(result, Mapping):
        raise _refusal(f"give what generate or a handle's result() returned, not a {type(result).__name__}")
    if "packed" in result:
        raise _refusal("its samples are still packed in Redis; read them with client.handle(task_id).result()")
    samples, needed = result.get("samples"), {"weight_versions", "finish_reason"}
    if not isinstance(samples, list) or not all(isinstance(one, dict) and needed <= one.keys() for one in samples):
        raise _refusal("give a rollout's whole result, with its samples as they came")
    return list(samples)


def _rollout_of(result: Mapping[str, Any], samples: list[dict[str, Any]]) -> Rollout:
    if not isinstance(result.get("continuation"), Mapping):
        raise _refusal("it has an aborted sample but no `continuation`; keep that field with the samples")
    if result.get("prompt_token_ids") is None:
        raise _refusal("it has no prompt_token_ids, which a full Redis leaves out; put the prompt's ids back")
    fields = {name: plain(value) for name, value in result["continuation"].items() if name != "policy_id"}
    rollout = Rollout.parse(fields | {"prompt_token_ids": plain(result["prompt_token_ids"])})
    if len(samples) != rollout.n:
        raise _refusal(f"it has {len(samples)} samples, and its rollout had {rollout.n}; keep them all, in order")
    columns = _BY_TOKEN if rollout.return_sampling_mask else _BY_TOKEN[:-1]
    if missing := [name for name in columns for sample in filter(_is_aborted, samples) if name not in sample]:
        raise _refusal(f"an aborted sample lacks its {missing[0]}")
    span = next((span for sample in samples for span in sample["weight_versions"]), None)
    if span and rollout.weight_version is not None:  # The bare label may mean a later run's version by now.
        return rollout.model_copy(update={"run": span.get("run", 0)})
    return rollout


def _joined(earlier: dict[str, Any], rest: dict[str, Any]) -> dict[str, Any]:
    length, spans = len(earlier["token_ids"]), list(earlier["weight_versions"])
    for span in rest["weight_versions"]:
        add_span(spans, span | {"start": length + span["start"], "end": length + span["end"]})
    columns = {name: [*earlier[name], *rest[name]] for name in _BY_TOKEN if name in rest}
    return rest | columns | {"weight_versions": spans}
