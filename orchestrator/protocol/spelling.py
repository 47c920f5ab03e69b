"""Refuses a field that is misspelt or misplaced, in a request or a row that may also hold fields of its sender's."""

from collections.abc import Collection, Iterable, Mapping
from itertools import islice
from typing import Any

from orchestrator.errors import InvalidRequest
from orchestrator.protocol.near_names import MOST_NAMES, nearest
from orchestrator.protocol.rollouts import Rollout

WRAPPERS = ("sampling_params", "sampling_parameters", "generation_config", "generation_kwargs", "extra_body")
"""Other libraries put sampling fields into an object with one of these names."""
_BRACKETS = {
    **dict.fromkeys(("tags", "response_format", "structured_outputs"), "{"),
    **dict.fromkeys(("tools", "documents", "messages"), "["),
}
"""Data sets have columns such as `document` and `tag`, which mean these fields only if they hold the same type."""
_ON_BY_DEFAULT = {"add_generation_prompt", "add_special_tokens", "enable_thinking"}
_ON_BY_DEFAULT |= {name for name, field in Rollout.model_fields.items() if field.default is True}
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
        self.read, self._may_hold_data = read, may_hold_data
        self._passing = {*read, *foreign}
        self._advice = {name: text for name, text in (elsewhere or {}).items() if name not in self._passing}
        self._ours = (*sorted(read), *sorted(self._advice))

    def check(self, fields: Mapping[Any, Any]) -> None:
        others = ((name, value) for name, value in fields.items() if name not in self._passing and value is not None)
        for name, value in islice(others, MOST_NAMES):
            if name in self._advice:
                if not _asks_nothing(name, value):
                    raise InvalidRequest(f"{name}: {self._advice[name]}", name)
            elif (meant := nearest(name, self._ours)) and (not self._may_hold_data or _has_type_of(meant, value)):
                advice = f" ({self._advice[meant]})" if meant in self._advice else ""
                shown = name if name.isprintable() else repr(name)
                raise InvalidRequest(f"{shown}: no such field; did you mean {meant}{advice}?", name)


def _has_type_of(field: str, value: object) -> bool:
    """A table's cell holds an object or a list as text."""
    bracket = "{" if isinstance(value, Mapping) else "[" if isinstance(value, list) else str(value)[:1]
    return _BRACKETS.get(field, bracket) == bracket


def _asks_nothing(name: str, value: object) -> bool:
    if isinstance(value, bool):
        return value == (name in _ON_BY_DEFAULT)
    is_plain = isinstance(value, str | int | list | dict)  # A row may hold an array, which compares item by item.
    return is_plain and value in ("", [], {}, {"type": "text"}, _USUAL_NUMBERS.get(name))
