"""`/openapi.json` describes the requests that the routes take."""

import pytest
from jsonschema import Draft202012Validator
from openapi_spec_validator import validate

from orchestrator.api.app import openapi_document
from tests.api.test_peer_fields import MODELS

DOCUMENT = openapi_document()
OPERATIONS = {(method, path): one for path, methods in DOCUMENT["paths"].items() for method, one in methods.items()}
READ_NO_BODY = {
    "/v1/uploads",
    "/ping",
    "/flush_cache",
    "/reset_prefix_cache",
    "/reset_mm_cache",
    "/reset_encoder_cache",
}
CHAT = [{"role": "user", "content": "a"}]


def schema_of(path, method="post"):
    (content,) = OPERATIONS[method, path]["requestBody"]["content"].values()
    return content["schema"]


def fields_in(schema):
    if "$ref" in schema:
        schema = DOCUMENT["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    return schema.get("properties", {})


def undescribed(schema):
    for name, field in fields_in(schema).items():
        yield from [] if field.get("description") else [name]
        yield from undescribed(field)


def test_the_served_document_is_valid(http):
    served = http.get("/openapi.json").json()
    validate(served)
    assert served == DOCUMENT


def test_every_route_has_a_summary_of_one_sentence():
    summaries = [operation["summary"] for operation in OPERATIONS.values()]
    assert [text for text in summaries if not text.endswith(".") or ". " in text or "\n" in text] == []


def test_every_route_that_reads_a_body_describes_each_field():
    with_body = {key for key, operation in OPERATIONS.items() if "requestBody" in operation}
    assert with_body == {key for key in OPERATIONS if key[0] in ("post", "put") and key[1] not in READ_NO_BODY}
    assert {(path, name) for method, path in with_body for name in undescribed(schema_of(path, method))} == set()


@pytest.mark.parametrize("peer", MODELS)
def test_a_generation_route_lists_every_field_that_it_reads(peer):
    """`rid` is another name for `request_id`."""
    path, nested, kinds = MODELS[peer]
    fields = fields_in(schema_of(path))
    listed = fields_in(fields["sampling_params"]) if nested else fields
    assert set(kinds["read"]) - {"rid"} <= listed.keys()
    assert listed.keys().isdisjoint(kinds["refused"])


@pytest.mark.parametrize(
    ("path", "good", "bad"),
    [
        ("/v1/completions", {"prompt": ["a", [5]], "max_tokens": 1, "stop": "x", "seed": -3, "top_p": 0}, {"n": 0}),
        ("/v1/completions", {"prompt": [5], "max_tokens": 0, "echo": True, "logit_bias": {"5": 1}}, {"logprobs": 129}),
        ("/v1/chat/completions", {"messages": CHAT, "max_completion_tokens": 1, "logprobs": True}, {"messages": "a"}),
        ("/generate", {"text": "a", "sampling_params": {"max_new_tokens": 1}}, {"sampling_params": {"top_p": 2}}),
        ("/inference/v1/generate", {"token_ids": [5], "sampling_params": {"max_tokens": 1}}, {"output_mode": "x"}),
        ("/detokenize", {"tokens": [[5]]}, {"tokens": [-1]}),
        ("/v1/episodes", {"tags": {"a": "b"}}, {"unknown": 1}),
        ("/v1/pause", {"mode": "keep", "timeout": 60}, {"mode": "retract"}),
        ("/pause_generation", {"mode": "retract"}, {"mode": "keep"}),
        ("/sleep", {"level": 0}, {"level": 3}),
    ],
)
def test_a_schema_and_its_route_agree(http, path, good, bad):
    validator = Draft202012Validator(schema_of(path) | {"components": DOCUMENT["components"]})
    for body, is_valid in ((good | bad, False), (good, True)):
        assert (validator.is_valid(body), http.post(path, json=body).status_code) == (
            is_valid,
            200 if is_valid else 400,
        )
