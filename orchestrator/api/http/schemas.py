"""Gives `/openapi.json` the request schemas that FastAPI cannot see, because the routes read their own bodies.

FastAPI would parse a body on the event loop, and only under a JSON content type. So a route names its types with
`takes`, and they are looked at only when the document is made.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, TypeAdapter

from orchestrator.api.http.bodies import Json

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])


class Merged(NamedTuple):
    """An object that several types check, of which a route reads the fields in `names`.

    A later type's field replaces an earlier one's, and keeps its description unless it has its own.
    """

    types: Sequence[type[BaseModel]]
    names: Collection[str]
    inner: Mapping[str, "Merged"] = {}


def takes(body: Any = None, *, query: Any = None, media: str = "application/json") -> Callable[[Endpoint], Endpoint]:
    """Note the types of a route's body and query. Each is a `Merged`, or any type that pydantic knows."""

    def note(endpoint: Endpoint) -> Endpoint:
        vars(endpoint)["takes"] = body, query, media
        return endpoint

    return note


def describe_request(operation: Json, method: str, endpoint: Callable[..., Any], components: Json) -> None:
    """Add what the endpoint takes to its entry in the document, and the types that those refer to to `components`."""
    body, query, media = getattr(endpoint, "takes", (None, None, None))
    if body is not None and method != "GET":
        operation["requestBody"] = {"content": {media: {"schema": _schema(body, components)}}}
    for name, field in _schema(query, components)["properties"].items() if query else ():
        parameter = {"name": name, "in": "query", "description": field.pop("description"), "schema": field}
        operation.setdefault("parameters", []).append(parameter)


def _schema(shape: Any, components: Json) -> Json:
    if not isinstance(shape, Merged):
        schema = TypeAdapter(shape).json_schema(ref_template="#/components/schemas/{model}")
        components |= schema.pop("$defs", {})
        return {key: value for key, value in schema.items() if key not in ("title", "description")}
    fields: Json = {}
    required = []
    for part in (_schema(one, components) for one in shape.types):
        required += part.get("required", [])
        for name, field in part["properties"].items():
            fields[name] = {key: text for key, text in fields.get(name, {}).items() if key == "description"} | field
    for name, inner in shape.inner.items():
        fields[name] |= _schema(inner, components)
    read = {name: field for name, field in fields.items() if name in shape.names}
    return {"type": "object", "properties": read, "required": [name for name in read if name in required]}
