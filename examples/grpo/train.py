"""Teach a model to answer sums with GRPO. Sampling, training and publishing all run at the same time."""

import json
from collections.abc import Callable, Generator
from typing import TextIO

import click

from examples.fleet import temporary_fleet
from examples.grpo import sums
from examples.grpo.loop import TRAINED_LAYERS, Attempt, Group, Grpo
from examples.grpo.policy import Policy
from orchestrator import Client
from orchestrator.checkpoints.hub import find_model
from orchestrator.settings import DEFAULT_MODEL

Reward = Callable[[sums.Problem, str, str], float]


class Trainer(Grpo[sums.Problem]):
    def __init__(self, client: Client, policy: Policy, reward: Reward = sums.reward) -> None:
        super().__init__(client, policy, *sums.split())
        self.reward = reward

    def sample(self, problems: list[sums.Problem], n: int, seed: int, in_flight: int, split: str) -> Generator[Group]:
        prompts = (problem.messages for problem in problems)
        with self.client.generate_many(
            prompts, max_in_flight=in_flight, n=n, max_tokens=sums.MAX_TOKENS, seed=seed, tags={"split": split}
        ) as rollouts:
            for index, result in rollouts:
                samples = result["samples"]
                rewards = [
                    self.reward(problems[index], self.client.decode(each["token_ids"]), each["finish_reason"])
                    for each in samples
                ]
                self.client.record_scores(result, {f"{split}_reward": rewards}, wait=False)
                yield [
                    Attempt({**result, "samples": [each]}, reward)
                    for each, reward in zip(samples, rewards, strict=True)
                ]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--seed", type=click.IntRange(0, 2**30 - 1), default=0)
@click.option("--steps", type=click.IntRange(1), default=25)
@click.option("--evaluate-every", type=click.IntRange(1), default=5)
@click.option("--learning-rate", type=float, default=1e-4)
@click.option("--model", default=DEFAULT_MODEL)
@click.option("--log", type=click.File("w"), help="Also write the reports to this file, for examples.grpo.plot.")
def main(seed: int, steps: int, evaluate_every: int, learning_rate: float, model: str, log: TextIO | None) -> None:
    click.echo(f"Starting a fleet for {model}", err=True)
    with temporary_fleet(model, "--threads=1", "--max-model-len=128", "--num-kv-blocks=1024") as client:
        trainer = Trainer(client, Policy(find_model(model), TRAINED_LAYERS))
        for report in trainer.run(steps, evaluate_every, learning_rate, seed):
            line = json.dumps({"seed": seed} | report)
            click.echo(line)
            if log:
                click.echo(line, log)


if __name__ == "__main__":
    main()
