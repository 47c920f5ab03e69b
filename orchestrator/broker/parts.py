"""Celery's view of a rollout that runs in parts. Each part is a delivery of the task, but only the first starts it."""

import threading
from typing import Any

from celery.worker import state as worker_state
from celery.worker.request import Request

UNDER_WAY = "regatta_under_way"
"""This header marks a delivery of a task whose start has been announced already."""

_deliveries: dict[str, list["PartRequest"]] = {}
_changing = threading.Lock()


class PartRequest(Request):  # type: ignore[misc]
    """Celery lists, inspects and terminates a task by its id, so one of this process's parts stands for them all."""

    def send_event(self, type: str, **fields: Any) -> None:
        if not (type == "task-started" and self.request_dict.get(UNDER_WAY)):
            super().send_event(type, **fields)

    def on_accepted(self, pid: int, time_accepted: float) -> None:
        with _changing:
            _deliveries.setdefault(self.id, []).append(self)
            super().on_accepted(pid, time_accepted)
            _list_one(self.id)

    def acknowledge(self) -> None:
        """Celery calls this once it has stopped listing the task, however the delivery ended."""
        with _changing:
            _deliveries[self.id] = [other for other in _deliveries.get(self.id, ()) if other is not self]
            _list_one(self.id)
        super().acknowledge()


def _list_one(task_id: str) -> None:
    if not _deliveries[task_id]:
        del _deliveries[task_id]
        return
    first, *others = _deliveries[task_id]
    worker_state.requests[task_id] = first
    for listed in (worker_state.active_requests, worker_state.reserved_requests):
        listed.add(first)
        listed.difference_update(others)
