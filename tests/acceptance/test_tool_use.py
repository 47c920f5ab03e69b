"""The example that trains an agent. `make demo-tools` shows that the real model learns."""

import json
from itertools import count

import numpy as np
from openai.resources.chat import Completions

from examples.tool_use import stock
from tests.stack import until


def test_held_out_items_are_never_trained_on_and_no_question_tells_a_count():
    training, held_out = stock.split()
    assert held_out and set(held_out[0].stock).isdisjoint(item for problem in training for item in problem.stock)
    assert not any(letter.isdigit() for problem in training + held_out for letter in problem.question)


def test_only_the_count_of_the_item_that_was_asked_for_is_rewarded():
    problem = stock.Problem("I need hats, not cups.", "hats", {"hats": 123, "cups": 456})
    answers = ["We have 123 hats.", "We have 456 hats.", "We have 123 cups.", "123 or 456 hats", "1234 hats", None]
    assert [stock.reward(problem, answer) for answer in answers] == [1, 0, 0, 0, 0, 0]


def test_a_step_favours_the_episodes_that_called_the_tool_well(stack, monkeypatch):
    from examples.grpo.loop import as_arrays
    from examples.grpo.policy import Policy
    from examples.tool_use.train import TEMPLATE, Trainer

    def create(self, messages, create=Completions.create, **asked):
        """A random model would never call, so a constraint makes it write a right, a wrong or a broken call."""
        calls = [json.dumps({"name": "count", "parameters": {"item": item}}) for item in problem.stock]
        answer = f"We have {messages[-1]['content']} hats."
        allowed = [answer] if messages[-1]["role"] == "tool" else [[*calls, calls[0][:-1]][next(attempts) % 3]]
        extra = {"structured_outputs": {"choice": allowed}, "logprobs_mode": "raw_logprobs"}
        return create(self, messages=messages, extra_body=extra, **asked | {"max_tokens": 60})

    attempts = count()
    monkeypatch.setattr(Completions, "create", create)
    stack.start(coordinator={"chat_template": TEMPLATE}).start_api()
    trainer = Trainer(stack.client, Policy(stack.model, trained_layers=2))
    problem = stock.Problem("Hats?", "hats", {"hats": 123, "cups": 456})
    groups = list(trainer.sample([problem] * 2, n=4, seed=0, in_flight=1, split="training"))

    seeds = {result["trajectories"][0]["turns"][0]["sampling"]["seed"] for group in groups for result, _ in group}
    assert len(seeds) == 8

    outcomes = set()
    for result, reward in (attempt for group in groups for attempt in group):
        (trajectory,) = result["trajectories"]
        outcomes.add((len(trajectory["turns"]), "tool\n123" in stack.client.decode(trajectory["token_ids"]), reward))
    assert outcomes == {(2, True, 1), (2, False, 0), (1, False, 0)}

    episode, reward = groups[0][0]
    until(
        lambda: all(
            turn["scores"] == {"training_reward": [reward]}
            for turn in stack.client.list_rollouts(episode=episode["id"])
        )
    )
    turns = list(stack.client.list_rollouts(episode=episode["id"], tags={"split": "training"}))
    assert len(turns) == len(episode["trajectories"][0]["turns"])

    batch, rewards = as_arrays(groups)
    before = trainer.policy.logprobs(batch).numpy()
    assert np.abs(before - batch.logprobs[batch.loss_mask]).max() < 1e-3
    trainer.learn(batch, rewards, learning_rate=1e-3)
    gain = trainer.policy.logprobs(batch).numpy() - before
    rewarded = rewards.reshape(-1)[np.nonzero(batch.loss_mask)[0]] == 1
    assert gain[rewarded].mean() > gain[~rewarded].mean()
