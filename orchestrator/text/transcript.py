"""Finds the turn of an episode that an agent's history goes on from, and encodes only what comes after it.

A turn is continued on two conditions. The history must hold its messages and its reply, and the template must still
render them as the text that the model saw and wrote.
"""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128_hexdigest

from orchestrator.errors import InvalidRequest
from orchestrator.protocol.episodes import Answer, Branched, Episode, Opening, Turn
from orchestrator.text.formats import THINK_END, THINK_START
from orchestrator.text.messages import Message, read_messages
from orchestrator.text.model_text import ModelText, read_options

_ANCHOR = "\0"
"""Some tokenizers add a space at the start of a text. A later part of a text is therefore encoded behind this."""
_MARKER = "5f0c2a7e91b34d68"
_REASONING = re.compile(rf"{THINK_START}(.*?){THINK_END}\n*(.*)", re.DOTALL)


class Closing(NamedTuple):
    """What the template writes after an assistant's message."""

    token_ids: list[int]
    first_word: str
    """Its text up to the first blank. A template may write other blanks there when another message follows."""


class Transcript:
    """One request's history. `opening` and `prompt_ids` describe the turn that it asks for."""

    def __init__(self, model: ModelText, fields: Mapping[str, Any], episode: Episode) -> None:
        self._model, self._closing = model, _closing(model)
        text = model.render_chat(fields)
        self._text = _utf8(text)
        messages = read_messages(fields["messages"])
        self._digests = list(accumulate(messages, _add_message, initial=""))
        asked = read_options(fields)
        self._begun = messages[-1] if asked.continue_final_message else None
        options = _digest_json(asked.model_dump())
        replies = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        # Where two turns gave the same reply to the same messages, the agent has most likely kept the later.
        known = [(place, turn) for place in replies for turn in episode.answered.get(self._digests[place + 1], ())]
        parent, parent_place, new_ids = None, -1, None
        for place, turn in reversed(known):
            if (new_ids := self._ids_after(turn)) is not None:
                parent, parent_place = turn, place
                break
        if new_ids is None:
            new_ids = model.encode(text, add_special_tokens=asked.add_special_tokens)
        reason: Branched = "branch" if parent and parent_place == replies[-1] else "history"
        if known and known[-1][0] > parent_place:
            reason = "template" if known[-1][1].opening.options_digest == options else "tools"
        size, digest, added = len(self._text), xxh3_128_hexdigest(self._text), np.array(new_ids, np.int32)
        closing = self._closing.token_ids
        self.opening = Opening(parent.id if parent else None, reason, size, digest, options, closing, added)
        self.prompt_ids: list[int] = parent.token_ids().tolist() + new_ids if parent else new_ids

    def answer(self, message: Mapping[str, Any], text: str, stop: str) -> Answer:
        """Describe the reply: the `message` that was made from the sample's `text`, which `stop` ended."""
        (reply,) = read_messages([message])
        history, data = self._digests[-1], _utf8(text)
        if self._begun:  # The agent will send the message that it began and this reply back as one.
            history, reply = (
                self._digests[-2],
                self._begun | reply | {"content": f"{self._begun['content']}{reply['content']}"},
            )
        return Answer(_add_message(history, reply), len(data), xxh3_128_hexdigest(data), stop)

    def _ids_after(self, turn: Turn) -> list[int] | None:
        """Encode the text that follows a turn, unless the template no longer renders that turn as it was."""
        opening, drawn, answer = turn.opening, turn.drawn, turn.answer
        if drawn is None or answer is None or not self._has(0, opening.text_size, opening.text_digest):
            return None
        end = opening.text_size + answer.text_size
        if not self._has(opening.text_size, end, answer.text_digest):
            return None
        rest, closer = self._text[end:].decode(errors="surrogatepass"), self._closing.first_word
        if drawn.finish_reason != "stop":
            return _encode_part(self._model, rest)
        # The sample's ids end in a stop string or token that its text lacks. Only the message's closing may follow.
        if answer.stop and rest.startswith(answer.stop + closer):
            return _encode_part(self._model, rest.removeprefix(answer.stop))
        token_ids = _encode_part(self._model, rest)
        if token_ids[:1] == [drawn.stop_token]:
            return token_ids[1:]
        # A template that writes something between the text and its end token cannot render what was drawn.
        return token_ids if rest.startswith(closer) and not drawn.is_closed(opening.closing) else None

    def _has(self, start: int, end: int, digest: str) -> bool:
        return xxh3_128_hexdigest(memoryview(self._text)[start:end]) == digest


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _digest_json(value: object) -> str:
    return xxh3_128_hexdigest(json.dumps(value).encode())


def _add_message(digest: str, message: Message) -> str:
    """Only what a model could have written counts. Agents add, drop and rename the other fields, such as ids."""
    functions = [call.get("function", call) for call in message.get("tool_calls", ())]
    calls = [(function.get("name"), function["arguments"]) for function in functions]
    content, reasoning = message["content"], message.get("reasoning") or ""
    # Some agents send the reasoning back inside the content, where the model wrote it.
    if not reasoning and message["role"] == "assistant" and (inline := _REASONING.fullmatch(content)):
        reasoning, content = inline[1].strip("\n"), inline[2]
    # The texts are hashed as they are, because escaping a long history would cost more than rendering it.
    fields = (message["role"], content, reasoning, _digest_json(calls) if calls else "")
    return xxh3_128_hexdigest(b"\xff".join([digest.encode(), *(_utf8(str(field)) for field in fields)]))


def _encode_part(model: ModelText, text: str) -> list[int]:
    anchor, token_ids = (model.encode(one, add_special_tokens=False) for one in (_ANCHOR, _ANCHOR + text))
    if token_ids[: len(anchor)] == anchor:
        return token_ids[len(anchor) :]
    return model.encode(text, add_special_tokens=False)


@lru_cache(maxsize=4)
def _closing(model: ModelText) -> Closing:
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARKER}]
    try:
        _, found, text = model.render_chat({"messages": messages, "add_generation_prompt": False}).partition(_MARKER)
    except InvalidRequest:  # The request's own messages then show whether the template works at all.
        return Closing([], "")
    return Closing(_encode_part(model, text), re.split(r"(?<=\S)\s", text)[0]) if found else Closing([], "")
