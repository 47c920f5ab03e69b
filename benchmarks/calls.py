"""How long the other things that users call take: through the client, HTTP and the command, small and large."""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import click
import httpx
import numpy as np

from benchmarks.servers import Server, regatta
from benchmarks.workloads import Figures, prompt
from orchestrator import Client, pad
from orchestrator.archive.database import archive_path
from orchestrator.archive.writer import Writer
from orchestrator.cli.commands import cli
from orchestrator.discovery import private_url
from tests.archive.making import ended, sample
from tests.stack import ROOT, clean_environment

SMALL, LARGE = 8, 512
"""The tokens of a prompt, and about those of a chat's history."""
SCORED = {"small": (1, 8, 8), "large": (8, 192, 24)}
"""A scored group's samples, the tokens of its prompt, and those of each sample."""
EXPORTED = 500, 8, 256
"""A large export's rollouts, the samples of each, and the tokens of each sample and prompt."""
_QUICK_REPEATS = 5

Call = Callable[[], object]


def _ms(times: int, prepare: Callable[[], Call]) -> float:
    """Return the median time of the calls that `prepare` makes. Its own work is not counted."""
    spans = []
    for _ in range(times):
        call, began = prepare(), time.perf_counter()
        call()
        spans.append(time.perf_counter() - began)
    return round(1000 * statistics.median(spans), 1)


def _python(*words: object, given: str = "", **variables: str) -> None:
    environment = clean_environment() | {"PYTHONPATH": str(ROOT)} | variables
    command = [sys.executable, *map(str, words)]
    subprocess.run(command, input=given.encode(), stdout=subprocess.DEVNULL, env=environment, check=True)


def command_starts(rounds: int) -> Figures:
    """Processor ms until each command can read its arguments, beside Python's own start and the client's import."""

    def cost(*words: str) -> int:
        spent = []
        for _ in range(rounds):
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            _python(*words)
            spent.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
        return round(1000 * min(spent))

    figures = {"python": cost("-c", ""), "import": cost("-c", "from orchestrator import Client")}
    figures["--help"] = cost("-m", "orchestrator", "--help")
    return figures | {
        name: cost("-m", "orchestrator", name, "--help") for name in cli.list_commands(click.Context(cli))
    }


def _post(http: httpx.Client, url: str, body: dict[str, Any]) -> Any:
    return http.post(url, json=body).raise_for_status().json()


def _group(samples: int, prompt_length: int, length: int) -> Any:
    """Its prompt is new, so no cache has it."""
    ending = {"logprobs": [0.0] * length, "weight_versions": [], "finish_reason": "length"}
    drawn = [{"token_ids": prompt(length), **ending} for _ in range(samples)]
    return {"prompt_token_ids": prompt(prompt_length), "samples": drawn}


def _over_openai_routes(http: httpx.Client, rounds: int, chat_url: Callable[[], str]) -> Figures:
    """These go to the peer too. A turn adds a few words to a history that the server has seen, and draws one token."""
    shared, figures, numbers = {"model": http.get("/v1/models").json()["data"][0]["id"], "max_tokens": 1}, {}, count()

    def one_token(length: int) -> Call:
        return partial(_post, http, "/v1/completions", shared | {"prompt": prompt(length)})

    def turn(url: str, messages: list[Any]) -> None:
        messages.append({"role": "user", "content": f"And {next(numbers)}?"})
        reply = _post(http, url, shared | {"messages": messages})["choices"][0]["message"]
        messages.append({"role": "assistant", "content": reply["content"]})

    def scoring(size: str) -> Call:
        rows = pad([_group(*SCORED[size])]).token_ids.tolist()
        return partial(_post, http, "/v1/completions", shared | {"prompt": rows, "prompt_logprobs": 0})

    for size, length, times in (("small", SMALL, rounds * _QUICK_REPEATS), ("large", LARGE, rounds)):
        figures[f"one token, {size}, HTTP"] = _ms(times, partial(one_token, length))
        next_turn = partial(turn, chat_url(), [{"role": "system", "content": " go" * length}])
        next_turn()
        figures[f"turn, {size}, HTTP"] = _ms(rounds * _QUICK_REPEATS, partial(partial, next_turn))
        figures[f"score, {size}, prompt_logprobs"] = _ms(times, partial(scoring, size))
    return figures


def _fill(data_dir: Path) -> None:
    (rollouts, n, length), chance = EXPORTED, np.random.default_rng(0)

    def drawn() -> Any:
        one = sample(chance.integers(100, 30_000, length))
        one.tokens.logprobs[:] = -chance.exponential(size=length)
        return one

    def rollout(name: int) -> Any:
        tokens = {"prompt_token_ids": drawn().tokens.token_ids, "samples": [drawn() for _ in range(n)]}
        return ended(name, n=n, tags={"size": "large"}, **tokens)

    with closing(Writer(archive_path(data_dir), 2**30)) as writer:
        writer.add([rollout(name) for name in range(rollouts)])


