"""Penalties, biases, `min_tokens` and grammars stop no step from overlapping, and overlapping changes no bit."""

import pytest

from tests.engine.driving import Run, load, rollout, start, swap
from tests.tiny import EOS_TOKEN_ID, write_tiny_model

SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
A, B, C = (ord(letter) + 3 for letter in "abc")
EVENTS = ["nothing", "preempt", "keep", "recompute", "sleep", "abort", "second base"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [write_tiny_model(tmp_path_factory.mktemp("model"), seed=seed, **SMALL) for seed in range(2)]


def rollouts():
    """Each would draw something else, or end otherwise, by rules that were one token old."""
    ending = {"ignore_eos": False, "max_tokens": 7}
    return [
        rollout(n=2, max_tokens=6, structured_outputs={"regex": "([ab]c)+"}, repetition_penalty=1.5),
        rollout([7], max_tokens=5, logit_bias={A: 60, B: 50, C: 40}, frequency_penalty=2, logprobs=3),
        rollout([8], min_tokens=4, logit_bias={EOS_TOKEN_ID: 100}, **ending),
        rollout([9], structured_outputs={"regex": "aaab"}, allowed_token_ids=[A], **ending),
        rollout([10], min_tokens=3, allowed_token_ids=[A, EOS_TOKEN_ID], logit_bias={A: -50}, **ending),
        rollout([11], max_tokens=7, structured_outputs={"choice": ["\x01\x02\x03"]}),
    ]


def run(folders, kernels, event, *, overlaps):
    blocks = 7 if event == "preempt" else 64
    engine = start(folders[0], kernels=kernels, threads=2, block_size=4, num_kv_blocks=blocks, max_num_seqs=16)
    if not overlaps:
        engine._stepper._runner.may_overlap = lambda *_: False
    going = Run(engine, *rollouts()).step(2)
    assert (engine._stepper.overlapped is not None) == overlaps or (kernels, event) == ("cpu", "preempt")
    if event in ("keep", "recompute"):
        swap(engine, load(engine, folders[1]), "1", 1, keep_kv=event == "keep")
    elif event == "sleep":
        engine.release(weights=False, kv_cache=True)
        engine.restore_kv()
    elif event == "abort":
        engine.drop("r0")
    elif event == "second base":
        engine.assign("b", load(engine, folders[1]), None, "b", 0, keep_kv=False)
        going.add(rollouts()[0].model_copy(update={"policy": "b"}))
    samples = going.finish()
    assert (engine.stats().preemptions > 0, engine.stats().kv_blocks_used) == (event == "preempt", 0)
    return samples


@pytest.mark.parametrize(
    ("kernels", "event"), [*(("cpu", event) for event in EVENTS), ("cuda", "preempt"), ("cuda", "keep")]
)
def test_samples_have_the_same_bits_with_overlap_and_without(folders, kernels, event):
    samples = run(folders, kernels, event, overlaps=True)
    assert samples == run(folders, kernels, event, overlaps=False)
    late, dead, listed, closed = (one[0] for one in samples[2:6])
    assert (len(late.token_ids), late.token_ids[-1]) == (5, EOS_TOKEN_ID)
    assert (dead.token_ids, dead.finish_reason, dead.stop_reason) == ([A, A, A], "abort", "constraint")
    assert (listed.token_ids, closed.token_ids) == ([A, A, A, EOS_TOKEN_ID], [4, 5, 6, EOS_TOKEN_ID])


def test_the_next_layers_are_queued_before_the_wait_and_their_draws_after_it(folders, monkeypatch):
    engine, events = start(folders[0], kernels="cuda"), []
    going, backend = Run(engine, *rollouts()[:2]).step(), engine.backend
    replay, mark = backend._replay, backend.device.mark

    def noted_mark():
        wait = mark()
        return lambda: events.append("wait") or wait()

    monkeypatch.setattr(backend.device, "mark", noted_mark)
    going.step()
    monkeypatch.setattr(backend, "_replay", lambda part, *more: events.append(part.name) or replay(part, *more))
    going.step(2)
    assert events == ["layers", "wait", "head"] * 2
