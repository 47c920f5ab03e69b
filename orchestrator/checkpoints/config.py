"""Reads single values of a `config.json`, and names the key when one is wrong."""

import math
from collections.abc import Mapping
from typing import Any

from orchestrator.errors import InvalidCheckpoint

Config = Mapping[str, Any]


def count(config: Config, key: str, fallback: int | None = None) -> int:
    value = fallback if config.get(key) is None else config[key]
    if type(value) is not int or value < 1:
        raise refuse(key, "is missing" if value is None else f"must be a positive integer, not {value!r}")
    return value


def number(config: Config, key: str, fallback: float | None = None) -> float:
    value = fallback if config.get(key) is None else config[key]
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise refuse(key, "is missing" if value is None else f"must be a positive number, not {value!r}")
    return float(value)


def flag(config: Config, key: str) -> bool:
    value = config.get(key)
    if value not in (None, True, False):
        raise refuse(key, f"must be true or false, not {value!r}")
    return bool(value)


def only(config: Config, key: str, *supported: object) -> None:
    """Refuse an option that is set to any other value."""
    if config.get(key) not in (None, *supported):
        raise refuse(key, f"{config[key]!r} is not supported (only {supported[0]})")


def refuse(key: str, reason: str) -> InvalidCheckpoint:
    return InvalidCheckpoint(f"config.json: {key} {reason}")


def index(config: Config, key: str) -> int:
    """Like `count`, for a value that may be zero."""
    if type(value := config.get(key)) is not int or value < 0:
        raise refuse(key, f"must be an integer that is not negative, not {value!r}")
    return value
