"""Reads a chaos run's history against the promises. It shares no code with the product."""

import math
from collections import Counter, defaultdict

from tests.chaos.orders import named
from tests.checks import largest_gap, version_key

TOLERANCE = 1e-3
OUTDATED = "an order from a trainer that had been taken over from"
EXPECTED = ("RolloutFailed", OUTDATED)


def _kind(error):
    message = str(error["exc_message"][0])
    is_outdated = "policy 'side'" in message and error["exc_type"] in ("Conflict", "Overtaken")
    return OUTDATED if is_outdated else error["exc_type"]


def check(history):
    """The violations, and figures that show how much there was to check."""
    endings = defaultdict(list)
    for task_id, record in history.writes:
        endings[task_id] += [record] if record["status"] in ("SUCCESS", "FAILURE", "REVOKED") else []
    violations = [f"task {task_id} ended {len(found)} times" for task_id, found in endings.items() if len(found) != 1]
    violations += [f"{name} has a traceback" for name in history.tracebacks]

    records = [found[0] for found in endings.values() if found]
    errors = Counter(_kind(record["result"]) for record in records if record["status"] != "SUCCESS")
    violations += [f"{count} tasks failed with {kind}" for kind, count in errors.items() if kind not in EXPECTED]
    results = [
        record["result"] for record in records if record["status"] == "SUCCESS" and "samples" in record["result"]
    ]
    by_prompt = {tuple(result["prompt_token_ids"]): result for result in results}
    if len(by_prompt) != len(results):
        violations.append("a rollout was run as two tasks")
    unanswered = [
        prompt for prompt, asked in history.notes.rollouts.items() if asked.accepted and prompt not in by_prompt
    ]
    if len(unanswered) > errors["RolloutFailed"]:
        violations.append(f"{len(unanswered)} accepted rollouts have no result")

    began = {}
    for prompt, sample, position, version, when in history.draws:
        key = (tuple(prompt), sample, position, version)
        began[key] = min(when, began.get(key, math.inf))
    gaps = [0.0]
    for prompt, result in by_prompt.items():
        asked = history.notes.rollouts[prompt]
        gaps.append(largest_gap(result, history.notes.weights[asked.policy]))
        problems = [*_against_request(result, asked), *_late_tokens(result, asked, began, history)]
        problems += [f"a log-probability is {gaps[-1]:.3g} off its version's"] if gaps[-1] > TOLERANCE else []
        violations += [f"rollout {prompt[:3]}: {problem}" for problem in problems]

    samples = [sample for result in results for sample in result["samples"]]
    return violations, {
        "faults": dict(sorted(history.faults.items())),
        **history.notes.counts,
        "updates of the side policy": len(history.notes.replaced_at["side"]),
        "orders refused after a take-over": errors[OUTDATED],
        "rollouts of pinned versions": sum(bool(history.notes.rollouts[prompt].pin) for prompt in by_prompt),
        "rollouts of other policies": sum(bool(history.notes.rollouts[prompt].policy) for prompt in by_prompt),
        "packed results": sum("packed" in result for result in results),
        "samples of over 400 tokens": sum(len(sample["token_ids"]) > 400 for sample in samples),
        "rollouts": len(results),
        "rollouts given up": errors["RolloutFailed"],
        "tokens": sum(len(sample["token_ids"]) for sample in samples),
        "tokens drawn twice": len(history.draws) - len({key[:3] for key in began}),
        "samples that span versions": sum(len(sample["weight_versions"]) > 1 for sample in samples),
        "samples aborted": sum(sample["finish_reason"] == "abort" for sample in samples),
        "largest log-probability gap": float(max(gaps)),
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


def _late_tokens(result, asked, began, history):
    replacements = {} if asked.pin else history.notes.replaced_at[asked.policy]
    prompt = tuple(result["prompt_token_ids"])
    for index, sample in enumerate(result["samples"]):
        for span in sample["weight_versions"]:
            replaced_at = replacements.get(version_key(span), math.inf)
            times = [began.get((prompt, index, place, span["version"])) for place in range(span["start"], span["end"])]
            if None in times:
                yield f"no engine drew one of its tokens on version {span['version']}"
            elif max(times) > replaced_at:
                yield f"a token was started on version {span['version']} after the next update had returned"
