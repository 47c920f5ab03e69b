"""What a training loop calls."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Unpack, cast
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from orchestrator.client import continuing, episodes
from orchestrator.client import prompts as prompting
from orchestrator.client import scores as scoring
from orchestrator.client.aio import AsyncRollouts, on_a_thread
from orchestrator.client.batch import Batch
from orchestrator.client.episode_shapes import EpisodeAddress, EpisodeGroup, EpisodeOptions, EpisodeResult
from orchestrator.client.handle import Handle, abandon_on_interrupt, abandon_rollouts
from orchestrator.client.pausing import PauseCount, Paused
from orchestrator.client.prompts import Ids, Prompt
from orchestrator.client.scoring import score_batch
from orchestrator.client.shapes import ArchivedRollout, RolloutFilters, RolloutResult, UpdateResult
from orchestrator.client.stream import RolloutStream
from orchestrator.client.tasks import TaskClient
from orchestrator.errors import InvalidRequest, NotFound, Unavailable
from orchestrator.ledger.shielding import shielded
from orchestrator.protocol.episode_settings import check_id
from orchestrator.protocol.episodes import Episode
from orchestrator.protocol.operations import GENERATE, ROLLOUTS, UPDATE_WEIGHTS, KvPolicy, PauseMode, UpdateWeights
from orchestrator.protocol.progress import Listener, Meter
from orchestrator.protocol.rollouts import Rollout, Sampling
from orchestrator.protocol.scores import ScoresResult
from orchestrator.settings import ConnectionSettings

if TYPE_CHECKING:  # These bring in HTTP and the checkpoint formats, so they are imported at their first use.
    from orchestrator.client.publishing import Publisher, Weights
    from orchestrator.client.rollouts import RemoteArchive


class Client(TaskClient):
    """A connection to a fleet, for any number of threads and coroutines. Close it, or use it in a `with` block.

    Without `redis_url` it uses `REGATTA_REDIS_URL`, or else the Redis that `regatta up` started on this machine.
    `api_url` and `api_key` (`REGATTA_API_URL`, `REGATTA_API_KEY`) name the API for uploads, episodes and the archive.
    With `policy`, every call that names no policy means that one, pauses and aborts included. `on_progress` is called
    twice a second during a long update, with an object that has `subject`, `phase`, `done_bytes` and `total_bytes`. By
    default, lines go to standard error.

    Each operation takes `timeout`, which is 600 seconds by default. After that it raises `DeadlineExceeded`, which says
    whether it took effect. It raises `Conflict` if another trainer has taken over since this client was made, or if
    `sender_run` is not the run in force. Ctrl-C stops no operation but an audit.
    """

    def __init__(
        self,
        redis_url: str | None = None,
        *,
        api_url: str | None = None,
        api_key: str | None = None,
        on_progress: Listener | None = None,
        policy: str | None = None,
    ) -> None:
        super().__init__(redis_url, policy, on_progress)
        settings = ConnectionSettings()
        url = api_url or settings.api_url
        key = api_key or settings.plain_api_key
        self._api_url, self._api_key, self._api_is_explicit = url, key, api_url is not None
        self._publisher: Publisher | None = None
        self._making_publisher = threading.Lock()
        self._pauses: dict[str | None, PauseCount] = {}
        self._streamed: WeakValueDictionary[str, Handle[RolloutResult]] = WeakValueDictionary()
        self.aio = AsyncCalls(self)
        """The awaitable forms of the calls."""

    @property
    def celery_url(self) -> str:
        """The broker and result backend for a Celery app of the trainer's own."""
        return str(self.celery.conf.broker_read_url)

    def encode(self, prompt: Prompt, /, **template_variables: Any) -> list[int]:
        """Return the token ids of text or chat messages. Keywords, such as `tools`, go to the chat template."""
        return prompting.encode(prompt, lambda: self.text().for_counting, **template_variables)

    def decode(self, token_ids: Ids, *, skip_special_tokens: bool = True, prompt: Ids = ()) -> str:
        """Return the text of token ids, as it follows `prompt`, which is a rollout's `prompt_token_ids`."""
        return self.text().decode(
            prompting.plain(token_ids), skip_special_tokens=skip_special_tokens, prompt=prompting.plain(prompt)
        )

    def rollout(self, prompt: Prompt | None = None, **sampling: Any) -> Handle[RolloutResult]:
        """Start a rollout, and return its handle without waiting. The arguments are those of `generate`.

        `continues=result`, with no other argument, goes on with a result's aborted samples as `continue_rollout` does.
        """
        with abandon_on_interrupt(self.tickets) as task_id:
            return continuing.start_rollout(self, task_id, prompt, sampling)

    def generate(self, prompt: Prompt | None = None, **sampling: Any) -> RolloutResult:
        """Sample from one prompt, and wait for the result. Ctrl-C cancels the rollout.

        A prompt is text, chat messages, or token ids in a list, an array or a tensor. The keywords are the fields of
        `Sampling`, `Routing` and `Labels`. Raises `InvalidRequest` for any other, or if the prompt and `max_tokens`
        exceed `max_model_len`; `NotFound` for an unknown policy; `Overloaded` if the queue is full; and `RolloutFailed`
        if the weights overflow or engines keep dying on it.
        """
        with abandon_on_interrupt(self.tickets) as task_id:
            return continuing.start_rollout(self, task_id, prompt, sampling).result()

    def continue_rollout(self, result: RolloutResult) -> RolloutResult:
        """Go on with a result's aborted samples, and wait. Ctrl-C cancels them.

        The new result has the same `id`, and each sample from its first token. With the same weights, a sample ends as
        it would have without the abort. The result is all that this needs, so it may have been saved as JSON by another
        process. A sample that ended as `stale`, `sampling_mask`, `constraint` or `grammar` stays as it is. The call
        fails once the rollout's policy has been dropped, even if its name has been used again.
        """
        return self.generate(continues=result) if continuing.can_continue(result) else result.copy()

    def generate_many(
        self, prompts: Iterable[Prompt | Mapping[str, Any]], *, max_in_flight: int = 256, **sampling: Any
    ) -> RolloutStream:
        """Start up to `max_in_flight` rollouts now, and another each time one is taken. `prompts` may be endless.

        An item is a prompt, or a row: a dict with `prompt`, `messages` or `prompt_token_ids`, and sampling fields that
        replace the call's. A row's `tags` are added to the call's, and fields such as an answer are left alone. With a
        shared `seed`, prompt `i` gets `seed + i`, so that the rollouts draw different random numbers.
        """
        if isinstance(prompts, str):
            raise InvalidRequest("prompts: this is one prompt; give a list, or use generate", "prompts")
        if isinstance(prompts, Mapping) or (hasattr(prompts, "columns") and hasattr(prompts, "iloc")):
            raise InvalidRequest(
                "prompts: iterating over this gives the names of its columns; give a list of rows, "
                'such as dataset.select(range(8)) or frame.to_dict("records")',
                "prompts",
            )
        if max_in_flight < 1:
            raise InvalidRequest("max_in_flight: must be at least 1", "max_in_flight")
        shared = prompting.arguments(None, sampling, self.text)
        seed = Sampling.parse({"seed": shared.get("seed")}).seed

        def prepare(index: int, item: Prompt | Mapping[str, Any]) -> Callable[[], Handle[RolloutResult]]:
            own = prompting.read_row(item, self.text)
            arguments = prompting.for_row(shared | {"seed": None if seed is None else (seed + index) % 2**63}, own)

            def send() -> Handle[RolloutResult]:
                handle = self.send_rollout(arguments)
                self._streamed[handle.id] = handle
                return handle

            return send

        return RolloutStream(self.tickets, prepare, prompts, max_in_flight)

    def score(
        self,
        batch: Batch,
        *,
        policy: str | None = None,
        weight_version: str | int | None = None,
        run: int | None = None,
        temperature: float = 1.0,
        priority: int = 0,
        timeout: float | None = None,
    ) -> NDArray[np.float32]:
        """Return the log-probabilities of a batch from `pad`, in the shape of its `logprobs` and 0 off its `loss_mask`.

        One version scores every row: `weight_version`, which is served or pinned, or else the one served now. The
        distribution is the model's own at `temperature`, without truncation or penalties, however the batch was drawn.
        Nothing is archived. Rows queue as rollouts of this `priority` do. They wait through a pause and outlast an
        abort, and Ctrl-C cancels them.
        """
        options = {"policy": policy, "weight_version": weight_version, "run": run, "temperature": temperature}
        return score_batch(self, batch, options | {"priority": priority, "timeout": timeout})

    def signature(self, prompt: Prompt | None = None, **sampling: Any) -> Any:
        """Return a rollout as a Celery signature, for chains, groups and chords. Its arguments are checked now."""
        rollout = Rollout.parse(self._with_policy(GENERATE, prompting.arguments(prompt, sampling, self.text)))
        self.check(rollout)
        # The queue travels with the signature, because the app that sends it on may be the trainer's own.
        keywords = rollout.model_dump(exclude_unset=True)
        return self.celery.signature(GENERATE, kwargs=keywords, immutable=True, queue=ROLLOUTS)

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

    def paused(self, mode: PauseMode = "keep", *, policy: str | None = None, timeout: float | None = None) -> Paused:
        """Pause for a `with` or `async with` block, in a mode of `pause`. By default, rollouts go on after it.

        Rollouts that are submitted meanwhile are held, so do not wait for one inside the block. The last of several
        nested blocks resumes, unless the fleet was paused before the first. Ctrl-C resumes too.
        """
        policy = policy or self.policy
        return Paused(self._pauses.setdefault(policy, PauseCount(self, policy)), mode, timeout)

    def publish(
        self,
        weights: "Weights",
        version: str | int | None = None,
        *,
        kv_cache: KvPolicy | None = None,
        timeout: float | None = None,
        delta: bool = True,
        merged: bool = False,
        policy: str | None = None,
        adapter_config: Any = None,
        base: str | int | None = None,
        base_run: int | None = None,
        serve: bool = True,
        sender_run: int | None = None,
    ) -> UpdateResult:
        """Serve new weights, and return once no new token can come from older ones. It needs no pause.

        `weights` is a checkpoint's folder, or a Paddle, PyTorch or NumPy state dict with transformers' names, in
        float32, float16 or bfloat16. Do not change it during the call. The label `version` is the next free integer by
        default. A new name as `policy` makes that policy. With `kv_cache="keep"`, running samples keep their old KV,
        and their spans get `stale_kv`. If about a tenth of the values or fewer have changed, only those are sent;
        `delta=False` always sends the whole.

        A LoRA adapter is a PEFT folder, or a state dict with its `adapter_config`. It lies over the full version `base`
        of the run `base_run`, which by default is the policy's present base. `merged=True` instead serves a PEFT model
        as full weights, after its `merge_adapter()`.

        `serve=False` only stores the weights, as a version of an existing policy that is retained until `release`.

        A refused update changes nothing. It raises `InvalidCheckpoint` for a bad tensor or file, `Conflict` for a label
        that other weights have had in this run, and `UpdateRefused` for lack of memory or disk, or weights that
        overflow.
        """
        options = {"version": prompting.plain(version), "kv_cache": kv_cache, "timeout": timeout}
        options |= {"merged": merged or None, "serve": serve}
        policy = self.policy if policy is None else policy
        options |= {"policy": policy, "base": prompting.plain(base), "base_run": base_run, "sender_run": sender_run}
        UpdateWeights.parse(options | {"model_path": "."})  # Bad options are refused before gigabytes are written.
        meter, listener = Meter("publish", "preparing"), self._listener()
        with ExitStack() as showing:

            def update(source: dict[str, str]) -> UpdateResult:
                showing.close()  # The coordinator reports from here on, unless the whole has to be sent after all.
                try:
                    return cast(UpdateResult, self._follow(self.submit(UPDATE_WEIGHTS, source | options), listener))
                finally:
                    showing.enter_context(self.progress.showing(meter, listener))

            showing.enter_context(self.progress.showing(meter, listener))
            return self._own_publisher().publish(
                weights, update, meter, delta=delta, merged=merged, policy=policy, adapter_config=adapter_config
            )

    def close(self) -> None:
        """Close the connection, after ending any `generate_many` stream or `paused` block that is still open."""
        shielded(self._end_open_blocks)  # A Ctrl-C just as a block begins or ends can leave it open.
        if self._publisher:
            self._publisher.close()
        super().close()

    def _own_publisher(self) -> "Publisher":
        from orchestrator.client.publishing import Api, Publisher

        with self._making_publisher:
            api = Api(self._api_url, self._api_key, explicit=self._api_is_explicit) if self._api_url else None
            self._publisher = self._publisher or Publisher(self, api)
            return self._publisher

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

    def _end_open_blocks(self) -> None:
        unread = [handle.id for reference in reversed(self._streamed.valuerefs()) if (handle := reference())]
        self.watcher.close()  # This comes first, or a stream's reader would take the cancelled rollouts for results.
        abandon_rollouts(self.tickets, unread)
        for pauses in list(self._pauses.values()):
            pauses.close()


