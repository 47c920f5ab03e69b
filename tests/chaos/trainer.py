"""A trainer that samples and updates without stopping, and notes what it was told."""

import json
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

import httpx
from safetensors.numpy import load_file

from orchestrator import Client, pad
from orchestrator.errors import Conflict, InvalidRequest, NotFound, RolloutFailed, Unavailable, UpdateRefused
from orchestrator.ledger.watcher import Follower
from orchestrator.protocol import operations
from orchestrator.protocol.columns import BASIC
from orchestrator.protocol.rollouts import Sampling
from tests.chaos.agent import Agent
from tests.chaos.constraints import draw_constraint
from tests.chaos.diverging import DivergingTrainer
from tests.chaos.orders import PATIENCE, Orders, VersionNotes
from tests.chaos.side_trainer import SIDE
from tests.chaos.stock_sender import StockSender
from tests.deltas import save_model, save_slime_delta, stepped
from tests.logs import samples_in

PASSING = "passing"
"""A policy that is made and dropped again and again, as TRL's adapters are."""
HYBRID = "qwen3_5_moe"
AGENTS = 3
LONG_EVERY = 3.0
"""Seconds between two long rollouts, whose results are stored in pieces or stay packed."""


@dataclass
class Asked:
    n: int
    max_tokens: int
    policy: str | None = None
    pin: tuple | None = None
    """The label and the run of the version that it asked for, which was pinned or served."""
    accepted: bool = False
    delivered: list | None = None
    """The token ids of each sample, as far as they arrived."""
    whole: bool = False
    allowed: list | None = None
    """Its constraint's mask, as `draw_constraint` gives it."""
    experts_start: int | None = None
    """Its `routed_experts_start`, if it asked for routed experts."""
    seeded: dict | None = None
    """The sampling fields of a large group, which is drawn again after the run."""
    joined: dict | None = None
    """The last result that `continue_rollout` was given or gave, if it was to be continued."""


@dataclass
class Notes:
    rollouts: dict = field(default_factory=dict)
    """By prompt, which is different each time."""
    episodes: dict = field(default_factory=dict)
    """By id, what an agent saw of each."""
    weights: dict = field(default_factory=dict)
    """By policy and then by version, the folders of its full weights and of any adapter."""
    replaced_at: dict = field(default_factory=dict)
    """In the same way, when the next update returned."""
    scores: dict = field(default_factory=dict)
    """By rollout id, the scores that the fleet has taken."""
    stock: list = field(default_factory=list)
    """The task ids of each task or chain that the stock Celery app has sent."""
    counts: Counter = field(default_factory=Counter)


