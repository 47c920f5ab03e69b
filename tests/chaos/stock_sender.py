"""A stock Celery app that sends rollouts, chains of them and operations. It knows nothing of tickets."""

from celery import Celery
from kombu.exceptions import OperationalError
from redis import RedisError

from orchestrator.protocol import operations

_ENDINGS = ("SUCCESS", "FAILURE", "REVOKED")


class StockSender:
    def __init__(self, url, notes, new_rollout, stopping):
        """`new_rollout` gives a prompt that no other rollout has, and the note of it."""
        self._app = Celery("stock", broker=url, set_as_current=False)
        self._notes, self._new_rollout, self._stopping = notes, new_rollout, stopping

    def send(self, chance):
        while not self._stopping.wait(chance.uniform(0, 0.5)):
            kind = chance.choice(["rollout"] * 6 + ["chain", "operation"])
            if kind == "operation":
                steps = [(self._task(operations.ABORT, {"req_ids": ["nobody"]}, chance), None)]
            else:
                steps = [self._rollout(chance) for _ in range(1 + (kind == "chain"))]
            (first, asked), *rest = steps
            try:
                first.apply_async(chain=[task for task, _ in rest], retry=False)
            except (OperationalError, RedisError):  # Redis is away or full, and the sender has been told.
                continue
            self._notes.stock.append([task.options["task_id"] for task, _ in steps])
            if asked:
                asked.accepted = True
        self._app.close()

    def _rollout(self, chance):
        prompt, asked = self._new_rollout(chance)
        asked.n, asked.max_tokens = 1, chance.randint(1, 4)
        arguments = {"prompt_token_ids": prompt, "max_tokens": asked.max_tokens, "ignore_eos": True}
        return self._task(operations.GENERATE, arguments, chance), asked

    def _task(self, name, arguments, chance):
        options = {"queue": operations.queue_for(name), "priority": chance.choice([0, 0, 0, 3, 9])}
        return self._app.signature(
            name, kwargs=arguments, immutable=True, task_id=f"stock-{chance.getrandbits(64)}", **options
        )


def lost_tasks(sent, status_of):
    """Yield each task that should have ended and has not. A chain stops at a task that does not succeed."""
    for chain in sent:
        for task_id in chain:
            status = status_of(task_id)
            if status not in _ENDINGS:
                yield task_id
            if status != "SUCCESS":
                break
