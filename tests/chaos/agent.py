"""An agent that plays episodes through all three APIs, asks again after a fault, and notes what it was given."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import cycle
from typing import NamedTuple

import httpx

from tests.chaos.constraints import draw_constraint
from tests.chaos.orders import PATIENCE
from tests.chaos.side_trainer import SIDE


@dataclass
class Given:
    """A whole reply."""

    task_id: str
    prompt: list
    token_ids: list
    logprobs: list
    finish_reason: str
    stop_reason: object
    text: str
    parent: "Given | None" = None
    """The last reply in the history that it answers, unless the agent rewrote that history."""


@dataclass
class Played:
    policy: str | None
    max_version_lag: int | None
    allowed: list | None
    """The mask of every turn, as `draw_constraint` gives it."""
    given: list = field(default_factory=list)
    readings: list = field(default_factory=list)
    """The episode as it was read after the last reply, and as its end gave it."""


def _read_chat(documents):
    choices = [document["choices"][0] for document in documents]
    return choices, [(choice.get("delta") or choice.get("message") or {}).get("content") or "" for choice in choices]


def _read_response(documents):
    if "output" in (last := documents[-1]):
        return [last["choice"]], [part["text"] for item in last["output"] for part in item["content"]]
    texts = [event["delta"] for event in documents if event["type"] == "response.output_text.delta"]
    return [last["response"]["choice"]], texts


def _read_message(documents):
    if "content" in (last := documents[-1]):
        return [last["choice"]], [block["text"] for block in last["content"]]
    assert last["type"] == "message_stop"
    texts = [event["delta"]["text"] for event in documents if event["type"] == "content_block_delta"]
    return [documents[-2]["choice"]], texts


class Api(NamedTuple):
    path: str
    history: str
    limit: str
    stop: str
    read: Callable
    """Gives the choices and the texts of a whole reply, or of a stream's events."""


APIS = [
    Api("/chat/completions", "messages", "max_tokens", "stop", _read_chat),
    Api("/responses", "input", "max_output_tokens", "stop", _read_response),
    Api("/messages", "messages", "max_tokens", "stop_sequences", _read_message),
]


class _AskAgain(Exception):
    pass


class Agent:
    def __init__(self, http, notes, stopping):
        self._http, self._notes, self._stopping = http, notes, stopping
        self._apis = cycle(APIS)

    def play(self, chance):
        while not self._stopping.is_set():
            constraint, allowed = draw_constraint(chance)
            played = Played(chance.choice([None, None, SIDE]), chance.choice([None, None, None, 1]), allowed)
            settings = {"policy": played.policy, "max_version_lag": played.max_version_lag}
            settings["priority"] = chance.choice([None, -1, 1])
            episode = self._insist(self._call, "POST", "/v1/episodes", settings)
            self._notes.episodes[episode["id"]] = played
            self._talk(episode, played, constraint, chance)
            for method in ("GET", "DELETE"):
                played.readings.append(self._insist(self._call, method, f"/v1/episodes/{episode['id']}"))

    def _talk(self, episode, played, constraint, chance):
        history, parent = [], None
        for number in range(chance.randint(2, 5)):
            messages = [*history, {"role": "user", "content": f"{episode['id'][:8]} {number}"}]
            api = next(self._apis)
            body = {api.history: messages, "logprobs": True, "return_token_ids": True, **constraint}
            body |= {api.limit: chance.randint(1, 16), "stream": chance.random() < 0.5}
            body |= {api.stop: chance.choice([None, None, ["a", "e", "7"]])}
            given = self._insist(self._turn, api, episode["base_url"], body)
            self._notes.counts[f"turns through {api.path}"] += 1
            given.parent = parent
            played.given.append(given)
            if self._stopping.is_set() or given.stop_reason == "stale":
                return
            if chance.random() < 0.1:  # It drops the reply, and its next message begins a branch.
                continue
            history, parent = [*messages, {"role": "assistant", "content": given.text}], given
            if chance.random() < 0.1:
                history, parent = [{"role": "user", "content": f"{episode['id'][:8]} in short"}], None

    def _insist(self, attempt, *arguments):
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            try:
                return attempt(*arguments)
            except (_AskAgain, httpx.TransportError):
                self._notes.counts["turns asked again"] += attempt == self._turn
                time.sleep(0.2)
        raise AssertionError(f"{arguments} got no answer")

    def _call(self, method, path, body=None):
        return _unless_error(self._http.request(method, path, json=body).json())

    def _turn(self, api, base_url, body):
        reply = self._http.post(base_url + api.path, json=body)
        if reply.headers["content-type"].startswith("text/event-stream"):
            lines = [frame.partition("data: ")[2] for frame in reply.text.removesuffix("\n\n").split("\n\n")]
            assert api.read is not _read_chat or lines.pop() == "[DONE]"
        else:
            lines = [reply.text]
        parts, texts = api.read([_unless_error(json.loads(line)) for line in lines])
        return Given(
            parts[0]["task_id"],
            parts[0]["prompt_token_ids"],
            [token for part in parts for token in part["token_ids"]],
            [token["logprob"] for part in parts for token in part["logprobs"]["content"]],
            parts[-1]["finish_reason"],
            parts[-1]["stop_reason"],
            "".join(texts),
        )


def _unless_error(document):
    """A 500 is a rollout that was given up. The checker counts those from their records."""
    if error := document.get("error"):
        is_unavailable = error.get("code") == 503 or error["type"] == "overloaded_error"
        assert is_unavailable or (
            error["type"] in ("server_error", "api_error") and "have the cause" in error["message"]
        ), error
        raise _AskAgain
    return document
