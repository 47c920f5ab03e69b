"""The commands of `regatta`."""

from importlib import import_module

import click

from orchestrator.cli import roles

_CLIENT_MODULES = ("versions", "remote", "scores", "audit", "episodes", "scoring", "status", "rollouts", "generate")
"""Those that import least come first."""


class _Commands(click.Group):
    """Imports the client's commands on demand, because importing the client would slow every role's start."""

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        self.load(cmd_name)
        return super().get_command(ctx, cmd_name)

    def list_commands(self, ctx: click.Context) -> list[str]:
        self.load(None)
        return super().list_commands(ctx)

    def load(self, command: str | None) -> None:
        """Import modules until one has this command, or else all of them."""
        for name in _CLIENT_MODULES:
            if command not in self.commands:
                self.add_all(import_module(f"{__package__}.{name}"))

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
