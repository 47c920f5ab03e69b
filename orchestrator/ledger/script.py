"""The Lua script, and the rights that it and Celery need in Redis, which lua/fitness.lua checks."""

import re
from collections.abc import Iterable, Iterator
from importlib.resources import files

from redis.commands.core import Script

from orchestrator.protocol.operations import CONTINUED, CONTROL, ENDED, GENERATE, OWN_QUEUES, ROLLOUTS, SCORES
from orchestrator.settings import CoordinatorSettings

_LIMITS = "lease max_queued max_queued_bytes result_ttl rollout_timeout episode_ttl max_episodes max_episode_bytes"
DEFAULT_LIMITS = {name: CoordinatorSettings.model_fields[name].default for name in _LIMITS.split()}
"""The settings that the script enforces, as they apply until a coordinator has published its own."""
DEFAULT_LIMITS["archive_bytes"] = 2**30  # Only a coordinator can measure the disk that the real default depends on.

_FROM_PYTHON = f"""
local ROLLOUTS, CONTINUED, CONTROL, ENDED, SCORES = {ROLLOUTS!r}, {CONTINUED!r}, {CONTROL!r}, {ENDED!r}, {SCORES!r}
local GENERATE = {GENERATE!r}
local DEFAULT_LIMITS = {{{",".join(f"{name}={value}" for name, value in DEFAULT_LIMITS.items())}}}
local function queue_for(name)
  return {" or ".join(f"name == {task!r} and {queue!r}" for task, queue in OWN_QUEUES.items())} or CONTROL
end
"""
_FILES = ["keys", "lanes", "subqueues", "sessions", "parts", "tickets", "placement", "logs", "backlog", "endings"]
_FILES += ["intake", "policies", "episodes", "fleet", "fitness", "main"]
_DECLARATION = re.compile(r"^local (?:function )?(\w+(?:, \w+)*)", re.MULTILINE)


def _block(text: str, used_later: set[str]) -> str:
    """Lua allows 200 names in a scope. So each file is a block, and only the names that later files use leave it."""
    shared = []

    def share(declaration: re.Match[str]) -> str:
        if used_later.isdisjoint(declaration[1].split(", ")):
            return declaration[0]
        shared.append(f"local {declaration[1]}\n")
        return declaration[0].removeprefix("local ")

    body = _DECLARATION.sub(share, text)
    return f"{''.join(shared)}do\n{body}end\n"


def _join_files() -> str:
    source, words = "", set[str]()
    for name in reversed(_FILES):
        text = (files(__package__) / f"lua/{name}.lua").read_text()
        source = _block(text, words) + source
        words.update(re.findall(r"\w+", text))
    return source


_SOURCE = _FROM_PYTHON + _join_files()


def _calls() -> Iterator[tuple[str, int]]:
    """Yield each command that the script calls, with its number of arguments there."""
    for call in re.finditer(r"call\(", _SOURCE):
        depth, arguments = 1, [""]
        for piece in re.finditer(r"'[^'\n]*'|[(){},]", _SOURCE[call.end() : call.end() + 1000]):
            depth += (piece[0] in "({") - (piece[0] in ")}")
            if depth == 0:
                break
            arguments += [""] if depth == 1 and piece[0] == "," else []
            arguments[-1] += piece[0]
        for name in re.findall("'([A-Z]+)'", arguments[0]):
            yield name, len(arguments) - 1


def _example(name: str, count: int) -> tuple[str, ...]:
    """Redis checks a right only for a command with the right number of arguments."""
    first = {"MEMORY": "USAGE", "PUBLISH": "regatta:changed"}.get(name, "regatta:probe")
    return (name, first, *["regatta:probe"] * count)[: count + 1]


IN_SCRIPT = [_example(name, min(count, 4)) for name, count in dict(sorted(_calls())).items()]
OUTSIDE_SCRIPT = [
    *(_example(name, 0) for name in ("EXEC", "MULTI", "PING", "PUNSUBSCRIBE")),
    *(_example(name, 3) for name in ("BRPOP", "MGET", "SETEX", "SSCAN")),
    _example("BLMOVE", 5),
    ("PUBSUB", "CHANNELS"),
    ("PUBSUB", "NUMSUB"),
    ("SCRIPT", "LOAD", ""),
    ("SUBSCRIBE", "regatta:changed"),
]
"""The further commands of Regatta's Python and of Celery. A test runs a fleet that may use no others."""

_CHANNELS = {"regatta:changed", "regatta:wake", "regatta:acks"}
_CHANNEL_NAMES = sorted(_CHANNELS | {"regatta:wake:", "regatta:api:", "celery-task-meta-"})
_NAMES = set(re.findall(r"'(regatta:[a-z_:]+|celery-task-meta-|(?:rollouts|control)[a-z.]*)'", _SOURCE))
_KEYS = _NAMES - _CHANNELS | {"celery", "celery-taskset-meta-", "_kombu.binding.", "rollouts\\6\\22"}


def _quoted(words: Iterable[str]) -> str:
    return ",".join(f"'{word}'" for word in words)


# Redis runs the whole script at each call. The lists are inside a function so that only a failed check builds them.
_AT_EACH_CALL = [*IN_SCRIPT, ("DEL", "celery-task-meta-", "rollouts\\6\\22", "control"), ("SUBSCRIBE", *_CHANNEL_NAMES)]
_NEEDS = f"""
local function has_script_rights(may) return {" and ".join(f"may({_quoted(words)})" for words in _AT_EACH_CALL)} end
local function needed_rights()
  return {{{",".join(f"{{{_quoted(words)}}}" for words in IN_SCRIPT + OUTSIDE_SCRIPT)}}},
    {{{_quoted(sorted(_KEYS))}}}, {{{_quoted(_CHANNEL_NAMES)}}}
end
"""
SCRIPT = Script(None, (_NEEDS + _SOURCE).encode())  # type: ignore[arg-type]
