"""Builds the FastAPI app from the routes, and its OpenAPI document."""

from functools import cache
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from orchestrator.api.http.access import AccessMiddleware
from orchestrator.api.http.bodies import Json
from orchestrator.api.http.context import Services
from orchestrator.api.http.replies import reply
from orchestrator.api.http.schemas import describe_request
from orchestrator.api.routes import (
    agents,
    chat,
    completions,
    control,
    episodes,
    health,
    metrics,
    policy_health,
    rollouts,
    scores,
    scoring,
    status_page,
    translated,
    weights,
)
from orchestrator.api.routes.dialects import (
    fastdeploy,
    lora,
    sglang,
    sglang_groups,
    slime,
    tokenize,
    vllm,
    vllm_engine,
    vllm_groups,
)
from orchestrator.collective.keeper import Keeper
from orchestrator.errors import RegattaError

_CLIENT_CLOSED = 499
_FAMILIES = {
    "Generation": (completions, chat, translated, scoring),
    "Episodes": (episodes, agents),
    "Archive": (scores, rollouts),
    "Control": (control,),
    "Status": (health, status_page, metrics, policy_health),
    "vLLM": (vllm, vllm_engine, vllm_groups, tokenize),
    "SGLang": (sglang, sglang_groups, slime),
    "Adapters": (lora,),
    "FastDeploy": (fastdeploy,),
    "Weights": (weights,),
}
_DESCRIPTION = (
    'A body is JSON whatever its content type says, `null` selects a field\'s default, and values such as `"3"` are '
    "converted. A control route also takes its fields in the query. Every route is also served under "
    "`/policies/{name}`, as if that policy were the whole server."
)


def all_routes() -> list[APIRoute]:
    routers = (module.router for modules in _FAMILIES.values() for module in modules)
    return [route for router in routers for route in router.routes]


def _with_routes() -> FastAPI:
    app = FastAPI(title="Regatta", description=_DESCRIPTION, version=version("regatta-rl"), openapi_url=None)
    for family, modules in _FAMILIES.items():
        for module in modules:
            app.include_router(module.router, tags=[family])
    return app


@cache
def openapi_document() -> Json:
    """Return `/openapi.json`. The first line of an endpoint's docstring is its summary."""
    document = _with_routes().openapi()
    document["components"] = {"schemas": {}}
    for route in all_routes():
        for method in (route.include_in_schema and route.methods) or ():
            operation = document["paths"][route.path_format][method.lower()]
            operation["summary"], _, operation["description"] = operation["description"].partition("\n\n")
            operation["responses"].pop("422", None)  # FastAPI adds its own error shape, which the routes do not use.
            describe_request(operation, method, route.endpoint, document["components"]["schemas"])
    return document


def create_api(services: Services) -> FastAPI:
    app = _with_routes()
    app.add_api_route("/openapi.json", lambda: reply(openapi_document()), include_in_schema=False)
    app.state.services = services
    app.state.keeper = Keeper(services.connection.store_dir)

    @app.exception_handler(RegattaError)
    async def refuse(request: Request, error: RegattaError) -> Response:
        return reply(request.state.error_shape(error), error.http_status)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        refusal = RegattaError(f"{request.method} {request.url.path}: {error.detail}; /openapi.json lists the routes")
        refusal.http_status = error.status_code
        response = await refuse(request, refusal)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(ClientDisconnect)
    async def client_disconnected(*_: object) -> Response:
        return Response(status_code=_CLIENT_CLOSED)

    app.add_middleware(AccessMiddleware, connection=services.connection, settings=services.settings)
    return app
