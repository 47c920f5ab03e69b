"""Draws a chaos run's large groups again, each whole in one engine, and finds how the fleet had placed them."""

import json
from collections import defaultdict

from tests.checks import version_key
from tests.engine import driving


def count_parts(stack):
    """Count the rollouts that two workers drew at once, and the times that a worker gave samples back."""
    split, sizes, given_back = set(), {}, 0
    for name, *arguments in stack.redis_writes():
        if name.upper() == b"HSET" and arguments[1:2] == [b"parts"]:
            parts = json.loads(arguments[2])
            if len({part["holder"] for part in parts.values()}) > 1:
                split.add(arguments[0])
            for claim_id, part in parts.items():
                given_back += len(part["samples"]) < sizes.get(claim_id, 0)
                sizes[claim_id] = len(part["samples"])
    return {"rollouts split among workers": len(split), "times that samples were given back": given_back}


def redraw(model, notes, writes):
    """Return, by prompt and sample, the tokens that each seeded group's samples have under their first versions."""
    by_weights, redrawn = defaultdict(lambda: defaultdict(dict)), {}
    for result in (record["result"] for _, record in writes if record["status"] == "SUCCESS"):
        prompt = tuple(result.get("prompt_token_ids") or ())
        asked = notes.rollouts.get(prompt)
        for index, sample in enumerate(result["samples"] if asked and asked.seeded else ()):
            if (spans := sample["weight_versions"]) and not spans[0].get("stale_kv"):
                by_weights[notes.weights[asked.policy][version_key(spans[0])]][prompt][index] = spans[0]["end"]
    engine = None
    for (full, *adapter), groups in by_weights.items():
        engine = engine or driving.start(model, num_kv_blocks=1024)
        loaded = driving.load(engine, full), driving.load_adapter(engine, *adapter) if adapter else None
        engine.assign("", *loaded, "0", 0, keep_kv=False)
        for prompt, lengths in groups.items():
            samples = driving.generate(engine, driving.rollout(prompt, **notes.rollouts[prompt].seeded))
            for index, length in lengths.items():
                redrawn[prompt, index] = samples[index].token_ids[:length], samples[index].logprobs[:length]
    return redrawn


def count_drafts(redrawn, draws):
    """Count the compared tokens that a step gave to a sample after another. The comparison's engine has no drafts."""
    lengths = {key: len(token_ids) for key, (token_ids, _) in redrawn.items()}
    rows = ((tuple(prompt), index, place, began) for prompt, index, place, _, began in draws)
    compared = [
        (prompt, index, began) for prompt, index, place, began in rows if place < lengths.get((prompt, index), 0)
    ]
    return len(compared) - len(set(compared))


def changed_samples(redrawn, by_prompt):
    for (prompt, index), (token_ids, logprobs) in redrawn.items():
        if prompt not in by_prompt:  # Another check reports that it has no result.
            continue
        sample = by_prompt[prompt]["samples"][index]
        if (sample["token_ids"][: len(token_ids)], sample["logprobs"][: len(logprobs)]) != (token_ids, logprobs):
            yield f"rollout {prompt[:3]}: sample {index} is not what one engine draws for the whole group"
