"""Matches a user's regular expressions against module names, with a limit on the time that it may take.

PEFT uses `re`, which holds the GIL and cannot be interrupted. A pattern such as `(.*)*x` would freeze the whole
process, so anything but a plain name is matched in a child process.
"""

import json
import re
import subprocess
import sys
from functools import lru_cache

_CPU_SECONDS = 2
_CHILD = """
import json, re, signal, sys
signal.setitimer(signal.ITIMER_VIRTUAL, float(sys.argv[1]))
method, patterns, names = json.load(sys.stdin)
try:
    found = [list(filter(getattr(re.compile(pattern), method), names)) for pattern in patterns]
except Exception as error:
    found = str(error)
json.dump(found, sys.stdout)
"""


@lru_cache(maxsize=64)
def matching_names(
    patterns: tuple[str, ...], names: tuple[str, ...], around: str = "%s", *, whole: bool = False
) -> tuple[frozenset[str], ...]:
    """Return the names that each pattern matches, once it is put in place of the `%s` in `around`.

    `whole` chooses `re.fullmatch` over `re.match`. A pattern that is invalid or too slow raises `ValueError`.
    """
    method, expressions = "fullmatch" if whole else "match", [around % pattern for pattern in patterns]
    if len(patterns) <= len(names) and all(re.fullmatch(r"[\w.]{0,200}", pattern) for pattern in patterns):
        return tuple(frozenset(filter(getattr(re.compile(each), method), names)) for each in expressions)
    command = [sys.executable, "-I", "-S", "-c", _CHILD, str(_CPU_SECONDS)]
    child = subprocess.run(command, input=json.dumps([method, expressions, names]), capture_output=True, text=True)
    if child.returncode:
        raise ValueError(f"takes more than {_CPU_SECONDS} s to match; write a simpler pattern")
    if isinstance(found := json.loads(child.stdout), str):
        raise ValueError(f"is not a valid regular expression: {found}")
    return tuple(map(frozenset, found))
