"""The API process."""

import uvicorn

from orchestrator.api.app import create_api
from orchestrator.api.context import Services
from orchestrator.client import Client
from orchestrator.settings import ApiSettings, ConnectionSettings


def run_api(redis_url: str, connection: ConnectionSettings, settings: ApiSettings) -> None:
    with Client(redis_url) as client:
        app = create_api(Services(client, settings, connection))
        uvicorn.run(app, host=settings.host, port=settings.port, log_config=None, access_log=False)
