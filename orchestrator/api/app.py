"""Puts the routes together."""

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from orchestrator.api import health, operator
from orchestrator.api.context import Services
from orchestrator.errors import RegattaError


def create_api(services: Services) -> FastAPI:
    app = FastAPI(title="Regatta", docs_url=None, redoc_url=None)
    app.state.services = services

    @app.exception_handler(RegattaError)
    async def refuse(_: Request, error: RegattaError) -> JSONResponse:
        return JSONResponse({"error": {"message": error.message, "param": error.field}}, error.http_status)

    app.include_router(health.router)
    operator.install(app, services)
    return app
