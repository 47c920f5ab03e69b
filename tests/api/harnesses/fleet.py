"""A fleet with Qwen3's template, whose model writes what a test tells it to."""

import json
from urllib.parse import urlsplit

from tests.api.test_episodes import check
from tests.stack import Stack, until

CONTEXT = 2048


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def thought(text):
    return f"<think>\n{text}\n</think>\n\n"


class Scripted(Stack):
    def script(self, *replies):
        """The reply to a chat is chosen by how many replies the chat has already."""
        (self.workers[0].steering / "script").write_text(json.dumps(replies))

    def episode(self):
        """Return an episode, and the path of its `base_url`."""
        episode = self.client.episode()
        return episode, urlsplit(episode["base_url"]).path

    def said_in(self, episode):
        """Return what the model wrote in each turn of an episode, which must be one exact trajectory."""
        (self.trajectory,) = self.client.end_episode(episode)["trajectories"]
        check(self.trajectory, self.weights)
        ids, decode = self.trajectory["token_ids"], self.client.text().decode
        return [decode(ids[turn["start"] : turn["end"]]) for turn in self.trajectory["turns"]]

    def update(self):
        served = self.weights[self.client.status()["version"]]
        other = next(model for model in self.models if model != served)
        self.weights[self.client.update_weights(other)["version"]] = other

    def kill_and_update_in_next_turn(self):
        """The steps must be slow. This returns once the turn goes on, in a new engine and on new weights."""
        before = self.client.status()["generated_tokens"]
        until(lambda: self.client.status()["generated_tokens"] > before)
        self.kill_engine_and_hold_the_next()
        self.update()
        for switch in ("slow", "hold_step", "hold_load"):
            self.steer(switch, on=False)
