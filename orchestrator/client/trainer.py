"""What a training loop calls. `Client` inherits most of its methods, from one class for each job."""

from orchestrator.client.aio import AsyncRollouts, on_a_thread
from orchestrator.client.pausing import PauseCount, Paused
from orchestrator.client.weights_calls import WeightsClient
from orchestrator.ledger.shielding import shielded
from orchestrator.protocol.operations import PauseMode
from orchestrator.protocol.progress import Listener


class Client(WeightsClient):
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
        super().__init__(redis_url, policy, on_progress, api_url, api_key)
        self._pauses: dict[str | None, PauseCount] = {}
        self.aio = AsyncCalls(self)
        """The awaitable forms of the calls."""

    @property
    def celery_url(self) -> str:
        """The broker and result backend for a Celery app of the trainer's own."""
        return str(self.celery.conf.broker_read_url)

    def paused(self, mode: PauseMode = "keep", *, policy: str | None = None, timeout: float | None = None) -> Paused:
        """Pause for a `with` or `async with` block, in a mode of `pause`. By default, rollouts go on after it.

        Rollouts that are submitted meanwhile are held, so do not wait for one inside the block. The last of several
        nested blocks resumes, unless the fleet was paused before the first. Ctrl-C resumes too.
        """
        policy = policy or self.policy
        return Paused(self._pauses.setdefault(policy, PauseCount(self, policy)), mode, timeout)

    def close(self) -> None:
        """Close the connection, after ending any `generate_many` stream or `paused` block that is still open."""
        shielded(self._end_open_blocks)  # A Ctrl-C just as a block begins or ends can leave it open.
        super().close()

    def _end_open_blocks(self) -> None:
        self._end_streams()
        for pauses in list(self._pauses.values()):
            pauses.close()


class AsyncCalls(AsyncRollouts):
    """`client.aio` has awaitable forms of the client's blocking calls, with the same arguments.

    They are `generate`, `continue_rollout`, `score`, `publish`, `export`, `status`, `record_scores`, the calls for
    episodes, and the operations. Cancelling ends a rollout, but not `score` or an operation.
    """

    def __init__(self, client: Client) -> None:
        super().__init__(client)
        self.score = on_a_thread(client.score)
        self.publish = on_a_thread(client.publish)
        self.export = on_a_thread(client.export)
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
