import re
import uuid

import pytest

from tests.api.calls import (
    LONG,
    PROMPT,
    complete,
    expected,
    first_choice,
    post,
    queued,
    receive,
    send,
    streaming,
    version,
)
from tests.stack import until


def result(http, path):
    envelope = http.get(path).json()
    assert (envelope["status"], envelope["error_message"]) == ("success", None)
    return envelope["result"]


def ending(connection):
    status, reply = receive(connection)
    assert status == 200
    return reply["choices"][0]["finish_reason"]


def test_pause_update_resume_and_rollback(http, fleet, models):
    old, label = version(fleet), uuid.uuid4().hex
    paused = http.post("/v1/pause").json()
    assert paused.keys() == {"request_id", "status", "error_message", "result"}
    assert result(http, "/v1/is_paused") == {"is_paused": True}
    assert post(http, "/v1/update_weights", model_path=str(models[1]), version=label)["result"]["version"] == label
    status = http.get("/v1/status").json()
    assert (status["paused"], status["version"], status["workers"][0]["state"]) == (True, label, "paused")
    post(http, "/v1/resume")
    choice = first_choice(http, logprobs=0)
    assert choice["logprobs"]["token_logprobs"] == expected(models[1], PROMPT, choice["token_ids"])
    assert result(http, "/v1/versions")["versions"][-1]["version"] == label
    assert post(http, "/v1/update_weights", 409, model_path=str(models[2]), version=label)["status"] == "error"
    assert post(http, "/v1/rollback")["result"]["version"] == old
    assert result(http, f"/v1/operations/{paused['request_id']}")["name"] == "regatta.pause"
    assert [entry["name"] for entry in result(http, "/v1/operations?limit=1")["operations"]] == ["regatta.rollback"]
    assert http.get("/health").status_code == 200


def test_arguments_come_from_the_query_or_from_a_body_of_any_type(http):
    form = {"content-type": "application/x-www-form-urlencoded"}
    assert http.post("/v1/pause", content='{"mode": "keep"}', headers=form).json()["result"]["pause_mode"] == "keep"
    assert http.post("/v1/sleep?tags=weight,kv_cache&timeout=60").json()["result"]["asleep"] == ["kv_cache", "weight"]
    assert http.post("/v1/wakeup?tags=kv_cache").json()["result"]["asleep"] == ["weight"]
    assert http.post("/v1/wakeup").json()["result"]["asleep"] == []


def test_the_query_takes_an_argument_of_any_type(http):
    label = uuid.uuid4().hex
    relabelled = post(http, f"/v1/update_weights?relabel=true&merged=0&version={label}&timeout=60")
    assert relabelled["result"]["version"] == label
    assert "relabel" in post(http, "/v1/update_weights?relabel=perhaps", 400)["error_message"]


def test_refusals_are_4xx_in_the_envelope(http, tmp_path):
    for path, body, status, named in [
        ("/v1/pause", {"mode": "later"}, 400, "mode"),
        ("/v1/pause?mod=keep", {}, 400, "mod"),
        ("/v1/pause?mode=keep", {"mode": "abort"}, 400, "disagree"),
        ("/v1/pause?wait=perhaps", {}, 400, "wait"),
        ("/v1/pause?timeout=nan", {}, 400, "timeout"),
        ("/v1/pause", [], 400, "JSON object"),
        ("/v1/update_weights", {}, 400, "model_path"),
        ("/v1/update_weights", {"model_path": str(tmp_path / "gone")}, 400, "gone"),
        ("/v1/update_weights", {"version": "1", "rsync_config": {}}, 400, "rsync_config"),
        ("/v1/rollback", {"version": "never"}, 404, "never"),
        ("/v1/abort_requests", {}, 400, "req_ids"),
        ("/v1/sleep", {"tags": ["all"]}, 400, "tags"),
    ]:
        response = http.post(path, json=body)
        assert (response.status_code, response.json()["status"]) == (status, "error"), path
        assert named in response.json()["error_message"]
    assert result(http, "/v1/is_paused") == {"is_paused": False}
    unknown = http.get("/v1/operations/unknown")
    assert (unknown.status_code, unknown.json()["status"]) == (404, "error")


