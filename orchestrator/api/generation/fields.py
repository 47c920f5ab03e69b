"""The request fields of other servers: which reach a rollout, and which are refused."""

from collections.abc import Collection, Mapping
from typing import Any

from orchestrator.api.generation.models import ServedModel
from orchestrator.api.generation.translation import LOGPROB_FLAGS, translate, within_context
from orchestrator.api.http.bodies import Fields, Json
from orchestrator.client import Client
from orchestrator.errors import InvalidRequest
from orchestrator.protocol.constraints import CONSTRAINT_FIELDS, grammar_field
from orchestrator.protocol.foreign_fields import OTHER_SPELLINGS, UNSUPPORTED, UNSUPPORTED_OVER_HTTP, refuse_unsupported
from orchestrator.protocol.rollouts import Labels, Rollout, Routing, Sampling, WeightsChoice, fields_of

_READ_BY_ROUTES = {*fields_of(WeightsChoice), "logprobs", "session_id"}
SAMPLING = frozenset({*fields_of(Sampling, Routing, Labels), *LOGPROB_FLAGS, *CONSTRAINT_FIELDS}) - _READ_BY_ROUTES
"""The fields that go from a body to its rollouts as they are."""
_UNSUPPORTED = {name: values for name, values in UNSUPPORTED.items() if name != "lora_path"}


class Salts(Fields):
    cache_salt: str = ""
    extra_key: str = ""
    """SGLang also keeps cached prefixes apart by this field."""


def refuse_foreign(body: Json) -> None:
    refuse_unsupported(body, _UNSUPPORTED)
    refuse_unsupported(body, UNSUPPORTED_OVER_HTTP)


def cache_salt(body: Json) -> Json:
    """The rollout's field for the salts in `body`, if it has any."""
    salts = Salts.parse(body)
    salt = "\0".join(filter(None, (salts.cache_salt, salts.extra_key)))
    return {"cache_salt": salt} if salt else {}


def at_the_top(body: Json) -> Json:
    """The rollout's fields that come beside `sampling_params`, on routes that have those."""
    return cache_salt(body) | {name: body.get(name) for name in Labels.model_fields}


def sampling_fields(body: Json, translated: Collection[str] = ()) -> Json:
    """Pick the sampling fields that have Regatta's own names. `Rollout` checks their values later."""
    refuse_foreign(body)
    understood = {*translated, *LOGPROB_FLAGS}
    refuse_unsupported(body, {name: values for name, values in OTHER_SPELLINGS.items() if name not in understood})
    refuse_unsupported(body, {"best_of": (1, body.get("n"))})
    return {name: value for name, value in body.items() if name in SAMPLING and name != "cache_salt"} | cache_salt(body)


def split_prompts(given: object, field: str, limit: int) -> list[str | list[int]]:
    """Turn text, token ids or a list of either into a list of prompts. The ids are checked later."""
    prompts: list[Any] = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
    if len(prompts) > limit:
        raise InvalidRequest(f"{field}: {len(prompts)} prompts are more than --max-prompts ({limit})", field)
    if not all(prompt and isinstance(prompt, str | list) for prompt in prompts):
        raise InvalidRequest(f"{field}: give text, token ids or a list of either, and none of them empty", field)
    return prompts


def default_max_tokens(usual: int, served: ServedModel, prompt: list[int], min_tokens: int) -> int:
    """Fit a route's default to the prompt and to `min_tokens`, so that the default never causes a refusal."""
    return max(min(usual, served.max_model_len - len(prompt)), min_tokens, 1)


def parse_rollout(client: Client, fields: Json, request_names: Mapping[str, str], context: int | None) -> Rollout:
    """Build a rollout that the fleet can run. An error calls a field by its name in `request_names`.

    A `max_tokens` that reaches beyond `context` tokens is lowered. Without `context` it is refused.
    """
    try:
        rollout = translate(fields)
        if context is not None:
            rollout = within_context(rollout, context)
        client.check(rollout)
    except InvalidRequest as error:
        if error.field == "structured_outputs":
            request_names = {error.field: grammar_field(fields) or error.field, **request_names}
        if error.field is None or error.field not in request_names:
            raise
        name = request_names[error.field]
        raise InvalidRequest(name + error.message.removeprefix(error.field), name) from None
    return rollout
