"""Checks input so that refusing it costs no more than accepting it."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, GetCoreSchemaHandler, ValidationError
from pydantic_core import CoreSchema

from orchestrator.errors import InvalidRequest
from orchestrator.protocol.near_names import nearest

MAX_JSON_ITEMS = 2**19


def check_json_size(text: bytes | bytearray, name: str) -> None:
    """Refuse JSON with too many strings, arrays and objects. No other thread runs while a parser builds them."""
    if len(text) <= 2 * MAX_JSON_ITEMS:
        return
    letters = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    is_quote = letters == ord('"')
    opens = ((letters == ord("[")) | (letters == ord("{"))) & ~np.logical_xor.accumulate(is_quote)
    if np.count_nonzero(is_quote) // 2 + np.count_nonzero(opens) > MAX_JSON_ITEMS:
        raise InvalidRequest(f"{name} has more than {MAX_JSON_ITEMS} strings, arrays and objects")


def _stop_at_first_error(schema: object) -> None:
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        schema = [part for name, part in schema.items() if name != "default"]
    for part in schema if isinstance(schema, list | tuple) else ():
        _stop_at_first_error(part)


class Checked(BaseModel):
    """Pydantic would describe every bad item and every unknown name, of which a request can have millions."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[BaseModel], handler: GetCoreSchemaHandler, /) -> CoreSchema:
        schema = handler(source)
        _stop_at_first_error(schema)
        return schema

    @classmethod
    def check(cls, fields: Mapping[str, Any]) -> Self:
        """Raise `InvalidRequest` for the first fault in `fields`."""
        known = cls.model_fields
        if cls.model_config.get("extra") == "forbid" and len(fields) > 2 * len(known):
            # Some of these names must be unknown, and a few are enough to report one.
            unknown = [name for name in fields if name not in known][: 2 * len(known) + 1]
            fields = {name: fields[name] for name in (*known, *unknown) if name in fields}
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            refusal = InvalidRequest.from_validation(error)
            is_unknown = refusal.field not in known and refusal.message.endswith(": not supported")
            if is_unknown and (meant := nearest(refusal.field, tuple(known))):
                refusal = InvalidRequest(f"{refusal}; did you mean {meant}?", refusal.field)
            raise refusal from None
