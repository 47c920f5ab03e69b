"""Saves a real fleet's archive, and what the API said of it, for later releases to open.

When the archive's format changes, run `python -m tests.releases.record_archive tests/releases/archive-N`.
"""

import json
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from sqlite3 import connect

from orchestrator.archive.database import archive_path
from tests.checks import PROMPT
from tests.releases.record import write_versions
from tests.releases.record_experts import MIXTURE
from tests.stack import Stack

QUERIES = [
    {},
    {"tag": ["step:1"], "sort": "reward"},
    {"sort": "-reward"},
    {"policy": "default", "version": "step-1", "run": 0},
    {"policy": "side"},
    {"finish_reason": "stop"},
    {"episode": "e" * 32},
    {"request_id": "reply"},
]


def main(target):
    with tempfile.TemporaryDirectory() as scratch:
        versions = write_versions(Path(scratch), **MIXTURE)
        with Stack(Path(scratch), versions["0"]) as stack:
            client = stack.start(
                coordinator={"served_model_name": "tiny", "archive_bytes": 2**20}, kernels="portable"
            ).client
            http = stack.start_api()
            for step, rewards in enumerate([[1, 0], [1, 1], [0, 0.5]]):
                result = client.generate(PROMPT, n=2, max_tokens=3, top_k=5, tags={"step": str(min(step, 1))})
                client.record_scores(result, {"reward": rewards})
                if step == 0:
                    client.update_weights(versions["step-1"], "step-1")
            client.update_weights(versions["0"], policy="side")
            client.generate(PROMPT, policy="side", allowed_token_ids=[7], stop_token_ids=[7], episode="e" * 32)
            http.post("/v1/completions", json={"prompt": PROMPT, "max_tokens": 1, "request_id": "reply"})
            sampling = {"top_k": 3, "return_routed_experts": True}
            group = http.post("/v1/episodes", json={"n": 2, "policy": "side", "sampling": sampling}).json()
            for episode in group["episodes"]:
                for start in range(2):
                    chat = {"messages": [{"role": "user", "content": "Hello! " * 40 + str(start)}], "max_tokens": 2}
                    chat |= {"max_tokens": 90, "ignore_eos": True} if start else {}  # Only a long sample is shared.
                    http.post(f"{episode['base_url']}/chat/completions", json=chat).raise_for_status()
                client.end_episode(episode)
            client.record_scores(group, {"success": [1, 0]})
            episodes = http.get("/v1/episodes", params={"sort": "success"}).json()["episodes"]
            seen = [{"query": query, "page": http.get("/v1/rollouts", params=query).json()} for query in QUERIES]
            stack.coordinator.stop()
        archive_path(target).parent.mkdir(parents=True, exist_ok=True)
        with closing(connect(archive_path(stack.data_dir))) as source:
            source.execute("VACUUM INTO ?", (str(archive_path(target)),))
    (target / "seen.json").write_text("[\n" + ",\n".join(map(json.dumps, seen)) + "\n]\n")
    (target / "episodes.json").write_text(json.dumps(episodes) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
