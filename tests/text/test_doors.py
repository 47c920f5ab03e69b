"""Text through a running fleet: over HTTP, in the client and from a file."""

import json

from tests.api.calls import PROMPT, complete, post
from tests.cli.test_commands import run

START = 1
"""The id of the tiny model's special token `<|start|>`."""


def test_a_row_gives_the_same_sample_at_every_door(fleet, http, tmp_path):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    row = {
        "id": "a",
        "answer": 3,
        "messages": [{"role": "developer", "content": parts}],
        "chat_template_kwargs": {"eos_token": "!"},
        "max_tokens": 3.0,
        "seed": 5,
    }
    with fleet.client.generate_many([row]) as rollouts:
        ((_, result),) = rollouts
    assert result["prompt_token_ids"] == fleet.client.encode("<|start|>system\none\ntwo!\n<|start|>assistant\n")

    body = {name: row[name] for name in ("messages", "chat_template_kwargs", "seed")}
    reply = post(http, "/v1/chat/completions", **body, max_tokens=3, return_token_ids=True)
    assert reply["prompt_token_ids"] == result["prompt_token_ids"]
    assert reply["choices"][0]["token_ids"] == result["samples"][0]["token_ids"]

    table = tmp_path / "set.csv"
    cells = [f'"{value}"' for value in row.values()]
    table.write_text(f"{','.join(row).replace('messages', 'chat')}\n{','.join(cells)}\n")
    code, output, errors = run(fleet, "generate", table, "--column", "chat")
    assert (code, errors) == (0, "")
    line = json.loads(output)
    assert (line["answer"], line["prompt_token_ids"]) == ("3", result["prompt_token_ids"])
    assert line["id"] == "a" != line["rollout_id"]
    assert line["samples"][0]["token_ids"] == result["samples"][0]["token_ids"]


def test_the_output_loses_no_field_of_a_row(fleet, tmp_path):
    (tmp_path / "set.jsonl").write_text(json.dumps({"prompt": "a", "samples": 4, "row_samples": 5}))
    line = json.loads(run(fleet, "generate", tmp_path / "set.jsonl", "--max-tokens", "1")[1])
    assert (len(line["samples"]), line["row_samples"], line["row_row_samples"]) == (1, 5, 4)
    assert line["id"] == line["rollout_id"]


def test_a_special_token_is_a_stop_string_only_when_it_is_shown(http):
    fields = {"prompt": PROMPT, "n": 16, "max_tokens": 80, "temperature": 5, "seed": 0, "ignore_eos": True}
    hidden = complete(http, **fields, stop=["<|start|>"])["choices"]
    shown = complete(http, **fields, stop=["<|start|>"], skip_special_tokens=False)["choices"]
    assert {choice["finish_reason"] for choice in hidden} == {"length"}
    pairs = [(free["token_ids"], cut) for free, cut in zip(hidden, shown, strict=True) if START in free["token_ids"]]
    assert pairs
    for ids, choice in pairs:
        assert (choice["token_ids"], choice["stop_reason"]) == (ids[: ids.index(START) + 1], "<|start|>")
        assert "<|start|>" not in choice["text"]
