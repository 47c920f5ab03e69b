"""Teach a model to call a tool and use its answer. The agent is an OpenAI client, and each attempt is an episode."""

import json
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice, starmap
from pathlib import Path

import click
from openai import DefaultHttpxClient, OpenAI

from examples.fleet import temporary_fleet
from examples.grpo.loop import TRAINED_LAYERS, Attempt, Group, Grpo
from examples.grpo.policy import Policy
from examples.tool_use import stock
from orchestrator import Client, EpisodeAddress
from orchestrator.checkpoints.hub import find_model
from orchestrator.settings import DEFAULT_MODEL

TEMPLATE = Path(__file__).with_name("template.jinja")


class Trainer(Grpo[stock.Problem]):
    def __init__(self, client: Client, policy: Policy) -> None:
        super().__init__(client, policy, *stock.split())
        self.http = DefaultHttpxClient(trust_env=False)  # All episodes share its connections, which skip any proxy.

    def attempt(self, problem: stock.Problem, episode: EpisodeAddress, seed: int, split: str) -> Attempt:
        agent = OpenAI(base_url=episode["base_url"], api_key="none", http_client=self.http)
        answer = stock.solve(agent, problem, seed)
        attempt = Attempt(self.client.end_episode(episode), stock.reward(problem, answer))
        self.client.record_scores(episode, {f"{split}_reward": [attempt.reward]}, wait=False)
        return attempt

    def sample(self, problems: list[stock.Problem], n: int, seed: int, in_flight: int, split: str) -> Generator[Group]:
        with ThreadPoolExecutor(in_flight * n) as agents:

            def begin(index: int, problem: stock.Problem) -> list[Future[Attempt]]:
                group = self.client.episodes(n, tags={"split": split, "item": problem.item})
                return [agents.submit(self.attempt, problem, one, seed + index, split) for one in group["episodes"]]

            groups = starmap(begin, enumerate(problems))
            running = deque(islice(groups, in_flight))
            while running:
                group = [attempt.result() for attempt in running.popleft()]
                running.extend(islice(groups, 1))
                yield group


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--seed", type=click.IntRange(0, 2**30 - 1), default=0)
@click.option("--steps", type=click.IntRange(1), default=8)
@click.option("--evaluate-every", type=click.IntRange(1), default=4)
@click.option("--learning-rate", type=float, default=2e-4)
@click.option("--model", default=DEFAULT_MODEL)
def main(seed: int, steps: int, evaluate_every: int, learning_rate: float, model: str) -> None:
    click.echo(f"Starting a fleet for {model}", err=True)
    with temporary_fleet(model, f"--chat-template={TEMPLATE}", "--threads=1", "--num-kv-blocks=1024") as client:
        trainer = Trainer(client, Policy(find_model(model), TRAINED_LAYERS))
        for report in trainer.run(steps, evaluate_every, learning_rate, seed):
            click.echo(json.dumps({"seed": seed} | report))


if __name__ == "__main__":
    main()
