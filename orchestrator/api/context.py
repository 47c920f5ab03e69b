"""What every route works with."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from orchestrator.client import Client
from orchestrator.settings import ApiSettings, ConnectionSettings


@dataclass(frozen=True)
class Services:
    client: Client
    """Its calls block, so a coroutine makes them on a thread. Only handles are awaited."""
    settings: ApiSettings
    connection: ConnectionSettings


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


Context = Annotated[Services, Depends(_services)]
