import asyncio
from itertools import count, islice

import numpy as np
import pytest

import orchestrator
from orchestrator import pad
from orchestrator.client.handle import DELIVERED_TTL
from orchestrator.errors import InvalidRequest
from orchestrator.ledger import records
from tests.checks import PROMPT, await_progress, open_rollouts, oracle, without_id
from tests.stack import until

SHORT = {"max_tokens": 3, "ignore_eos": True}
LONG = {"max_tokens": 500, "ignore_eos": True}


def test_every_export_loads():
    assert [getattr(orchestrator, name).__name__ for name in orchestrator.__all__] == orchestrator.__all__


def test_every_form_of_a_prompt_gives_the_same_samples(fleet):
    client = fleet.client
    text = "<|start|>user\nhé<|end|>\n<|start|>assistant\n"
    ids = client.encode(text)
    wanted = client.generate(prompt_token_ids=ids, seed=3, n=2, **SHORT)
    for prompt in (text, [{"role": "user", "content": "hé"}], tuple(ids), np.array(ids), list(np.array(ids))):
        assert without_id(client.generate(prompt, seed=np.int64(3), n=2, **SHORT)) == without_id(wanted)
    assert client.decode(np.array(ids), skip_special_tokens=False) == text


@pytest.mark.parametrize(
    ("prompt", "sampling", "message"),
    [
        (["one", "two"], {}, "use generate_many"),
        (np.ones((2, 3), int), {}, "use generate_many"),
        (np.array([1.5]), {}, r"prompt_token_ids\[0\]"),
        (b"bytes", {}, "not bytes"),
        (PROMPT, {"prompt_token_ids": PROMPT}, "not both"),
        (PROMPT, {"best_of": 2}, "best_of: not supported"),
        ([999], {}, "outside the vocabulary"),
    ],
)
def test_a_bad_rollout_is_refused_before_it_is_sent(fleet, prompt, sampling, message):
    accepted = fleet.redis.get("regatta:order")
    for call in (fleet.client.rollout, fleet.client.signature):
        with pytest.raises(InvalidRequest, match=message):
            call(prompt, **sampling)
    assert accepted and fleet.redis.get("regatta:order") == accepted


def test_only_results_that_were_read_expire_soon(fleet):
    read, unread = (fleet.client.rollout(PROMPT, **SHORT) for _ in range(2))
    read.result()
    unread.watch().result()
    until(lambda: not fleet.redis.exists(f"regatta:ticket:{read.id}"))
    assert 0 < fleet.redis.ttl(records.key(read.id)) <= DELIVERED_TTL < fleet.redis.ttl(records.key(unread.id))


def test_rollouts_come_as_they_finish_and_leaving_cancels_the_rest(fleet):
    fleet.steer("slow")
    with fleet.client.generate_many([{"prompt": PROMPT, **LONG}, "a", "b"], **SHORT) as rollouts:
        assert {index for index, _ in islice(rollouts, 2)} == {1, 2}
        assert len(open_rollouts(fleet.client)) == 1
    assert open_rollouts(fleet.client) == []
    assert list(rollouts) == []


def test_endless_prompts_are_drawn_only_as_results_are_taken(fleet):
    numbers = count()
    with fleet.client.generate_many((PROMPT for _ in numbers), max_in_flight=3, seed=7, **SHORT) as rollouts:
        taken = dict(islice(rollouts, 5))
    assert next(numbers) == 5 + 3
    for index, result in taken.items():
        assert without_id(result) == without_id(fleet.client.generate(PROMPT, seed=7 + index, **SHORT))


def test_one_bad_prompt_does_not_cost_the_others(fleet):
    rollouts = fleet.client.generate_many([PROMPT, [999], PROMPT], max_in_flight=1, **SHORT)
    assert next(rollouts)[0] == 0
    with pytest.raises(InvalidRequest, match="prompt 1"):
        next(rollouts)
    assert [index for index, _ in rollouts] == [2]


def test_a_failing_source_of_prompts_leaves_nothing_running(fleet):
    def prompts():
        yield PROMPT
        raise OSError("the dataset is gone")

    fleet.steer("slow")
    with pytest.raises(OSError, match="dataset"):
        fleet.client.generate_many(prompts(), **LONG)
    assert open_rollouts(fleet.client) == []


