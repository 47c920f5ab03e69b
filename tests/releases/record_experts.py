"""Saves what a mixture's fleet stores in the middle of a run that asks for routed experts.

When their format changes, run `python -m tests.releases.record_experts tests/releases/experts-N`, for Redis format N.
"""

import sys
from pathlib import Path

from tests.checks import await_progress, start
from tests.releases import record

MIXTURE = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ASKED = {"return_routed_experts": True, "routed_experts_start": 2}


def take_turns(http, path):
    """The second turn lengthens the first. The third edits the history, and so borrows rows."""
    messages = [{"role": "user", "content": "One, and then"}]
    messages += [record.take_turn(http, path, messages, 5)["message"], {"role": "user", "content": "Two"}]
    record.take_turn(http, path, messages, 5)
    edited = [{"role": "user", "content": "One, and then some"}]
    return [*edited, record.take_turn(http, path, edited, 5)["message"], {"role": "user", "content": "Three"}]


def run(stack, versions):
    """Leaves a paused fleet with a begun rollout and an open episode."""
    client, http = stack.start(coordinator=record.LIMITS, kernels="portable").client, stack.start_api()
    episode = http.post("/v1/episodes", json={"sampling": ASKED | {"top_k": 3}}).json()
    path = episode["base_url"].removeprefix(str(http.base_url).rstrip("/"))
    messages = take_turns(http, path)
    stack.steer("slow")
    begun = start(client, record.TOKENS, n=2, **ASKED)
    await_progress(client, begun)
    client.update_weights(versions["step-1"], "step-1")
    client.pause("keep")
    http.process.destroy()
    for process in (*stack.workers, stack.coordinator):
        process.stop()
    return {"begun": begun.id, "episode": client.read_episode(episode), "episode_path": path, "messages": messages}


if __name__ == "__main__":
    record.main(Path(sys.argv[1]), run, **MIXTURE)
