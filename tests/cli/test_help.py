"""The help texts, from which the manual's reference is generated."""

import click
import pytest

from orchestrator.cli.commands import cli
from orchestrator.settings import SECTIONS

CONTEXT = click.Context(cli)
COMMANDS = {name: cli.get_command(CONTEXT, name) for name in cli.list_commands(CONTEXT)}


def helps(name):
    options = [option for option in COMMANDS[name].params if isinstance(option, click.Option)]
    return {option.name: option.help for option in options if not option.hidden}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_and_option_is_explained(name):
    assert COMMANDS[name].help.split("\n")[0].endswith(".")
    unexplained = [option for option, text in helps(name).items() if not text or text.startswith(("None", "Default"))]
    assert unexplained == []


def test_every_setting_is_an_option_that_names_its_variable():
    shown = helps("slurm") | helps("connection")
    for section in SECTIONS:
        assert section.__doc__
        for name in section.model_fields:
            assert shown[name].endswith(f" Variable: REGATTA_{name.upper()}.")


def test_defaults_come_from_the_fields():
    assert "Default: 21600." in helps("coordinator")["rollout_timeout"]
    assert helps("pause")["timeout"].endswith("Default: 600.") and helps("pause")["mode"].endswith("Default: abort.")
    assert "Default" not in helps("api")["allow_open"]
