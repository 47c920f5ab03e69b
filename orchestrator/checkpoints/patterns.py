"""Matches the regular expressions of an adapter's config against module names, with a limit on the time."""

import math
import re
import time
from functools import lru_cache

import regex

from orchestrator.errors import InvalidCheckpoint

_CPU_SECONDS = 2
_MAX_UNROLLED = 2**17
"""`regex` compiles a copy of a repeated part for each required repeat, and its timeout does not cover that."""


@lru_cache(maxsize=64)
def matching_names(
    key: str, patterns: tuple[str, ...], names: tuple[str, ...], around: str = "%s", *, whole: bool = False
) -> tuple[frozenset[str], ...]:
    """Return the names that each pattern matches, once it is put in place of the `%s` in `around`.

    `whole` chooses `fullmatch` over `match`. A pattern that is invalid or too slow is refused by the config's `key`.
    """
    method, deadline = "fullmatch" if whole else "match", time.thread_time() + _CPU_SECONDS
    if len(patterns) <= len(names) and all(re.fullmatch(r"[\w.]{0,200}", pattern) for pattern in patterns):
        # A config may list every module by name. Names need no timeout, and `re` matches them ten times as fast.
        return tuple(frozenset(filter(getattr(re.compile(around % each), method), names)) for each in patterns)

    def matched(pattern: str) -> frozenset[str]:
        compact = "".join(pattern.split())  # With the flag `x`, a repeat may have spaces and comments in it.
        copies = math.prod(int(count or 1) + 1 for count in re.findall(r"\{(\d+)|\)[+#]", compact))
        if len(pattern) * copies > _MAX_UNROLLED or re.search(r"\{\d*#", compact):
            raise TimeoutError
        match = getattr(regex.compile(around % pattern, cache_pattern=False), method)
        return frozenset(name for name in names if match(name, timeout=max(deadline - time.thread_time(), 0)))

    try:
        return tuple(map(matched, patterns))
    except (TimeoutError, RecursionError):
        reason = f"is too large, or takes over {_CPU_SECONDS} s to match; write a simpler pattern"
    except (regex.error, ValueError) as error:
        reason = f"is not a valid regular expression: {error}"
    raise InvalidCheckpoint(f"adapter_config.json: {key} {reason}")
