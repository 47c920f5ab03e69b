"""How the trainers of a chaos run give their orders, and what they note of the weights that they publish."""

import json
import time
import uuid

import httpx

from orchestrator.errors import Conflict, Unavailable, UpdateRefused
from tests.checks import version_key

PATIENCE = 180


class Orders:
    def __init__(self, client, api_url, chance):
        self._client, self._chance = client, chance
        self._http = httpx.Client(base_url=api_url, timeout=PATIENCE, trust_env=False)
        self._runs = {}

    def give(self, task, **arguments):
        """Asks again under the same key, by either road, until there is an answer."""
        key, deadline = uuid.uuid4().hex, time.monotonic() + PATIENCE
        if "policy" in arguments and task.endswith(("pause", "resume", "update_weights")):
            arguments["run"] = self._runs.get(arguments["policy"])
        while time.monotonic() < deadline:
            try:
                if self._chance.random() < 0.5:
                    return self._client.submit(task, arguments, idempotency_key=key).result(PATIENCE)
                route = task.replace("regatta.", "/v1/")
                reply = self._http.post(route, json=arguments, headers={"Idempotency-Key": key})
                for refusal in (UpdateRefused, Conflict):
                    if reply.status_code == refusal.http_status:
                        raise refusal(reply.text)
                if reply.status_code != 503:
                    assert reply.status_code == 200, reply.text
                    return reply.json()["result"]
            except (Unavailable, httpx.TransportError):
                pass
            time.sleep(0.2)
        raise AssertionError(f"{task} got no answer")

    def take_over(self, policy=None):
        taken = self.give("regatta.take_over", policy=policy)
        self._client.runs.note("regatta.take_over", taken)
        self._runs[policy] = taken["run"]
        return taken


def named(label, run):
    """A version as a span names it."""
    return version_key({"version": label, "run": run} if run else {"version": label})


class VersionNotes:
    """A file for each policy, so that the notes outlive a trainer that is killed."""

    def __init__(self, folder):
        self._folder = folder

    def intend(self, policy, label, run, full, adapter=None):
        self._write(policy, label, run, weights=[str(full), str(adapter)] if adapter else [str(full)])

    def replaced(self, policy, label, run):
        """The update after this version has returned."""
        self._write(policy, label, run, replaced_at=time.monotonic())

    def read(self, policy, field):
        path = self._folder / f"versions-{policy}.jsonl"
        rows = [json.loads(line) for line in path.read_text().splitlines()]
        found = {named(row["label"], row["run"]): row[field] for row in reversed(rows) if field in row}
        return {name: tuple(value) if isinstance(value, list) else value for name, value in found.items()}

    def _write(self, policy, label, run, **fields):
        with (self._folder / f"versions-{policy}.jsonl").open("a") as file:
            file.write(json.dumps({"label": label, "run": run} | fields) + "\n")
