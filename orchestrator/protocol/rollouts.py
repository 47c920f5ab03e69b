"""A rollout as a trainer asks for it: one prompt, with its sampling, its routing and its labels.

A task's keyword arguments are flat, so `Rollout` inherits its three parts. Code that needs a group of fields asks the
part for them. A new field is thus declared once, in its part, and every route, row, audit and archive then has it.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from orchestrator.errors import ContextFull, InvalidRequest
from orchestrator.protocol.constraints import LogitBias, StructuredOutputs, respelled
from orchestrator.protocol.experts import ExpertShape
from orchestrator.protocol.token_ids import TokenId as TokenId
from orchestrator.protocol.token_ids import TokenIds
from orchestrator.protocol.validation import Checked

MAX_SAMPLES = 1024
MAX_TOP_LOGPROBS = 128
MAX_LOGPROBS = 2**27
"""The most log-probabilities in one result. At 12 bytes each, its log takes 1.5 GiB of Redis's memory."""
MAX_MASK_IDS = 2**27
"""A rollout ends once its sampling masks hold more ids than this. They take at most 4 bytes each in its log."""
MAX_ROUTED_EXPERTS = 2**31
"""The most routed experts in one result. Each takes a byte of its log, or two if a layer has over 256 experts."""
MAX_ALLOWED_IDS = 2**19

LogprobsMode = Literal["processed_logprobs", "raw_logprobs", "tempered_logprobs"]
Integer = Annotated[int, Field(strict=True)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Flag = Annotated[bool, Field(strict=True)]
Name = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]+$")]
Label = Annotated[Name, BeforeValidator(lambda label: str(label) if type(label) is int else label)]
"""A version's label. A step's number counts as one."""
RunNumber = Annotated[int, Field(strict=True, ge=0, lt=2**31)]
Priority = Annotated[int, Field(strict=True, ge=-(2**63), lt=2**63)]
TagName = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f:]+$")]
Tags = Annotated[dict[TagName, Annotated[str, Field(max_length=1024)]], Field(max_length=64)]


class Arguments(Checked):
    """The keyword arguments of a task. Unknown names are refused, and `None` selects the default."""

    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=(), use_attribute_docstrings=True)

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        known = cls.model_fields
        return cls.check({name: value for name, value in fields.items() if value is not None or name not in known})

    def keywords(self) -> dict[str, Any]:
        """The fields that were given, as Regatta's own Celery app takes them. A prompt stays packed."""
        packed = {name: value for name, value in vars(self).items() if isinstance(value, TokenIds)}
        return packed | self.model_dump(exclude_unset=True, exclude=set(packed))


def fields_of(*parts: type[Arguments]) -> set[str]:
    return {name for part in parts for name in part.model_fields}


def tags_of(written: Sequence[str]) -> dict[str, str]:
    """Read tags as a query or a command line has them."""
    tags = {name: text for name, colon, text in (one.partition(":") for one in written) if colon}
    if len(tags) < len(written):
        raise InvalidRequest("tags: write each as name:text, with a name of its own", "tags")
    return tags


class Continues(Arguments):
    """What a rollout inherits from earlier tasks: from an aborted part of itself, or from its episode's turns."""

    id: str | None = Field(default=None, min_length=1, max_length=1024)
    """The rollout's id, which is that of its first task."""
    leg: Integer = Field(default=0, ge=0, lt=2**31)
    """How many times it has been continued, this time included."""
    log_length: Integer = Field(default=0, ge=0, lt=2**31)
    """The client has put the earlier tokens into this task's log, in this many entries."""
    log_bytes: Integer = Field(default=0, ge=0, lt=2**48)
    arithmetic: Name | None = None
    """The compute dtype that drew the earlier tokens. Only a worker that computes in it goes on."""
    mixes_arithmetic: Flag = False
    """No worker had that compute dtype any more, so no single one gives all the tokens."""
    first_commit: Integer | None = Field(default=None, ge=0)
    """The commit from which `max_version_lag` counts, if earlier turns of an episode drew the first token."""


