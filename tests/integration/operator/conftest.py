import secrets

import pytest


@pytest.fixture(scope="session")
def _keyed_api(_shared_fleet):
    key = secrets.token_urlsafe()
    http = _shared_fleet.start_api(host="0.0.0.0", env={"REGATTA_API_KEY": key})
    http.key, http.url, http.headers["Authorization"] = key, str(http.base_url), f"Bearer {key}"
    yield http
    http.process.stop()


@pytest.fixture
def keyed(fleet, _keyed_api):
    """A client, with the `key`, of an API in front of `fleet` that listens beyond loopback."""
    return _keyed_api
