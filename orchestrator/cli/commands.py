"""The commands of `regatta`."""

from importlib import import_module

import click

from orchestrator.cli import roles

_CLIENT_MODULES = ("audit", "episodes", "generate", "remote", "rollouts", "scores", "scoring", "status")


class _Commands(click.Group):
    """Imports the client's commands on demand, because importing the client would slow every role's start."""

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.commands:
            self.list_commands(ctx)
        return super().get_command(ctx, cmd_name)

    def list_commands(self, ctx: click.Context) -> list[str]:
        for name in _CLIENT_MODULES:
            self.add_all(import_module(f"{__package__}.{name}"))
        return super().list_commands(ctx)

    def add_all(self, module: object) -> None:
        for command in vars(module).values():
            if isinstance(command, click.Command):
                self.add_command(command)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="regatta-rl")
def cli() -> None:
    """A rollout server for reinforcement learning on language models.

    Every setting is also an environment variable: --max-num-seqs is REGATTA_MAX_NUM_SEQS.
    """


cli.add_all(roles)