class Trainer:
    """It trains the default policy, and samples from every policy."""

    def __init__(self, client, api_url, model_type, models, adapters, folder, seed):
        self.notes, self._versions = Notes(), VersionNotes(folder)
        self._client, self._models, self._adapters, self._folder = client, models, adapters, folder
        self._model_type = model_type
        self._http = httpx.Client(base_url=api_url, timeout=PATIENCE, trust_env=False)
        self._orders = Orders(client, api_url, random.Random(f"{seed} orders"))
        self._scorer = Client(client.celery_url)
        self._scorer.runs = None  # It scores for every policy, whoever trains that now.
        self._numbers = count()
        self._stopping = threading.Event()
        self._served, self._full, self._pin = ("0", 0), ("0", models[0]), None
        self._versions.intend(None, "0", 0, models[0])
        self._versions.intend(SIDE, "1", 0, models[1])
        self._orders.give(operations.UPDATE_WEIGHTS, policy=SIDE, model_path=str(models[1]))
        self._make_passing_policy("0", 0, adapters[0])
        orders = Orders(client, api_url, random.Random(f"{seed} diverging orders"))
        diverging = DivergingTrainer(client, orders, models[0], folder, self.notes.counts, self._stopping)
        samplers = [self._sample_with_client, self._sample_over_http] * 2
        samplers += [self._sample_long, self._sample_with_masks, self._sample_in_parts, self._sample_large_group]
        self._pool = ThreadPoolExecutor(len(samplers) + AGENTS + 3)
        self._loops = [
            self._pool.submit(self._sample, way, random.Random(f"{seed} {i}")) for i, way in enumerate(samplers)
        ]
        agent = Agent(self._http, self.notes, self._stopping)
        self._loops += [self._pool.submit(agent.play, random.Random(f"{seed} agent {i}")) for i in range(AGENTS)]
        stock = StockSender(client.celery_url, self.notes, self._new_rollout, self._stopping)
        self._loops.append(self._pool.submit(stock.send, random.Random(f"{seed} stock")))
        self._loops.append(self._pool.submit(diverging.train, random.Random(f"{seed} diverging")))
        self._loops.append(self._pool.submit(self._update, random.Random(seed)))

    @property
    def has_failed(self):
        return any(loop.done() for loop in self._loops)

    def stop(self):
        """Raises whatever a trainer should never have seen. The side policy's trainer must have ended."""
        self._stopping.set()
        self._orders.take_over(SIDE)
        for loop in as_completed(self._loops, 2 * PATIENCE):  # The first failure is the cause of any others.
            loop.result()
        self._http.close()
        self._scorer.close()
        for policy in (None, SIDE, PASSING):
            self.notes.weights[policy] = self._versions.read(policy, "weights")
            self.notes.replaced_at[policy] = self._versions.read(policy, "replaced_at")

    def _new_rollout(self, chance):
        number = next(self._numbers)
        prompt = [3 + number // 62_500, 3 + number // 250 % 250, 3 + number % 250, *range(9, chance.randint(9, 40))]
        asked = self.notes.rollouts[tuple(prompt)] = Asked(chance.randint(1, 3), chance.randint(1, 90))
        return prompt, asked

    def _sample(self, way, chance):
        while not self._stopping.is_set():
            prompt, asked = self._new_rollout(chance)
            if way == self._sample_long:
                asked.n, asked.max_tokens = chance.choice([2, 10]), chance.randint(410, 460)
            elif way == self._sample_large_group or chance.random() < 0.1:
                asked.n = chance.randint(4, 14)
            asked.policy = chance.choice([None, None, None, None, SIDE, SIDE, PASSING])
            may_name = asked.policy is None and chance.random() < 0.4
            asked.pin = chance.choice([self._pin, self._served]) if may_name else None
            if way == self._sample_in_parts:  # Its weights must still be served when it goes on.
                asked.policy, asked.pin = chance.choice([None, SIDE]), None
            sampling = {"n": asked.n, "max_tokens": asked.max_tokens, "ignore_eos": True, "policy": asked.policy}
            sampling["priority"] = chance.choice([-1, 0, 0, 0, 1])
            if way not in (self._sample_long, self._sample_with_masks):
                constraint, asked.allowed = draw_constraint(chance)
                sampling |= constraint
            if self._model_type == HYBRID and way != self._sample_over_http and chance.random() < 0.5:
                asked.experts_start = chance.choice([0, chance.randint(0, len(prompt))])
                sampling |= {"return_routed_experts": True, "routed_experts_start": asked.experts_start}
            try:
                way(prompt, asked, sampling | dict(zip(("weight_version", "run"), asked.pin or (), strict=False)))
            except RolloutFailed:
                pass
            except (NotFound, InvalidRequest):  # The policy has just been dropped, or the version unpinned.
                assert not asked.accepted and (asked.pin or asked.policy == PASSING)
            except (Unavailable, httpx.TransportError):
                if way != self._sample_over_http and asked.accepted:
                    raise
                time.sleep(0.2)

    def _sample_with_client(self, prompt, asked, sampling):
        handle = self._client.submit(operations.GENERATE, {"prompt_token_ids": prompt, **sampling}, stream=True)
        asked.accepted, entries = True, []
        handle.watch(Follower(entries.extend)).result(PATIENCE)
        asked.delivered = [sample["token_ids"] for sample in samples_in(entries, asked.n, BASIC)]
        result, asked.whole = handle.result(PATIENCE), True
        if not asked.allowed and result["prompt_token_ids"]:
            self._score_again(pad([result]), asked.policy)

    def _score_again(self, batch, policy):
        """The version of the batch's last token must give its own tokens their bits, if it is still loaded."""
        if not batch.loss_mask.any():
            return
        label, run = batch.versions[batch.loss_mask][-1], batch.runs[batch.loss_mask][-1]
        own = (batch.versions == label) & (batch.runs == run) & ~batch.stale_kv
        with suppress(Unavailable, InvalidRequest, NotFound, RolloutFailed):
            scores = self._client.score(batch, policy=policy, weight_version=label, run=run, timeout=PATIENCE)
            self.notes.counts["batches with other scores"] += scores[own].tolist() != batch.logprobs[own].tolist()
            self.notes.counts["batches scored"] += 1

    def _sample_large_group(self, prompt, asked, sampling):
        sampling |= {"seed": prompt[2]}
        if not asked.allowed:  # Samples that keep to a few tokens repeat themselves, so many drafts are accepted.
            sampling |= {"logit_bias": {"20": 12.0, "21": 10.0}, "logprobs_mode": "raw_logprobs"}
        asked.seeded = {name: value for name, value in sampling.items() if name in Sampling.model_fields}
        self._sample_with_client(prompt, asked, sampling)
        self._stopping.wait(1)

    def _sample_long(self, prompt, asked, sampling):
        handle = self._client.submit(operations.GENERATE, {"prompt_token_ids": prompt, "logprobs": 128, **sampling})
        asked.accepted = True
        samples = handle.result(PATIENCE)["samples"]
        assert all(len(sample["top_logprobs"]) == len(sample["token_ids"]) for sample in samples)
        asked.delivered, asked.whole = [sample["token_ids"] for sample in samples], True
        self._stopping.wait(LONG_EVERY)

    def _sample_with_masks(self, prompt, asked, sampling):
        sampling |= {"top_k": 20, "return_sampling_mask": True, "logprobs_mode": "raw_logprobs"}
        handle = self._client.submit(operations.GENERATE, {"prompt_token_ids": prompt, **sampling})
        asked.accepted = True
        for sample in handle.result(PATIENCE)["samples"]:
            pairs = zip(sample["token_ids"], sample["sampling_mask"], strict=True)
            assert all(token in mask and len(mask) >= 20 for token, mask in pairs)
        self._score(handle.id, prompt, asked)
        self._stopping.wait(1)

    def _score(self, rollout_id, prompt, asked):
        """Once the call has returned, the scores must reach the archive, whatever it answered."""
        scores = {"reward": [prompt[2] + index / 4 for index in range(asked.n)]}
        with suppress(Unavailable):
            self._scorer.record_scores(rollout_id, scores)
            self.notes.scores[rollout_id] = scores

    def _sample_in_parts(self, prompt, asked, sampling):
        sampling["tags"] = {"prompt": str(prompt[:3])}
        handle = self._client.submit(operations.GENERATE, {"prompt_token_ids": prompt, **sampling})
        asked.accepted = True
        self._stopping.wait(0.3)
        with suppress(Unavailable, Conflict):  # A take-over may overtake the abort.
            handle.cancel() if prompt[2] % 2 else self._scorer.abort(tags=sampling["tags"])
        asked.joined = handle.result(PATIENCE)
        asked.delivered = [sample["token_ids"] for sample in asked.joined["samples"]]
        while "continuation" in asked.joined:
            try:
                asked.joined = self._client.continue_rollout(asked.joined)
                self.notes.counts["continuations"] += 1
            except Unavailable:
                time.sleep(0.2)
        self._score(asked.joined["id"], prompt, asked)

    def _sample_over_http(self, prompt, asked, sampling):
        body = {"prompt": prompt, "stream": True, "return_token_ids": True, "model": sampling.pop("policy"), **sampling}
        session = {"X-Session-ID": str(prompt[2] % 3)}
        with self._http.stream("POST", "/v1/completions", json=body, headers=session) as reply:
            if reply.status_code == 503:
                raise Unavailable("Redis is away")
            if reply.status_code in (400, 404):
                raise InvalidRequest(reply.read().decode())
            reply.raise_for_status()
            asked.accepted, asked.delivered = True, [[] for _ in range(asked.n)]
            for line in reply.iter_lines():
                event = json.loads(line[6:]) if line.startswith("data: {") else {}
                if "error" in event:
                    return
                for choice in event.get("choices", ()):
                    asked.delivered[choice["index"]] += choice["token_ids"]
                asked.whole = asked.whole or line == "data: [DONE]"

    def _update(self, chance):
        give, counts, run, step = self._orders.give, self.notes.counts, 0, 0
        for number in count(1):
            if self._stopping.wait(chance.uniform(0.1, 1)):
                return
            mode = chance.choice([None, None, None, None, "keep", "keep", "wait", "abort"])
            if mode:
                assert give(operations.PAUSE, mode=mode)["paused"]
            if asleep := chance.random() < 0.15:
                tags = chance.choice([["weight"], ["kv_cache"], ["kv_cache", "weight"]])
                assert give(operations.SLEEP, tags=tags)["asleep"] == tags
            step += 1
            update = self._publish(chance, number, str(step), run)
            assert (update["version"], update["changed"], update["paused"]) == (str(step), True, bool(mode)), update
            counts.update({"updates": 1, "updates stored as deltas": bool(update.get("delta"))})
            counts.update({"updates that were adapters": "base" in update, "updates while asleep": asleep})
            if chance.random() < 0.2:
                self._move_pin()
            if chance.random() < 0.15:
                next_run = give(operations.DROP_POLICY, policy=PASSING)["run"]
                self._make_passing_policy(str(number), next_run, chance.choice(self._adapters))
                counts["policies dropped"] += 1
            if asleep:
                self._wake_up()
            if mode and chance.random() < 0.15:  # It behaves like a new trainer, which finds the fleet paused.
                taken = self._orders.take_over()
                assert (taken["run"], taken["paused"], taken["version"]) == (run + 1, False, str(step)), taken
                run, step = run + 1, 0
                counts["take-overs of the default policy"] += 1
            elif mode:
                assert not give(operations.RESUME)["paused"]

    def _publish(self, chance, number, label, run):
        kind = chance.choice(["whole", "step", "step", "step", "delta", "delta", "adapter"]) if number > 1 else "whole"
        adapter = chance.choice(self._adapters) if kind == "adapter" else None
        path = whole = adapter or self._models[number % len(self._models)]
        if kind in ("step", "delta"):
            whole, delta = self._next_step(number)
            path = delta if kind == "delta" else whole
        if not adapter:
            self._full = label, whole
        self._versions.intend(None, label, run, self._full[1], adapter)
        kv_cache = chance.choice(["recompute", "recompute", "recompute", "keep"])
        update = self._orders.give(operations.UPDATE_WEIGHTS, model_path=str(path), version=label, kv_cache=kv_cache)
        self._versions.replaced(None, *self._served)
        self._served = label, run
        return update

    def _move_pin(self):
        old, (label, run) = self._pin, self._served
        self._orders.give(operations.PIN, version=label, run=run)
        self._pin = label, run
        self.notes.counts["pins"] += 1
        if old:
            self._orders.give(operations.UNPIN, version=old[0], run=old[1])

    def _make_passing_policy(self, label, run, adapter):
        self._versions.intend(PASSING, label, run, self._full[1], adapter)
        made = self._orders.give(operations.UPDATE_WEIGHTS, policy=PASSING, model_path=str(adapter), version=label)
        assert (made["created"], made["run"]) == (True, run)
        self._client.runs.note(operations.UPDATE_WEIGHTS, made)  # The order may have gone over HTTP.

    def _wake_up(self):
        """A wake-up fails, as it should, when a fault takes every worker meanwhile. The trainer then asks again."""
        for _ in range(3):
            try:
                assert not self._orders.give(operations.WAKEUP)["asleep"]
                return
            except UpdateRefused as error:
                assert "left no engine" in str(error)
        raise AssertionError("three wake-ups in a row left no engine")

    def _next_step(self, number):
        """Change a few of the full version's values, so that workers patch it. Return it whole and as a delta."""
        base, folder = self._full
        served = load_file(folder / "model.safetensors")
        tensors = stepped(served, number)
        whole = save_model(tensors, self._folder / f"stepped-{number}", model_type=self._model_type)
        return whole, save_slime_delta(served, tensors, self._folder / "deltas", number, base=base)
