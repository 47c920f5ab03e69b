"""A Celery message as Kombu stores it in Redis, and what the ledger needs to know of it."""

import base64
import hashlib
import json
import reprlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from uuid import UUID

import numpy as np
from kombu import compression
from kombu.utils import json as kombu_json

from orchestrator.errors import InvalidRequest
from orchestrator.ledger import records
from orchestrator.protocol import earlier_formats
from orchestrator.protocol.operations import ARGUMENTS, DEFAULT_TIMEOUT, GENERATE, Operation
from orchestrator.protocol.policies import RESERVED_NAMES
from orchestrator.protocol.rollouts import MAX_SAMPLES, Arguments, Continues, Labels, LogprobsMode, Rollout, Routing
from orchestrator.protocol.token_ids import TokenIds

ACCEPTED = "regatta_accepted"
ALIAS = "regatta_alias"
STREAM = "regatta_stream"
CLAIM = "regatta_claim"
PROMPT = "regatta_prompt"
"""This header takes a packed prompt from `send_task` to the transport, past Celery's JSON. It is never stored."""

_short = reprlib.Repr()
_short.maxlist, _short.maxdict, _short.maxstring = 4, 8, 120


def describe(fields: dict[str, Any]) -> str:
    """Format arguments as one short line, for Flower."""
    return ", ".join(
        f"{name}=<{len(value)} ids>"
        if name.endswith("_ids") and isinstance(value, list | TokenIds) and len(value) > _short.maxlist
        else f"{name}={_short.repr(value.tolist() if isinstance(value, TokenIds) else value)}"
        for name, value in fields.items()
        if value is not None
    )


def _as_text(value: object) -> str:
    """The script cannot read a lone surrogate."""
    return str(value).encode(errors="backslashreplace").decode()


def tag_digests(tags: Mapping[str, str]) -> list[str]:
    """A ticket has these end to end. Each begins with a space, so a search cannot match parts of two."""
    return [" " + hashlib.sha256(json.dumps(tag).encode()).hexdigest()[:24] for tag in tags.items()]


def read_fleet_mode(client: Any) -> LogprobsMode | None:
    mode: LogprobsMode | None = json.loads(client.hget("regatta:config", "model") or "{}").get("logprobs_mode")
    return mode


