"""How far each server's log-probabilities are from those computed in float32."""

from pathlib import Path

import numpy as np

from benchmarks.servers import Server
from benchmarks.workloads import Figures
from orchestrator.protocol.rollouts import Rollout
from orchestrator.settings import EngineSettings
from tests.tiny import read_tensors

_PROMPTS = (
    "The history of the lighthouse begins with",
    "def longest_common_prefix(words):",
    "Question: A train covers 180 km in 2.5 hours. What is its speed?\nAnswer:",
    "Dear neighbours,\n\nThe garden committee has decided",
)
_SAMPLING = {"n": 4, "max_tokens": 128, "temperature": 1.0, "ignore_eos": True, "seed": 0}


def errors(model: Path, **servers: Server) -> Figures:
    """Each server draws its own samples, and the float32 engine scores them as prompts."""
    from workers.engine import Engine  # Only this measurement needs Paddle in the benchmark's own process.

    engine = Engine(EngineSettings(compute="float32", max_model_len=2048, num_kv_blocks=128), model)
    engine.assign("", engine.load(read_tensors(model, engine.architecture)), None, "0", 0, keep_kv=False)

    def scores(token_ids: list[int]) -> np.ndarray:
        engine.add(
            "scored", Rollout.parse({"prompt_token_ids": token_ids, "max_tokens": 1, "prompt_logprobs": 0, "seed": 0})
        )
        while not (found := engine.step_columns().prompt_scores):
            pass
        return found["scored"].logprobs

    figures = {}
    for name, server in servers.items():
        served, gaps = server.http.get("/v1/models").json()["data"][0]["id"], []
        for prompt in _PROMPTS:
            body = {"model": served, "prompt": prompt, "logprobs": 0, "return_token_ids": True, **_SAMPLING}
            choices = server.http.post("/v1/completions", json=body).raise_for_status().json()["choices"]
            for choice in choices:
                exact = scores(choices[0]["prompt_token_ids"] + choice["token_ids"])[-len(choice["token_ids"]) :]
                gaps += np.abs(exact - choice["logprobs"]["token_logprobs"]).tolist()
        figures[name] = {"tokens": len(gaps), "mean": round(float(np.mean(gaps)), 5), "largest": round(max(gaps), 5)}
    return figures
