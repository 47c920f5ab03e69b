"""Saves what a fleet stores in the middle of a run, for later releases to open.

When a format changes, run `python -m tests.releases.record tests/releases/NAME` and keep the older folders as they are.
"""

import base64
import json
import re
import shutil
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from celery import Celery

from orchestrator.protocol.operations import GENERATE, ROLLOUTS
from tests.checks import PROMPT, await_progress, start
from tests.stack import Stack, until
from tests.tiny import write_tiny_adapter, write_tiny_model

SHAPE = {"dtype": "bfloat16", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SEEDS = {"0": 0, "step-1": 1}
LORA = ("1", ("1", 1))
TOKENS = 100
REGEX = "([0-4][5-9]){50}"
_DECADES = 50 * 365 * 86400
LIMITS = {"rollout_timeout": _DECADES, "episode_ttl": _DECADES}
"""Deadlines are stored as dates, and none may pass while the fixture is in use."""
_READERS = {
    "string": lambda redis, key: redis.get(key),
    "hash": lambda redis, key: {
        name.decode(): _text(value) for name, value in redis.execute_command("HGETALL", key, NEVER_DECODE=True).items()
    },
    "list": lambda redis, key: list(map(_text, redis.execute_command("LRANGE", key, 0, -1, NEVER_DECODE=True))),
    "set": lambda redis, key: sorted(redis.smembers(key)),
    "zset": lambda redis, key: dict(redis.zrange(key, 0, -1, withscores=True)),
}


def _text(value):
    """Packed prompts and log entries have a small number in their first bytes, and are saved in base64."""
    return {"base64": base64.b64encode(value).decode()} if min(value[:4], default=9) < 9 else value.decode()


def write_versions(folder, **options):
    return {label: write_tiny_model(folder / label, seed, **SHAPE, **options) for label, seed in SEEDS.items()}


def write_adapters(folder, base):
    """By label and run, as `largest_gap` takes them."""
    return {name: (base, write_tiny_adapter(folder / f"adapter-{seed}", base, seed)) for seed, name in enumerate(LORA)}


def park_a_policy(stack, adapters):
    """Leaves a paused policy in its second run, with a begun rollout, and a queued one for a pin of its first run."""
    client = stack.client
    client.update_weights(adapters["1"][1], "1", policy="lora")
    client.pin("1", policy="lora")
    client.take_over("lora")
    client.update_weights(adapters["1", 1][1], "1", policy="lora")
    parked = start(client, TOKENS, policy="lora", top_k=3, return_sampling_mask=True, logprobs_mode="raw_logprobs")
    await_progress(client, parked)
    client.pause("keep", policy="lora")
    return {"parked": parked.id, "pinned": start(client, TOKENS, policy="lora", weight_version="1", run=0).id}


def take_turn(http, path, messages, max_tokens):
    body = {"messages": messages, "max_tokens": max_tokens, "ignore_eos": True, "return_token_ids": True}
    return http.post(f"{path}/chat/completions", json=body).json()["choices"][0]


def begin_episode(stack, http):
    """Leaves an episode with one answered turn, and a second that is running."""
    sampling = {"top_k": 3, "return_sampling_mask": True, "logprobs_mode": "raw_logprobs"}
    episode = http.post("/v1/episodes", json={"tags": {"task": "7"}, "sampling": sampling, "n": 2}).json()["episodes"][
        1
    ]
    episode_id, path = episode["id"], episode["base_url"].removeprefix(str(http.base_url).rstrip("/"))
    messages = [{"role": "user", "content": "One, which is long enough for the second turn to copy it from the first."}]
    messages += [take_turn(http, path, messages, 12)["message"], {"role": "user", "content": "Two"}]
    ThreadPoolExecutor(1).submit(take_turn, http, path, messages, TOKENS)
    until(lambda: stack.client.read_episode(episode_id)["running_turns"])
    return {"episode": stack.client.read_episode(episode_id), "episode_path": path, "messages": messages}


def run(stack, versions):
    """Leaves a paused fleet with rollouts at every stage, and an episode. Returns what a trainer saw."""
    client, http = stack.start(coordinator=LIMITS).client, stack.start_api()
    finished = start(client, 4, n=2)
    finished.result()
    stack.steer("slow")
    of_policy = park_a_policy(stack, write_adapters(stack.folder, versions["0"]))
    of_episode = begin_episode(stack, http)
    constrained = start(client, TOKENS, structured_outputs={"regex": REGEX})
    begun = start(client, TOKENS, n=2)
    unarchived = start(client, TOKENS, tags={"task": "8"})
    cancelled = start(client, TOKENS)
    await_progress(client, begun, constrained, unarchived, cancelled)
    cancelled.cancel()
    client.update_weights(versions["step-1"], "step-1")
    await_progress(client, begun)
    client.pause("keep")
    queued = start(client, TOKENS)
    continued = client.rollout(continues=cancelled.result())
    http.process.destroy()
    for process in (*stack.workers, stack.coordinator):
        process.stop()
    unarchived.cancel()  # With no coordinator, it stays in the backlog.
    with Celery(broker=client.celery_url, set_as_current=False) as app:  # Nobody is left to accept this task.
        stock = app.send_task(GENERATE, kwargs={"prompt_token_ids": PROMPT, "max_tokens": 4}, queue=ROLLOUTS)
    return {
        "continued": continued.task_id,
        "stock": stock.id,
        **of_policy,
        **of_episode,
        "constrained": constrained.id,
        "unarchived": {"id": unarchived.id, "result": unarchived.result()},
        "policies": client.status()["policies"][1:],
        "finished": finished.id,
        "result": finished.result(),
        "begun": begun.id,
        "queued": queued.id,
        "versions": client.versions(),
        "operations": client.operations(),
    }


def main(target, run=run, **options):
    with tempfile.TemporaryDirectory() as scratch:
        versions = write_versions(Path(scratch), **options)
        with Stack(Path(scratch), versions["0"]) as stack:
            seen = run(stack, versions)
            kinds = {key: stack.redis.type(key) for key in sorted(stack.redis.keys())}
            keys = {key: [kind, _READERS[kind](stack.redis, key)] for key, kind in kinds.items()}
        shutil.copytree(stack.data_dir / "store", target / "store")
    for name, content in (("seen.json", seen), ("redis.json", keys)):
        (target / name).write_text(json.dumps(content, indent=1) + "\n")
    host = re.compile(rf"\b{re.escape(socket.gethostname())}\b")
    for path in target.rglob("*"):
        if path.is_file() and path.suffix != ".safetensors":
            path.write_text(host.sub("host", path.read_text().replace(scratch, "/models")))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
