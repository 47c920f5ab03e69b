"""Reads a request's JSON, whatever content type it claims."""

from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any, Self, TypeVar

from fastapi import Request
from pydantic import AliasChoices, ConfigDict
from pydantic_core import from_json

from orchestrator.api.http.context import Services
from orchestrator.api.http.in_flight import Share
from orchestrator.api.http.pools import LARGE_BODY_BYTES
from orchestrator.errors import InvalidRequest
from orchestrator.protocol.validation import Checked, check_json_size

Json = dict[str, Any]
T = TypeVar("T")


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


async def read_body(request: Request, services: Services, share: Share | None = None) -> bytearray:
    """A control route gives no `share`, so that a full process can still be told to resume or abort."""
    limit, body = services.settings.max_body_bytes, bytearray()

    def check(size: int) -> None:
        if size > limit:
            raise BodyTooLarge(f"the body is larger than --max-body-bytes ({limit})")
        if share:
            share.check(size)
            share.hold(len(body))  # Only what has come counts, so a stalled sender reserves nothing.

    check(announced := int(request.headers.get("content-length", 0)))
    async with services.waits.interruptible():
        async for part in request.stream():
            body += part
            check(max(len(body), announced))
    return body


def parse_object(body: bytes | bytearray) -> Json:
    """An empty body counts as an empty object."""
    check_json_size(body, "the body")
    text = body[len(BOM_UTF8) :] if body.startswith(BOM_UTF8) else body
    try:
        fields = from_json(text) if text and not text.isspace() else None
    except ValueError as error:
        raise InvalidRequest(f"the body is not JSON: {error}") from None
    if not isinstance(fields, dict | None):
        raise InvalidRequest("the body must be a JSON object")
    return fields or {}


async def parse_control(body: bytearray, services: Services) -> Json:
    """A small body is parsed at once, so that a control call queues behind nothing."""
    return await services.pools.large.run(parse_object, body) if len(body) > LARGE_BODY_BYTES else parse_object(body)


async def read_object(request: Request, services: Services) -> Json:
    return await parse_control(await read_body(request, services), services)


async def answer_in_pool(request: Request, services: Services, answer: Callable[[Services, Json], T]) -> T:
    """Parse a body that may hold a prompt, and answer it, away from the event loop."""
    body = await read_body(request, services, request.state.share)
    return await services.pools.for_body(len(body)).run(lambda: answer(services, parse_object(body)))
