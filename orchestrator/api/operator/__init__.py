"""The operator's side of the API: access, moving weights, and seeing what the fleet does."""

from fastapi import FastAPI

from orchestrator.api.context import Services
from orchestrator.api.operator import metrics, page, weights
from orchestrator.api.operator.access import Guard, check_start, check_update

__all__ = ["check_start", "check_update", "install"]


def install(app: FastAPI, services: Services) -> None:
    """Add the operator's routes and middleware."""
    for module in (page, metrics, weights):
        app.include_router(module.router)
    app.add_middleware(Guard, key=services.connection.api_key, host=services.settings.host)
