"""How long a page of the archive takes with a million samples in it, against 100,000."""

import random
import statistics
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.workloads import Figures, alternate, compare, settle
from orchestrator.archive import documents
from orchestrator.archive.query import Query
from orchestrator.archive.reader import Reader
from orchestrator.archive.records import EndedRollout
from orchestrator.archive.scoring import Scoring
from orchestrator.archive.writer import Writer
from orchestrator.protocol import json_pieces
from orchestrator.protocol.tokens import Segment, Tokens

_GROUP, _GROUPS_EACH_STEP, _TOKENS, _PAGE = 8, 125, 32, 50
_NEVER_TOGETHER = "never_together"
"""Two common filters that no rollout passes together. This reads all of one's index, so it is reported apart."""


def _group(chance: random.Random, step: int, number: int) -> EndedRollout:
    tokens = Tokens.unscored(range(_TOKENS))
    tokens.logprobs[:] = -0.25
    spans = [{"version": str(step), "start": 0, "end": _TOKENS}]
    is_side = number % 4 == 0
    return EndedRollout(
        id=f"{chance.getrandbits(128):032x}",
        ended_at=time.time(),
        policy="side" if is_side else "main",
        policy_id="1" if is_side else "",
        tags={"step": str(step), "task": chance.choice(["math", "code"]), "split": "eval" if number < 5 else "train"},
        settings={"n": _GROUP},
        prompt_token_ids=np.arange(_TOKENS),
        samples=[Segment(tokens, spans, "length" if chance.random() < 0.02 else "stop") for _ in range(_GROUP)],
    )


def _fill(path: Path, steps: int) -> Reader:
    """A group with a cut-off sample gets a low reward, so the best such groups lie far down the order of rewards."""
    chance = random.Random(0)
    with closing(Writer(path, 2**32)) as writer:
        for step in range(steps):
            batch = [_group(chance, step, number) for number in range(_GROUPS_EACH_STEP)]
            writer.add(batch)
            scores = []
            for group in batch:
                is_cut = any(sample.finish_reason == "length" for sample in group.samples)
                scores.append(Scoring(group.id, {"reward": [chance.random() - is_cut] * _GROUP}))
            writer.add_scores(scores)
    return Reader(path)


def _queries(reader: Reader, steps: int) -> dict[str, Query]:
    middle = str(steps // 2)
    fields = {
        "tag": {"tag": [f"step:{middle}"]},
        "version": {"version": middle},
        "policy": {"policy": "side", "order": "newest"},
        "finish_reason": {"finish_reason": "length", "after": reader.page(Query(version=middle, limit=1)).next},
        "three_filters": {"tag": ["split:eval", "task:code"], "policy": "side"},
        "no_match": {"tag": ["task:none"], "finish_reason": "stop"},
        "rare_and_common": {"tag": ["split:train"], "version": str(steps - 1), "finish_reason": "stop"},
        _NEVER_TOGETHER: {"tag": ["task:math", "task:code"]},
        "no_such_score": {"sort": "gap", "policy": "main"},
        "worst": {"sort": "reward"},
        "worst_of_version": {"sort": "reward", "version": middle, "policy": "main"},
        "best_cut_off": {"sort": "-reward", "finish_reason": "length", "tag": ["task:math"]},
    }
    return {name: Query.parse(own | {"limit": _PAGE}) for name, own in fields.items()}


def _page_ms(reader: Reader, query: Query) -> float:
    def once() -> float:
        start = time.perf_counter()
        b"".join(json_pieces.encode(documents.page(reader.page(query))))
        return (time.perf_counter() - start) * 1000

    return statistics.median(once() for _ in range(15))


def archive_pages(folder: Path, rounds: int, samples: int = 1_000_000) -> Figures:
    """Milliseconds to find a page and make its JSON, as the API does, for each of several queries."""
    steps = samples // (_GROUP * _GROUPS_EACH_STEP)
    pages = {}
    for size, its_steps in (("large", steps), ("small", steps // 10)):
        reader = _fill(folder / f"archive-{size}" / "rollouts.sqlite3", its_steps)
        for name, query in _queries(reader, its_steps).items():
            pages.setdefault(name, {})[size] = partial(_page_ms, reader, query)
    settle()
    figures = {name: compare(alternate(rounds, **sizes), "large", "small") for name, sizes in pages.items()}
    worst = max(one["ratio"] for name, one in figures.items() if name != _NEVER_TOGETHER)
    return {"worst_ratio": worst, **figures}
