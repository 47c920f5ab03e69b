"""The objects that all routes share, as a FastAPI dependency."""

from collections.abc import AsyncIterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated

from cachetools import LRUCache
from fastapi import Depends, Request

from orchestrator.api.http.adapters import OnDemand
from orchestrator.api.http.cleanup import Cleanup
from orchestrator.api.http.in_flight import InFlight, Share
from orchestrator.api.http.pools import ThreadPools
from orchestrator.api.http.waits import Waits
from orchestrator.client import Client
from orchestrator.client.addressed import AddressedClient
from orchestrator.protocol.addresses import Address
from orchestrator.protocol.policies import MAX_LANES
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
    def in_flight(self) -> InFlight:
        return InFlight(self.settings.max_in_flight_bytes)

    @cached_property
    def on_demand(self) -> OnDemand:
        return OnDemand(self.client, self.pools.control)

    @property
    def address(self) -> Address | None:
        """The policy whose address was called, if one was. This may block on Redis."""
        return self.client.address if isinstance(self.client, AddressedClient) else None

    @cached_property
    def _by_address(self) -> "LRUCache[str, Services]":
        return LRUCache(4 * MAX_LANES)

    def at(self, name: str) -> "Services":
        """Return the services of a policy's address. Their client sees and reaches nothing but that policy."""
        if name not in self._by_address:
            self._by_address[name] = own = replace(self, client=AddressedClient(self.client, name))
            vars(own).update(cleanup=self.cleanup, in_flight=self.in_flight)  # These belong to the process.
        return self._by_address[name]


async def _services(request: Request) -> AsyncIterator[Services]:
    """The request's share of the bytes in flight lasts until its reply has been sent."""
    services: Services = request.app.state.services
    if name := getattr(request.state, "address", None):
        services = services.at(name)
    with closing(Share(services.in_flight)) as request.state.share:
        yield services


Context = Annotated[Services, Depends(_services)]
