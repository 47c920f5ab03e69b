"""A rollout as a trainer asks for it: one prompt, `n` samples and how to draw them."""

import hashlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from orchestrator.errors import InvalidRequest
from orchestrator.protocol.constraints import LogitBias, StructuredOutputs, respelled
from orchestrator.protocol.validation import Checked

MAX_SAMPLES = 1024
MAX_TOP_LOGPROBS = 128
MAX_LOGPROBS = 2**27
"""The most log-probabilities in one result. At 12 bytes each, its log takes 1.5 GiB of Redis's memory."""
MAX_MASK_IDS = 2**27
"""A rollout ends once its sampling masks hold more ids than this. They take at most 4 bytes each in its log."""
MAX_ALLOWED_IDS = 2**19

LogprobsMode = Literal["processed_logprobs", "raw_logprobs", "tempered_logprobs"]
Integer = Annotated[int, Field(strict=True)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
TokenId = Annotated[int, Field(strict=True, ge=0)]
Name = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]+$")]
Label = Annotated[Name, BeforeValidator(lambda label: str(label) if type(label) is int else label)]
"""A version's label. A step's number counts as one."""
RunNumber = Annotated[int, Field(strict=True, ge=0, lt=2**31)]
TagName = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f:]+$")]
Tags = Annotated[dict[TagName, Annotated[str, Field(max_length=1024)]], Field(max_length=64)]


class Arguments(Checked):
    """The keyword arguments of a task. Unknown names are refused, and `None` selects the default."""

    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        known = cls.model_fields
        return cls.check({name: value for name, value in fields.items() if value is not None or name not in known})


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
    """The type that drew the earlier tokens. Only a worker that computes in it goes on."""
    mixes_arithmetic: bool = Field(default=False, strict=True)
    """No worker had that type any more, so no single type gives all the tokens."""
    first_commit: Integer | None = Field(default=None, ge=0)
    """The commit from which `max_version_lag` counts, if earlier turns of an episode drew the first token."""

    # Redis format 4 and archive format 1 hold continuations of another form: a rollout for each sample.
    first_sample: Integer = Field(default=0, ge=0, lt=MAX_SAMPLES)
    """The index that the first of the `n` samples had, on which its random numbers depend."""
    drawn: Integer = Field(default=0, ge=0)
    """This many ids at the end of `prompt_token_ids` are the sample's earlier output, which its result leaves out."""


