"""Teach a mixture of experts sums with GRPO, in a trainer that replays the fleet's routing.

Other options go to the trainer: --steps, --groups, --learning-rate, --dtype and --seed.
"""

import json

import click

from examples.fleet import temporary_fleet
from examples.trainer_process import TrainerProcess
from orchestrator.checkpoints.hub import find_model


@click.command(help=__doc__, context_settings={"show_default": True, "ignore_unknown_options": True})
@click.option("--python", type=click.Path(exists=True, dir_okay=False), required=True, help="A Python that has PEFT.")
@click.option("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
@click.argument("options", nargs=-1, type=click.UNPROCESSED)
def main(python: str, model: str, options: tuple[str, ...]) -> None:
    click.echo(f"Starting a fleet for {model}", err=True)
    with temporary_fleet(model, "--threads=1", "--max-model-len=128", "--num-kv-blocks=256"):
        command = [python, "-m", "examples.routing_replay.train", f"--model={find_model(model)}", *options]
        with TrainerProcess(command, None) as trainer:
            for figures in trainer.reports():
                click.echo(json.dumps(figures))


if __name__ == "__main__":
    main()
