"""Answers a request for samples, in any dialect: submit, wait or stream, and stop the rollouts if the caller leaves."""

import asyncio
import hashlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from orchestrator.api.generation import places
from orchestrator.api.generation.deltas import Delta, DeltaTracker, TextRules
from orchestrator.api.generation.models import UnknownModel
from orchestrator.api.generation.submission import Submission
from orchestrator.api.http.bodies import Json, parse_object, read_body
from orchestrator.api.http.context import Services
from orchestrator.api.http.events import Framing
from orchestrator.api.http.in_flight import ROLLOUT_BYTES, size_of
from orchestrator.errors import Overloaded, RegattaError
from orchestrator.protocol import json_pieces
from orchestrator.protocol.log_reader import LogReader
from orchestrator.protocol.rollouts import Rollout
from orchestrator.protocol.tokens import Tokens
from orchestrator.text.trials import impatiently

_REPLY_PART_BYTES, _STREAM_PART_BYTES = 2**20, 2**16
_MAX_LOADS = 8
"""Other loads may push an adapter out before its rollouts are submitted, so a request may have to load it again."""
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def _num_mask_ids(tokens: Tokens) -> int:
    return int(tokens.masks.counts.sum()) if tokens.masks else 0


class Generation(ABC):
    """One parsed request: its checked rollouts, and how its dialect formats their samples.

    It lives while the request waits, so it keeps nothing of the body that its reply does not need.
    """

    framing = Framing()
    task_ids: list[str]
    prompt_only = False
    """Set when the request only scores its prompt. A rollout always draws a token, which the reply then omits."""

    def __init__(self, rollouts: list[Rollout], aliases: list[str], rules: TextRules, *, stream: bool) -> None:
        self.rollouts, self.aliases, self.rules, self.stream = rollouts, aliases, rules, stream
        self._trackers: dict[tuple[int, int], DeltaTracker] = {}

    def deltas(self, prompt: int, log: LogReader) -> Iterator[Delta]:
        """Take what is new in a rollout's log, as one delta for each sample."""
        prompt_ids = self.rollouts[prompt].prompt_token_ids
        for index, segment in log.take().items():
            if (prompt, index) not in self._trackers:
                self._trackers[prompt, index] = DeltaTracker(prompt, index, self.rules, prompt_ids)
            delta = self._trackers[prompt, index].advance(segment, log.prompt)
            yield delta.without_output() if self.prompt_only else delta

    def by_delta(self, deltas: list[Delta], render: Callable[[Delta], Json]) -> object:
        """A JSON array with an item for each delta. The items of a large reply are made only as they are sent."""
        longest_prompt = max(len(rollout.prompt_token_ids) for rollout in self.rollouts)
        parts = (delta.tokens for delta in deltas)
        weight = max((longest_prompt + len(part)) * (1 + part.width) + _num_mask_ids(part) for part in parts)
        return json_pieces.array(len(deltas), lambda rows: list(map(render, deltas[rows])), weight)

    @abstractmethod
    def document(self, deltas: list[Delta]) -> object:
        """Build the reply of a request that is not streamed, from one delta for each sample."""

    @abstractmethod
    def events(self, delta: Delta) -> Iterable[object]:
        """Build the stream's events for one delta."""

    def last_events(self) -> Iterable[object]:
        return ()

    def accepted(self) -> None:  # noqa: B027
        """This is called on a thread, once all the rollouts have been submitted. An error cancels them."""

    def second_try(self, logs: list[LogReader]) -> list[Rollout]:
        """Return the rollouts to draw in place of those that have ended, if these make no whole reply."""
        return []

    async def before_sending(self, delta: Delta) -> None:  # noqa: B027
        """This is awaited for each delta, before the caller is sent any of it."""


Read = Callable[[Services, Json], Generation]


async def generate(request: Request, services: Services, read: Read) -> Response:
    """An adapter in --weights-dir is loaded if it is new or has changed, and the request begins again."""
    places.QUERY.check(request.query_params)
    share = request.state.share
    body = await read_body(request, services, share)
    for _ in range(_MAX_LOADS):
        try:
            return await _answer(request, services, read, body, Submission(services, share))
        except UnknownModel as error:
            async with services.waits.interruptible(request.receive):
                if not await services.on_demand.load(error.name):
                    raise
    raise Overloaded("model: too many adapters are being loaded on demand at once; try again", "model")


async def _answer(
    request: Request, services: Services, read: Read, body: bytearray, submission: Submission
) -> Response:
    accept, streaming = partial(_accept, services, read, body, request.headers.get("x-session-id"), submission), False
    try:
        async with services.waits.interruptible(request.receive):
            generation = await submission.start(accept, len(body))
            if not generation.stream:
                logs = await submission.whole_logs()
                if rollouts := generation.second_try(logs):
                    submission.release()
                    submission, generation.rollouts = Submission(services, submission.share), rollouts
                    await submission.start(partial(_submit, generation, submission), 0)
                    logs = await submission.whole_logs()
                return await _whole_reply(services, generation, logs)
        streaming = True
        return _EventStream(services, generation.framing, _events(generation, submission), submission.release)
    finally:
        if not streaming:
            submission.release()


