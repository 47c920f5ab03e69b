"""Makes rollouts of a request's fields."""

from collections.abc import Mapping
from typing import Any

from orchestrator.api.generation.bodies import SamplingFields
from orchestrator.api.generation.experts import START_FIELDS, with_routed_experts
from orchestrator.api.generation.models import ServedModel
from orchestrator.api.generation.translation import LOGPROB_FLAGS, translate
from orchestrator.api.http.bodies import Json
from orchestrator.client import Client
from orchestrator.errors import InvalidRequest
from orchestrator.protocol.constraints import CONSTRAINT_FIELDS, grammar_field
from orchestrator.protocol.rollouts import Labels, Rollout, Routing, Sampling, WeightsChoice, fields_of

_READ_BY_ROUTES = {*fields_of(WeightsChoice), "logprobs", "session_id"}
SAMPLING = frozenset({*fields_of(Sampling, Routing, Labels), *LOGPROB_FLAGS, *CONSTRAINT_FIELDS}) - _READ_BY_ROUTES
"""The fields that go from a body to its rollouts, whatever the route."""


def split_prompts(given: object, field: str, limit: int) -> list[str | list[int]]:
    """Turn text, token ids or a list of either into a list of prompts. The ids are checked later."""
    prompts: list[Any] = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
    check_count(len(prompts), field, limit)
    if not all(prompt and isinstance(prompt, str | list) for prompt in prompts):
        raise InvalidRequest(f"{field}: give text, token ids or a list of either, and none of them empty", field)
    return prompts


def check_count(prompts: int, field: str, limit: int) -> None:
    if prompts > limit:
        raise InvalidRequest(f"{field}: {prompts} prompts are more than --max-prompts ({limit})", field)


def parse_rollout(
    client: Client,
    served: ServedModel,
    asked: SamplingFields,
    own: Json,
    request_names: Mapping[str, str],
    *,
    usual_tokens: int | None = None,
    usual_experts: bool = False,
    shorten: bool = True,
) -> Rollout:
    """Build a rollout that the fleet can run, from the fields that were `asked` and the route's `own`, which win.

    An error calls a field by its name in `request_names`. `usual_tokens` stands in for a `max_tokens` that is left out,
    and never causes a refusal. A `max_tokens` beyond the context is lowered, or refused if `shorten` is false.
    With `usual_experts`, a mixture's routed experts are returned unless the request declines.
    """
    salt = "\0".join(filter(None, (asked.cache_salt, asked.extra_key)))
    fields = asked.given(SAMPLING) | served.weights | {"cache_salt": salt or None} | own
    try:
        rollout = translate(fields, asked, client.snapshot().logprobs_mode)
        rollout = with_routed_experts(rollout, asked, has_experts=served.has_experts, usually=usual_experts)
        room, least = served.max_model_len - len(rollout.prompt_token_ids), max(rollout.min_tokens, 1)
        if rollout.max_tokens is None and usual_tokens:
            rollout = rollout.model_copy(update={"max_tokens": max(min(usual_tokens, room), least)})
        if shorten and rollout.max_tokens and rollout.max_tokens > room:
            # If the prompt or `min_tokens` cannot fit, the check names that instead.
            rollout = rollout.model_copy(update={"max_tokens": room if room >= least else None})
        client.check(rollout)
    except InvalidRequest as error:
        if error.field == "structured_outputs":
            request_names = {error.field: grammar_field(fields) or error.field, **request_names}
        if error.field == "routed_experts_start":
            request_names = {error.field: max(asked.given(START_FIELDS), default=error.field)}
        if error.field is None or error.field not in request_names:
            raise
        name = request_names[error.field]
        raise type(error)(name + error.message.removeprefix(error.field), name) from None
    return rollout
