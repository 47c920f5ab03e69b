"""`POST /v1/score`."""

import threading

from fastapi import APIRouter, Request, Response
from starlette.requests import ClientDisconnect

from orchestrator.api.http.bodies import answer_in_pool
from orchestrator.api.http.context import Context
from orchestrator.api.http.replies import reply
from orchestrator.api.http.schemas import takes
from orchestrator.client import scoring
from orchestrator.protocol.operations import Score

router = APIRouter()


@router.post("/v1/score")
@takes(Score)
async def score(request: Request, services: Context) -> Response:
    """Return `{logprobs, weight_version, run}`: the log-probabilities of given tokens under one version.

    `logprobs` has the shape of `token_ids`, and is 0 off `loss_mask`. Nothing is archived.
    """
    asked, has_left = await answer_in_pool(request, services, lambda _, body: Score.parse(body)), threading.Event()

    def check() -> None:
        if has_left.is_set():
            raise ClientDisconnect

    try:
        async with services.waits.interruptible(request.receive):
            return await services.pools.scoring.run(lambda: reply(scoring.answer(services.client, asked, check)))
    finally:
        has_left.set()
