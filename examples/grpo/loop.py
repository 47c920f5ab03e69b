"""GRPO for any task. Sampling, training and publishing all run at the same time."""

import random
import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import paddle

from examples.grpo.learner import Learner, advantages
from examples.grpo.policy import Policy
from orchestrator import Batch, Client, EpisodeResult, RolloutResult, pad

PROMPTS_PER_STEP = 8
GROUP_SIZE = 8
TRAINED_LAYERS = 6

Problem = TypeVar("Problem")


class Attempt(NamedTuple):
    result: RolloutResult | EpisodeResult
    """A rollout with one sample, or an episode."""
    reward: float


Group = list[Attempt]


def as_arrays(groups: Sequence[Group]) -> tuple[Batch, np.ndarray]:
    """Return the tokens, and the rewards as [groups, attempts]."""
    rewards = np.array([[attempt.reward for attempt in group] for group in groups])
    return pad(attempt.result for group in groups for attempt in group), rewards


class Grpo(ABC, Generic[Problem]):
    def __init__(self, client: Client, policy: Policy, training: list[Problem], held_out: list[Problem]) -> None:
        self.client, self.policy, self.training, self.held_out = client, policy, training, held_out
        self.learner = Learner(policy)

    @abstractmethod
    def sample(self, problems: list[Problem], n: int, seed: int, in_flight: int, split: str) -> Generator[Group]:
        """Yield `n` attempts at each problem. Each group that is taken starts another, so that `in_flight` run.

        The fleet's archive gets `split` as a tag, and each attempt's reward as `{split}_reward`, plotted apart.
        """

    def run(self, steps: int, evaluate_every: int, learning_rate: float, seed: int) -> Iterator[dict[str, Any]]:
        """Yields a report at the start, after each `evaluate_every` steps and at the end."""
        began = time.monotonic()
        yield {"step": 0, "seconds": 0} | self.evaluate()
        problems = random.Random(seed).choices(self.training, k=steps * PROMPTS_PER_STEP)
        step_of = {self.client.status()["version"]: 0}
        rewards: list[float] = []
        lags: list[int] = []

        def publish(weights: dict[str, Any], step: int) -> None:
            step_of[self.client.publish(weights, f"seed-{seed}-step-{step}")["version"]] = step

        # The fleet samples the next batch while this one is trained on.
        groups = self.sample(problems, GROUP_SIZE, seed << 32, in_flight=PROMPTS_PER_STEP, split="training")
        with closing(groups), ThreadPoolExecutor(1) as background:
            publishing = None
            for step in range(1, steps + 1):
                batch, scores = as_arrays(list(islice(groups, PROMPTS_PER_STEP)))
                self.learn(batch, scores, learning_rate * (1 - (step - 1) / steps))
                if publishing:
                    publishing.result()
                publishing = background.submit(publish, self.policy.state_dict(), step)

                rewards.append(scores.mean())
                lags += [step - 1 - step_of[version] for version in batch.versions[batch.loss_mask]]
                if step % evaluate_every == 0 or step == steps:
                    publishing.result()
                    progress = {"train_reward": round(np.mean(rewards), 3), "mean_lag": round(np.mean(lags), 2)}
                    yield {"step": step, "seconds": round(time.monotonic() - began)} | self.evaluate() | progress
                    rewards, lags = [], []

    def learn(self, batch: Batch, scores: np.ndarray, learning_rate: float) -> None:
        # An episode may have several trajectories, and each of those rows takes the episode's advantage.
        self.learner.step(batch, advantages(scores)[batch.rollout], learning_rate)

    def evaluate(self) -> dict[str, float]:
        """The fleet has the trainer's weights now, so both must give a token the same log-probability."""
        groups = list(self.sample(self.held_out, n=2, seed=2**62, in_flight=4 * PROMPTS_PER_STEP, split="held_out"))
        batch, _ = as_arrays(groups[:PROMPTS_PER_STEP])
        with paddle.no_grad():
            gap = np.abs(self.policy.logprobs(batch).numpy() - batch.logprobs[batch.loss_mask]).max()
        reward = float(np.mean([attempt.reward for group in groups for attempt in group]))
        return {"held_out_reward": round(reward, 3), "logprob_gap": float(f"{gap:.2g}")}
