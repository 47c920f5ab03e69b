"""A prompt's ids, which take four bytes each and no Python object."""

import reprlib
from array import array
from collections.abc import Iterable
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, GetCoreSchemaHandler, ValidationError
from pydantic_core import CoreSchema, core_schema

TokenId = Annotated[int, Field(strict=True, ge=0)]

_LARGEST = 2**31 - 1
_AT_ONCE = 2**16
"""A longer list is checked in parts, so that other threads run in between."""


class TokenIds(array):  # type: ignore[type-arg]
    """An array that adds and compares like a list of its ids. `np.asarray` reads it without a copy."""

    __slots__ = ()

    @classmethod
    def of(cls, ids: np.ndarray) -> Self:
        if len(ids) and (ids.min() < 0 or ids.max() > _LARGEST):
            raise ValueError(f"id {ids.min() if ids.min() < 0 else ids.max()} is outside the vocabulary")
        return cls("i", ids.astype(np.intc, copy=False).tobytes())

    @property
    def largest(self) -> int:
        return int(np.max(self))

    def __add__(self, other: Iterable[int]) -> list[int]:  # type: ignore[override]
        return [*self, *other]

    def __eq__(self, other: object) -> bool:
        return self.tolist() == other if isinstance(other, list) else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    @classmethod
    def __get_pydantic_core_schema__(cls, _: object, handler: GetCoreSchemaHandler) -> CoreSchema:
        listed = handler.generate_schema(Annotated[list[TokenId], Field(min_length=1)])
        as_list = core_schema.plain_serializer_function_ser_schema(cls.tolist)
        return core_schema.no_info_wrap_validator_function(cls._checked, listed, serialization=as_list)

    @classmethod
    def _checked(cls, given: Any, check: core_schema.ValidatorFunctionWrapHandler) -> Self:
        if isinstance(given, cls) and given:
            return given
        if isinstance(given, array | np.ndarray):
            ids = np.asarray(given)
            if ids.ndim == 1 and ids.size and ids.dtype.kind in "iu":
                return cls.of(ids)
            given = ids.tolist()
        if not (isinstance(given, list) and given):
            given = check(given)
        packed = cls("i")
        for start in range(0, len(given), _AT_ONCE):
            try:
                packed.fromlist(part := check(given[start : start + _AT_ONCE]))
            except ValidationError:
                check(given[: start + _AT_ONCE])  # This error has the id's place in the whole list.
                raise
            except OverflowError:
                raise ValueError(f"id {reprlib.repr(max(part))} is outside the vocabulary") from None
        return cls("i", packed)  # A copy has no spare room.
