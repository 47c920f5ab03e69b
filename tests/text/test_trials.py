"""A grammar that would compile for minutes is refused, and holds up no other."""

import json
import signal
import subprocess
import sys

import psutil
import pytest

from orchestrator.errors import InvalidRequest
from orchestrator.text import grammars, trials
from orchestrator.text.tokenizer import Tokenizer
from tests.stack import until
from tests.tiny import VOCAB_SIZE

ANY_ORDER = 'start: p::0x0\np::_: ""' + "".join(f"\n | i{n} p::set_bit({n}) %if bit_clear({n})" for n in range(12))
ANY_ORDER += "".join(f'\ni{n}: "{n}"?' for n in range(12))
MANY = {f"p{n}": {"type": "integer"} for n in range(3000)}
COSTLY = [
    {"grammar": ANY_ORDER},
    {"json": json.dumps({"properties": MANY, "minProperties": 1, "additionalProperties": False})},
    {"grammar": "root ::= r0\n" + "".join(f'r{n} ::= "a" r{n + 1}?\n' for n in range(9000)) + 'r9000 ::= "b"'},
]


@pytest.fixture
def checker(model_a, monkeypatch):
    monkeypatch.setattr(grammars, "_ACCEPT_SECONDS", 0.5)
    monkeypatch.setattr(grammars, "_ENGINE_SECONDS", 0.5)
    return grammars.Grammars(Tokenizer.from_folder(model_a), VOCAB_SIZE)


def children():
    return [child for child in psutil.Process().children() if trials.__name__ in child.cmdline()]


@pytest.mark.parametrize("costly", COSTLY, ids=range(len(COSTLY)))
def test_a_costly_grammar_is_refused_by_a_client_and_by_an_engine(checker, costly):
    for call in (checker.check, checker.compile):
        with pytest.raises(InvalidRequest, match=r"too complex|too deeply"):
            call(costly)
    assert len(children()) == len(trials._children._idle)
    with trials.impatiently(0), pytest.raises(InvalidRequest):
        checker.check(costly)


def test_an_impatient_caller_leaves_one_trial_running_and_others_pass_it(checker, monkeypatch):
    monkeypatch.setattr(grammars, "_ACCEPT_SECONDS", 2)
    waits = set()
    for _ in range(3):
        with trials.impatiently(0), pytest.raises(trials.StillCompiling) as compiling:
            checker.check(COSTLY[0])
        waits.add(compiling.value.trial)
    checker.check({"regex": "a"})
    [trial] = waits
    assert not trial.done() and "too complex" in trial.result().fault


def test_a_child_serves_many_trials_and_its_death_is_no_verdict(checker):
    checker.check({"regex": "a"})
    before = children()
    checker.check({"regex": "b"})
    assert children() == before
    for child in trials._children._idle:
        child.send_signal(signal.SIGKILL)
        child.wait()
    checker.check({"regex": "c"})


def test_a_grammar_that_is_held_is_not_compiled_again_however_many_follow(checker):
    held = checker.compile({"regex": "a"})
    for number in range(grammars.CACHED_GRAMMARS + 1):
        checker.compile({"regex": str(number)})
    assert checker.compile({"regex": "a"}) is held


SCRIPT = """
import json, os, signal, sys, threading
from orchestrator.text import trials

def fault(seconds=2, **asked):
    tokens = trials.describe_tokens([], 300)
    return trials.start_trial(json.dumps(asked), tokens, seconds, wants_lark=False).result().fault

def last():
    threading.main_thread().join()
    print("after the main thread:", fault(regex="c"))

signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPROF})
print(fault(0.1, grammar=sys.argv[1])[:11], fault(regex="a"), flush=True)
if not os.fork():
    sys.exit(print("in a fork:", fault(regex="b")))
os.wait()
threading.Thread(target=last).start()
"""


def test_a_script_may_block_signals_fork_and_leave_its_work_to_a_thread():
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT, ANY_ORDER], text=True, timeout=90)
    assert printed.splitlines() == ["too complex None", "in a fork: None", "after the main thread: None"]


def test_one_child_stays_after_a_burst(monkeypatch):
    monkeypatch.setattr(trials, "_SPARE_SECONDS", 0.05)
    trials._children._stop_idle()
    before, tokens = psutil.Process().children(), trials.describe_tokens([], VOCAB_SIZE)
    burst = [trials.start_trial(json.dumps({"regex": text}), tokens, 2, wants_lark=False) for text in "abcd"]
    assert not any(trial.result().fault for trial in burst)
    until(lambda: len(set(psutil.Process().children()) - set(before)) == 1)
