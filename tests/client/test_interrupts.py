"""A signal comes at each exchange with Redis in turn, and the trainer must leave nothing behind."""

import asyncio
import gc
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import count

import pytest
from redis.connection import AbstractConnection

from orchestrator import Client
from orchestrator.errors import Unavailable
from orchestrator.ledger.connection import Connection
from orchestrator.ledger.records import TERMINAL
from orchestrator.ledger.shielding import shielded
from tests.checks import PROMPT, open_rollouts
from tests.stack import ROOT, until

SOME = {"max_tokens": 20, "ignore_eos": True}
LONG = {"max_tokens": 500, "ignore_eos": True}
HANDLERS = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: lambda *_: sys.exit(143)}


@pytest.fixture(autouse=True)
def _handlers():
    before = {number: signal.signal(number, handler) for number, handler in HANDLERS.items()}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def signal_the_main_thread(number):
    signal.pthread_kill(threading.main_thread().ident, number)


def main_thread_frame():
    gc.disable()  # Python 3.11 can deadlock if it collects garbage while it lists the frames.
    try:
        return sys._current_frames()[threading.main_thread().ident]
    finally:
        gc.enable()


def main_thread_waits():
    return main_thread_frame().f_code.co_qualname == "_Outcome.get"


def calling_threads():
    """The threads that talk to Redis for the test, as opposed to the client's background threads."""
    return threading.main_thread(), shielded(threading.current_thread)


@contextmanager
def signal_at(place, number):
    """Send a signal at the numbered place. Each Redis reply has a place before it and one after it.

    Yields the signals that were sent.
    """
    read, places, sent, callers = AbstractConnection.read_response, count(), [], calling_threads()

    def pass_a_place():
        if threading.current_thread() in callers and next(places) == place:
            sent.append(number)
            signal_the_main_thread(number)

    def read_response(*arguments, **options):
        pass_a_place()
        reply = read(*arguments, **options)
        pass_a_place()
        return reply

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(AbstractConnection, "read_response", read_response)
        yield sent


def await_operations(client):
    until(lambda: all(operation["state"] in TERMINAL for operation in client.operations(2)))


def generate(client):
    client.generate(PROMPT, **SOME)


def generate_in_a_coroutine(client):
    asyncio.run(client.aio.generate(PROMPT, **SOME))


def start_one(client):
    client.rollout(PROMPT, **SOME).watch().result()


def take_one_of_many(client):
    prompts = [{"prompt": PROMPT, "max_tokens": 1}, PROMPT, PROMPT, PROMPT]
    with client.generate_many(prompts, max_in_flight=2, **LONG) as stream:
        next(stream)


def pause(client):
    with client.paused():
        client.status()


def pause_in_a_coroutine(client):
    async def block():
        async with client.paused():
            client.status()

    asyncio.run(block())


@pytest.mark.parametrize(
    ("use", "number"),
    [
        (generate, signal.SIGINT),
        (generate, signal.SIGTERM),
        (generate_in_a_coroutine, signal.SIGTERM),
        (start_one, signal.SIGINT),
        (take_one_of_many, signal.SIGINT),
        (pause, signal.SIGINT),
        (pause_in_a_coroutine, signal.SIGINT),
        (pause_in_a_coroutine, signal.SIGTERM),
    ],
)
def test_an_interrupted_trainer_leaves_no_rollout_and_no_pause(fleet, use, number):
    fleet.steer("slow")
    with Client(fleet.redis_url) as client:
        use(client)  # Connecting takes many exchanges, none of which sends a task.
        for place in count():
            raised = []
            with signal_at(place, number) as sent:
                try:
                    use(client)
                except KeyboardInterrupt:
                    raised.append(signal.SIGINT)
                except SystemExit:
                    raised.append(signal.SIGTERM)
            assert raised == sent
            assert open_rollouts(fleet.client) == [], f"after a signal at place {place}"
            await_operations(fleet.client)
            assert not client.status()["paused"], f"after a signal at place {place}"
            assert {number: signal.getsignal(number) for number in HANDLERS} == HANDLERS
            if not sent:
                break
    assert place >= 2


@pytest.mark.parametrize("use", [generate, start_one, take_one_of_many, pause])
@pytest.mark.parametrize("signals", [1, 2])
def test_an_undo_does_not_overtake_the_send_that_was_interrupted(fleet, monkeypatch, use, signals):
    handled, sent, send = [], [], fleet.client.celery.send_task

    def interrupt(*_):
        handled.append(True)
        raise KeyboardInterrupt

    def send_after_the_signals(*arguments, **options):
        while len(handled) < signals:
            before = len(handled)
            signal_the_main_thread(signal.SIGINT)
            until(lambda before=before: len(handled) > before and main_thread_waits())
        sent.append(send(*arguments, **options))

    if use is not pause:
        fleet.client.pause("keep")  # Now only an abort can end a rollout.
    signal.signal(signal.SIGINT, interrupt)
    monkeypatch.setattr(fleet.client.celery, "send_task", send_after_the_signals)
    with pytest.raises(KeyboardInterrupt):
        use(fleet.client)
    assert sent
    assert open_rollouts(fleet.client) == []
    await_operations(fleet.client)
    assert fleet.client.status()["paused"] == (use is not pause)