def test_a_repeated_idempotency_key_gets_the_first_answer(http):
    key = {"Idempotency-Key": uuid.uuid4().hex}
    first = http.post("/v1/pause", headers=key).json()
    post(http, "/v1/resume")
    assert http.post("/v1/pause", headers=key).json() == first
    assert result(http, "/v1/is_paused") == {"is_paused": False}
    assert http.post("/v1/pause?mode=keep", headers=key).status_code == 409


def test_wait_false_answers_before_the_operation_ends(http, fleet, models):
    fleet.steer("hold_load")
    response = http.post("/v1/update_weights?wait=false", json={"model_path": str(models[1])})
    place = f"/v1/operations/{response.json()['request_id']}"
    assert (response.status_code, response.headers["location"]) == (202, place)
    assert not result(http, place)["took_effect"]
    fleet.steer("hold_load", on=False)
    until(lambda: result(http, place)["state"] == "SUCCESS")
    assert result(http, place)["result"]["version"] == version(fleet)


def test_an_operation_that_times_out_says_so(http, fleet, models):
    old = version(fleet)
    fleet.steer("hold_load")
    refusal = post(http, "/v1/update_weights", 504, model_path=str(models[1]), timeout=0.2)
    assert re.search("timed out .* did not take effect", refusal["error_message"])
    assert not result(http, f"/v1/operations/{refusal['request_id']}")["took_effect"]
    assert version(fleet) == old


def test_an_operation_outlives_its_caller(http, fleet, models):
    label = uuid.uuid4().hex
    fleet.steer("hold_load")
    with send(http, "/v1/update_weights", model_path=str(models[1]), version=label):
        until(lambda: fleet.client.fleet.state().staging)
    assert http.get("/health").status_code == 200
    fleet.steer("hold_load", on=False)
    until(lambda: version(fleet) == label)


def test_abort_of_a_finished_or_unknown_id_does_not_hold_up_a_pause(http, fleet):
    complete(http, request_id="done")
    assert post(http, "/v1/abort_requests", req_ids=["done", "unknown"])["result"]["aborted"] == 0
    assert post(http, "/v1/pause")["result"]["paused"]
    held = send(http, "/v1/completions", prompt=PROMPT, ignore_eos=True)
    until(lambda: queued(fleet) == 1)
    assert post(http, "/v1/pause", mode="wait")["result"]["paused"]
    post(http, "/v1/resume")
    assert ending(held) == "length"


def test_an_aborted_id_can_be_reused_and_is_no_prefix(http, fleet):
    def ask(request_id):
        return send(http, "/v1/completions", prompt=PROMPT, ignore_eos=True, request_id=request_id)

    post(http, "/v1/pause", mode="keep")
    r1, r10 = ask("r1"), ask("r10")
    until(lambda: queued(fleet) == 2)
    assert post(http, "/v1/abort_requests", req_ids=["r1"])["result"]["aborted"] == 1
    assert ending(r1) == "abort"
    again = ask("r1")
    until(lambda: queued(fleet) == 2)
    post(http, "/v1/resume")
    assert (ending(again), ending(r10)) == ("length", "length")


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_goes_away_stops_its_rollouts(http, fleet, stream):
    fleet.steer("slow")
    with send(http, "/v1/completions", **LONG | {"prompt": [PROMPT] * 40, "stream": stream}):
        until(lambda: fleet.total("running") and queued(fleet))
        fleet.client.pause("keep")  # Now nothing but an abort can end them.
    until(lambda: queued(fleet) == fleet.total("running") == fleet.total("waiting") == 0)


def test_a_rollout_that_fails_mid_stream_ends_it_with_an_error_and_cancels_the_rest(http, fleet):
    fleet.client.pause("keep")
    with streaming(http, **LONG | {"prompt": [PROMPT] * 3}) as events:
        [task_id] = fleet.redis.zrange("regatta:open", 0, 0)
        fleet.client.celery.backend.mark_as_revoked(task_id)
        [event] = events
    assert "revoked" in event["error"]["message"]
    until(lambda: queued(fleet) == 0)


def test_control_answers_while_many_requests_wait(http, fleet):
    post(http, "/v1/pause", mode="keep")
    waiting = [send(http, "/v1/completions", prompt=PROMPT) for _ in range(300)]
    until(lambda: http.get("/v1/status").json()["queued"] == 300)
    assert http.get("/health").status_code == 200
    assert post(http, "/v1/pause")["result"]["aborted"] == 300
    assert {ending(connection) for connection in waiting} == {"abort"}