class Rescore(Arguments):
    """Marks a rollout as a question about a sample that was drawn earlier, with the same sampling fields.

    `prompt_token_ids` is that sample's prompt and output. The result's `prompt_logprobs` has `None`, and then the
    log-probabilities of the output from `start` on. Where a token could not have been drawn, that is `None` too.
    """

    prompt_length: Integer = Field(ge=1)
    start: Integer = Field(default=0, ge=0)
    last_token_id: TokenId
    """The last token to score comes apart from the others, because a sample may fill all of `max_model_len`."""
    min_tokens: Integer = Field(default=0, ge=0)
    """The sample's own, since this rollout ends after one token."""
    arithmetic: Name | None = None
    """Only a worker that has this compute dtype may answer."""


class Sampling(Arguments):
    """How the samples are drawn, when they end, and what comes back with each token."""

    n: Integer = Field(default=1, ge=1, le=MAX_SAMPLES)
    """The number of samples."""
    max_tokens: Integer | None = Field(default=None, ge=1)
    """The most tokens in a sample. Without it, a sample ends as `length` at `max_model_len`."""
    min_tokens: Integer = Field(default=0, ge=0)
    """No stop token or stop string ends a sample that is shorter than this."""
    temperature: Number = Field(default=1.0, ge=0)
    """Divides the logits. 0 is greedy."""
    top_p: Number = Field(default=1.0, gt=0, le=1)
    """Truncates to the likeliest tokens that together have this much probability."""
    top_k: Integer = Field(default=0, ge=-1)
    """Truncates to this many of the likeliest tokens. 0, -1 or more than the vocabulary turns it off."""
    min_p: Number = Field(default=0.0, ge=0, le=1)
    """Truncates to the tokens that have at least this share of the likeliest token's probability."""
    presence_penalty: Number = Field(default=0.0, ge=-2, le=2)
    """Is subtracted from the logit of each token that the output has already."""
    frequency_penalty: Number = Field(default=0.0, ge=-2, le=2)
    """Is subtracted from a token's logit once for each time that the output has it."""
    repetition_penalty: Number = Field(default=1.0, ge=0.01, le=100)
    """Divides the positive logit, or multiplies the negative one, of each token that has occurred."""
    repetition_includes_prompt: Flag = True
    """Whether `repetition_penalty` counts the prompt as well as the output."""
    seed: Integer | None = Field(default=None, ge=0, lt=2**63)
    """A token's random number follows the seed, its sample and its position, prompt included. The default is random."""
    stop: list[Annotated[str, Field(min_length=1, max_length=1024)]] = Field(default=[], max_length=64)
    """One string or several, each of which ends a sample. The ids keep the token that completed it."""
    skip_special_tokens: Flag = True
    """Whether the text in which stop strings are sought leaves out special tokens."""
    stop_token_ids: list[TokenId] = Field(default=[], max_length=1024)
    """Ids that end a sample, besides the model's own end tokens."""
    ignore_eos: Flag = False
    """Whether a sample goes on after the model's own end tokens."""
    logprobs: Integer = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    """The number of top log-probabilities for each token. The drawn token's own is always returned."""
    prompt_logprobs: Integer | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    """Returns the model's own log-probability of each prompt token after the first, and this many top ones."""
    logprobs_mode: LogprobsMode | None = None
    """Which distribution the log-probabilities describe. The default is the fleet's `--logprobs-mode`.

    `processed_logprobs` is the one that was sampled. `tempered_logprobs` comes after penalties and temperature, but
    before truncation. `raw_logprobs` is the model's own.
    """
    fallback_logprobs_mode: LogprobsMode = "processed_logprobs"
    """The mode to use if neither `logprobs_mode` nor `--logprobs-mode` chooses one."""
    return_sampling_mask: Flag = False
    """Adds `sampling_mask` to each sample: for each token, the ascending ids that could have been drawn."""
    return_routed_experts: Flag = False
    """Adds `routed_experts` to each sample: each layer's experts for every token but the last, prompt included."""
    routed_experts_start: Integer = Field(default=0, ge=0, lt=2**31)
    """The position of the first token in `routed_experts`. It is at most the prompt's length."""
    structured_outputs: StructuredOutputs | None = None
    """Constrains the text by exactly one of `json`, `json_object`, `regex`, `choice` and `grammar`, as in vLLM."""
    logit_bias: LogitBias = Field(default={})
    """Maps up to 1,024 ids to a number from -100 to 100, which is added to that id's logit."""
    allowed_token_ids: list[TokenId] | None = Field(default=None, min_length=1, max_length=MAX_ALLOWED_IDS)
    """Only these ids are drawn. Include an end token, or the samples cannot stop."""

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop_is_a_list(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _min_within_max(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens: {self.min_tokens} is more than max_tokens ({self.max_tokens})")
        return self

    @property
    def is_constrained(self) -> bool:
        return bool(self.structured_outputs or self.logit_bias or self.allowed_token_ids)


class WeightsChoice(Arguments):
    """The part of the routing that names weights. A call or a request chooses them, and never a data set's row."""

    policy: Name | None = None
    """The policy that draws the rollout. Without it, that is the default policy."""
    weight_version: Label | None = None
    """The served version or a pinned one, which then draws the whole rollout, even across an update."""
    run: RunNumber | None = None
    """The run that made `weight_version`, if it is not the newest version with that label."""

    @model_validator(mode="after")
    def _run_is_beside_a_label(self) -> Self:
        if self.run is not None and self.weight_version is None:
            raise ValueError("run: it says which weight_version is meant, so give that too")
        return self


class Routing(WeightsChoice):
    """Which weights, cache and worker serve a rollout, and how soon."""

    priority: Priority = 0
    """Lower starts first. Within one priority, policies share the slots evenly. It changes no token."""
    max_version_lag: Integer | None = Field(default=None, ge=0)
    """A sample ends as `abort`, with the `stop_reason` `stale`, before it spans more updates than this."""
    cache_salt: str | None = Field(default=None, max_length=1024)
    """Only rollouts with the same salt share cached prefixes."""
    session_id: Name | None = None
    """Asks for the worker that served this id last, and waits about a second for it at most. It changes no token."""


class Labels(Arguments):
    """What the archive keeps beside a rollout. Labels change no token."""

    tags: Tags = Field(default={})
    """Up to 64 names, each with a text, by which the archive finds the rollout. A name has no colon."""


class Rollout(Labels, Routing, Sampling):
    """The arguments of `regatta.generate`."""

    prompt_token_ids: TokenIds
    """The prompt. Its ids are used as they are, and are never decoded and encoded again."""
    continues: Continues = Continues()
    """The client sets this for a continued rollout, and the API for an episode's turn."""
    episode: str | None = Field(default=None, pattern=r"^[0-9a-f]{32}$")
    """The id of the episode whose turn this is. The API sets it."""
    rescore: Rescore | None = None
    """An audit and `score` set this."""

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        return super().parse(respelled(fields))

    @model_validator(mode="after")
    def _rescores_its_own_tokens(self) -> Self:
        if self.rescore and self.rescore.prompt_length + self.rescore.start > len(self.prompt_token_ids):
            raise ValueError("rescore: the first token to score lies beyond prompt_token_ids")
        if self.rescore and (self.n, self.max_tokens, self.logprobs, self.prompt_logprobs) != (1, 1, 0, 0):
            raise ValueError("rescore: n and max_tokens must be 1, and logprobs and prompt_logprobs 0")
        return self

    def check_fits(
        self, *, vocab_size: int, max_model_len: int, has_tokenizer: bool, experts: ExpertShape | None = None
    ) -> None:
        """Refuse what this model could never run."""
        for field in ("prompt_token_ids", "stop_token_ids", "allowed_token_ids", "logit_bias"):
            ids = map(int, self.logit_bias) if field == "logit_bias" else getattr(self, field) or ()
            largest = ids.largest if isinstance(ids, TokenIds) else max(ids, default=0)
            if largest >= vocab_size:
                raise InvalidRequest(f"{field}: id {largest} is outside the vocabulary of {vocab_size} tokens", field)
        if self.rescore and self.rescore.last_token_id >= vocab_size:
            raise InvalidRequest(f"rescore: last_token_id is outside the vocabulary of {vocab_size} tokens", "rescore")
        prompt = len(self.prompt_token_ids)
        if prompt >= max_model_len:
            raise ContextFull.of(
                "prompt_token_ids", prompt + 1, max_model_len, f"{prompt} for its prompt and 1 to draw"
            )
        for field in ("max_tokens", "min_tokens"):
            wanted = getattr(self, field) or 0
            if prompt + wanted > max_model_len:
                raise ContextFull.of(
                    field, prompt + wanted, max_model_len, f"{prompt} for its prompt and {wanted} more"
                )
        tokens = self.n * (self.max_tokens or max_model_len - prompt)
        if tokens * (1 + self.logprobs) + prompt * (self.prompt_logprobs or 0) > MAX_LOGPROBS:
            raise InvalidRequest(
                f"n: one rollout can return {MAX_LOGPROBS} log-probabilities at most; lower n, max_tokens or logprobs",
                "n",
            )
        # Only the draws show how much top_p, min_p or a grammar leave, so a worker ends such a rollout at the limit.
        is_truncated = self.top_p < 1 or self.min_p or self.structured_outputs
        if self.return_sampling_mask and self.temperature and not is_truncated:
            allowed = len(set(self.allowed_token_ids)) if self.allowed_token_ids else vocab_size
            each = self.top_k if 0 < self.top_k < allowed else allowed
            if tokens * each > MAX_MASK_IDS:
                raise InvalidRequest(
                    f"return_sampling_mask: one rollout's masks can hold {MAX_MASK_IDS} ids, and these would have "
                    f"{each} for each of {tokens} tokens; set top_p or a smaller top_k, or lower n or max_tokens",
                    "return_sampling_mask",
                )
        if self.return_routed_experts:
            self._check_routed_experts(experts, tokens)
        if self.stop and not has_tokenizer:
            raise InvalidRequest("stop: the model has no tokenizer.json; use stop_token_ids", "stop")
        if self.structured_outputs and not has_tokenizer:
            raise InvalidRequest(
                "structured_outputs: the model has no tokenizer.json; use allowed_token_ids", "structured_outputs"
            )

    def _check_routed_experts(self, experts: ExpertShape | None, most_drawn: int) -> None:
        prompt, start = len(self.prompt_token_ids), self.routed_experts_start
        if experts is None:
            raise InvalidRequest("return_routed_experts: the model has no experts", "return_routed_experts")
        if start > prompt:
            message = f"routed_experts_start: {start} is more than the prompt's length ({prompt})"
            raise InvalidRequest(message, "routed_experts_start")
        (layers, top_k, _), rows = experts, most_drawn + self.n * (prompt - 1 - start)
        if rows * layers * top_k > MAX_ROUTED_EXPERTS:
            raise InvalidRequest(
                f"return_routed_experts: one rollout can return {MAX_ROUTED_EXPERTS} routed experts, and this one "
                f"could have {layers * top_k} for each of {rows} tokens; lower n or max_tokens",
                "return_routed_experts",
            )

    def arguments(self, *parts: type[Arguments]) -> dict[str, Any]:
        """The fields of these parts that differ from their defaults."""
        return self.model_dump(include=fields_of(*parts), exclude_defaults=True)

    def settled(self, fleet_mode: LogprobsMode | None) -> Self:
        """Fix the mode of the log-probabilities, given the fleet's `--logprobs-mode`."""
        if self.logprobs_mode:
            return self
        return self.model_copy(update={"logprobs_mode": fleet_mode or self.fallback_logprobs_mode})

    def id_in(self, task_id: str) -> str:
        """The id of the rollout that this task draws."""
        return self.continues.id or task_id

    def seeded(self, task_id: str) -> Self:
        """Derive a missing seed from the task id, so that any worker continues the same samples."""
        if self.seed is not None:
            return self
        seed = int.from_bytes(hashlib.sha256(task_id.encode()).digest()[:8]) >> 1
        return self.model_copy(update={"seed": seed})
