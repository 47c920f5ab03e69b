"""The `regatta` command."""

import sys

import click

from orchestrator.cli import remote, roles
from orchestrator.errors import RegattaError


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="regatta-rl")
def cli() -> None:
    """A rollout server for reinforcement learning on language models.

    Every option is also an environment variable: --max-num-seqs is REGATTA_MAX_NUM_SEQS.
    """


for module in (roles, remote):
    for command in vars(module).values():
        if isinstance(command, click.Command):
            cli.add_command(command)


def main() -> None:
    try:
        cli(prog_name="regatta")
    except RegattaError as error:
        sys.exit(f"regatta: {' '.join(str(error).split())}")
