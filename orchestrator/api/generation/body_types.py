"""The types that describe a generation route's body in `/openapi.json`."""

from pydantic import BaseModel, Field, create_model

from orchestrator.api.generation.fields import Salts
from orchestrator.api.generation.models import ModelNames
from orchestrator.api.generation.options import Options
from orchestrator.api.generation.translation import PeerSampling
from orchestrator.api.http.bodies import Fields, Json
from orchestrator.api.http.schemas import Merged
from orchestrator.protocol.constraints import SPELLINGS
from orchestrator.protocol.rollouts import Labels, Routing, Sampling, TokenId
from orchestrator.protocol.spelling import Place
from orchestrator.text.model_text import ChatOptions

_Ids = list[TokenId]


class _Respelled(Fields, defer_build=True):
    """These become a rollout's `prompt_token_ids` or `structured_outputs`, and are checked as those."""

    prompt: str | _Ids | list[str | _Ids] | None = None
    """Text, token ids, or a list of either. Each prompt becomes one rollout of `n` samples."""
    text: str | list[str] | None = None
    """The prompt as text, or a list of prompts."""
    messages: list[Json] | None = None
    """A chat, which the model's own template renders."""
    prompt_token_ids: _Ids | list[_Ids] | None = None
    """Token ids in place of `prompt` or `messages`. They are never decoded and encoded again."""
    input_ids: _Ids | list[_Ids] | None = None
    """SGLang's name for the prompt's token ids. `/generate` also takes a list of prompts."""
    token_ids: _Ids | None = None
    """The prompt's token ids."""
    response_format: Json | None = None
    """OpenAI's way to ask for JSON. Its `type` is `text`, `json_object` or `json_schema`."""


_KINDS: Json = {"json": Json | str, "choice": list[str]}
_SPELLINGS: Json = {
    name: (_KINDS.get(key, str) | None, Field(None, description=f"The same as `{key}` in `structured_outputs`."))
    for name, key in SPELLINGS.items()
}
_Spellings = create_model("_Spellings", __config__={"defer_build": True}, **_SPELLINGS)


def body_of(place: Place, *own_types: type[BaseModel], **inner: Merged) -> Merged:
    """The fields that `place` reads, from the types that all routes share and then from the route's own."""
    shared = (_Respelled, Sampling, PeerSampling, ModelNames, Salts, Routing, Labels, Options, ChatOptions, _Spellings)
    return Merged((*shared, *own_types), place.read, inner)
