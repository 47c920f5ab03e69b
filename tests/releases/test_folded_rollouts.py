"""Redis format 4 continued a sample by a task whose prompt ended with the sample's tokens so far."""

import base64
import json

import pytest

from orchestrator.ledger.envelope import Envelope
from orchestrator.protocol.earlier_formats import stored_rollout
from tests.checks import PROMPT
from tests.releases.record import REGEX

DRAWN = 3


@pytest.mark.parametrize(
    "fields",
    [
        {"frequency_penalty": 2.0, "presence_penalty": 1.0, "ignore_eos": True},
        {"repetition_penalty": 5.0, "repetition_includes_prompt": False, "min_tokens": 6},
        {"regex": REGEX},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_queued_one_goes_on_as_its_sample_would_have_and_passes_an_audit(fleet, monkeypatch, fields):
    client, blobs, fields = fleet.client, Envelope.blobs, fields | {"max_tokens": 8, "seed": 1}
    (whole,) = client.generate(PROMPT, **fields)["samples"]

    def as_format_4(envelope):
        text, record, prompt = blobs(envelope)
        message = json.loads(text)
        body = json.loads(base64.b64decode(message["body"]))
        body[1]["continues"] = {"first_sample": 0, "drawn": DRAWN}
        return json.dumps(message | {"body": base64.b64encode(json.dumps(body).encode()).decode()}), record, prompt

    with monkeypatch.context() as patch:
        patch.setattr(Envelope, "blobs", as_format_4)
        result = client.generate(PROMPT + whole["token_ids"][:DRAWN], **fields)
    (rest,) = result["samples"]
    assert (rest["token_ids"], rest["logprobs"]) == (whole["token_ids"][DRAWN:], whole["logprobs"][DRAWN:])
    assert client.record_scores(result, {"reward": 1})["recorded"]
    audit = client.audit(last=1)
    assert audit["passed"] and audit["checked"]["tokens"] == len(rest["token_ids"]) > 0


def test_the_samples_of_one_rollout_get_different_random_numbers():
    tasks = [{"prompt_token_ids": [1, 2], "seed": 5, "continues": {"first_sample": one, "drawn": 1}} for one in (0, 1)]
    assert len({stored_rollout(task).seed for task in tasks}) == 2