def pack_ids(ids: TokenIds) -> bytes:
    """The first byte says how many bytes each id takes, which is the fewest that hold the largest."""
    width = max(-(-ids.largest.bit_length() // 8), 1)
    return bytes([width]) + np.asarray(ids, "<i4").view(np.uint8).reshape(-1, 4)[:, :width].tobytes()


def unpack_ids(packed: bytes) -> np.ndarray:
    narrow = np.frombuffer(packed, np.uint8, offset=1).reshape(-1, packed[0])
    wide = np.zeros((len(narrow), 8), np.uint8)
    wide[:, : packed[0]] = narrow
    return wide.view("<u8").ravel()


@dataclass(frozen=True)
class Envelope:
    message: dict[str, Any]
    prompt: bytes | None = None
    """A rollout's packed prompt. An accepted message leaves the prompt out, and a claim brings it from the ticket."""
    fleet_mode: LogprobsMode | None = None
    """The fleet's `--logprobs-mode`, for a rollout whose message has no mode yet."""

    @classmethod
    def open(cls, message: object) -> "Envelope | None":
        """Parse a message. Return `None` unless it is one of Regatta's tasks in Celery's protocol 2."""
        try:
            fields: Any = kombu_json.loads(message) if isinstance(message, str) else message
            headers = fields["headers"]
            if headers["task"] not in ARGUMENTS or not isinstance(headers["id"], str | int | UUID):
                return None
            headers = headers | {"id": str(headers["id"]).encode().decode()}
            prompt = headers.pop(PROMPT, None)
            return cls(fields | {"headers": headers}, pack_ids(prompt) if isinstance(prompt, TokenIds) else None)
        except (ValueError, KeyError, TypeError):  # Encoding an id that has a lone surrogate raises a ValueError too.
            return None

    @property
    def headers(self) -> dict[str, Any]:
        headers: dict[str, Any] = self.message["headers"]
        return headers

    @property
    def id(self) -> str:
        return str(self.headers["id"])

    @property
    def name(self) -> str:
        return str(self.headers["task"])

    @cached_property
    def _body(self) -> tuple[object, dict[str, Any], object] | None:
        """The positional arguments, the keywords and the canvas, or `None` if they are not JSON."""
        try:
            body = base64.b64decode(self.message["body"])
            if method := self.headers.get("compression"):
                body = compression.decompress(body, method)
            positional, keywords, canvas = json.loads(body)
            return positional, dict(keywords), canvas
        except Exception:  # Each decompressor has errors of its own.
            return None

    @property
    def _keywords(self) -> dict[str, Any]:
        """These are not checked, so they are known without the prompt, and even if one of them is not valid."""
        return self._body[1] if self._body else {}

    def settled(self, read_mode: Callable[[], LogprobsMode | None]) -> "Envelope":
        """A stock Celery app's rollout, or one that an earlier release accepted, may lack its `logprobs_mode`."""
        lacks_mode = self.name == GENERATE and not self._keywords.get("logprobs_mode")
        return replace(self, fleet_mode=read_mode()) if lacks_mode else self

    @property
    def num_samples(self) -> int:
        """A rollout's `n`, or 0 if that is not valid."""
        n = (self._keywords.get("n") or 1) if self._body else 0
        return n if type(n) is int and 0 < n <= MAX_SAMPLES else 0

    @property
    def priority(self) -> int:
        """A rollout's `priority`, or else its Celery message's. One that is not valid counts as 0."""
        given = self._keywords.get("priority")
        try:
            asked = self.message.get("properties", {}).get("priority") if given is None else given
            return Routing.parse({"priority": asked}).priority
        except InvalidRequest:
            return 0

    @property
    def named_weights(self) -> dict[str, Any]:
        """A rollout's policy, pinned version and run."""
        given = self._keywords
        if given.get("policy") in RESERVED_NAMES:
            given = given | {"policy": None}
        names = {"policy": "policy", "version": "weight_version", "run": "run"}
        return {"run": ""} | {name: _as_text(given[key]) for name, key in names.items() if given.get(key) is not None}

    @property
    def tags(self) -> dict[str, str]:
        try:
            return Labels.parse({"tags": self._keywords.get("tags")}).tags
        except InvalidRequest:
            return {}

    @property
    def has_callbacks(self) -> bool:
        """Whether Celery will hand the result to another task."""
        canvas = self._body and self._body[2]
        return isinstance(canvas, dict) and any(canvas.values())

    @cached_property
    def _parsed(self) -> Arguments | InvalidRequest:
        if self._body is None:
            return InvalidRequest("the task's arguments must be JSON")
        positional, keywords, _canvas = self._body
        if self.prompt:
            keywords = keywords | {"prompt_token_ids": unpack_ids(self.prompt)}
        # A chain hands each task the result of the one before, which none of these tasks needs.
        if positional and not self.headers.get("parent_id"):
            return InvalidRequest(f"{self.name} takes keyword arguments only")
        if self.headers.get("eta"):
            return InvalidRequest("eta and countdown are not supported", "eta")
        limits = self.headers.get("timelimit")
        if limits not in (None, [None, None], (None, None)):
            is_soft = isinstance(limits, list | tuple) and limits and limits[0] is None
            name = "soft_time_limit" if is_soft else "time_limit"
            return InvalidRequest(
                f"{name}: not supported; an operation takes `timeout`, and a rollout ends at --rollout-timeout", name
            )
        try:
            if self.name != GENERATE:
                return ARGUMENTS[self.name].parse(keywords)
            parse = earlier_formats.stored_rollout if ACCEPTED in self.headers else Rollout.parse
            return parse(keywords).settled(self.fleet_mode)
        except InvalidRequest as error:
            return error

    def arguments(self) -> Any:
        """The task's checked arguments. Raises `InvalidRequest`."""
        if isinstance(self._parsed, InvalidRequest):
            raise self._parsed
        return self._parsed

    def ticket(self) -> dict[str, Any]:
        """The fields that the script needs in order to accept this task."""
        fields = {"id": self.id, "name": self.name}
        return fields | (self._rollout_ticket() if self.name == GENERATE else self._operation_ticket())

    def _rollout_ticket(self) -> dict[str, Any]:
        given, continues = self._keywords, Continues()
        if isinstance(given.get("continues"), dict):
            with suppress(InvalidRequest):
                continues = Continues.parse(given["continues"])
        fields = self.named_weights | {
            # An abort or a score that names a continued rollout finds its current task by the alias.
            "alias": _as_text(self.headers.get(ALIAS) or continues.id or "") or None,
            "stream": STREAM in self.headers,
            # These only score tokens that were drawn earlier.
            "unarchived": given.get("rescore") is not None,
            "rank": str(self.priority),  # The script would round a large number.
        }
        if given.get("tags"):
            fields["tags"] = "".join(tag_digests(self.tags))
        # The script remembers a prompt's length under this. A turn's or an audit's prompt does not come again.
        if not (given.get("episode") or given.get("rescore")):
            fields["salt"] = hashlib.sha256(_as_text(given.get("cache_salt") or "").encode()).hexdigest()
        if session := given.get("session_id"):  # With a digest, Redis keeps as little for a long id as for a short one.
            fields["session"] = hashlib.sha256(_as_text(session).encode()).hexdigest()[:32]
        if continues.log_length:
            fields |= {"log_length": continues.log_length, "log_bytes": continues.log_bytes}
            fields["earlier_arithmetic"] = continues.arithmetic
        return fields

    def _operation_ticket(self) -> dict[str, Any]:
        given = self._parsed.model_dump(exclude_unset=True) if isinstance(self._parsed, Operation) else {}
        identity = self._parsed.model_dump(exclude={"timeout"}) if isinstance(self._parsed, Operation) else {}
        return {
            "timeout": getattr(self._parsed, "timeout", None) or DEFAULT_TIMEOUT,
            "arguments": json.dumps(
                {name: value[:20] if isinstance(value, list) else value for name, value in given.items()}
            ),
            "digest": hashlib.sha256(json.dumps([self.name, identity]).encode()).hexdigest(),
        }

    def blobs(self) -> tuple[str, str, bytes]:
        """Return the message, marked as accepted, the task's PENDING record, and the prompt that the message omits."""
        marked, prompt = self.message | {"headers": self.headers | {ACCEPTED: 1}}, self.prompt or b""
        rollout = None if ACCEPTED in self.headers else self._parsed
        if self._body and isinstance(rollout, Rollout):
            _positional, keywords, canvas = self._body
            others = {name: value for name, value in keywords.items() if name != "prompt_token_ids"}
            others["logprobs_mode"] = rollout.logprobs_mode
            marked["body"] = base64.b64encode(json.dumps([[], others, canvas]).encode()).decode()
            marked["headers"].pop("compression", None)
            prompt = prompt or pack_ids(rollout.prompt_token_ids)
        return json.dumps(marked, default=str, separators=(",", ":")), records.pending(self.id), prompt
