"""Reads a chaos run's history against the promises. Only placement.py's reference uses the product's code."""

import math
from collections import Counter, defaultdict

from tests.chaos.archive import archive_problems, archived_episode_problems
from tests.chaos.audit import audit_problems
from tests.chaos.diverging import FIRST_ID_OF_A_DIVERGING_PROMPT, is_overflow
from tests.chaos.orders import named
from tests.chaos.placement import changed_samples, count_drafts
from tests.chaos.stock_sender import lost_tasks
from tests.chaos.trajectories import FIRST_ID_OF_A_CHAT, as_result, episode_problems, turns_of
from tests.chaos.transfers import WHOLE, transfer_problems
from tests.checks import largest_gap, version_key

TOLERANCE = 1e-3
OUTDATED = "an order from a trainer that had been taken over from"
OVERFLOW = "an overflow of the diverging policy"
EXPECTED = ("RolloutFailed", OUTDATED, OVERFLOW)


def _kind(error):
    message = str(error["exc_message"][0])
    if "overflow" in message:
        return OVERFLOW if is_overflow(message) else message
    is_outdated = "policy 'side'" in message and error["exc_type"] in ("Conflict", "Overtaken")
    is_outdated |= "comes from another run" in message  # An abort may run only after a later take-over.
    return OUTDATED if is_outdated else error["exc_type"]


def results_by_task(history):
    succeeded = ((task_id, record["result"]) for task_id, record in history.writes if record["status"] == "SUCCESS")
    return {
        task_id: result for task_id, result in succeeded if "samples" in result and task_id not in history.questions
    }


def check(history):
    """The violations, and figures that show how much there was to check."""
    endings = defaultdict(list)
    for task_id, record in history.writes:
        endings[task_id] += [record] if record["status"] in ("SUCCESS", "FAILURE", "REVOKED") else []
    violations = [f"task {task_id} ended {len(found)} times" for task_id, found in endings.items() if len(found) != 1]
    lost = lost_tasks(
        history.notes.stock, lambda task_id: next((one["status"] for one in endings.get(task_id, ())), None)
    )
    violations += [f"a stock Celery app's task {task_id} was lost" for task_id in lost]
    violations += [f"{name} has a traceback, or an engine that ended by itself" for name in history.tracebacks]

    records = [found[0] for task_id, found in endings.items() if found and task_id not in history.questions]
    errors = Counter(_kind(record["result"]) for record in records if record["status"] != "SUCCESS")
    violations += [f"{count} tasks failed with {kind}" for kind, count in errors.items() if kind not in EXPECTED]
    stored = results_by_task(history)
    results = list(stored.values())
    violations += archive_problems(history.archive, stored, history.notes.scores)
    violations += archived_episode_problems(history.archive, history.notes.episodes)
    violations += audit_problems(history.audits)
    violations += transfer_problems(history.transfers, history.writes)
    # Turns and continuations may rightly repeat a prompt. They are checked as episodes and as joined results.
    # The diverging policy's trainer checks its own.
    joined = {prompt: asked.joined for prompt, asked in history.notes.rollouts.items() if asked.joined}
    continued = {prompt[:3] for prompt in joined}
    prompts = [(tuple(result["prompt_token_ids"]), result) for result in results if result["prompt_token_ids"]]
    repeated = (FIRST_ID_OF_A_CHAT, FIRST_ID_OF_A_DIVERGING_PROMPT)
    single = [pair for pair in prompts if pair[0][0] not in repeated and pair[0][:3] not in continued]
    by_prompt = dict(single) | joined
    if len(dict(single)) != len(single):
        violations.append("a rollout was run as two tasks")
    unanswered = [
        prompt for prompt, asked in history.notes.rollouts.items() if asked.accepted and prompt not in by_prompt
    ]
    if len(unanswered) > errors["RolloutFailed"]:
        violations.append(f"{len(unanswered)} accepted rollouts have no result")

    violations += changed_samples(history.redrawn, by_prompt)
    if wrong := history.notes.counts["batches with other scores"]:
        violations.append(f"score gave {wrong} batches other bits than they were drawn with")

    began = {}
    for prompt, sample, position, version, when in history.draws:
        key = (tuple(prompt), sample, position, version)
        began[key] = min(when, began.get(key, math.inf))
    gaps = [0.0]

    def against_weights(result, asked, pin=None, experts_start=None):
        weights = history.notes.weights[asked.policy]
        spans = (span for sample in result["samples"] for span in sample["weight_versions"])
        if unknown := set(map(version_key, spans)) - weights.keys():
            yield f"it names versions that nobody published: {unknown}"
            return
        gaps.append(largest_gap(result, weights, asked.allowed, experts_start))
        if gaps[-1] == math.inf and experts_start is not None:
            yield "its routed experts are not its version's"
        elif gaps[-1] > TOLERANCE:
            yield f"a log-probability is {gaps[-1]:.3g} off its version's"
        yield from _late_tokens(result, {} if pin else history.notes.replaced_at[asked.policy], began)

    for prompt, result in by_prompt.items():
        asked = history.notes.rollouts[prompt]
        problems = [*_against_request(result, asked), *against_weights(result, asked, asked.pin, asked.experts_start)]
        violations += [f"rollout {prompt[:3]}: {problem}" for problem in problems]
    for episode_id, played in history.notes.episodes.items():
        problems = list(episode_problems(played, stored))
        problems += [one for turn in turns_of(played.readings[-1]) for one in against_weights(as_result(*turn), played)]
        violations += [f"episode {episode_id}: {problem}" for problem in problems]

    samples = [sample for result in results for sample in result["samples"]]
    return violations, {
        "faults": dict(sorted(history.faults.items())),
        **history.notes.counts,
        "updates of the side policy": len(history.notes.replaced_at["side"]),
        "updates over a process group": len(history.transfers.confirmed),
        "transfers broken on purpose": sum(kind not in WHOLE for kind, _ in history.transfers.sent.values()),
        "orders refused after a take-over": errors[OUTDATED],
        "rollouts of pinned versions": sum(bool(history.notes.rollouts[prompt].pin) for prompt in by_prompt),
        "rollouts of other policies": sum(bool(history.notes.rollouts[prompt].policy) for prompt in by_prompt),
        "constrained rollouts": sum(bool(history.notes.rollouts[prompt].allowed) for prompt in by_prompt),
        "samples with routed experts": sum(bool(sample.get("routed_experts")) for sample in samples),
        **_episode_figures(list(history.notes.episodes.values())),
        "tasks of a stock Celery app": sum(map(len, history.notes.stock)),
        "tokens compared with whole groups": sum(len(token_ids) for token_ids, _ in history.redrawn.values()),
        "accepted drafts among those": count_drafts(history.redrawn, history.draws),
        "packed results": sum("packed" in result for result in results),
        "samples of over 400 tokens": sum(len(sample["token_ids"]) > 400 for sample in samples),
        "rollouts": len(results),
        "rollouts given up": errors["RolloutFailed"],
        "updates and rollouts that overflowed": errors[OVERFLOW],
        "rollouts archived": len(history.archive.rollouts),
        "episodes archived": len(history.archive.episodes),
        "rollouts scored": len(history.notes.scores),
        "audits": len(history.audits),
        "tokens audited": sum(result["checked"]["tokens"] for result in history.audits),
        "tokens": sum(len(sample["token_ids"]) for sample in samples),
        "tokens drawn twice": len(history.draws) - len({key[:3] for key in began}),
        "samples that span versions": sum(len(sample["weight_versions"]) > 1 for sample in samples),
        "samples aborted": sum(sample["finish_reason"] == "abort" for sample in samples),
        "largest log-probability gap": float(max(gaps)),
    }


