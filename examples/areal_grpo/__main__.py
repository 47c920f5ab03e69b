"""Run some steps of AReaL's GRPO loop on a CPU, against a temporary fleet. OVERRIDES are AReaL's own `name=value`."""

import json
import tempfile
import time
from pathlib import Path
from typing import TextIO

import click

from examples.fleet import free_port, temporary_fleet
from examples.trainer_process import TrainerProcess
from orchestrator.checkpoints.hub import find_model
from orchestrator.settings import DEFAULT_MODEL


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--python", type=click.Path(exists=True, dir_okay=False), required=True, help="A Python that has AReaL.")
@click.option("--model", default=DEFAULT_MODEL)
@click.option("--steps", type=click.IntRange(1), default=4)
@click.option("--lora", is_flag=True, help="Train and send an adapter instead of all the weights.")
@click.option("--log", type=click.File("w"), help="Write the trainer's own output to this file.")
@click.argument("overrides", nargs=-1)
def main(python: str, model: str, steps: int, lora: bool, log: TextIO | None, overrides: tuple[str, ...]) -> None:
    click.echo(f"Starting a fleet for {model}", err=True)
    port, began = free_port(), time.monotonic()
    flags = ("--threads=1", "--max-model-len=128", "--num-kv-blocks=1024", f"--collective-python={python}")
    with (
        tempfile.TemporaryDirectory(prefix="regatta-example-") as folder,
        temporary_fleet(model, *flags, port=port) as client,
    ):
        command = [
            *(python, "-m", "examples.areal_grpo.train", f"--config={Path(__file__).with_name('config.yaml')}"),
            f"actor.path='{find_model(model)}'",
            f"cluster.fileroot='{folder}'",
            f"total_train_steps={steps}",
            f"actor.use_lora={lora}",
            f"actor.optimizer.lr={3e-4 if lora else 2e-5}",
            # By default AReaL broadcasts its weights, which it cannot do with an adapter.
            *(["+actor.weight_update_mode=disk"] if lora else []),
            *overrides,
        ]
        # In SPMD mode AReaL starts no server of its own. The other variables are what torchrun gives one process.
        environment = {"AREAL_SPMD_MODE": "1", "AREAL_LLM_SERVER_ADDRS": f"127.0.0.1:{port}"}
        environment |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        with TrainerProcess(command, log, environment) as trainer:
            for figures in trainer.reports():
                click.echo(json.dumps(figures | {"seconds": round(time.monotonic() - began)}))
        for policy in client.status()["policies"]:
            click.echo(json.dumps({"policy": policy["policy"], "version": policy["version"]}))


if __name__ == "__main__":
    main()
