"""What a training loop calls."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import Any, TypeVar, Unpack, cast
from weakref import WeakValueDictionary

from orchestrator.client import continuing, episodes, rollouts
from orchestrator.client import prompts as prompting
from orchestrator.client import scores as scoring
from orchestrator.client.aio import AsyncRollouts, on_a_thread
from orchestrator.client.handle import Handle, abandon_on_interrupt, abandon_rollouts, new_task_id
from orchestrator.client.pausing import PauseCount, Paused
from orchestrator.client.prompts import Ids, Prompt
from orchestrator.client.publishing import Api, Publisher, Weights
from orchestrator.client.shapes import (
    ArchivedRollout,
    EpisodeAddress,
    EpisodeResult,
    RolloutFilters,
    RolloutResult,
    Status,
    UpdateResult,
)
from orchestrator.client.stream import RolloutStream
from orchestrator.client.tasks import TaskClient
from orchestrator.errors import InvalidRequest, Unavailable
from orchestrator.ledger.progress import ProgressBoard
from orchestrator.ledger.shielding import shielded
from orchestrator.protocol.operations import (
    GENERATE,
    PIN,
    ROLLBACK,
    ROLLOUTS,
    UPDATE_WEIGHTS,
    KvPolicy,
    PauseMode,
    UpdateWeights,
)
from orchestrator.protocol.progress import Listener, Meter, Progress, as_lines, reporting
from orchestrator.protocol.rollouts import Rollout, Sampling
from orchestrator.protocol.scores import ScoresResult
from orchestrator.settings import ConnectionSettings

T = TypeVar("T")


class Client(TaskClient):
    """A connection to a fleet, safe to share between threads.

    Without a URL it uses `REGATTA_REDIS_URL`, or else the Redis that `regatta up` started on this machine.
    `api_url` and `api_key` (`REGATTA_API_URL`, `REGATTA_API_KEY`) make `publish` upload the weights, and episodes
    use that API.
    `on_progress` gets the phase and bytes of a long update twice a second. By default, lines go to standard error.
    With `policy`, every rollout and operation that names no policy means that one, pauses and aborts included.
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
        super().__init__(redis_url, policy=policy)
        settings = ConnectionSettings()
        url = api_url or settings.api_url
        key = api_key or (settings.api_key.get_secret_value() if settings.api_key else None)
        self._publisher = Publisher(self, Api(url, key, explicit=api_url is not None) if url else None)
        self._api_url, self._api_key, self._on_progress = url, key, on_progress
        self.progress = ProgressBoard(self._connection)
        self._pauses: dict[str | None, PauseCount] = {}
        self._streamed: WeakValueDictionary[str, Handle[RolloutResult]] = WeakValueDictionary()
        self.aio = AsyncCalls(self)

    @property
    def celery_url(self) -> str:
        """The broker and result backend for a Celery app of the trainer's own."""
        return str(self.celery.conf.broker_read_url)

    def encode(self, prompt: Prompt, /, **template_variables: Any) -> list[int]:
        """A prompt's token ids. The keywords, such as `tools`, go to the chat template."""
        return prompting.encode(prompt, self.text, **template_variables)

    def decode(self, token_ids: Ids, *, skip_special_tokens: bool = True, prompt: Ids = ()) -> str:
        """The text that the ids add to the text of `prompt`, which is a rollout's `prompt_token_ids`."""
        return self.text().decode(
            prompting.plain(token_ids), skip_special_tokens=skip_special_tokens, prompt=prompting.plain(prompt)
        )

    def rollout(self, prompt: Prompt | None = None, **sampling: Any) -> Handle[RolloutResult]:
        """Start sampling, and do not wait. `continues=result` goes on with an earlier result's aborted samples."""
        with abandon_on_interrupt(self.tickets) as task_id:
            return self._start_rollout(task_id, prompt, sampling)

    def generate(self, prompt: Prompt | None = None, **sampling: Any) -> RolloutResult:
        """Sample, and wait. Ctrl-C cancels the rollout."""
        with abandon_on_interrupt(self.tickets) as task_id:
            return self._start_rollout(task_id, prompt, sampling).result()

    def continue_rollout(self, result: RolloutResult) -> RolloutResult:
        """Go on with a result's aborted samples, and wait. Ctrl-C cancels them."""
        return self.generate(continues=result) if continuing.can_continue(result) else result.copy()

    def generate_many(
        self, prompts: Iterable[Prompt | Mapping[str, Any]], *, max_in_flight: int = 256, **sampling: Any
    ) -> RolloutStream:
        """Start up to `max_in_flight` rollouts now, and another each time one is taken. `prompts` may be endless.

        An item may be a row, as in a file of prompts: a dict of `prompt`, `messages` or `prompt_token_ids`, and
        sampling fields of its own. Fields such as an answer are left alone. A shared `seed` is increased by each
        prompt's index, because otherwise every rollout would draw the same random numbers.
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
                handle = self._send_rollout(new_task_id(), arguments)
                self._streamed[handle.id] = handle
                return handle

            return send

        return RolloutStream(self.tickets, prepare, prompts, max_in_flight)

    def signature(self, prompt: Prompt | None = None, **sampling: Any) -> Any:
        """A rollout as a Celery signature, for chains, groups and chords. Its arguments are checked now."""
        rollout = Rollout.parse(self._with_policy(GENERATE, prompting.arguments(prompt, sampling, self.text)))
        self.check(rollout)
        # The queue travels with the signature, because the app that sends it on may be the trainer's own.
        keywords = rollout.model_dump(exclude_unset=True)
        return self.celery.signature(GENERATE, kwargs=keywords, immutable=True, queue=ROLLOUTS)

    def episode(
        self, *, policy: str | None = None, tags: Mapping[str, str] | None = None, max_version_lag: int | None = None
    ) -> EpisodeAddress:
        """Begin an episode. Its `base_url` is at `api_url`, or else at an API of the fleet that runs on this host."""
        url = self._find_api("an episode")
        return episodes.begin(self, url, {"policy": policy, "tags": tags, "max_version_lag": max_version_lag})

    def read_episode(self, episode: str | EpisodeAddress) -> EpisodeResult:
        """The trajectories of the turns that have ended so far."""
        return episodes.as_result(self.episodes.read(episodes.id_of(episode)))

    def end_episode(self, episode: str | EpisodeAddress) -> EpisodeResult:
        """Abort an episode's running turns, and return its trajectories. Redis keeps them for only another minute."""
        return episodes.as_result(self.episodes.end(episodes.id_of(episode)))

    def list_rollouts(
        self, *, tags: Mapping[str, object] | None = None, text: bool = False, **filters: Unpack[RolloutFilters]
    ) -> Iterator[ArchivedRollout]:
        """The archived rollouts that pass every filter, oldest first. `text=True` adds prompts and samples as text."""
        query = rollouts.query_of(tags, {"policy": self.policy, **filters})
        return rollouts.follow(self.remote_archive(text=text).page, query)

    def read_rollout(self, rollout: scoring.Scorable, *, text: bool = False) -> ArchivedRollout:
        """One archived rollout, by its id, its handle, its result or the id of its HTTP reply."""
        return self.remote_archive(text=text).get(scoring.id_of(rollout))

    def remote_archive(self, *, text: bool) -> rollouts.RemoteArchive:
        return rollouts.RemoteArchive(self._find_api("reading the archive"), self._api_key, text=text)

    def record_scores(
        self, rollout: scoring.Scorable, scores: scoring.Scores, *, wait: bool = True, sender_run: int | None = None
    ) -> ScoresResult:
        """Give the archive a number for each sample under each name, such as `{"reward": [1, 0]}`.

        `rollout` is an id, a handle, a result, or an episode, each of whose answered turns gets the one number.
        An archive that is off, broken or behind raises nothing; the answer has `recorded` false, and the reason.
        """
        return scoring.record(self, rollout, scores, wait=wait, sender_run=sender_run)

    def rollout_id(self, result: RolloutResult) -> str:
        """The result's `id`."""
        return scoring.id_of(result)

    def paused(self, mode: PauseMode = "keep", *, policy: str | None = None, timeout: float | None = None) -> Paused:
        """For `with` or `async with`: no token is drawn inside the block. By default rollouts go on after it."""
        policy = policy or self.policy
        return Paused(self._pauses.setdefault(policy, PauseCount(self, policy)), mode, timeout)

    def publish(
        self,
        weights: Weights,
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
        sender_run: int | None = None,
    ) -> UpdateResult:
        """Serve a checkpoint's folder, or a Paddle, PyTorch or NumPy state dict. Do not change it during the call.

        If few values have changed, only those are sent. `delta=False` always sends the whole, and keeps no base.
        `merged=True` says that the weights are a PEFT model's, after its `merge_adapter()`.
        A LoRA adapter is a PEFT folder, or a state dict with its `adapter_config`. It lies over the version `base`.
        """
        options = {"version": prompting.plain(version), "kv_cache": kv_cache, "timeout": timeout}
        options |= {"merged": merged} if merged else {}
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
            return self._publisher.publish(
                weights, update, meter, delta=delta, merged=merged, policy=policy, adapter_config=adapter_config
            )

    def status(self) -> Status:
        work = list(self.progress.read().values())
        try:
            status = super().status()
        except Unavailable:
            if start := next((progress for progress in work if progress.subject == "start"), None):
                raise Unavailable(f"the fleet is starting: {start.detail}") from None
            raise
        loads = [
            load | {"subject": f"worker {worker['id']}, {load['subject']}"}
            for worker in status["workers"]
            if (load := worker["progress"])
        ]
        status["progress"] = [*(progress.model_dump() for progress in work), *loads]
        return status

    def close(self) -> None:
        """Close the connection, after ending any stream or `paused` block that is still open.

        A block can be left open by a Ctrl-C that comes just as it begins or ends.
        """
        shielded(self._end_open_blocks)
        self._publisher.close()
        super().close()

    def _run_operation(self, _shape: type[T], task: str, **arguments: Any) -> T:
        if task in (UPDATE_WEIGHTS, ROLLBACK, PIN):
            return cast(T, self._follow(self.submit(task, arguments), self._listener()))
        return super()._run_operation(_shape, task, **arguments)

    def _await_audit(self, handle: Handle) -> object:
        return self._follow(handle, self._listener())

    def _find_api(self, user: str) -> str:
        if url := self._api_url or self.addresses.on_this_host():
            return url
        raise Unavailable(f"{user} needs an API, and none runs on this host; give api_url or REGATTA_API_URL")

    def _listener(self) -> Listener:
        return self._on_progress or as_lines(lambda line: print(f"regatta: {line}", file=sys.stderr, flush=True))

    def _follow(self, handle: Handle, listener: Listener) -> object:
        """Wait for an operation's result, and pass on the progress that the coordinator reports."""

        def read() -> Progress | None:
            with suppress(Unavailable):
                return self.progress.read().get(handle.id)
            return None

        with reporting(read, listener):
            return handle.result()

    def _end_open_blocks(self) -> None:
        unread = [handle.id for reference in reversed(self._streamed.valuerefs()) if (handle := reference())]
        self._end_waits()  # This comes first, or a stream's reader would take the cancelled rollouts for results.
        abandon_rollouts(self.tickets, unread)
        for pauses in list(self._pauses.values()):
            pauses.close()

    def _start_rollout(self, task_id: str, prompt: Prompt | None, sampling: Mapping[str, Any]) -> Handle[RolloutResult]:
        if (result := sampling.get("continues")) is None:
            return self._send_rollout(task_id, prompting.arguments(prompt, sampling, self.text))
        if prompt is not None or len(sampling) > 1:
            raise InvalidRequest("continues: a rollout keeps its prompt and settings, so give no others", "continues")
        return continuing.start(self, task_id, result, self._send_rollout)

    def _send_rollout(self, task_id: str, arguments: Mapping[str, Any]) -> Handle[RolloutResult]:
        handle = self.submit_as(task_id, GENERATE, arguments)
        handle.discard_when_read = True
        return cast("Handle[RolloutResult]", handle)


class AsyncCalls(AsyncRollouts):
    """`await client.aio.publish(...)` and so on. Cancelling ends a rollout, but not an operation."""

    def __init__(self, client: Client) -> None:
        super().__init__(client, client.encode, client._start_rollout)
        self.publish = on_a_thread(client.publish)
        self.update_weights = on_a_thread(client.update_weights)
        self.rollback = on_a_thread(client.rollback)
        self.pin = on_a_thread(client.pin)
        self.unpin = on_a_thread(client.unpin)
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
        self.read_episode = on_a_thread(client.read_episode)
        self.end_episode = on_a_thread(client.end_episode)
