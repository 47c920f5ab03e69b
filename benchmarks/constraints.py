"""What a JSON schema costs through the whole stack, in tokens per second."""

import uuid
from collections.abc import Callable
from functools import partial

from benchmarks.servers import Server
from benchmarks.workloads import WORKLOADS, Figures, Request, alternate, compare, settle, tokens_per_second

_FIELDS = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["helm", "trimmer", "bow", "navigator"]},
    "active": {"type": "boolean"},
    "note": {"type": "string"},
}
_PERSON = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
CREW = {"type": "array", "items": _PERSON, "minItems": 10, "x-guidance": {"whitespace_flexible": False}}
"""No sample can finish this in the tokens that it has, so both sides draw equally many.

Whitespace is off, because after a random prompt the model would spend many tokens on it, and their masks are cheap.
"""


def schema_groups(ours: Server, rounds: int) -> Figures:
    """`groups` with a schema, against the same without. Each round's schema is new, so its compilation counts."""

    def constrained() -> list[Request]:
        schema = CREW | {"title": uuid.uuid4().hex}
        return [request._replace(schema=schema) for request in WORKLOADS["groups"]()]

    def rate(requests: Callable[[], list[Request]]) -> float:
        settle()
        return tokens_per_second(ours.http, requests())

    tokens_per_second(ours.http, constrained())
    found = alternate(rounds, schema=partial(rate, constrained), free=partial(rate, WORKLOADS["groups"]))
    return compare(found, "schema", "free")
