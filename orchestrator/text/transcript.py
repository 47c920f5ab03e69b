"""Finds the turn of an episode that an agent's history goes on from, and encodes only what comes after it.

A turn is continued on two conditions. The history must hold its messages and its reply, and the template must still
render the turn's prompt as the model saw it, and show all of the reply. How the template spells the reply does not
matter, since the ids that the model drew take its place.
"""

import json
import re
import uuid
from collections.abc import Mapping
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128_hexdigest

from orchestrator.errors import InvalidRequest
from orchestrator.protocol.episodes import Answer, Branched, Drawn, Episode, Opening, Turn
from orchestrator.protocol.token_ids import TokenIds
from orchestrator.text.formats import THINK_END, THINK_START, split_reasoning
from orchestrator.text.messages import SYSTEM_ROLES, Message, function_of, read_messages
from orchestrator.text.model_text import ModelText, read_options

_ANCHOR = "\0"
"""Some tokenizers add a space at the start of a text. A later part of a text is therefore encoded behind this."""
_MARKER = uuid.uuid4().hex
"""It is random, so that no message holds it."""
_MARKED_CHAT = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARKER}]
_EMPTY_REASONING = re.compile(rf"{THINK_START}\n*(?:{THINK_END}\n*|\Z)".encode())
_MAX_TAGS = 256
"""The tags and blanks around a reply's reasoning take fewer bytes than this."""
_MAX_DEPTH = 100


class Closing(NamedTuple):
    """What the template writes after an assistant's message."""

    token_ids: list[int]
    first_word: str
    """Its text up to the first blank. A template may write other blanks there when another message follows."""
    end: list[int]
    """Its ids up to and including the end token."""


class Transcript:
    """One request's history. `opening` and `prompt_ids` describe the turn that it asks for.

    It lives as long as its request waits, so it keeps neither the messages nor their text.
    """

    def __init__(self, model: ModelText, fields: Mapping[str, Any], episode: Episode) -> None:
        text = model.render_chat(fields)
        messages = read_messages(fields["messages"])
        rendered = _Rendered(model, fields, messages, text)
        digests = list(accumulate(messages, _add_message, initial=""))
        asked = read_options(fields)
        self._begun = messages[-1] if asked.continue_final_message else None
        self._history = digests[-2 if self._begun else -1]
        options = _digest_json(asked.model_dump())
        replies = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        # Where two turns gave the same reply to the same messages, the agent has most likely kept the later.
        known = [(place, turn) for place in replies for turn in episode.answered.get(digests[place + 1], ())]
        parent, parent_place, new_ids = None, -1, None
        for place, turn in reversed(known):
            if (new_ids := rendered.ids_after(turn, place)) is not None:
                parent, parent_place = turn, place
                break
        if new_ids is None:
            new_ids = model.encode(text, add_special_tokens=asked.add_special_tokens, field="messages")
        reason: Branched = "branch" if parent and parent_place == replies[-1] else "history"
        if known and known[-1][0] > parent_place:
            reason = "template" if known[-1][1].opening.options_digest == options else "tools"
        size, digest, added = len(rendered.bare), rendered.digest, np.array(new_ids, np.int32)
        closing = _closing(model).token_ids
        self.opening = Opening(parent.id if parent else None, reason, size, digest, options, closing, added)
        self.prompt_ids = TokenIds.of(np.concatenate([parent.token_ids(), added]) if parent else added)

    def answer(self, message: Mapping[str, Any], text: str, stop: str) -> Answer:
        """Describe the reply: the `message` that was made from the sample's `text`, which `stop` ended."""
        (reply,), data = read_messages([message]), _utf8(text)
        if self._begun:  # The agent will send the message that it began and this reply back as one.
            begun, reasoning = str(self._begun["content"]), reply.get("reasoning", "")
            is_thought = begun.lstrip().startswith(THINK_START) and THINK_END not in begun
            if is_thought and (reasoning or (THINK_END in text and THINK_END not in reply["content"])):
                begun, reply["reasoning"] = "", begun.lstrip().removeprefix(THINK_START) + reasoning
            reply = self._begun | reply | {"content": begun + reply["content"]}
        return Answer(_add_message(self._history, reply), len(data), xxh3_128_hexdigest(data), stop)


