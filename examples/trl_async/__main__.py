"""Teach a model sums with TRL's AsyncGRPOTrainer and LoRA. The trainer is killed half way, and starts again."""

import json
import tempfile
import time
from typing import Any, TextIO

import click

from examples.fleet import free_port, temporary_fleet
from examples.grpo import sums
from examples.trainer_process import TrainerProcess
from orchestrator import Client
from orchestrator.checkpoints.hub import find_model
from orchestrator.settings import DEFAULT_MODEL


def held_out_reward(client: Client, policy: str | None) -> float:
    _, problems = sums.split()
    prompts = [problem.messages for problem in problems]
    with client.generate_many(prompts, policy=policy, n=2, max_tokens=sums.MAX_TOKENS, seed=2**62) as rollouts:
        rewards = [
            sums.reward(problems[index], client.decode(sample["token_ids"]), sample["finish_reason"])
            for index, result in rollouts
            for sample in result["samples"]
        ]
    return round(sum(rewards) / len(rewards), 3)


def wait_for_pause(client: Client, seconds: float = 60) -> None:
    """Wait until the trainer pauses the fleet for its next adapter, which is the worst moment to lose it."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not client.status()["paused"]:
        time.sleep(0.1)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--python", type=click.Path(exists=True, dir_okay=False), required=True, help="A Python that has TRL.")
@click.option("--model", default=DEFAULT_MODEL)
@click.option("--steps", type=click.IntRange(4), default=20)
@click.option("--learning-rate", type=click.FloatRange(0), default=3e-4)
@click.option("--top-k", type=click.IntRange(0), default=0)
@click.option("--top-p", type=click.FloatRange(0, 1, min_open=True), default=1.0, help="TRL needs --top-k with it.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0)
@click.option("--log", type=click.File("w"), help="Write the trainer's own output to this file.")
def main(python: str, model: str, steps: int, log: TextIO | None, **settings: Any) -> None:
    click.echo(f"Starting a fleet for {model}", err=True)
    port, began = free_port(), time.monotonic()

    def show(figures: dict[str, Any]) -> None:
        click.echo(json.dumps(figures | {"seconds": round(time.monotonic() - began)}))

    with (
        tempfile.TemporaryDirectory(prefix="regatta-example-") as folder,
        temporary_fleet(model, "--threads=1", "--max-model-len=128", "--num-kv-blocks=1024", port=port) as client,
    ):
        # The last checkpoint is older than the kill, so the second trainer repeats adapter names that are still loaded.
        settings |= {"steps": steps, "save_steps": steps // 2 - 1, "output_dir": folder}
        settings |= {"url": f"http://127.0.0.1:{port}", "model": find_model(model)}
        options = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        command = [python, "-m", "examples.trl_async.train", *options]

        show({"held_out_reward": held_out_reward(client, None)})
        with TrainerProcess(command, log) as trainer:
            for figures in trainer.reports():
                show(figures)
                if figures["step"] == steps // 2:
                    wait_for_pause(client)
                    break  # Leaving the block sends SIGKILL.
        show({"killed": True, "fleet_paused": client.status()["paused"]})
        with TrainerProcess(command, log) as trainer:
            for figures in trainer.reports():
                show(figures)
        # TRL sends one adapter as it begins and one after each step, and it has begun twice.
        show({"held_out_reward": held_out_reward(client, f"trl-policy-v{steps + 2}")})


if __name__ == "__main__":
    main()
