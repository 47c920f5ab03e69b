"""Where a route names the types of its body and its query, which it parses itself and `/openapi.json` describes.

FastAPI would parse a body on the event loop, and only under a JSON content type.
"""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar, get_args, get_origin

from fastapi import Depends, Request
from pydantic import TypeAdapter

from orchestrator.api.http.bodies import Json
from orchestrator.errors import InvalidRequest
from orchestrator.protocol.spelling import Place

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])


def takes(body: Any, media: str = "application/json") -> Callable[[Endpoint], Endpoint]:
    """Note the type of the body that a route reads."""

    def note(endpoint: Endpoint) -> Endpoint:
        vars(endpoint)["takes"] = body, media
        return endpoint

    return note


def declared(endpoint: Callable[..., Any], parameter: str) -> Any:
    """Return the type that an endpoint names in `query: InQuery[...]` or `call: Control[...]`, if it has that."""
    annotation = endpoint.__annotations__.get(parameter)
    while inner := get_args(annotation):
        annotation = inner[0]
    return annotation


async def _read_query(request: Request) -> Any:
    """An empty value selects the default, and only a list's field may be repeated."""
    shape, query = declared(request.scope["endpoint"], "query"), request.query_params
    Place(shape.model_fields).check(query)
    fields: Json = {name: value or None for name, value in query.items()}
    for name in query.keys() & shape.model_fields:
        if get_origin(shape.model_fields[name].annotation) is list:
            fields[name] = query.getlist(name)
        elif len(query.getlist(name)) > 1:
            raise InvalidRequest(f"{name}: give it once", name)
    return shape.parse(fields)


Query = TypeVar("Query")
InQuery = Annotated[Query, Depends(_read_query)]


def describe_request(operation: Json, method: str, endpoint: Callable[..., Any], components: Json) -> None:
    """Add what the endpoint takes to its entry in the document, and the types that those refer to to `components`."""

    def schema_of(shape: Any) -> Json:
        schema = TypeAdapter(shape).json_schema(ref_template="#/components/schemas/{model}")
        components.update(schema.pop("$defs", {}))
        return {key: value for key, value in schema.items() if key not in ("title", "description")}

    body, media = getattr(endpoint, "takes", (declared(endpoint, "call"), "application/json"))
    if body and method != "GET":
        operation["requestBody"] = {"content": {media: {"schema": schema_of(body)}}}
    if query := declared(endpoint, "query"):
        for name, field in schema_of(query)["properties"].items():
            parameter = {"name": name, "in": "query", "description": field.pop("description"), "schema": field}
            operation.setdefault("parameters", []).append(parameter)
