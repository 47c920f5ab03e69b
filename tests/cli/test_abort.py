import json

from tests.checks import PROMPT
from tests.cli.invoking import invoke


def test_abort_takes_ids_tags_a_policy_or_all(fleet, models):
    client = fleet.client
    client.publish(models[1], policy="aborted")
    client.pause("keep")
    choices = [{}, {"tags": {"step": "a:1"}}, {"policy": "aborted"}, {"tags": {"step": "2"}}]
    handles = [client.rollout(PROMPT, max_tokens=2, **choice) for choice in choices]
    assert "--all" in invoke(fleet, "abort", code=2)

    flags = [[handles[0].id, "unknown"], ["--tag", "step:a:1"], ["--policy", "aborted"], ["--all"]]
    for handle, chosen in zip(handles, flags, strict=True):
        assert json.loads(invoke(fleet, "abort", *chosen)) == {"aborted": 1, "req_ids": [handle.id]}
        assert handle.result()["samples"][0]["finish_reason"] == "abort"
    client.drop_policy("aborted")
