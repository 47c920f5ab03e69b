"""Checks that each rollout and episode of a chaos run is in the archive as it ended."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from orchestrator.archive import documents
from orchestrator.archive.database import archive_path
from orchestrator.archive.query import EpisodeQuery, Page
from orchestrator.archive.reader import Reader
from orchestrator.protocol import json_pieces
from tests.archive.making import scan
from tests.stack import until

_COMPARED = ("token_ids", "logprobs", "weight_versions", "finish_reason", "stop_reason")


@dataclass
class Kept:
    rollouts: list
    """Each has its `id`, the `task` that ended it last, its `prompt_token_ids`, `samples`, `error` and `scores`."""
    accepted: set
    """The ids of the rollouts that belong in the archive, from Redis's append-only file."""
    missed: dict
    episodes: list
    """As `GET /v1/episodes` lists them."""


def read_archive(stack):
    with suppress(AssertionError):  # The checker names what is left.
        until(lambda: not stack.client.status()["archive"]["backlog"], timeout=60)
    accepted = set()
    for write in stack.redis_writes():
        match write:
            case [b"ZADD", b"regatta:open", _, task_id]:
                accepted.add(task_id.decode())
            case [b"HSET", ticket, b"unarchived", _]:
                accepted.remove(ticket.decode().removeprefix("regatta:ticket:"))
    reader = Reader(archive_path(stack.data_dir))
    rollouts = [_as_result(*found) for found in scan(reader)]
    page = documents.episodes(Page(list(EpisodeQuery(limit=2**31).follow(reader.episodes)), None))
    episodes = json.loads(b"".join(json_pieces.encode(page)))["episodes"]
    return Kept(rollouts, accepted, stack.client.status()["archive"]["missed"], episodes)


def _as_result(rollout, scores):
    samples = [
        dict(zip(_COMPARED, (tokens.token_ids.tolist(), tokens.logprobs.tolist(), *rest), strict=True))
        for tokens, *rest in rollout.samples
    ]
    result = {"prompt_token_ids": rollout.prompt_token_ids.tolist(), "samples": samples}
    return result | {"id": rollout.id, "task": rollout.task, "error": rollout.error, "scores": scores}


def archive_problems(kept, results, scores):
    """`results` has those of the rollouts that succeeded, and `scores` those that the fleet has taken."""
    times = Counter(rollout["id"] for rollout in kept.rollouts)
    yield from (f"task {task_id} is archived {count} times" for task_id, count in times.items() if count > 1)
    yield from (f"task {task_id} does not belong in the archive" for task_id in times.keys() - kept.accepted)
    # `results` is in the order of the endings, so each id is left with its last leg.
    last_legs = {result["id"]: task_id for task_id, result in results.items()}
    replaced = {task_id for task_id, result in results.items() if last_legs[result["id"]] != task_id}
    absent = kept.accepted - replaced - {rollout["task"] for rollout in kept.rollouts}
    yield from (f"task {task_id} is not archived" for task_id in absent)
    if kept.missed:
        yield f"the archive has missed rollouts: {kept.missed}"
    for rollout in kept.rollouts:
        result = results.get(rollout["task"])
        samples = [{name: sample[name] for name in _COMPARED} for sample in result["samples"]] if result else []
        prompt = result and result["prompt_token_ids"]  # A full Redis leaves a long prompt out of a record.
        is_same = rollout["samples"] == samples and prompt in (None, rollout["prompt_token_ids"])
        if not is_same or bool(rollout["error"]) == bool(result):
            yield f"task {rollout['id']} is archived otherwise than it ended"
    archived_scores = {rollout["id"]: rollout["scores"] for rollout in kept.rollouts}
    for task_id, given in scores.items():
        if archived_scores.get(task_id) != given:
            yield f"the archive has lost the scores of task {task_id}"


def archived_episode_problems(kept, episodes):
    """Each episode that its agent ended must be there once, as that ending gave it."""
    for episode_id, played in episodes.items():
        found = [episode for episode in kept.episodes if episode["id"] == episode_id]
        if len(found) != 1:
            yield f"episode {episode_id} is archived {len(found)} times"
        # The archive names the default policy as the served model.
        elif any(found[0][name] != value for name, value in played.readings[-1].items() if name != "policy"):
            yield f"episode {episode_id} is archived otherwise than it ended"
