"""Reads a request's JSON, whatever content type it claims."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, Self

from fastapi import Request
from pydantic import AliasChoices, ConfigDict
from pydantic_core import from_json

from orchestrator.api.http.context import Services
from orchestrator.errors import InvalidRequest
from orchestrator.protocol.validation import Checked

Json = dict[str, Any]


class BodyTooLarge(InvalidRequest):
    http_status = 413


class Fields(Checked):
    """The fields that a route reads itself, from a body or a query.

    `null` selects the default, unknown fields are ignored, and values such as `"3"` and `"true"` are converted.
    """

    model_config = ConfigDict(frozen=True, protected_namespaces=(), use_attribute_docstrings=True)

    @classmethod
    @cache
    def names(cls) -> frozenset[str]:
        """Return every name under which a request may give a field."""
        aliases = (field.validation_alias for field in cls.model_fields.values())
        others = (name for alias in aliases if isinstance(alias, AliasChoices) for name in alias.choices)
        return frozenset({*cls.model_fields, *map(str, others)})

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        return cls.check({name: value for name, value in fields.items() if value is not None})

    def given(self, names: Iterable[str]) -> Json:
        """Return those of these fields that the request gave."""
        return {name: getattr(self, name) for name in self.model_fields_set.intersection(names)}


async def read_body(request: Request, services: Services) -> bytes:
    limit = services.settings.max_body_bytes
    refusal = f"the body is larger than --max-body-bytes ({limit})"
    if int(request.headers.get("content-length", 0)) > limit:
        raise BodyTooLarge(refusal)
    body = bytearray()
    async with services.waits.interruptible():
        async for part in request.stream():
            body += part
            if len(body) > limit:
                raise BodyTooLarge(refusal)
    return bytes(body)


def parse_object(body: bytes) -> Json:
    """An empty body counts as an empty object."""
    try:
        fields = from_json(body.removeprefix(b"\xef\xbb\xbf").strip() or b"{}")
    except ValueError as error:
        raise InvalidRequest(f"the body is not JSON: {error}") from None
    if not isinstance(fields, dict | None):
        raise InvalidRequest("the body must be a JSON object")
    return fields or {}


async def read_object(request: Request, services: Services) -> Json:
    return parse_object(await read_body(request, services))
