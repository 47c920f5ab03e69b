"""No order of calls may put two updates' tensors into one. Each break ends a group, so these start no PyTorch."""

import asyncio
import sys
from pathlib import Path

import pytest

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.collective import group
from orchestrator.collective.calls import VLLM_GROUP, Bucket, Join, Leave, Paused, Settled, Signal
from orchestrator.collective.receiver import Receiver
from orchestrator.collective.transfer import Expected
from orchestrator.errors import RegattaError
from tests.tiny import tiny_config

ARCHITECTURE = Architecture.from_config(tiny_config())
TENSORS = [(name, "float32", shape) for name, shape in ARCHITECTURE.tensor_shapes().items()]
BEGIN, FINISH, RESUMED = (Signal(do=do) for do in ("begin", "finish", "resumed"))
PAUSED = Paused(mark="1")


def join(name="a", timeout=60):
    unused = {"host": "127.0.0.1", "port": 0, "api_host": ""}
    return Join(name=name, rank=1, world_size=2, python=sys.executable, timeout=timeout, **unused)


def first(name="a", **more):
    return Bucket(name=name, tensors=TENSORS[:9], **more)


def second(name="a", **more):
    return Bucket(name=name, tensors=TENSORS[9:], **more)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Gives calls to a new receiver, and returns each one's answer or error. The calls in a tuple come at once."""
    monkeypatch.setattr(group, "_SCRIPT", Path(__file__).with_name("idle_rank.py"))

    async def answers(calls):
        receiver, found = Receiver("default", Expected(ARCHITECTURE), tmp_path), []

        async def answer(call):
            try:
                answer = await receiver.answer(call)
            except RegattaError as error:
                return error
            if answer.upload:
                await receiver.answer(Settled(upload=answer.upload, version="new"))
            return answer

        for call in calls:
            found += await asyncio.gather(*map(answer, call if isinstance(call, tuple) else [call]))
        for one in list(receiver.groups.values()):
            one.end("the API has ended")
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
        assert not list(tmp_path.glob("uploads/*.open"))
        return found

    (tmp_path / "uploads").mkdir()
    return lambda *calls: asyncio.run(answers(calls))


def outcome(answers):
    """Each call is a dot, `U` if it made an update, or `x` if it failed."""
    return "".join("x" if isinstance(one, RegattaError) else "U" if one.upload else "." for one in answers)


ORDERS = {
    "a retry in another order": ([PAUSED, first(), PAUSED, second(), first()], "....U"),
    "the last bucket twice": ([first(), second(), second(), first()], ".Uxx"),
    "a bucket after an early end": ([first(), FINISH, second(), first()], ".xxx"),
    "a retry after an early end": ([first(), FINISH, first(), second()], ".x.U"),
    "another order after a pause": ([first(), second(), PAUSED, second(), first()], ".U..U"),
    "another order under a new label": ([first(version="1"), second(), second(version="2"), first()], ".U.U"),
    "two calls at once": ([(first(), second()), FINISH], "xxx"),
    "an end with nothing sent": ([FINISH, first(), second(), FINISH, PAUSED, FINISH, BEGIN, FINISH], "x.U..x.x"),
    "a late outcome": ([first(), FINISH, Settled(upload="earlier", version="old"), FINISH], ".x.x"),
    "a repeated resume": ([PAUSED, first(), RESUMED, RESUMED, PAUSED, RESUMED], "..xx.."),
    "two trainers": ([join("b"), first(), first("b"), second()], "..xx"),
    "two trainers that begin": ([join("b"), BEGIN, first(), BEGIN, first("b"), second(), FINISH], "...xxxx"),
    "two trainers that end": ([join("b"), first(), FINISH, BEGIN, first("b"), second(), FINISH], "..xxxxx"),
    "trainers of two dialects": ([join(VLLM_GROUP), first(), second(VLLM_GROUP), FINISH], ".x.x"),
    "a stall in a bucket": ([join("silent", timeout=0.05), first("silent"), FINISH], ".xx"),
}


@pytest.mark.parametrize("order", ORDERS)
def test_only_a_whole_update_is_made(run, order):
    calls, expected = ORDERS[order]
    assert outcome(run(join(), *calls)[1:]) == expected


@pytest.mark.parametrize(
    ("name", "calls", "lifted"),
    [
        ("a", [PAUSED, first()], "1"),
        ("a", [PAUSED, first(), second()], "1"),
        ("a", [PAUSED], None),
        ("a", [Paused(mark=None), first()], None),
        ("a", [PAUSED, first(), second(), RESUMED], None),
        ("a", [PAUSED, first(), Leave(name="a")], None),
        (VLLM_GROUP, [PAUSED, first(VLLM_GROUP)], None),
    ],
)
def test_a_successor_ends_only_the_pause_under_which_a_trainer_sent_even_at_a_new_api(run, name, calls, lifted):
    run(join(name), *calls)
    assert [answer.pause for answer in run(join(name), join(name))] == [lifted, None]