class Rescore(Arguments):
    """Marks a rollout as an audit's question about a sample that was drawn earlier, with the same sampling fields.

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
    """Only a worker that computes in this type may answer."""


class Rollout(Arguments):
    prompt_token_ids: list[TokenId] = Field(min_length=1)
    n: Integer = Field(default=1, ge=1, le=MAX_SAMPLES)
    max_tokens: Integer | None = Field(default=None, ge=1)
    min_tokens: Integer = Field(default=0, ge=0)
    temperature: Number = Field(default=1.0, ge=0)
    top_p: Number = Field(default=1.0, gt=0, le=1)
    top_k: Integer = Field(default=0, ge=-1)
    min_p: Number = Field(default=0.0, ge=0, le=1)
    presence_penalty: Number = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: Number = Field(default=0.0, ge=-2, le=2)
    repetition_penalty: Number = Field(default=1.0, ge=0.01, le=100)
    repetition_includes_prompt: bool = Field(default=True, strict=True)
    seed: Integer | None = Field(default=None, ge=0, lt=2**63)
    stop: list[Annotated[str, Field(min_length=1, max_length=1024)]] = Field(default=[], max_length=64)
    skip_special_tokens: bool = Field(default=True, strict=True)
    """Whether the text in which stop strings are sought leaves out special tokens."""
    stop_token_ids: list[TokenId] = Field(default=[], max_length=1024)
    ignore_eos: bool = Field(default=False, strict=True)
    logprobs: Integer = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    prompt_logprobs: Integer | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    logprobs_mode: LogprobsMode | None = None
    fallback_logprobs_mode: LogprobsMode = "processed_logprobs"
    """The mode to use if neither `logprobs_mode` nor the worker's `--logprobs-mode` chooses one."""
    cache_salt: str | None = Field(default=None, max_length=1024)
    max_version_lag: Integer | None = Field(default=None, ge=0)
    policy: Name | None = None
    weight_version: Label | None = None
    """A pinned version of the policy, which draws or scores the whole rollout."""
    run: RunNumber | None = None
    """The run that made `weight_version`, if it is not the newest version with that label."""
    return_sampling_mask: bool = Field(default=False, strict=True)
    continues: Continues = Continues()
    structured_outputs: StructuredOutputs | None = None
    logit_bias: LogitBias = Field(default={})
    allowed_token_ids: list[TokenId] | None = Field(default=None, min_length=1, max_length=MAX_ALLOWED_IDS)
    session_id: Name | None = None
    """Asks for the worker that served this id last. It changes no token."""
    tags: Tags = Field(default={})
    """The archive keeps these with the rollout. They change no token."""
    episode: str | None = Field(default=None, pattern=r"^[0-9a-f]{32}$")
    """The id of the episode whose turn this is. The API sets it."""
    rescore: Rescore | None = None

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        return super().parse(respelled(fields))

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop_is_a_list(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _min_within_max(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens: {self.min_tokens} is more than max_tokens ({self.max_tokens})")
        return self

    @model_validator(mode="after")
    def _run_is_beside_a_label(self) -> Self:
        if self.run is not None and self.weight_version is None:
            raise ValueError("run: it says which weight_version is meant, so give that too")
        return self

    @model_validator(mode="after")
    def _continues_what_could_have_been(self) -> Self:
        first_sample, drawn = self.continues.first_sample, self.continues.drawn
        if first_sample + self.n > MAX_SAMPLES:
            raise ValueError(f"continues: a rollout has {MAX_SAMPLES} samples at most")
        if drawn and (self.n > 1 or drawn >= len(self.prompt_token_ids)):
            raise ValueError("continues: drawn tokens belong to one sample, and come after a prompt")
        if (first_sample or drawn) and self.prompt_logprobs is not None:
            raise ValueError("prompt_logprobs: a prompt is scored only with the first token of sample 0")
        return self

    @model_validator(mode="after")
    def _rescores_its_own_tokens(self) -> Self:
        if self.rescore and self.rescore.prompt_length + self.rescore.start > len(self.prompt_token_ids):
            raise ValueError("rescore: the first token to score lies beyond prompt_token_ids")
        if self.rescore and (self.n, self.max_tokens, self.logprobs, self.prompt_logprobs) != (1, 1, 0, 0):
            raise ValueError("rescore: n and max_tokens must be 1, and logprobs and prompt_logprobs 0")
        return self

    @property
    def indexes(self) -> range:
        """The numbers that the samples have in the engine and in the log."""
        return range(self.continues.first_sample, self.continues.first_sample + self.n)

    @property
    def prompt_length(self) -> int:
        return len(self.prompt_token_ids) - self.continues.drawn

    @property
    def is_constrained(self) -> bool:
        return bool(self.structured_outputs or self.logit_bias or self.allowed_token_ids)

    def check_fits(self, *, vocab_size: int, max_model_len: int, has_tokenizer: bool) -> None:
        """Refuse what this model could never run."""
        for field in ("prompt_token_ids", "stop_token_ids", "allowed_token_ids", "logit_bias"):
            ids = map(int, self.logit_bias) if field == "logit_bias" else getattr(self, field) or ()
            largest = max(ids, default=0)
            if largest >= vocab_size:
                raise InvalidRequest(f"{field}: id {largest} is outside the vocabulary of {vocab_size} tokens", field)
        if self.rescore and self.rescore.last_token_id >= vocab_size:
            raise InvalidRequest(f"rescore: last_token_id is outside the vocabulary of {vocab_size} tokens", "rescore")
        prompt = len(self.prompt_token_ids)
        if prompt >= max_model_len:
            raise InvalidRequest(
                f"prompt_token_ids: a prompt of {prompt} tokens leaves no room in max_model_len ({max_model_len})",
                "prompt_token_ids",
            )
        prompt = self.prompt_length
        for field in ("max_tokens", "min_tokens"):
            wanted = getattr(self, field) or 0
            if prompt + wanted > max_model_len:
                raise InvalidRequest(
                    f"{field}: {wanted} after a prompt of {prompt} tokens exceeds max_model_len ({max_model_len})",
                    field,
                )
        tokens = self.n * (self.max_tokens or max_model_len - prompt)
        if tokens * (1 + self.logprobs) + prompt * (self.prompt_logprobs or 0) > MAX_LOGPROBS:
            raise InvalidRequest(
                f"n: one rollout can return {MAX_LOGPROBS} log-probabilities at most; lower n, max_tokens or logprobs",
                "n",
            )
        # Only the draws show how much top_p, min_p or a grammar cut, so a worker ends such a rollout at the limit.
        is_cut = self.top_p < 1 or self.min_p or self.structured_outputs
        if self.return_sampling_mask and self.temperature and not is_cut:
            allowed = len(set(self.allowed_token_ids)) if self.allowed_token_ids else vocab_size
            each = self.top_k if 0 < self.top_k < allowed else allowed
            if tokens * each > MAX_MASK_IDS:
                raise InvalidRequest(
                    f"return_sampling_mask: one rollout's masks can hold {MAX_MASK_IDS} ids, and these would have "
                    f"{each} for each of {tokens} tokens; set top_p or a smaller top_k, or lower n or max_tokens",
                    "return_sampling_mask",
                )
        if self.stop and not has_tokenizer:
            raise InvalidRequest("stop: the model has no tokenizer.json; use stop_token_ids", "stop")
        if self.structured_outputs and not has_tokenizer:
            raise InvalidRequest(
                "structured_outputs: the model has no tokenizer.json; use allowed_token_ids", "structured_outputs"
            )

    def id_in(self, task_id: str) -> str:
        """The id of the rollout that this task draws."""
        return self.continues.id or task_id

    def seeded(self, task_id: str) -> Self:
        """Derive a missing seed from the task id, so that any worker continues the same samples."""
        if self.seed is not None:
            return self
        seed = int.from_bytes(hashlib.sha256(task_id.encode()).digest()[:8]) >> 1
        return self.model_copy(update={"seed": seed})
