"""Builds the FastAPI app from the routes."""

from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from orchestrator.api.http.access import AccessMiddleware
from orchestrator.api.http.context import Services
from orchestrator.api.http.replies import openai_error, reply
from orchestrator.api.routes import (
    chat,
    completions,
    control,
    episodes,
    health,
    metrics,
    policy_health,
    rollouts,
    scores,
    status_page,
    weights,
)
from orchestrator.api.routes.dialects import fastdeploy, lora, sglang, slime, tokenize, vllm, vllm_engine
from orchestrator.errors import RegattaError

_CLIENT_CLOSED = 499


def create_api(services: Services) -> FastAPI:
    app = FastAPI(title="Regatta", version=version("regatta-rl"), docs_url=None, redoc_url=None)
    app.state.services = services

    @app.exception_handler(RegattaError)
    async def refuse(_: Request, error: RegattaError) -> Response:
        return reply(openai_error(error), error.http_status)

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

    app.include_router(scores.router)
    dialects = (vllm, vllm_engine, sglang, slime, lora, fastdeploy, tokenize)
    monitoring = (status_page, metrics, policy_health)
    for routes in (completions, chat, episodes, rollouts, control, health, *dialects, *monitoring, weights):
        app.include_router(routes.router)
    app.add_middleware(AccessMiddleware, connection=services.connection, settings=services.settings)
    return app
