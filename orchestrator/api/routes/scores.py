"""`POST /v1/rollouts/{id}/scores`."""

import asyncio

from fastapi import APIRouter, Request, Response

from orchestrator.api.http.bodies import Fields, read_object
from orchestrator.api.http.context import Context
from orchestrator.api.http.dispatch import sender_run
from orchestrator.api.http.replies import reply
from orchestrator.api.http.schemas import InQuery, takes
from orchestrator.client import Handle, scores
from orchestrator.client.handle import new_task_id
from orchestrator.errors import RecordLost
from orchestrator.protocol.operations import RecordScores
from orchestrator.protocol.scores import not_recorded

router = APIRouter()


class _Query(Fields):
    wait: bool = True
    """With false, the answer comes as soon as the scores are queued."""


@router.post("/v1/rollouts/{rollout_id:path}/scores")
@takes(RecordScores.model_fields["scores"].annotation)
async def record_scores(rollout_id: str, query: InQuery[_Query], request: Request, services: Context) -> Response:
    """Give an archived rollout or episode a number for each sample, as in `{"reward": [1, 0]}`.

    The answer is `{id, recorded, reason}`.
    """
    wait, given = query.wait, await read_object(request, services)
    is_a_score = isinstance(given.get("sender_run"), list)
    run = sender_run(request, None if is_a_score else given.pop("sender_run", None))
    sent = await services.pools.episodes.run(
        lambda: scores.send(services.client, new_task_id(), scores.arguments_of(rollout_id, given, run), wait=wait)
    )
    if not isinstance(sent, Handle):
        return reply(sent)
    try:
        async with services.waits.interruptible(request.receive):
            return reply(await asyncio.wait_for(sent, scores.MAX_WAIT))
    except RecordLost as error:
        return reply(not_recorded(rollout_id, error.message))
    except TimeoutError:
        return reply(not_recorded(rollout_id, scores.NO_ANSWER))