class _Fleet:
    """The calls that only Regatta has."""

    def __init__(self, client: Client, http: httpx.Client, data_dir: Path, rounds: int) -> None:
        self._client, self._http, self._data_dir, self._rounds = client, http, data_dir, rounds

    def figures(self) -> Figures:
        figures = {}
        for size, length in (("small", SMALL), ("large", LARGE)):
            ways = self._one_token(length) | self._scoring(size) | self._audit(size) | self._export(size)
            for (name, way), prepare in ways.items():
                is_quick = size == "small" and way != "command"
                figures[f"{name}, {size}, {way}"] = _ms(
                    self._rounds * _QUICK_REPEATS if is_quick else self._rounds, prepare
                )
        for words in (["--help"], ["status"], ["resume"], ["episodes"]):
            figures[f"regatta {words[0]}"] = _ms(self._rounds, partial(self._command, *words))
        return figures

    def _command(self, *words: object, given: str = "") -> Call:
        return partial(_python, "-m", "orchestrator", *words, given=given, REGATTA_DATA_DIR=str(self._data_dir))

    def _one_token(self, length: int) -> dict[tuple[str, str], Callable[[], Call]]:
        def row() -> str:
            return json.dumps({"prompt_token_ids": prompt(length), "max_tokens": 1})

        return {
            ("one token", "client"): lambda: partial(self._client.generate, prompt(length), max_tokens=1),
            ("one token", "command"): lambda: self._command("generate", given=row()),
        }

    def _scoring(self, size: str) -> dict[tuple[str, str], Callable[[], Call]]:
        group = partial(_group, *SCORED[size])

        def body() -> dict[str, Any]:
            batch = pad([group()])
            return {"token_ids": batch.token_ids.tolist(), "loss_mask": batch.loss_mask.tolist()}

        return {
            ("score", "client"): lambda: partial(self._client.score, pad([group()])),
            ("score", "HTTP"): lambda: partial(_post, self._http, "/v1/score", body()),
            ("score", "command"): lambda: self._command("score", given=json.dumps(group())),
        }

    def _audit(self, size: str) -> dict[tuple[str, str], Callable[[], Call]]:
        """It checks a group like the one that is scored, which has only just ended."""
        n, prompt_length, length = SCORED[size]

        def after_a_group(call: Call) -> Call:
            self._client.generate(prompt(prompt_length), n=n, max_tokens=length, ignore_eos=True)
            return call

        return {
            ("audit", "client"): partial(after_a_group, partial(self._client.audit, last=1)),
            ("audit", "command"): partial(after_a_group, self._command("audit", "--last", 1)),
        }

    def _export(self, size: str) -> dict[tuple[str, str], Callable[[], Call]]:
        """A small export is of one rollout, which has only just ended."""
        filters: Any = {"tag": "size:large", "limit": 1000} if size == "large" else {"order": "newest", "limit": 1}
        flags = [f"--{name}={value}" for name, value in filters.items()]

        def after_a_rollout(call: Call) -> Call:
            self._client.generate(prompt(SMALL), max_tokens=1)
            return call

        def over_http() -> None:
            page = {"next": ""}
            while page["next"] is not None:
                query = filters | {"view": "text", "after": page["next"]}
                page = self._http.get("/v1/rollouts", params=query).raise_for_status().json()
                page["next"] = page["next"] if size == "large" else None

        keywords = {"tags": {"size": "large"}} if size == "large" else filters
        calls = {
            "client": lambda: list(self._client.list_rollouts(text=True, **keywords)),
            "HTTP": over_http,
            "command": self._command("rollouts", *flags),
        }
        return {("export", way): partial(after_a_rollout, call) for way, call in calls.items()}


def of_regatta(folder: Path, model: str, flags: str, rounds: int) -> Figures:
    """A cold start has a new --data-dir, and a warm one the same again. Both find the kernels compiled."""
    own = Path(tempfile.mkdtemp(dir=folder))
    server, data_dir = regatta(own, "calls", model, flags), own / "calls"
    try:
        figures = {"cold start": round(1000 * server.start())}
        server.stop()
        _fill(data_dir)
        figures["warm start"] = round(1000 * server.start())
        with Client(private_url(data_dir), on_progress=lambda _: None) as client:
            figures |= _over_openai_routes(
                server.http, rounds, lambda: client.episode()["base_url"] + "/chat/completions"
            )
            return figures | _Fleet(client, server.http, data_dir, rounds).figures()
    finally:
        server.stop()


def of_peer(peer: Server, rounds: int) -> Figures:
    try:
        return {"warm start": round(1000 * peer.start())} | _over_openai_routes(
            peer.http, rounds, lambda: "/v1/chat/completions"
        )
    finally:
        peer.stop()


def calls(folder: Path, model: str, flags: str, rounds: int, peer: Server | None) -> Figures:
    """Milliseconds for each call. The two servers run one after the other."""
    ours = {"regatta": of_regatta(folder, model, flags, rounds)}
    if peer is None:
        return ours
    print(json.dumps(ours), file=sys.stderr)  # These figures are not lost if the peer then fails.
    return ours | {"peer": of_peer(peer, rounds)}
