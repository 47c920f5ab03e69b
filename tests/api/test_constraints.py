"""Constraints through a real fleet: each route's spelling, the client, refusals, and interruptions."""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
import pytest

from orchestrator.errors import InvalidRequest
from orchestrator.protocol.constraints import MAX_GRAMMAR_CHARACTERS
from tests.api.calls import PROMPT, first_choice, post, stream
from tests.checks import await_progress, open_rollouts, start
from tests.stack import until
from tests.text.test_trials import ANY_ORDER

SCHEMA = {"type": "array", "prefixItems": [{"enum": ["x", "y"]}], "minItems": 1, "maxItems": 1}
LISTED = r'\[\s*"[xy]"\s*\]'
A = ord("a") + 3
SPELLINGS = [
    ({"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}}, LISTED),
    ({"response_format": {"type": "json_object"}, "logit_bias": {ord("}") + 3: 100}}, r"\{\}"),
    ({"structured_outputs": {"json": SCHEMA, "regex": None, "json_object": False, "_backend": None}}, LISTED),
    ({"json_schema": json.dumps(SCHEMA), "regex": "", "response_format": {"type": "text"}}, LISTED),
    ({"regex": "[xy]{3}", "response_format": {"type": "text", "json_schema": None}}, "[xy]{3}"),
    ({"ebnf": 'root ::= "x" | "y"'}, "[xy]"),
    ({"guided_choice": ["yes", "no"]}, "yes|no"),
    ({"allowed_token_ids": [A]}, "a{60}"),
]


def test_every_route_takes_every_spelling(http):
    for fields, pattern in SPELLINGS:
        asked = fields | {"max_tokens": 60, "seed": 1}
        chat = post(http, "/v1/chat/completions", messages=[{"role": "user", "content": "a"}], **asked)
        tokens = post(http, "/inference/v1/generate", token_ids=PROMPT, output_mode="text", sampling_params=asked)
        whole = first_choice(http, **asked)["text"]
        sglang = post(http, "/generate", input_ids=PROMPT, sampling_params=asked)["text"]
        assert re.fullmatch(pattern, whole) and re.fullmatch(pattern, chat["choices"][0]["message"]["content"]), fields
        assert tokens["choices"][0]["text"] == sglang == whole
    assert "".join(event["choices"][0]["text"] for event in stream(http, prompt=PROMPT, regex="the hat")) == "the hat"


def test_a_dead_end_is_an_abort_with_its_reason(http):
    dead = {"regex": "b", "allowed_token_ids": [A]}
    choice = first_choice(http, **dead)
    assert (choice["token_ids"], choice["finish_reason"], choice["stop_reason"]) == ([], "abort", "constraint")
    ending = post(http, "/generate", input_ids=PROMPT, sampling_params=dead)["meta_info"]["finish_reason"]
    assert ending == {"type": "abort", "message": "Aborted: constraint"}


def test_a_bad_or_huge_constraint_is_refused_under_its_own_name_and_never_accepted(http, fleet):
    chain = "start: R0\n" + "".join(f'R{number}: "a" R{number + 1}\n' for number in range(12_000)) + 'R12000: "a"'
    fleet.client.pause("keep")  # A rollout that was accepted would now stay open.
    for name, value, reason in [
        ("json_schema", "{", "not JSON"),
        ("json_schema", "[" * 100_000, "nested too deeply"),
        ("json_schema", {"type": "text"}, "Invalid type"),
        ("json_schema", {"$ref": "#/$defs/missing"}, "missing"),
        ("json_schema", {"$ref": "#"}, "no output can match"),
        ("json_schema", {"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ("guided_json", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("guided_json", {"title": "a" * MAX_GRAMMAR_CHARACTERS}, "characters"),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": {"type": 5}}}, "type"),
        ("json_schema", {"items": {"enum": [1, 2**53 + 1]}}, "const or enum"),
        ("regex", "a\\\\\\", "backslash"),
        ("regex", r"(a)\1", "backreferences"),
        ("ebnf", "root ::= missing", "GBNF"),
        ("ebnf", "start: <|missing|>", "special token"),
        ("structured_outputs", {"grammar": chain}, "too complex"),
    ]:
        error = post(http, "/v1/completions", 400, prompt=PROMPT, **{name: value})["error"]
        assert error["param"] == name and re.match(f"(?s){name}: .*{reason}", error["message"]), error
        assert len(error["message"]) < 2000
    assert "give one" in post(http, "/v1/completions", 400, prompt=PROMPT, regex="a", ebnf="a")["error"]["message"]
    assert "belongs in" in post(http, "/generate", 400, input_ids=PROMPT, regex="a")["error"]["message"]
    with pytest.raises(InvalidRequest, match="invalid regex"):
        asyncio.run(fleet.client.aio.generate(PROMPT, regex="("))
    with pytest.raises(InvalidRequest, match="surrogate"):
        fleet.client.rollout(PROMPT, regex="\ud800")
    assert not open_rollouts(fleet.client)


def test_grammars_that_would_compile_for_minutes_hold_up_no_other_request(http):
    def seconds_by_child():
        found = {}
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if "orchestrator.text.trials" in child.cmdline():
                    found[child] = sum(child.cpu_times()[:2])
        return found

    def freeze_burning():
        """A trial's limit is in processor time, so a frozen one lasts for as long as the test needs."""
        for child, seconds in seconds_by_child().items():
            if child not in frozen and seconds > before.get(child, 0) + 0.5:
                child.suspend()
                frozen.add(child)
                thaw.callback(child.resume)
        return len(frozen) == len(refusals)

    before, frozen = seconds_by_child(), set()
    with ThreadPoolExecutor(3) as threads:
        grammars = [f"{ANY_ORDER} // {number}" for number in range(3)]
        refusals = [threads.submit(post, http, "/v1/completions", 400, prompt=PROMPT, ebnf=one) for one in grammars]
        with ExitStack() as thaw:
            until(freeze_burning)
            assert first_choice(http, regex="passing", max_tokens=9)["text"] == "passing"
            assert not any(refusal.done() for refusal in refusals)
        assert all("too complex" in refusal.result()["error"]["message"] for refusal in refusals)
    assert not any(child.is_running() for child in frozen)


def test_a_grammar_that_is_being_compiled_holds_up_no_other_rollout_and_no_operation(fleet):
    client = fleet.client
    fleet.steer("hold_compile")
    kept, aborted = (client.rollout(PROMPT, regex="the hat") for _ in range(2))
    until(lambda: client.tickets.record(aborted.id)["status"] == "STARTED")
    assert start(client, max_tokens=3).result(60)["samples"][0]["finish_reason"] == "length"
    client.abort([aborted.id])
    client.pause("keep")
    fleet.steer("hold_compile", on=False)
    client.resume()
    assert client.decode(kept.result()["samples"][0]["token_ids"]) == "the hat"
    assert aborted.result()["samples"][0]["token_ids"] == []
    until(lambda: not fleet.total("running") + fleet.total("waiting"))


def test_a_rows_constraint_replaces_the_calls(fleet):
    client, many = fleet.client, [f"row {number}" for number in range(1000)]
    rows = [{"prompt": "a", "regex": "own"}, {"prompt": "a", "regex": "", "session_id": [1]}]
    rows.append({"prompt": "a", "guided_choice": many})
    results = dict(client.generate_many(rows, structured_outputs={"choice": ["shared"]}))
    own, shared, large = (client.decode(results[index]["samples"][0]["token_ids"]) for index in range(3))
    assert (own, shared) == ("own", "shared") and large in many


def test_a_constraint_outlives_an_update_an_abort_and_its_engine_with_the_same_bits(fleet, models):
    schema = {"type": "array", "items": {"enum": ["the", "hat", 12]}, "minItems": 200}
    fields = {"structured_outputs": {"json": schema}, "logit_bias": {A: 1.5}, "n": 2, "seed": 3, "max_tokens": 300}
    client = fleet.client
    expected = start(client, **fields).result()
    fleet.steer("slow")
    handle = start(client, **fields)
    await_progress(client, handle)
    client.update_weights(models[0])
    await_progress(client, handle)
    fleet.signal_engine(*fleet.await_workers(1))
    await_progress(client, handle)
    client.abort([handle.id])
    aborted = json.loads(json.dumps(handle.result()))
    assert [sample["finish_reason"] for sample in aborted["samples"]] == ["abort"] * 2
    fleet.steer("slow", on=False)
    for found, whole in zip(client.continue_rollout(aborted)["samples"], expected["samples"], strict=True):
        assert (found["token_ids"], found["logprobs"]) == (whole["token_ids"], whole["logprobs"])
