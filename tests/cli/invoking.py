"""Runs a command in this process, which spares it the second that a new one takes to import."""

from click.testing import CliRunner

from orchestrator.cli.commands import cli


def invoke(fleet, *arguments, code=0):
    """Return its standard output, or if it is meant to fail, its standard error."""
    done = CliRunner(env={"REGATTA_REDIS_URL": fleet.redis_url}).invoke(cli, list(map(str, arguments)))
    assert done.exit_code == code, done.exception
    return done.stderr if code else done.stdout
