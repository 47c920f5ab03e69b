"""Refuses a field that is misspelt or misplaced, in a request or a row that may also hold fields of its sender's."""

import re
from collections.abc import Collection, Iterable, Mapping
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import groupby, islice
from typing import Any

from orchestrator.errors import InvalidRequest

_LONGEST_NAME, _MOST_NAMES = 64, 1024
"""Comparing names is slow, and a body can have millions. No slip of the hand goes beyond these bounds."""
WRAPPERS = ("sampling_params", "sampling_parameters", "generation_config", "generation_kwargs", "extra_body")
"""Other libraries put sampling fields into an object with one of these names."""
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
_BRACKETS = {
    **dict.fromkeys(("tags", "response_format", "structured_outputs"), "{"),
    **dict.fromkeys(("tools", "documents", "messages"), "["),
}
"""Data sets have columns such as `document` and `tag`, which mean these fields only if they hold the same type."""
_ON_BY_DEFAULT = (
    "add_generation_prompt",
    "add_special_tokens",
    "enable_thinking",
    "repetition_includes_prompt",
    "skip_special_tokens",
)
_USUAL_NUMBERS = {"top_logprobs": 0, "top_logprobs_num": 0, "logprob_start_len": -1}


class Place:
    """An object whose other fields are left to its sender: a body, a part of one, or a row."""

    def __init__(
        self,
        read: Collection[str],
        elsewhere: Mapping[str, str] | None = None,
        foreign: Iterable[str] = (),
        *,
        may_hold_data: bool = True,
    ) -> None:
        """`elsewhere` has advice for each of our fields that would be ignored here. `foreign` names always pass."""
        self._may_hold_data = may_hold_data
        self._passing = {*read, *foreign}
        self._advice = {name: text for name, text in (elsewhere or {}).items() if name not in self._passing}
        self._ours = (*sorted(read), *sorted(self._advice))

    def check(self, fields: Mapping[Any, Any]) -> None:
        others = ((name, value) for name, value in fields.items() if name not in self._passing and value is not None)
        for name, value in islice(others, _MOST_NAMES):
            if name in self._advice:
                if not _asks_nothing(name, value):
                    raise InvalidRequest(f"{name}: {self._advice[name]}", name)
            elif (meant := nearest(name, self._ours)) and (not self._may_hold_data or _has_type_of(meant, value)):
                advice = f" ({self._advice[meant]})" if meant in self._advice else ""
                shown = name if name.isprintable() else repr(name)
                raise InvalidRequest(f"{shown}: no such field; did you mean {meant}{advice}?", name)


def nearest(name: object, known: tuple[str, ...]) -> str | None:
    """The known name that `name` is a misspelling of, if there is one."""
    return _nearest(name, known) if isinstance(name, str) and len(name) <= _LONGEST_NAME else None


@lru_cache(maxsize=4 * _MOST_NAMES)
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


def _has_type_of(field: str, value: object) -> bool:
    """A table's cell holds an object or a list as text."""
    bracket = "{" if isinstance(value, Mapping) else "[" if isinstance(value, list) else str(value)[:1]
    return _BRACKETS.get(field, bracket) == bracket


def _asks_nothing(name: str, value: object) -> bool:
    if isinstance(value, bool):
        return value == (name in _ON_BY_DEFAULT)
    is_plain = isinstance(value, str | int | list | dict)  # A row may hold an array, which compares item by item.
    return is_plain and value in ("", [], {}, {"type": "text"}, _USUAL_NUMBERS.get(name))
