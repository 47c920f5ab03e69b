"""Reads the archive, through an API."""

from collections.abc import Mapping
from operator import itemgetter
from typing import Any, TypeVar, cast
from urllib.parse import quote

from orchestrator.archive.episodes import EpisodeLog
from orchestrator.archive.query import EpisodeQuery, Listing, Page, Query
from orchestrator.client.shapes import ArchivedRollout
from orchestrator.errors import InvalidRequest
from orchestrator.net.transfers import checked, open_api, with_retries
from orchestrator.protocol import json_pieces
from orchestrator.protocol.episodes import Episode

_TIMEOUT = 120.0

Q = TypeVar("Q", bound=Listing)


def query_of(tags: Mapping[str, object] | None, filters: Mapping[str, Any]) -> Query:
    return listing_of(Query, tags, filters)


def listing_of(shape: type[Q], tags: Mapping[str, object] | None, filters: Mapping[str, Any]) -> Q:
    """Without a `limit`, the query is for every row."""
    if not isinstance(tags, Mapping | None) or any(":" in str(name) for name in tags or ()):
        raise InvalidRequest("tags: give a dict of names and texts; a name has no colon", "tags")
    limit = 2**63 if filters.get("limit") is None else filters["limit"]
    return shape.parse({"tag": [f"{name}:{text}" for name, text in (tags or {}).items()], **filters, "limit": limit})


def _escaped(name: str) -> str:
    return quote(name, safe="").replace(".", "%2E")  # A bare ".." would name another route.


class RemoteArchive:
    def __init__(self, url: str, key: str | None, *, text: bool) -> None:
        self._url, self._key, self._view = url, key, {"view": "text"} if text else {}

    def page(self, query: Query) -> Page[ArchivedRollout]:
        return Page(**self._get("/v1/rollouts", query.model_dump(exclude_defaults=True)))

    def get(self, rollout_id: str) -> ArchivedRollout:
        if not rollout_id:
            raise InvalidRequest("rollout: the id is empty", "rollout")
        if rollout_id.encode(errors="replace").decode() != rollout_id:
            raise InvalidRequest("rollout: the id is not valid Unicode", "rollout")
        return cast(ArchivedRollout, self._get(f"/v1/rollouts/{_escaped(rollout_id)}", {}))

    def episodes(self, query: EpisodeQuery) -> Page[Mapping[str, Any]]:
        return Page(*itemgetter("episodes", "next")(self._get("/v1/episodes", query.model_dump(exclude_defaults=True))))

    def episode(self, episode_id: str) -> Episode:
        header, _, packed = self._fetch(f"/v1/episodes/{_escaped(episode_id)}/log", {}).partition(b"\n")
        return EpisodeLog.unpack(episode_id, header.decode(), packed).episode

    def _get(self, path: str, fields: dict[str, Any]) -> Mapping[str, Any]:
        return cast(Mapping[str, Any], json_pieces.decode(self._fetch(path, fields | self._view)))

    def _fetch(self, path: str, fields: dict[str, Any]) -> bytes:
        with open_api(self._url, self._key, timeout=_TIMEOUT) as api:
            return with_retries(api, lambda: checked(api, api.get(path, params=fields)), lambda _: False).content
