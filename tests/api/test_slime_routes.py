import httpx

from tests.api.calls import PROMPT, expected, first_choice, post, version
from tests.deltas import save_model, save_slime_delta, stepped
from tests.tiny import tiny_tensors


def test_a_pulled_delta_is_loaded_by_the_update_that_names_its_version(http, keyed, fleet, tmp_path):
    number, old = 10**6 + fleet.client.status()["epoch"], tiny_tensors(0)
    new, local = stepped(old, 0), str(tmp_path / "local")
    save_slime_delta(old, new, tmp_path, number, base=version(fleet))
    pull = {"local_checkpoint_dir": local, "source_dir": str(tmp_path), "target_version": number}
    assert "--weights-dir" in post(keyed, "/pull_weights", 400, **pull)["message"]
    post(http, "/pull_weights", **pull | {"target_version": 0})
    post(http, "/pull_weights", **pull)
    assert version(fleet) != str(number)
    post(http, "/update_weights_from_disk", 400, model_path=local, weight_version="another")
    post(http, "/update_weights_from_disk", model_path=local, weight_version=str(number))
    choice = first_choice(http, logprobs=0, max_tokens=3)
    folder = save_model(new, tmp_path / "new")
    assert choice["logprobs"]["token_logprobs"] == expected(folder, PROMPT, choice["token_ids"])
    assert version(fleet) == str(number)


def test_the_fleet_is_a_router_whose_one_engine_is_itself(http):
    [worker] = http.get("/workers").json()["workers"]
    assert httpx.URL(worker["url"]) == http.base_url
    post(http, "/workers", url=worker["url"], worker_type="regular")
    post(http, "/workers", 400, url=worker["url"], worker_type="prefill")
    info = http.get("/get_server_info").json()
    assert (info["tp_size"], info["pp_size"], info["enable_memory_saver"]) == (1, 1, False)
