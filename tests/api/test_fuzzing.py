"""Random values in every field of every request. Set FUZZ_REQUESTS for a longer run."""

import json
import os
import random

from tests.api.test_peer_fields import BODIES, MODELS

OTHER_BODIES = {
    "/tokenize": {"prompt": "a", "add_special_tokens": True, "return_token_strs": True, "model": None, "tools": None},
    "/detokenize": {"tokens": [5], "skip_special_tokens": None, "model": None},
    "/collective_rpc": {"method": "reload_weights", "args": [], "kwargs": {"weights_path": ""}, "timeout": None},
    "/update_weight_version": {"new_version": "", "abort_all_requests": False},
    "/update_weights_from_disk": {"model_path": "", "weight_version": None, "load_format": None},
    "/abort_request": {"rid": "", "abort_all": False},
    "/abort_requests": {"request_ids": ["a"], "abort_all": None},
    "/v1/load_lora_adapter": {"lora_name": "a", "lora_path": "", "weight_version": None, "base": None},
    "/v1/unload_lora_adapter": {"lora_name": "a"},
    "/pull_weights": {"local_checkpoint_dir": "a", "source_dir": "a", "target_version": 1},
    "/sleep": {"level": 9, "mode": "later"},
    "/wake_up": {"tags": ["none"]},
}
OWN_FIELDS = ["max_version_lag", "logprobs_mode", "fallback_logprobs_mode", "repetition_includes_prompt"]
OWN_FIELDS += ["policy", "weight_version", "run", "return_sampling_mask"]
KEYS = ["role", "content", "type", "text", "tool_calls", "function", "include_usage", "seed", "top_p", "weights_path"]
SCALARS = [
    *(None, True, False, 0, 1, -1, 2, 3, 20, 129, 2**31, 2**63 - 1, 2**63, -(2**63), 10**400),
    *(0.0, -0.0, 0.5, 3.0, 5e-324, 1e308, float("inf"), float("nan")),
    *(
        "",
        " ",
        "0",
        "-1",
        "1e9",
        "nan",
        "true",
        "user",
        "text",
        "none",
        "raw_logprobs",
        "\0",
        "\u2028",
        "🙂",
        "a" * 2000,
    ),
]


def value(chance, depth=0):
    kind = chance.random() + depth * 0.1
    if kind < 0.15:
        return [value(chance, depth + 1) for _ in range(chance.randrange(4))]
    if kind < 0.3:
        return {chance.choice(KEYS): value(chance, depth + 1) for _ in range(chance.randrange(4))}
    return chance.choice(SCALARS)


def request(chance):
    if chance.random() < 0.2:
        route, body = chance.choice(list(OTHER_BODIES.items()))
        return route, body | {chance.choice(list(body)): value(chance)}
    route, nested, fields = chance.choice(list(MODELS.values()))
    names = [*chance.sample(fields["read"] + OWN_FIELDS, chance.randint(1, 2))]
    names += chance.sample(fields["refused"], chance.random() < 0.1)
    changes, body = {name: value(chance) for name in names}, BODIES[route]
    return route, body | ({"sampling_params": body["sampling_params"] | changes} if nested else changes)


def test_no_request_gives_a_server_error(http, fleet):
    chance, statuses = random.Random(int(os.environ.get("FUZZ_SEED", 0))), set()
    earlier = [(process, len(process.log())) for process in (http.process, fleet.coordinator, fleet.workers[0])]
    for _ in range(int(os.environ.get("FUZZ_REQUESTS", 200))):
        route, body = request(chance)
        response = http.post(route, content=json.dumps(body))
        assert response.status_code < 500, (route, body, response.text)
        assert not response.is_success or '"server_error"' not in response.text, (route, body)
        statuses.add(response.status_code)
    assert {200, 400} <= statuses
    assert "Traceback" not in "".join(process.log()[start:] for process, start in earlier)
