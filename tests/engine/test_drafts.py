"""A step may give a sample several tokens, and that changes no bit. The drafts here come from an earlier run."""

import numpy as np
import pytest

from tests.engine.driving import Run, load, rollout, start


def rollouts(stop_token):
    return [
        rollout(n=2, logprobs=2, prompt_logprobs=1),
        rollout([7, 8], policy="b", max_tokens=7, top_k=3, return_sampling_mask=True),
        rollout(stop_token_ids=[stop_token], cache_salt="stops"),
        rollout([9], presence_penalty=2.0, temperature=0.1),
        rollout([10], min_tokens=3, allowed_token_ids=[5, 6, 7], stop_token_ids=[5]),
    ]


def masks_of(outputs):
    masks = [mask for one in outputs if one.masks for mask in np.split(one.masks.ids, one.masks.bounds[1:-1])]
    return [mask.tolist() for mask in masks if len(mask)]


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("right", [0, 2, 5])
def test_drafts_change_no_sample(model_a, model_b, monkeypatch, right, threads):
    engine, outputs = start(model_a, threads=threads, block_size=4), []
    engine.assign("b", load(engine, model_b), None, "b", 0, keep_kv=False)
    step, plan = engine.step_columns, engine._scheduler.plan
    monkeypatch.setattr(engine, "step_columns", lambda: outputs.append(step()) or outputs[-1])
    asked = rollouts(Run(engine, rollout()).finish()[0][0].token_ids[3])
    outputs.clear()
    expected, masks = Run(engine, *asked).finish(), masks_of(outputs)
    outputs.clear()

    def plan_with_drafts(_drafts, **given):
        drafts = {}
        for sequence, sample in engine._samples.by_sequence.items():
            rollout_id, index = sample.key
            rest = expected[int(rollout_id[1:])][index].token_ids[len(sequence.tokens) - sequence.prompt_length :]
            draft = [*rest[:right], 3, 3]
            drafts[sequence] = draft[: engine._samples.most_of_draft(sequence, draft)]
        return plan(drafts, **given)

    monkeypatch.setattr(engine._scheduler, "plan", plan_with_drafts)
    assert Run(engine, *asked).finish() == expected and masks_of(outputs) == masks
    assert max(one.samples.count(("r0", 1)) for one in outputs) == right + 1
    assert (expected[2][0].finish_reason, len(masks), engine.stats().kv_blocks_used) == ("stop", 7, 0)
