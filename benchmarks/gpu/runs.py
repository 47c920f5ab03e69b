"""Drives an engine directly, as a worker would."""

from typing import Any

from benchmarks.gpu.models import prompt, rollout
from tests.engine.chunks import Sample, chunks_of
from workers.engine import Engine


def finish(engine: Engine, *rollouts: Any) -> list[list[Sample]]:
    samples = [[Sample() for _ in range(one.n)] for one in rollouts]
    lanes = {str(index): one.policy or "" for index, one in enumerate(rollouts)}
    for (name, lane), one in zip(lanes.items(), rollouts, strict=True):
        engine.add(name, one, lane=lane)
    while engine.has_work:
        for name, chunks in chunks_of(engine.step_columns(), lanes).items():
            for chunk in chunks:
                samples[int(name)][chunk.sample].extend(chunk)
    return samples


def bits_agree(engine: Engine, length: int, tokens: int, crowd: int) -> dict[str, bool]:
    """Whether a sample that was drawn alone has the same bits among `crowd` other groups, and scored as a prompt."""
    vocab = engine.architecture.vocab_size
    ids = prompt(length, vocab, 0)
    ((alone,),) = finish(engine, rollout(ids, max_tokens=tokens, cache_salt="alone"))
    others = [rollout(prompt(3 + 37 * seed, vocab, seed), n=8, max_tokens=tokens + seed) for seed in range(1, crowd)]
    # One copy computes its prompt beside the others, and one finds it in the prefix cache. Both lead a group.
    copies = [rollout(ids, n=crowd, max_tokens=tokens, cache_salt=salt) for salt in ("crowd", "alone")]
    *_, fresh, cached = finish(engine, *others, *copies)
    ((scored,),) = finish(engine, rollout(ids + alone.token_ids, max_tokens=1, prompt_logprobs=0))
    assert scored.prompt_scores is not None
    if not any(alone.logprobs):
        raise RuntimeError("every log-probability is 0, so the kernels have computed nothing")
    scores = scored.prompt_scores["logprobs"][length:]
    return {"in a crowd": alone == fresh[0] and fresh == cached, "scored": scores == alone.logprobs}