def _episode_figures(episodes):
    trajectories = [trajectory for played in episodes for trajectory in played.readings[-1]["trajectories"]]
    versions = [set(map(version_key, trajectory["weight_versions"])) for trajectory in trajectories]
    return {
        "episodes": len(episodes),
        "turns answered": sum(len(played.given) for played in episodes),
        "turns that went on from another": sum(bool(given.parent) for played in episodes for given in played.given),
        "trajectories by their cause": Counter(trajectory["branched"] or "first" for trajectory in trajectories),
        "trajectories that span versions": sum(len(found) > 1 for found in versions),
    }


def _against_request(result, asked):
    ids = [sample["token_ids"] for sample in result["samples"]]
    if len(ids) != asked.n:
        yield f"{len(ids)} samples for n={asked.n}"
    for sample in result["samples"]:
        length, ending = len(sample["token_ids"]), (sample["finish_reason"], sample["stop_reason"])
        if ending != (("length", None) if length == asked.max_tokens else ("abort", None)) or length > asked.max_tokens:
            yield f"{length} tokens and {ending} for a budget of {asked.max_tokens}"
        if asked.pin and any(version_key(span) != named(*asked.pin) for span in sample["weight_versions"]):
            yield "a version other than the pinned one drew some of it"
    for delivered, stored in zip(asked.delivered or ids, ids, strict=False):
        if delivered != (stored if asked.whole else stored[: len(delivered)]):
            yield "its stream differs from its record"


def _late_tokens(result, replacements, began):
    prompt = tuple(result["prompt_token_ids"])
    for index, sample in enumerate(result["samples"]):
        for span in sample["weight_versions"]:
            replaced_at = replacements.get(version_key(span), math.inf)
            times = [began.get((prompt, index, place, span["version"])) for place in range(span["start"], span["end"])]
            if None in times:
                yield f"no engine drew one of its tokens on version {span['version']}"
            elif max(times) > replaced_at:
                yield f"a token was started on version {span['version']} after the next update had returned"
