"""A grammar that would compile for minutes is refused, and holds up no other."""

import json
import signal

import psutil
import pytest

from orchestrator.errors import InvalidRequest
from orchestrator.text import grammars, trials
from orchestrator.text.tokenizer import Tokenizer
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
