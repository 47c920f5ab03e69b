"""Log-probabilities in OpenAI's and vLLM's shapes."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import accumulate, repeat, starmap
from typing import NamedTuple

import numpy as np

from orchestrator.api.http.bodies import Json
from orchestrator.protocol import json_pieces
from orchestrator.protocol.tokens import ScoredPrompt, Tokens
from orchestrator.text.model_text import ModelText


class TokenNames(NamedTuple):
    """Cached look-ups from a token id to its name in a reply, its text and its bytes."""

    name: Callable[[int], str]
    text: Callable[[int], str]
    utf8: Callable[[int], list[int] | None]


@lru_cache(maxsize=2)
def token_names(model: ModelText, as_ids: bool) -> TokenNames:
    by_id = cache("token_id:{}".format)
    tokenizer = model.tokenizer
    if tokenizer is None:
        return TokenNames(by_id, lambda _: "", lambda _: None)
    text = cache(tokenizer.token_text)
    return TokenNames(by_id if as_ids else text, text, cache(lambda token: list(tokenizer.token_bytes(token))))


def by_token(tokens: Tokens, render: Callable[[Tokens], object]) -> object:
    """A JSON array with an item for each token. `render` lists the items of a part of the tokens."""
    weight = 2 * (1 + tokens.width)
    if len(tokens) * weight <= json_pieces.PIECE_ITEMS:
        return render(tokens)
    return json_pieces.array(len(tokens), lambda rows: render(tokens[rows]), weight)


def scored_rows(tokens: Tokens) -> Iterator[tuple[int, float, tuple[list[int], list[float]]]]:
    """Yield each token's id, its log-probability, and its top ids with their log-probabilities."""
    tops = tokens.top_logprobs() if tokens.width else repeat(([], []))
    return zip(tokens.token_ids.tolist(), tokens.logprobs.tolist(), tops, strict=False)


def with_prompt_ids(scores: ScoredPrompt, prompt: Sequence[int]) -> Tokens:
    return Tokens(scores.tokens.columns | {"token_ids": np.array(prompt, np.int32)})


def completion_logprobs(tokens: Tokens, naming: TokenNames, offset: int) -> tuple[Json, int]:
    """Return a completion's `logprobs` and the next token's text offset. Each token is among its own top ones."""
    name, token_ids = naming.name, tokens.token_ids.tolist()
    *offsets, end = accumulate(map(len, map(naming.text, token_ids)), initial=offset)

    def entries(part: Tokens) -> list[dict[str, float] | None]:
        if part.width:
            return list(starmap(by_name, scored_rows(part)))
        pairs = zip(map(name, part.token_ids.tolist()), part.logprobs.tolist(), strict=True)
        return [None if math.isnan(logprob) else {token: logprob} for token, logprob in pairs]

    def by_name(token: int, logprob: float, top: tuple[list[int], list[float]]) -> dict[str, float] | None:
        if math.isnan(logprob):
            return None
        named = dict(zip(map(name, top[0]), top[1], strict=True))
        if len(named) < len(top[0]):  # Tokens that are parts of a character can share a name. The likeliest keeps it.
            named.update(zip(map(name, reversed(top[0])), reversed(top[1]), strict=True))
        named[name(token)] = logprob
        return named

    return {
        "tokens": json_pieces.array(len(tokens), lambda rows: list(map(name, token_ids[rows]))),
        "token_logprobs": tokens.to_json("logprobs"),
        "top_logprobs": by_token(tokens, entries),
        "text_offset": json_pieces.array(len(tokens), offsets.__getitem__),
    }, end


def chat_logprobs(tokens: Tokens, naming: TokenNames) -> object:
    name, _, utf8 = naming

    def entry(token: int, logprob: float, top: tuple[list[int], list[float]]) -> Json:
        others = [{"token": name(one), "logprob": score, "bytes": utf8(one)} for one, score in zip(*top, strict=True)]
        return {"token": name(token), "logprob": logprob, "bytes": utf8(token), "top_logprobs": others}

    return by_token(tokens, lambda part: list(starmap(entry, scored_rows(part))))


def prompt_logprobs(prompt: Sequence[int], scores: ScoredPrompt | None, naming: TokenNames) -> object:
    """Give each prompt token after the first an entry that holds it and the likeliest tokens, keyed by id.

    The rank of a token outside the top k is not computed, so it is null.
    """
    if scores is None:
        return None

    def ranked(token: int, logprob: float, rank: int | None) -> Json:
        return {"logprob": logprob, "rank": rank, "decoded_token": naming.text(token)}

    def entry(token: int, logprob: float, top: tuple[list[int], list[float]]) -> Json | None:
        if math.isnan(logprob):
            return None
        others = {str(one): ranked(one, score, rank) for rank, (one, score) in enumerate(zip(*top, strict=True), 1)}
        return {str(token): ranked(token, logprob, None)} | others

    return by_token(with_prompt_ids(scores, prompt), lambda part: list(starmap(entry, scored_rows(part))))
