"""The operator's side of the API."""

from fastapi import FastAPI

from orchestrator.api.context import Services


def install(app: FastAPI, services: Services) -> None:
    """Add the operator's routes and middleware."""
