"""Lists and exports versions through an API, and answers as `StoreSource` does. It needs no Redis."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import httpx

from orchestrator.errors import InvalidCheckpoint, InvalidRequest, NotFound, Unavailable
from orchestrator.export.streams import File
from orchestrator.export.tar import from_tar
from orchestrator.net.transfers import checked, name_of, open_api, with_retries
from orchestrator.protocol.catalog import ExportRequest

_TIMEOUT = 120.0


class RemoteSource:
    def __init__(self, url: str, key: str | None) -> None:
        self._url, self._key = url, key

    def policy_names(self) -> list[str]:
        return [model["id"] for model in self._get("/v1/models", {})["data"]]

    def versions(self, policy: str | None) -> dict[str, Any]:
        return dict(self._get("/v1/versions", {} if policy is None else {"policy": policy})["result"])

    @contextmanager
    def files(self, request: ExportRequest) -> Iterator[Iterator[File]]:
        query = request.model_dump(exclude_defaults=True)
        with open_api(self._url, self._key, timeout=_TIMEOUT) as api:
            with closing(_send(api, "/v1/export", query, stream=True)) as response:
                try:
                    yield from_tar(response.iter_bytes())
                    return
                except httpx.RequestError as error:
                    cause = str(error) or type(error).__name__
            # An answer that has begun can only break off, so the API is asked whether the version was the cause.
            try:
                with suppress(Unavailable, NotFound):
                    _send(api, "/v1/export", query | {"check_only": True})
            except InvalidRequest as refusal:
                raise InvalidCheckpoint(refusal.message) from None
            raise Unavailable(f"the export from {name_of(api)} broke off, and nothing was written: {cause}")

    def _get(self, path: str, query: dict[str, Any]) -> Any:
        with open_api(self._url, self._key, timeout=_TIMEOUT) as api:
            return _send(api, path, query).json()


def _send(api: httpx.Client, path: str, query: dict[str, Any], *, stream: bool = False) -> httpx.Response:
    request = api.build_request("GET", path, params=query)
    return with_retries(api, lambda: checked(api, api.send(request, stream=stream)), lambda _: False)