class _Rendered:
    """A history, and its text under the template.

    Prompts are compared without empty reasoning, since templates write that in one turn and leave it out in the next.
    """

    def __init__(self, model: ModelText, fields: Mapping[str, Any], messages: list[Message], text: str) -> None:
        self.model, self.fields, self.messages, self.text = model, fields, messages, _utf8(text)
        self._empty = [found.span() for found in _EMPTY_REASONING.finditer(self.text)]
        self.bare = _EMPTY_REASONING.sub(b"", self.text) if self._empty else self.text

    @property
    def digest(self) -> str:
        """The tags at the very end follow the hash, because they decide whether the model reasons."""
        start, end = self._empty[-1] if self._empty else (0, 0)
        return xxh3_128_hexdigest(self.bare) + (self.text[start:].decode() if end == len(self.text) > 0 else "")

    def ids_after(self, turn: Turn, place: int) -> list[int] | None:
        """Encode what follows the turn whose reply is at `place`, unless the template now shows that turn otherwise."""
        opening, drawn, answer = turn.opening, turn.drawn, turn.answer
        digest = xxh3_128_hexdigest(memoryview(self.bare)[: opening.text_size])
        if drawn is None or answer is None or not opening.text_digest.startswith(digest):
            return None
        start, tags = opening.text_size, opening.text_digest.removeprefix(digest).encode()
        for first, last in self._empty:
            start += (last - first) * (first < start)
        end = start + len(tags) + answer.text_size
        reply = memoryview(self.text)[start + len(tags) : end]
        if self.text.startswith(tags, start) and xxh3_128_hexdigest(reply) == answer.text_digest:
            token_ids = self._ids_of(self.text[end:].decode(errors="surrogatepass"), drawn, answer.stop)
            if token_ids is not None:
                return token_ids
        rest = self._after_respelled(start, place)
        return None if rest is None else self._ids_of(rest, drawn, answer.stop)

    def _after_respelled(self, start: int, place: int) -> str | None:
        """Return the text after a reply that the template spells in its own way, with other blanks or other JSON.

        A short chat, with a marker for the reply, shows how the later messages are rendered.
        """
        later = self.messages[place + 1 :]
        if not later and self.fields.get("continue_final_message"):
            return None
        # The turn's prompt may have held the beginning of its reply.
        header = self.text.rfind(_utf8(self.model.template.reply_header if self.model.template else ""), 0, start)
        first = header if header >= 0 else start
        reasoning, content = (_utf8(text.strip()) for text in _texts(self.messages[place]))
        # This comes before any rendering, since a template may have dropped the reasoning of every earlier turn.
        opening = self.text[first : start + len(reasoning) + _MAX_TAGS]
        if reasoning not in opening.rpartition(THINK_END.encode())[0].split(THINK_START.encode(), 1)[-1]:
            return None
        system = [message for message in self.messages[:1] if message["role"] in SYSTEM_ROLES]
        rest = _text_after_reply(self.model, {**self.fields, "messages": [*system, *_MARKED_CHAT, *later]})
        if rest is None:
            return None
        ending = _utf8(rest.removeprefix(_closing(self.model).first_word))
        end = len(self.text) - len(ending)
        if end < start or not self.text.endswith(ending):
            return None
        return rest if self.text.find(content, first, end) >= 0 else None

    def _ids_of(self, rest: str, drawn: Drawn, stop: str) -> list[int] | None:
        """Encode the text after a reply, without what the sample's own ids have already."""
        closing = _closing(self.model)
        if drawn.finish_reason != "stop":
            return _encode_part(self.model, rest)
        # The sample's ids end in a stop string or token that its text lacks. Only the message's closing may follow.
        if stop and rest.startswith(stop + closing.first_word):
            return _encode_part(self.model, rest.removeprefix(stop))
        token_ids = _encode_part(self.model, rest)
        if token_ids[:1] == [drawn.stop_token]:
            return token_ids[1:]
        if not rest.startswith(closing.first_word):
            return None
        # An end token has no text. Whichever the model drew takes the place of the template's.
        return token_ids[len(closing.end) :] if not stop and token_ids[: len(closing.end)] == closing.end else token_ids


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _digest_json(value: object) -> str:
    return xxh3_128_hexdigest(json.dumps(value).encode())


def _add_message(digest: str, message: Message) -> str:
    """Only what a model could have written counts. Agents add, drop and rename the other fields, such as ids."""
    functions = map(function_of, message.get("tool_calls", ()))
    calls = [(function.get("name"), _plain(function["arguments"])) for function in functions]
    reasoning, content = _texts(message)
    # The texts are hashed as they are, because escaping a long history would cost more than rendering it.
    fields = (message["role"], content, reasoning, _digest_json(calls) if calls else "")
    return xxh3_128_hexdigest(b"\xff".join([digest.encode(), *map(_utf8, fields)]))


def _texts(message: Message) -> tuple[str, str]:
    """Return the reasoning and the content. Some agents send both back as the content."""
    content, reasoning = str(message["content"]), str(message.get("reasoning") or "")
    if not reasoning and message["role"] == "assistant":
        reasoning, content = split_reasoning(content) or ("", content)
    return reasoning.strip("\n"), content


def _plain(value: Any, depth: int = 0) -> Any:
    """An agent that reads a call's JSON and writes it anew may change the order of keys, and 1.0 into 1."""
    if isinstance(value, dict) and depth < _MAX_DEPTH:
        return {key: _plain(value[key], depth + 1) for key in sorted(value)}
    if isinstance(value, list) and depth < _MAX_DEPTH:
        return [_plain(item, depth + 1) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _encode_part(model: ModelText, text: str) -> list[int]:
    encode = partial(model.encode, add_special_tokens=False, field="messages")
    anchor, token_ids = encode(_ANCHOR), encode(_ANCHOR + text)
    if token_ids[: len(anchor)] == anchor:
        return token_ids[len(anchor) :]
    return encode(text)


def _text_after_reply(model: ModelText, fields: Mapping[str, Any]) -> str | None:
    try:
        _, found, text = model.render_chat(fields).partition(_MARKER)
    except InvalidRequest:  # The request's own messages show whether the template works at all.
        return None
    return text if found else None


@lru_cache(maxsize=4)
def _closing(model: ModelText) -> Closing:
    text = _text_after_reply(model, {"messages": _MARKED_CHAT, "add_generation_prompt": False})
    if not text or not model.tokenizer:
        return Closing([], "", [])
    token_ids, markers = _encode_part(model, text), model.tokenizer.markers()
    length = next((place + 1 for place, token_id in enumerate(token_ids) if token_id in markers), 0)
    return Closing(token_ids, re.split(r"(?<=\S)\s", text)[0], token_ids[:length])