class AsyncCalls(AsyncRollouts):
    """`client.aio` has awaitable forms of the client's blocking calls, with the same arguments.

    They are `generate`, `continue_rollout`, `score`, `publish`, `status`, `record_scores`, the calls for episodes,
    and the operations. Cancelling ends a rollout, but not `score` or an operation.
    """

    def __init__(self, client: Client) -> None:
        super().__init__(client)
        self.score = on_a_thread(client.score)
        self.publish = on_a_thread(client.publish)
        self.update_weights = on_a_thread(client.update_weights)
        self.rollback = on_a_thread(client.rollback)
        self.pin = on_a_thread(client.pin)
        self.unpin = on_a_thread(client.unpin)
        self.retain = on_a_thread(client.retain)
        self.release = on_a_thread(client.release)
        self.make_policy = on_a_thread(client.make_policy)
        self.drop_policy = on_a_thread(client.drop_policy)
        self.take_over = on_a_thread(client.take_over)
        self.audit = on_a_thread(client.audit)
        self.pause = on_a_thread(client.pause)
        self.resume = on_a_thread(client.resume)
        self.abort = on_a_thread(client.abort)
        self.sleep = on_a_thread(client.sleep)
        self.wakeup = on_a_thread(client.wakeup)
        self.status = on_a_thread(client.status)
        self.record_scores = on_a_thread(client.record_scores)
        self.episode = on_a_thread(client.episode)
        self.episodes = on_a_thread(client.episodes)
        self.read_episode = on_a_thread(client.read_episode)
        self.end_episode = on_a_thread(client.end_episode)
