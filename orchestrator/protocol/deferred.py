"""A dict whose large values are made when they are first read."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from enum import Enum
from typing import Any, Self


class Later(frozenset[Any], Enum):
    """Encoders in C read a dict's values without its methods, and must still write this as its list.

    orjson and Pydantic ask an enum for its `value`, and pandas asks a set for its items.
    """

    packed: Callable[[], Any]
    """Returns the value in a form that has no object for each item."""
    unpack: Callable[[Any], Any]

    @classmethod
    def of(cls, packed: Callable[[], Any], unpack: Callable[[Any], Any]) -> Self:
        later = frozenset.__new__(cls)
        later.packed, later.unpack = packed, unpack
        return later

    @property
    def value(self) -> Any:
        return self.unpack(self.packed())

    def __iter__(self) -> Iterator[Any]:
        yield from self.value

    def __repr__(self) -> str:
        return "<a list that has not been read yet; copy its trajectory or sample with dict()>"


class Deferred(dict[str, Any]):
    """`dict`'s own methods would hand out a `Later`, so those of a mapping replace them."""

    def __getitem__(self, name: str) -> Any:
        if isinstance(value := super().__getitem__(name), Later):
            self[name] = value = value.value
        return value

    def __iter__(self) -> Iterator[str]:
        """Only with this do `dict()`, `copy`, `|` and `**` read each value through `__getitem__`."""
        return super().__iter__()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def packed(self, name: str) -> Any:
        """Return a value, packed if it has not been read yet."""
        value = super().__getitem__(name)
        return value.packed() if isinstance(value, Later) else value

    get, items, values, __eq__ = Mapping.get, Mapping.items, Mapping.values, Mapping.__eq__  # type: ignore[assignment]
    popitem, setdefault = MutableMapping.popitem, MutableMapping.setdefault

    def pop(self, name: str, *default: Any) -> Any:
        self.get(name)
        return super().pop(name, *default)


def unlisted(given: Any, *left_out: str) -> Any:
    """Return a `Deferred` as a plain dict in which the lists that nobody has read are still packed."""
    if not isinstance(given, Deferred):
        return given
    return {name: given.packed(name) for name in given if name not in left_out}
