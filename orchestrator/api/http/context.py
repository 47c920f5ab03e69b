"""The objects that all routes share, as a FastAPI dependency."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated

from fastapi import Depends, Request

from orchestrator.api.http.adapters import OnDemand
from orchestrator.api.http.cleanup import Cleanup
from orchestrator.api.http.pools import ThreadPools
from orchestrator.api.http.waits import Waits
from orchestrator.client import Client
from orchestrator.settings import ApiSettings, ConnectionSettings


@dataclass(frozen=True)
class Services:
    client: Client
    """The client's calls block, so routes run them in `pools`. A handle can be awaited directly."""
    settings: ApiSettings
    connection: ConnectionSettings
    pools: ThreadPools = field(default_factory=ThreadPools)
    waits: Waits = field(default_factory=Waits)

    @cached_property
    def cleanup(self) -> Cleanup:
        return Cleanup(self.client)

    @cached_property
    def on_demand(self) -> OnDemand:
        return OnDemand(self.client, self.pools.control)


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


Context = Annotated[Services, Depends(_services)]
