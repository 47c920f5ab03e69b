"""One step of GRPO, which the tutorial and the demos share."""

import logging

import numpy as np
import paddle

from examples.grpo.policy import Policy
from orchestrator import Batch

logging.root.setLevel(logging.WARNING)  # Importing Paddle lowered it.

MAX_IMPORTANCE = 2.0


def advantages(rewards: np.ndarray) -> np.ndarray:
    """Return each attempt's lead over its group, in one flat array. `rewards` is [groups, attempts]."""
    lead: np.ndarray = rewards - rewards.mean(axis=1, keepdims=True)
    return np.ravel(lead / (rewards.std(axis=1, keepdims=True) + 1e-4))


class Learner:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        clipping = paddle.nn.ClipGradByGlobalNorm(1.0)
        self.optimizer = paddle.optimizer.Adam(parameters=list(policy.trained.values()), grad_clip=clipping)

    def step(self, batch: Batch, row_advantages: np.ndarray, learning_rate: float) -> None:
        per_token = (row_advantages[:, None] * batch.loss_mask)[batch.loss_mask].astype(np.float32)
        logprobs = self.policy.logprobs(batch)
        # Older weights may have drawn these tokens. Truncated importance sampling corrects for that.
        drawn_with = paddle.to_tensor(batch.logprobs[batch.loss_mask])
        importance = paddle.exp(logprobs.detach() - drawn_with).clip(max=MAX_IMPORTANCE)
        loss = -(importance * paddle.to_tensor(per_token) * logprobs).mean()
        loss.backward()
        self.optimizer.set_lr(learning_rate)
        self.optimizer.step()
        self.optimizer.clear_grad()
