"""The `regatta` command. This file imports nothing slow, so that a signal in the first moments is handled too."""

import os
import signal
import sys

from orchestrator.imports import importing

_ROLES = ("up", "join", "api", "coordinator", "worker", "flower")
_SECRETS = {"--api-key": "REGATTA_API_KEY", "--redis-url": "REGATTA_REDIS_URL"}


def _hide_secrets() -> None:
    """Any user can read a command line. If this one has a secret, start again with that in the environment."""
    kept, moved, words = [], {}, iter(sys.argv[1:])
    for word in words:
        flag, equals, value = word.partition("=")
        variable = _SECRETS.get(flag.replace("_", "-"))
        if word == "--":  # The rest is a trainer's command.
            kept += [word, *words]
        elif variable is None:
            kept.append(word)
        else:
            moved[variable] = value if equals else next(words, "")
    has_secret = "REGATTA_API_KEY" in moved or any("@" in url or "password=" in url for url in moved.values())
    program = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv[1:])]
    # An empty value stays a flag, so that it is refused. A program that has set `sys.argv` itself is not run twice.
    if has_secret and all(moved.values()) and program + sys.argv[1:] == sys.orig_argv:
        os.execve(sys.executable, [sys.executable, *program[1:], *kept], os.environ | moved)


def main() -> None:
    _hide_secrets()
    if sys.argv[1:] and sys.argv[1] in _ROLES:
        # Until the role sets its own handlers there is nothing to clean up, so a signal exits at once. SystemExit would
        # not do: an import or a finaliser can swallow it, and Python would wait for a download's threads.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: os._exit(0))

    with importing(freeze=True):
        from orchestrator.cli.commands import cli
        from orchestrator.errors import RegattaError
        from orchestrator.logs import printable

        if sys.argv[1:] and sys.argv[1] != "--version":
            cli.load(sys.argv[1])

    try:
        cli(prog_name="regatta")
    except RegattaError as error:
        sys.exit(f"regatta: {printable(' '.join(str(error).split()))}")
