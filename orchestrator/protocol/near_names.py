"""Finds the known name that a misspelt one stands for."""

import re
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import groupby

_LONGEST_NAME, MOST_NAMES = 64, 1024
"""Comparing names is slow, and a body can have millions. No typing mistake goes beyond these bounds."""
_SYNONYMS = {
    "freq_penalty": "frequency_penalty",
    "ignore_eos_token": "ignore_eos",
    "max_output_tokens": "max_tokens",
    "num_return_sequences": "n",
    "tag": "tags",
    **dict.fromkeys(("rep_penalty", "repeat_penalty"), "repetition_penalty"),
    **dict.fromkeys(("seeds", "random_seed"), "seed"),
    **dict.fromkeys(("stops", "stop_sequences", "stop_strings", "stop_words"), "stop"),
    **dict.fromkeys(("stop_ids", "stop_token", "stop_tokens"), "stop_token_ids"),
}


def nearest(name: object, known: tuple[str, ...]) -> str | None:
    """The known name that `name` is a misspelling of, if there is one."""
    return _nearest(name, known) if isinstance(name, str) and len(name) <= _LONGEST_NAME else None


@lru_cache(maxsize=4 * MOST_NAMES)
def _nearest(name: str, known: tuple[str, ...]) -> str | None:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name.strip()).lower()
    if _SYNONYMS.get(words) in known:
        return _SYNONYMS[words]
    found = {one: slips for one in known if (slips := _slips(words, one)) is not None}
    return min(found, key=found.__getitem__, default=None)


def _slips(given: str, name: str) -> int | None:
    """How many letters of `given` are wrong, or None if it is another word.

    A short name allows no other letter, since `step` and `speed` are words of their own.
    """
    if len(set(given) ^ set(name)) > 4:
        return None
    if given.replace("_", "") == name.replace("_", "") or _outline(given) == _outline(name):
        return 0
    changes = SequenceMatcher(None, given, name).get_opcodes()
    count = sum(max(end - start, to - at) for kind, start, end, at, to in changes if kind != "equal")
    if count <= 2 and sorted(given) == sorted(name):  # Two letters have changed places.
        return 1
    allowed = 0 if len(name) < 5 else 2 if len(name) > 10 or (len(name) > 7 and given[:4] == name[:4]) else 1
    return count if count <= allowed else None


def _outline(name: str) -> list[str]:
    """The letters of a name, with each doubled one taken once."""
    return [letter for letter, _ in groupby(name)]
