"""The log-probabilities of given tokens under one version. Each row is a rollout that rescores, as in an audit."""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from orchestrator.client.batch import Batch
from orchestrator.client.handle import Handle, abandon_rollouts
from orchestrator.client.holds import Hold
from orchestrator.client.prompts import plain
from orchestrator.client.submitting import Submitter
from orchestrator.errors import DeadlineExceeded, InvalidRequest, Overloaded, RegattaError, RolloutFailed
from orchestrator.ledger.shielding import shielded
from orchestrator.protocol.operations import Score, ScoreOptions
from orchestrator.protocol.weights import Version

MAX_OPEN_ROWS, MAX_OPEN_TOKENS = 512, 2**22
"""A call has at most this much in Redis at once, however large its batch is."""
_CHECK_INTERVAL = 0.5

Check = Callable[[], object]
"""It is called between waits, and ends the scoring by raising."""


class _Row(NamedTuple):
    number: int
    ids: np.ndarray
    """The ids up to the last one that is scored."""
    first: int
    """The position of the first one that is scored. The ids before it may come from the prefix cache."""

    @property
    def prompt(self) -> str:
        return xxh3_64_hexdigest(self.ids[: self.first].tobytes())

    def arguments(self) -> dict[str, Any]:
        rescore = {"prompt_length": self.first, "last_token_id": int(self.ids[-1])}
        # Rows are steered to the worker that has their prompt only if that is most of their work.
        session = f"score {self.prompt}" if 2 * self.first > len(self.ids) else None
        return {"prompt_token_ids": self.ids[:-1], "rescore": rescore, "session_id": session}


def score_batch(client: Submitter, batch: Batch, options: Mapping[str, Any]) -> NDArray[np.float32]:
    asked = ScoreOptions.parse({name: plain(value) for name, value in options.items()})
    if not (hasattr(batch, "token_ids") and hasattr(batch, "loss_mask")):
        raise InvalidRequest(f"batch: give what pad returns, not a {type(batch).__name__}", "batch")
    try:
        ids, mask = np.asarray(batch.token_ids), np.asarray(batch.loss_mask, np.bool_)
    except ValueError:
        raise InvalidRequest("batch: its rows must have one length, as pad makes them", "batch") from None
    if ids.ndim != 2 or ids.shape != mask.shape or ids.dtype.kind not in "iu":
        raise InvalidRequest("batch: token_ids must be rows of integers, and loss_mask must have their shape", "batch")
    logprobs = np.zeros(ids.shape, np.float32)
    fill(client, list(logprobs), list(ids), list(mask), asked)
    return logprobs


def answer(client: Submitter, asked: Score, check: Check) -> dict[str, Any]:
    """Return what the route and the task answer: `logprobs` in the shape of `token_ids`, and whose they are."""
    ids = [np.asarray(row) for row in asked.token_ids]
    masks = [np.array(row, np.bool_) for row in asked.loss_mask or (np.arange(len(row)) > 0 for row in ids)]
    logprobs = [np.zeros(len(row)) for row in ids]
    version = fill(client, logprobs, ids, masks, asked, check)
    return {"weight_version": version.label, "run": version.run, "logprobs": [row.tolist() for row in logprobs]}


def _rows(ids: Sequence[np.ndarray], masks: Sequence[np.ndarray]) -> list[_Row]:
    """Rows with one prompt come together, so that the prefix cache still has it."""
    by_prompt: dict[str, list[_Row]] = {}
    for number, (own, mask) in enumerate(zip(ids, masks, strict=True)):
        if len(scored := np.flatnonzero(mask)):
            if not scored[0]:
                raise InvalidRequest(
                    f"loss_mask: row {number} scores its first token, which nothing predicts", "loss_mask"
                )
            row = _Row(number, own[: scored[-1] + 1], int(scored[0]))
            if (least := row.ids.min()) < 0:
                raise InvalidRequest(f"token_ids: row {number} has id {least}, outside the vocabulary", "token_ids")
            by_prompt.setdefault(row.prompt, []).append(row)
    return [row for rows in by_prompt.values() for row in rows]


def fill(
    client: Submitter,
    logprobs: Sequence[np.ndarray],
    ids: Sequence[np.ndarray],
    masks: Sequence[np.ndarray],
    asked: ScoreOptions,
    check: Check = lambda: None,
) -> Version:
    """Write each row's log-probabilities into its array in `logprobs`, and return the version that gave them."""
    deadline, rows = time.monotonic() + (asked.timeout or math.inf), _rows(ids, masks)
    with Hold(client, asked.policy, asked.weight_version, asked.run) as hold:
        questions = _Questions(client, rows, hold.lane.version, asked)
        try:
            while questions:
                check()
                hold.renew()
                if time.monotonic() > deadline:
                    raise DeadlineExceeded(f"{len(questions)} rows were not scored within {asked.timeout:g} s")
                questions.ask()
                if answered := questions.take_oldest(min(_CHECK_INTERVAL, max(deadline - time.monotonic(), 0))):
                    row, scores = answered
                    place = slice(row.first, len(row.ids))
                    logprobs[row.number][place] = np.where(masks[row.number][place], scores, 0)
        finally:
            questions.abandon()
    return hold.lane.version


class _Questions:
    def __init__(self, client: Submitter, rows: list[_Row], version: Version, asked: ScoreOptions) -> None:
        self._client, self._unasked = client, deque(rows)
        self._open: deque[tuple[_Row, Handle]] = deque()
        self._open_tokens = 0
        self._shared: dict[str, Any] = {"max_tokens": 1, "prompt_logprobs": 0, "priority": asked.priority}
        self._shared |= {"policy": asked.policy or client.policy, "weight_version": version.label, "run": version.run}
        self._shared |= {"temperature": asked.temperature or 1.0, "logprobs_mode": "tempered_logprobs"}

    def __len__(self) -> int:
        return len(self._unasked) + len(self._open)

    def ask(self) -> None:
        while self._unasked and len(self._open) < MAX_OPEN_ROWS and self._open_tokens < MAX_OPEN_TOKENS:
            try:
                shielded(self._send_next)
            except Overloaded:
                if not self._open:
                    raise
                return

    def take_oldest(self, seconds: float) -> tuple[_Row, list[float]] | None:
        """Wait for its scores. A row that was aborted, as by the pause around an update, is asked again."""
        row, handle = self._open[0]
        with suppress(TimeoutError):
            result = handle.result(seconds)
            self._open.popleft()
            self._open_tokens -= len(row.ids)
            if scores := result["prompt_logprobs"]:
                return row, scores["logprobs"][1:]
            if cause := result["samples"][0]["stop_reason"]:
                raise RolloutFailed(f"row {row.number} ended without its scores ({cause})")
            self._unasked.appendleft(row)
        return None

    def abandon(self) -> None:
        abandon_rollouts(self._client.tickets, [handle.id for _, handle in reversed(self._open)])

    def _send_next(self) -> None:
        row = self._unasked[0]
        try:
            self._open.append((row, self._client.send_rollout(row.arguments() | self._shared)))
        except RegattaError as error:
            error.add_note(f"This is row {row.number}.")
            raise
        self._unasked.popleft()
        self._open_tokens += len(row.ids)
