"""The client's calls for episodes, the archive and its scores. Most of them need an API."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Unpack, cast

from orchestrator.client import episodes
from orchestrator.client import scores as scoring
from orchestrator.client.episode_shapes import EpisodeAddress, EpisodeGroup, EpisodeOptions, EpisodeResult
from orchestrator.client.sampling_calls import SamplingClient
from orchestrator.client.shapes import ArchivedRollout, RolloutFilters, RolloutResult
from orchestrator.errors import InvalidRequest, NotFound, Unavailable
from orchestrator.protocol.episode_settings import check_id
from orchestrator.protocol.episodes import Episode
from orchestrator.protocol.progress import Listener
from orchestrator.protocol.scores import ScoresResult
from orchestrator.settings import ConnectionSettings

if TYPE_CHECKING:  # This brings in HTTP, so it is imported at its first use.
    from orchestrator.client.rollouts import RemoteArchive


class ArchiveClient(SamplingClient):
    def __init__(
        self,
        redis_url: str | None,
        policy: str | None,
        on_progress: Listener | None,
        api_url: str | None,
        api_key: str | None,
    ) -> None:
        super().__init__(redis_url, policy, on_progress)
        settings = ConnectionSettings()
        self._api_url, self._api_key = api_url or settings.api_url, api_key or settings.plain_api_key

    def episode(self, **fields: Unpack[EpisodeOptions]) -> EpisodeAddress:
        """Begin an episode, which keeps the exact tokens of an agent's turns. Give the agent its `base_url`.

        Raises `Unavailable` if there is no `api_url` and no API on this host, and `Overloaded` beyond `--max-episodes`.
        """
        if "n" in fields:
            raise InvalidRequest("n: begin a group with episodes(n)", "n")
        return cast(EpisodeAddress, episodes.begin(self, self._find_api("an episode"), fields))

    def episodes(self, n: int, **fields: Unpack[EpisodeOptions]) -> EpisodeGroup:
        """Begin a group of `n` episodes with the same options. A `seed` gives each its own random numbers."""
        return cast(EpisodeGroup, episodes.begin(self, self._find_api("an episode"), {**fields, "n": n or 0}))

    def read_episode(self, episode: str | EpisodeAddress) -> EpisodeResult:
        """Return the trajectories of the turns that have ended so far. An ended episode comes from the archive."""
        return self._episode_result(self.episode_logs.read, episode)

    def end_episode(self, episode: str | EpisodeAddress) -> EpisodeResult:
        """Abort an episode's running turns, and return its trajectories."""
        return self._episode_result(self.episode_logs.end, episode)

    def list_rollouts(
        self, *, tags: Mapping[str, object] | None = None, text: bool = False, **filters: Unpack[RolloutFilters]
    ) -> Iterator[ArchivedRollout]:
        """Yield the archived rollouts that have all these `tags` and pass every filter. Pages are read as needed.

        `text=True` adds prompts and samples as text. The archive is read through `api_url` or an API on this host.
        """
        from orchestrator.client.rollouts import query_of

        query = query_of(tags, {"policy": self.policy, **filters})
        return query.follow(self.remote_archive(text=text).page)

    def read_rollout(self, rollout: scoring.Scorable, *, text: bool = False) -> ArchivedRollout:
        """Return an archived rollout by its id, handle, result or HTTP reply's id, or else raise `NotFound`."""
        return self.remote_archive(text=text).get(scoring.id_of(rollout))

    def remote_archive(self, *, text: bool) -> "RemoteArchive":
        from orchestrator.client.rollouts import RemoteArchive

        return RemoteArchive(self._find_api("reading the archive"), self._api_key, text=text)

    def record_scores(
        self, rollout: scoring.Scorable, scores: scoring.Scores, *, wait: bool = True, sender_run: int | None = None
    ) -> ScoresResult:
        """Give the archive a finite number for each sample under each name, such as `{"reward": [1, 0]}`.

        `rollout` is an id, a handle or a result. It may be an episode, each of whose answered turns gets the one
        number. The numbers are a list, an array or a tensor, and may be booleans. A rollout has up to 64 names, and
        recording a name again replaces its numbers. Raises `NotFound` for an unknown id, and `InvalidRequest` for a
        wrong count or a rollout that failed.

        An archive that is off, broken or behind raises nothing: within 10 seconds the answer has `recorded` false, and
        the reason. Scores that are only delayed are recorded later. `wait=False` only queues them, so a wrong id or
        count shows only in the coordinator's log.
        """
        return scoring.record(self, rollout, scores, wait=wait, sender_run=sender_run)

    def rollout_id(self, result: RolloutResult) -> str:
        """Return a result's `id`."""
        return scoring.id_of(result)

    def _episode_result(self, read: Callable[[str], Episode], address: str | EpisodeAddress) -> EpisodeResult:
        check_id(episode_id := episodes.id_of(address))
        try:
            episode = read(episode_id)
        except NotFound as error:
            if not (self._api_url or self.addresses.on_this_host()):
                raise NotFound(f"{error.message}. To read an ended one from the archive, give api_url") from None
            episode = self.remote_archive(text=False).episode(episode_id)
        return episodes.as_result(episode)

    def _find_api(self, user: str) -> str:
        if url := self._api_url or self.addresses.on_this_host():
            return url
        raise Unavailable(f"{user} needs an API, and none runs on this host; give api_url or REGATTA_API_URL")