def _in_session(rollouts: list[Rollout], session: str) -> list[Rollout]:
    """A session is only a hint, so a value that would not do as a `session_id` is hashed and not refused.

    An episode's turn keeps its own session.
    """
    if len(session) > 200 or not session.isprintable():
        session = hashlib.sha256(session.encode()).hexdigest()
    named = {"session_id": session}
    return [one.model_copy(update=named) if session and one.session_id is None else one for one in rollouts]


def _submit(generation: Generation, submission: Submission) -> None:
    submission.submit(generation.rollouts, generation.aliases, stream=generation.stream)
    generation.task_ids = submission.task_ids


def _accept(services: Services, read: Read, body: bytearray, session: str | None, submission: Submission) -> Generation:
    """Read and submit a request. It then holds only what its `Generation` keeps, and that is what its share counts."""
    fields = parse_object(body)
    with impatiently():
        generation = read(services, fields)
    if name := services.on_demand.outdated(rollout.policy for rollout in generation.rollouts):
        raise UnknownModel.called(name, "default")
    generation.rollouts = _in_session(generation.rollouts, session or str(fields.get("session_id") or ""))
    _submit(generation, submission)
    if len(generation.task_ids) == len(generation.rollouts):  # There are fewer if the caller has left.
        generation.accepted()
    body.clear()
    kept = size_of(vars(generation), vars(generation.framing))
    submission.share.hold(kept + ROLLOUT_BYTES * len(generation.rollouts))
    return generation


def _gather(pieces: Iterator[bytes], size: int) -> bytes:
    """Join the next pieces. The result is shorter than `size` only if there are no more."""
    gathered = []
    for piece in pieces:
        gathered.append(piece)
        size -= len(piece)
        if size <= 0:
            break
    return b"".join(gathered)


async def _whole_reply(services: Services, generation: Generation, logs: list[LogReader]) -> Response:
    def render() -> tuple[list[Delta], object]:
        deltas = [delta for prompt, log in enumerate(logs) for delta in generation.deltas(prompt, log)]
        return deltas, generation.document(deltas)

    deltas, document = await services.pools.render.run(render)
    for delta in deltas:
        await generation.before_sending(delta)
    return await reply_in_parts(services, document)


async def reply_in_parts(services: Services, document: object) -> Response:
    """A large reply is made part by part, as fast as its caller reads it."""
    next_part = partial(services.pools.render.run, _gather, json_pieces.encode(document), _REPLY_PART_BYTES)
    first = await next_part()
    if len(first) < _REPLY_PART_BYTES:
        return Response(first, media_type="application/json")

    async def parts(part: bytes) -> AsyncIterator[bytes]:
        while part:
            yield part
            part = await next_part()

    return StreamingResponse(parts(first), media_type="application/json")


async def _parts(framing: Framing, events: Iterable[object]) -> AsyncIterator[bytes]:
    frames = chain.from_iterable(map(framing.frame, events))
    while part := _gather(frames, _STREAM_PART_BYTES):
        yield json_pieces.escape_line_breaks(part)
        if len(part) >= _STREAM_PART_BYTES:
            await asyncio.sleep(0)


async def _events(generation: Generation, submission: Submission) -> AsyncIterator[bytes]:
    async for prompt, log, ended in submission.progress():
        if generation.rollouts[prompt].prompt_logprobs is not None and log.prompt is None and not ended:
            continue  # Each sample's first delta shows the scores, which come with sample 0.
        deltas = list(generation.deltas(prompt, log))
        for delta in deltas:
            await generation.before_sending(delta)
        async for part in _parts(generation.framing, chain.from_iterable(map(generation.events, deltas))):
            yield part
    async for part in _parts(generation.framing, generation.last_events()):
        yield part


class _EventStream(Response):
    def __init__(
        self, services: Services, framing: Framing, frames: AsyncIterator[bytes], release: Callable[[], None]
    ) -> None:
        super().__init__()
        self._waits, self._framing, self._frames, self._release = services.waits, framing, frames, release

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        failure = None
        with suppress(ClientDisconnect):
            try:
                await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
                async with self._waits.interruptible(receive):
                    async for frames in self._frames:
                        # This waits while the caller is not reading, and so does the reading of the log.
                        await send({"type": "http.response.body", "body": frames, "more_body": True})
            except RegattaError as error:
                failure = error
            finally:
                self._release()
            await send({"type": "http.response.body", "body": self._framing.ending(failure)})
