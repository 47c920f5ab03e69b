"""Compares a chaos run's episodes with what their agents were given, and with the records of their turns."""

from collections import Counter

from tests.checks import version_key

FIRST_ID_OF_A_CHAT = 1


def as_result(trajectory, turn):
    """A turn in the shape of a rollout's result."""
    start, end = turn["start"], turn["end"]
    spans = [span for span in trajectory["weight_versions"] if start <= span["start"] < end]
    sample = {name: trajectory[name][start:end] for name in ("token_ids", "logprobs")}
    sample["weight_versions"] = [span | {"start": span["start"] - start, "end": span["end"] - start} for span in spans]
    return {"prompt_token_ids": trajectory["token_ids"][:start], "samples": [sample]}


def turns_of(reading):
    return [(trajectory, turn) for trajectory in reading["trajectories"] for turn in trajectory["turns"]]


def episode_problems(played, results):
    """`results` has the stored result of each rollout that succeeded, by task id."""
    for given in played.given:
        before = given.parent and given.parent.prompt + given.parent.token_ids
        if before and given.prompt[: len(before)] != before:
            yield "a turn's prompt does not begin with the ids of the turn before it"
    for reading in played.readings:
        for trajectory in reading["trajectories"]:
            yield from _shape_problems(trajectory, played.max_version_lag)
        yield from _against_agent(reading, played.given)
        for trajectory, turn in turns_of(reading):
            kept, stored = as_result(trajectory, turn), results.get(turn["task_id"])
            (sample,) = kept["samples"]
            if stored and (
                stored["prompt_token_ids"] not in (kept["prompt_token_ids"], None)  # A full Redis leaves it out.
                or any(stored["samples"][0][name] != sample[name] for name in sample)
            ):
                yield "a turn differs from its rollout's record"


def _shape_problems(trajectory, max_version_lag):
    ids, mask, logprobs = (trajectory[name] for name in ("token_ids", "loss_mask", "logprobs"))
    if not len(ids) == len(mask) == len(logprobs):
        yield "a trajectory's lists differ in length"
    with_loss = [place for place, has_loss in enumerate(mask) if has_loss]
    in_turns, in_spans = (
        [place for part in trajectory[name] for place in range(part["start"], part["end"])]
        for name in ("turns", "weight_versions")
    )
    if in_spans != in_turns:
        yield "a trajectory's weight_versions do not cover its turns alone"
    if with_loss != ([] if trajectory["branched"] == "unanswered" else in_turns):
        yield "a trajectory's loss is not on its answered turns alone"
    if max_version_lag is not None and len(set(map(version_key, trajectory["weight_versions"]))) > max_version_lag + 1:
        yield "a trajectory has more versions than max_version_lag allows"


def _against_agent(reading, replies):
    turns = turns_of(reading)
    counts = Counter(turn["task_id"] for _, turn in turns)
    yield from (f"a turn is counted {count} times" for count in counts.values() if count > 1)
    by_id = {turn["task_id"]: (trajectory, turn) for trajectory, turn in turns}
    for given in replies:
        if given.task_id not in by_id:
            yield from ["a turn that was answered is lost"] if given.token_ids else []
            continue
        trajectory, turn = by_id[given.task_id]
        start, end = turn["start"], turn["end"]
        if (trajectory["token_ids"][:start], trajectory["token_ids"][start:end]) != (given.prompt, given.token_ids):
            yield "a trajectory's ids are not those that the agent was given"
        if (trajectory["logprobs"][start:end], turn["finish_reason"]) != (given.logprobs, given.finish_reason):
            yield "a turn's log-probabilities or ending are not those that the agent was given"
        if trajectory["branched"] == "unanswered" and turn is trajectory["turns"][0]:
            yield "a turn that was answered is marked as unanswered"
