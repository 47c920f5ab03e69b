"""`/tokenize` and `/detokenize`, in the forms of both vLLM and SGLang."""

from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import Field, SkipValidation

from orchestrator.api.generation import places
from orchestrator.api.generation.bodies import Weights
from orchestrator.api.generation.fields import check_count
from orchestrator.api.generation.models import served_model
from orchestrator.api.generation.request import reply_in_parts
from orchestrator.api.http.bodies import Json, answer_in_pool
from orchestrator.api.http.context import Context, Services
from orchestrator.api.http.schemas import takes
from orchestrator.errors import InvalidRequest
from orchestrator.protocol import json_pieces
from orchestrator.protocol.foreign_fields import refuse_unsupported
from orchestrator.protocol.spelling import Place
from orchestrator.protocol.token_ids import TokenIds
from orchestrator.text.model_text import ChatOptions, ModelText
from orchestrator.text.tokenizer import Tokenizer

_Ids = list[Annotated[int, Field(ge=0)]]

router = APIRouter()


class _Tokenize(Weights, ChatOptions):
    messages: SkipValidation[list[Json] | None] = None
    """A chat, which the model's own template renders."""
    prompt: str | list[str] | None = None
    """A text or several, in place of `messages`."""
    add_special_tokens: bool = True
    """Lets the tokenizer add its own tokens. For `messages` the default is false."""
    return_token_strs: bool = False
    """Adds `token_strs`, the name of each token."""


class _Detokenize(Weights):
    tokens: _Ids | list[_Ids]
    """Token ids, or several lists of them."""
    skip_special_tokens: bool | None = None
    """Leaves special tokens out. By default vLLM's `prompt` keeps them, and SGLang's `text` does not."""


_TOKENIZE = Place(_Tokenize.names(), foreign=places.ADVICE)
"""A caller may send a whole request here, to count its tokens."""
_DETOKENIZE = Place(_Detokenize.names())


def _tokenizer(text: ModelText) -> Tokenizer:
    if text.tokenizer is None:
        raise InvalidRequest("the model has no tokenizer.json")
    return text.tokenizer


def _names(tokenizer: Tokenizer, ids: TokenIds) -> object:
    return json_pieces.array(len(ids), lambda rows: list(map(tokenizer.token_name, ids[rows])))


def _tokenize(services: Services, body: Json) -> Json:
    _TOKENIZE.check(body)
    asked = _Tokenize.parse(body)
    served = served_model(services.client, asked)
    tokenizer, text = _tokenizer(served.text), served.text.for_counting
    refuse_unsupported(body, places.FOREIGN)
    if (asked.prompt is None) == (asked.messages is None):
        raise InvalidRequest("prompt: give either a prompt or messages", "prompt")
    if asked.prompt is None:
        batch = [TokenIds("i", text.read_chat(body))]
    else:
        prompts = [asked.prompt] if isinstance(asked.prompt, str) else asked.prompt
        check_count(len(prompts), "prompt", services.settings.max_prompts)
        batch = [TokenIds("i", text.encode(one, add_special_tokens=asked.add_special_tokens)) for one in prompts]
    columns: Json = {"tokens": batch, "count": list(map(len, batch))}
    if asked.return_token_strs:
        columns["token_strs"] = [_names(tokenizer, ids) for ids in batch]
    if not isinstance(asked.prompt, list):
        columns = {name: column[0] for name, column in columns.items()}
    return {"token_strs": None, "max_model_len": served.max_model_len} | columns


def _detokenize(services: Services, body: Json) -> Json:
    _DETOKENIZE.check(body)
    asked = _Detokenize.parse(body)
    served = served_model(services.client, asked)
    tokenizer = _tokenizer(served.text)
    lists = [ids for ids in asked.tokens if isinstance(ids, list)]
    batch = lists or [[token for token in asked.tokens if isinstance(token, int)]]
    check_count(len(batch), "tokens", services.settings.max_prompts)
    if (largest := max(max(ids, default=0) for ids in batch)) >= served.vocab_size:
        raise InvalidRequest(f"tokens: id {largest} is outside the vocabulary of {served.vocab_size} tokens", "tokens")

    def decoded(skip_by_default: bool) -> str | list[str]:
        skip = skip_by_default if asked.skip_special_tokens is None else asked.skip_special_tokens
        texts = [tokenizer.decode(ids, skip) for ids in batch]
        return texts if lists else texts[0]

    return {"prompt": decoded(False), "text": decoded(True)}


@router.post("/tokenize")
@router.post("/v1/tokenize")
@takes(_Tokenize)
async def tokenize(request: Request, services: Context) -> Response:
    """Turn text or a chat into `{tokens, count, max_model_len, token_strs}`."""
    return await reply_in_parts(services, await answer_in_pool(request, services, _tokenize))


@router.post("/detokenize")
@router.post("/v1/detokenize")
@takes(_Detokenize)
async def detokenize(request: Request, services: Context) -> Response:
    """Turn token ids into text, as both `prompt` and `text`."""
    return await reply_in_parts(services, await answer_in_pool(request, services, _detokenize))