def test_a_reply_to_an_interrupted_command_goes_to_no_other_command(fleet):
    def interrupted(redis):
        connection = redis.connection_pool.get_connection()
        try:
            connection.send_command("BLPOP", "nothing", 0.05)
            signal_the_main_thread(signal.SIGINT)
            connection.read_response()
        finally:
            redis.connection_pool.release(connection)

    with closing(Connection(fleet.redis_url)) as connection:
        with pytest.raises(KeyboardInterrupt):
            connection.run(interrupted)
        assert connection.run(lambda redis: redis.echo("mine")) == "mine"


def test_the_trainers_signal_handlers_are_never_replaced(fleet, monkeypatch):
    read, seen = AbstractConnection.read_response, set()

    def read_response(*arguments, **options):
        seen.update(map(signal.getsignal, HANDLERS))
        return read(*arguments, **options)

    monkeypatch.setattr(AbstractConnection, "read_response", read_response)
    generate(fleet.client)
    assert seen == set(HANDLERS.values())


def test_a_client_works_in_a_forked_child_and_while_the_program_exits(fleet):
    program = """
import atexit, os, sys
from orchestrator import Client
from orchestrator.ledger.shielding import shielded

class Finalised:
    def __del__(self):
        shielded(lambda: os.write(1, b"finalised"))

finalised, client = Finalised(), Client(sys.argv[1])
client.status()
if os.fork() == 0:
    print(Client(sys.argv[1]).status()["paused"], flush=True)
    os._exit(0)
os.wait()
atexit.register(lambda: print(client.status()["paused"], flush=True))
"""
    output = subprocess.check_output([sys.executable, "-c", program, fleet.redis_url], cwd=ROOT, text=True, timeout=120)
    assert output.split() == ["False", "False", "finalised"]


@pytest.mark.parametrize("use", [generate, take_one_of_many])
def test_a_signal_that_does_not_wake_the_wait_still_ends_it(fleet, use):
    """A signal that another thread takes has the same effect as one that comes just before the main thread blocks."""

    def waits_for_a_result():
        caller = main_thread_frame().f_back
        return caller.f_code.co_qualname == "FutureWait.result" and main_thread_waits()

    def signal_this_thread():
        until(lambda: open_rollouts(fleet.client) and waits_for_a_result())
        signal.raise_signal(signal.SIGINT)

    fleet.client.pause("keep")
    with ThreadPoolExecutor(1) as thread:
        thread.submit(signal_this_thread)
        with pytest.raises(KeyboardInterrupt):
            use(fleet.client)
    assert open_rollouts(fleet.client) == []


def test_closing_the_client_cancels_its_streams_but_no_rollout_with_a_handle(fleet):
    fleet.client.pause("keep")
    with Client(fleet.redis_url) as client:
        kept = client.rollout(PROMPT, **LONG)
        stream = client.generate_many([PROMPT] * 3, **LONG)
    assert open_rollouts(fleet.client) == [kept.id]
    with pytest.raises(Unavailable, match="closed"):
        next(stream)


@pytest.mark.parametrize("paused_before", [False, True])
def test_closing_the_client_ends_a_paused_block_that_could_not_end_itself(fleet, paused_before):
    if paused_before:
        fleet.client.pause("keep")
    with Client(fleet.redis_url) as client:
        client.paused().__enter__()
    await_operations(fleet.client)
    assert fleet.client.status()["paused"] == paused_before


def test_a_source_of_prompts_can_be_interrupted_while_it_waits(fleet):
    def prompts():
        yield PROMPT
        signal.raise_signal(signal.SIGINT)
        pytest.fail("the signal was held back")

    fleet.client.pause("keep")
    with pytest.raises(KeyboardInterrupt):
        fleet.client.generate_many(prompts(), **LONG)
    assert open_rollouts(fleet.client) == []


def test_a_signal_that_is_ignored_stays_ignored(fleet):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with signal_at(0, signal.SIGINT) as sent:
        result = fleet.client.generate(PROMPT, **SOME)
    assert (sent, result["samples"][0]["finish_reason"]) == ([signal.SIGINT], "length")
    assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN


def test_a_stream_is_cancelled_in_a_few_exchanges_however_long_it_is(fleet):
    """Signals wait for the cancelling, and with a frozen Redis each exchange lasts until its timeout."""
    fleet.client.pause("keep")
    stream = fleet.client.generate_many([PROMPT] * 30, **LONG)
    send, sends = AbstractConnection.send_packed_command, []

    def counted(*arguments, **options):
        sends.append(threading.current_thread())
        send(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(AbstractConnection, "send_packed_command", counted)
        stream.cancel()
    assert open_rollouts(fleet.client) == []
    assert 0 < sum(map(sends.count, calling_threads())) < 30


def test_other_threads_sample_and_pause_too(fleet):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(pause, fleet.client).result()
        result = thread.submit(fleet.client.generate, PROMPT, **SOME).result()
    assert result["samples"][0]["finish_reason"] == "length"
