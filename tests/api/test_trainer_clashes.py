"""Two stock trainers at one address choose the same names for their adapters."""

import shutil
import uuid

import pytest

from tests.api.calls import LONG, post, queued, receive, send
from tests.api.test_adapter_routes import LOAD, SHORT, UNLOAD, adapters, assert_serves  # noqa: F401
from tests.api.test_addresses import a, b  # noqa: F401
from tests.stack import until

TRLS_PAUSE = "/pause?mode=keep&clear_cache=false"


@pytest.fixture
def step(adapters, tmp_path):  # noqa: F811
    """Publish an adapter as TRL does. Its synchronous trainer unloads the name, and its asynchronous one pauses."""
    series = f"{uuid.uuid4().hex}-v"

    def publish(http, trainer, number, status=200, *, pauses=False):
        name = f"{series}{number}"
        folder = shutil.copytree(adapters[0], tmp_path / trainer / name, dirs_exist_ok=True)
        http.post(TRLS_PAUSE if pauses else UNLOAD, json={"lora_name": name})
        answer = post(http, LOAD, status, lora_name=name, lora_path=str(folder), load_inplace=False)
        if status == 200:
            http.post("/resume" if pauses else UNLOAD, json={"lora_name": f"{series}{number - 1}"})
        return answer

    return publish


def test_the_bare_address_refuses_to_replace_an_adapter_that_is_being_sampled_from(http, fleet, models, adapters, a):  # noqa: F811
    first, second = ({"lora_name": "v1", "lora_path": str(adapter)} for adapter in adapters)
    post(http, LOAD, **first)
    post(http, "/pause?mode=keep")
    with send(http, "/v1/completions", model="v1", **LONG):
        until(lambda: queued(fleet) == 1)
        assert "/policies/" in post(http, LOAD, 409, **second)["message"]
        assert http.get("/weight_info?policy=v1").json()["weight_version"] == "1"
        post(a, LOAD, **second)
        post(http, LOAD, **first)  # A restarted trainer names the same folder.
        post(http, LOAD, **second, load_inplace=True)
    until(lambda: queued(fleet) == 0)  # A trainer's requests end with it, so its successor is not refused.
    post(http, LOAD, **first)
    post(http, "/resume")
    assert_serves(http, models[0], adapters[0], model="v1")


def test_an_adapter_does_not_replace_the_weights_that_an_address_is_sampling_from(http, fleet, adapters, a):  # noqa: F811
    post(a, "/pause?mode=keep")
    with a.send():
        until(lambda: queued(fleet) == 1)
        post(http, LOAD, 409, lora_name=a.name, lora_path=str(adapters[0]))


def test_a_refused_trainer_leaves_no_pause_behind(http, fleet, adapters, a):  # noqa: F811
    post(http, LOAD, lora_name="v1", lora_path=str(adapters[0]))
    post(http, TRLS_PAUSE)
    held = send(http, "/v1/completions", model="v1", **LONG | SHORT)
    until(lambda: queued(fleet) == 1)
    post(http, LOAD, 409, lora_name="v1", lora_path=str(adapters[1]))
    assert receive(held)[1]["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize("pauses", [False, True])
def test_a_trainer_whose_idle_adapter_was_replaced_is_stopped_at_its_next_load(http, a, step, pauses):  # noqa: F811
    for address in (http, a):
        step(address, "first", 1, pauses=pauses)
        step(address, "second", 1, pauses=pauses)
        assert "/second/" in step(address, "first", 2, 409, pauses=pauses)["message"]
        assert not address.get("/is_paused").json()["is_paused"]
        step(address, "second", 2, pauses=pauses)


def test_a_newcomer_is_stopped_and_a_restart_or_another_address_is_not(http, a, step):  # noqa: F811
    for trainer, number in (("old", 7), ("new", 1), ("old", 8)):
        step(http, trainer, number)
    step(http, "new", 2, 409)
    for address, trainer, number in [(http, "new", 1), (a, "other", 1), (http, "new", 2), (http, "old", 1)]:
        step(address, trainer, number)
    step(a, "other", 2)
    step(http, "old", 2)