def test_padded_arrays_line_up_with_the_weights_that_drew_each_token(fleet, models):
    client = fleet.client
    fleet.steer("slow")
    folders = {client.status()["version"]: models[0]}
    handle = client.rollout(PROMPT, n=2, **LONG)
    await_progress(client, handle)
    folders[client.publish(models[1])["version"]] = models[1]
    await_progress(client, handle)
    handle.cancel()
    batch = pad([handle.result(), client.generate([7, 8], **SHORT)], pad_token_id=299)

    assert batch.rollout.tolist() == [0, 0, 1]
    assert batch.finish_reasons.tolist() == ["abort", "abort", "length"]
    assert set(batch.versions[0]) == {"", *folders}
    assert batch.loss_mask[2].nonzero()[0].tolist() == [2, 3, 4]
    assert (batch.token_ids[~batch.attention_mask] == 299).all()
    assert not batch.logprobs[~batch.loss_mask].any()
    for row, ids in enumerate(batch.token_ids):
        for label, folder in folders.items():
            (columns,) = (batch.versions[row] == label).nonzero()
            wanted = oracle(folder).logprobs(ids)[columns - 1, ids[columns]]
            np.testing.assert_allclose(batch.logprobs[row, columns], wanted, atol=1e-3)


def test_a_rollout_that_was_aborted_before_it_began_pads_to_its_prompt(fleet):
    with fleet.client.paused():
        handle = fleet.client.rollout(PROMPT)
        handle.cancel()
    batch = pad([handle.result()])
    assert batch.token_ids.tolist() == [PROMPT]
    assert not batch.loss_mask.any()
    assert pad([]).token_ids.shape == (0, 0)


def test_a_paused_block_holds_rollouts_and_resumes_after_an_error(fleet):
    client = fleet.client
    with pytest.raises(ZeroDivisionError), client.paused():
        handle = client.rollout(PROMPT, **SHORT)
        with client.paused():
            pass
        assert client.status()["pause_mode"] == "keep"
        with pytest.raises(TimeoutError, match="wait again"):
            handle.result(timeout=0.05)
        raise ZeroDivisionError
    assert handle.result()["samples"][0]["finish_reason"] == "length"


def test_a_paused_block_leaves_an_earlier_pause_in_force(fleet):
    fleet.client.pause("keep")
    with fleet.client.paused():
        pass
    assert fleet.client.status()["paused"]


def test_the_event_loop_runs_while_a_publish_waits(fleet, models):
    client = fleet.client

    async def main():
        fleet.steer("hold_load")
        publishing = asyncio.create_task(client.aio.publish(models[1]))
        await asyncio.to_thread(until, lambda: client.fleet.state().staging)
        async with client.generate_many([PROMPT] * 5, max_in_flight=2, **SHORT) as rollouts:
            assert sorted([index async for index, _ in rollouts]) == list(range(5))
        assert not publishing.done()
        fleet.steer("hold_load", on=False)
        return (await publishing)["version"], await client.aio.generate("text", **SHORT)

    version, result = asyncio.run(main())
    assert result["samples"][0]["weight_versions"] == [{"version": version, "start": 0, "end": 3}]


def test_cancelling_coroutines_undoes_their_pause_and_ends_their_rollout(fleet):
    client = fleet.client

    async def pause_once_drained():
        async with client.paused("wait"):
            pytest.fail("the rollout is still running")

    async def main():
        fleet.steer("slow")
        generating = asyncio.create_task(client.aio.generate(PROMPT, **LONG))
        await asyncio.to_thread(until, lambda: fleet.total("running"))
        pausing = asyncio.create_task(pause_once_drained())
        await asyncio.to_thread(until, lambda: client.status()["paused"])
        for task in (pausing, generating):
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task

    asyncio.run(main())
    assert open_rollouts(client) == []
    until(lambda: not client.status()["paused"])


class Frame(list):
    """Like a pandas DataFrame, it yields the names of its columns."""

    columns = iloc = None


@pytest.mark.parametrize("table", [{"prompt": ["one", "two"]}, Frame(["prompt"])])
def test_a_table_of_columns_is_not_taken_for_prompts(fleet, table):
    with pytest.raises(InvalidRequest, match="give a list of rows"):
        fleet.client.generate_many(table, **SHORT)
    assert not open_rollouts(fleet.client)
