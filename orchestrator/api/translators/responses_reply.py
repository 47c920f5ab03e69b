"""Writes a chat's reply as a response of OpenAI's Responses API."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import TYPE_CHECKING, Any

import orjson
from pydantic_core import to_json

from orchestrator.api.http.bodies import Json
from orchestrator.api.http.events import Event
from orchestrator.api.http.in_flight import size_of
from orchestrator.api.http.replies import openai_error
from orchestrator.api.translators.reply import Ending, Reply, TextField
from orchestrator.api.translators.responses_tools import Origin, call_item
from orchestrator.errors import RegattaError

if TYPE_CHECKING:
    from openai.types.responses import ResponseOutputMessageParam, ResponseReasoningItemParam

OWN_REASONING = "regatta:"
"""`encrypted_content` is this and the reasoning, for clients that send nothing else back."""
_ID_PREFIXES = {"function_call": "fc", "custom_tool_call": "ctc", "tool_search_call": "tsc"}
_STREAMED_CALLS = {
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}
"""For these calls, the name of the events that stream a field, and that field."""


class ResponsesReply(Reply):
    def __init__(self, echoed: Json, origins: Mapping[str, Origin]) -> None:
        super().__init__()
        # As bytes, the tools take little room while the request waits, and no time on the event loop.
        self._echoed = {name: to_json(value, inf_nan_mode="null") for name, value in echoed.items()}
        self._origins = origins
        self._numbers = count()

    def __sizeof__(self) -> int:
        """The bound on the bytes in flight counts this."""
        return size_of(self._echoed, self._origins)

    def started(self) -> Iterator[Event]:
        for step in ("created", "in_progress"):
            yield self._event(step, response=self.document())

    def text_opened(self, field: TextField) -> Iterator[Event]:
        item = self._text_item(field, "")
        yield self._item_event("added", item | {"status": "in_progress", "content": []})
        yield self._text_event(field, "content_part.added", part=item["content"][0])

    def text_added(self, field: TextField, text: str) -> Event:
        if field == "reasoning":
            return self._text_event(field, "reasoning_text.delta", delta=text)
        logprobs, self.logprobs = self.logprobs, ()
        return self._text_event(field, "output_text.delta", delta=text, logprobs=logprobs)

    def text_closed(self, field: TextField, text: str) -> Iterator[Event]:
        item = self._text_item(field, text)
        (part,) = item["content"]
        if field == "reasoning":
            item["encrypted_content"] = OWN_REASONING + text
            yield self._text_event(field, "reasoning_text.done", text=text)
        else:
            logprobs = self.ending_of_sample and self.ending_of_sample.choice["logprobs"]
            part["logprobs"] = logprobs["content"] if logprobs else []
            if self.logprobs:  # The last tokens added no text.
                yield self.text_added(field, "")
            yield self._text_event(field, "output_text.done", text=text, logprobs=part["logprobs"])
        yield self._text_event(field, "content_part.done", part=part)
        yield self._item_event("done", item)
        self.parts.append(item)

    def called(self, call_id: str, name: str, arguments: str) -> Iterator[Event]:
        item: Json = dict(call_item(self._origins[name], call_id, arguments))
        item |= {"id": self._item_id(_ID_PREFIXES[item["type"]]), "status": "completed"}
        step, field = _STREAMED_CALLS.get(item["type"], ("", ""))
        yield self._item_event("added", item | {"status": "in_progress"} | ({field: ""} if step else {}))
        if step:
            place = {"item_id": item["id"], "output_index": len(self.parts)}
            yield self._event(f"{step}.delta", **place, delta=item[field])
            yield self._event(f"{step}.done", **place, name=item["name"], **{field: item[field]})
        yield self._item_event("done", item)
        self.parts.append(item)

    def finished(self, ending: Ending) -> Iterator[Event]:
        response = self.document()
        yield self._event(response["status"], response=response)

    def ending(self, error: RegattaError | None) -> bytes:
        """OpenAI's package raises at an event that has `error`, and Codex looks for a failed response."""
        if error is None:
            return b""
        fields, nested = {"code": "server_error", "message": error.message}, openai_error(error)
        failed = self._event("failed", response=self.document() | {"status": "failed", "error": fields})
        raised = {"type": "error", "sequence_number": next(self._numbers), "param": error.field, **fields, **nested}
        return b"".join([*self.frame(failed), *self.frame(raised)])

    def document(self) -> Json:
        head, ending = self.head, self.ending_of_sample
        response = {"id": head.id, "object": "response", "created_at": head.created, "model": head.model}
        response |= {"status": "in_progress", "error": None, "incomplete_details": None, "output": list(self.parts)}
        response |= {name: orjson.Fragment(value) for name, value in self._echoed.items()}
        response |= {"store": False, "usage": None}
        if ending is None:
            return response
        usage = {
            "input_tokens": head.input_tokens,
            # Workers do not report a rollout's cache hits, and clients need the counts to be there.
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": ending.output_tokens,
            "output_tokens_details": {"reasoning_tokens": ending.reasoning_tokens},
            "total_tokens": head.input_tokens + ending.output_tokens,
        }
        if self._is_cut:  # The API has no word for an abort, which also cuts a reply short.
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        status = "incomplete" if self._is_cut else "completed"
        return response | {"status": status, "usage": usage, "choice": ending.choice}

    @property
    def _is_cut(self) -> bool:
        return self.ending_of_sample is not None and self.ending_of_sample.choice["finish_reason"] != "stop"

    def _text_item(self, field: TextField, text: str) -> Json:
        item: ResponseReasoningItemParam | ResponseOutputMessageParam
        if field == "reasoning":
            item = {
                "type": "reasoning",
                "id": self._text_id(field),
                "summary": [],
                "content": [{"type": "reasoning_text", "text": text}],
            }
        else:
            item = {
                "type": "message",
                "id": self._text_id(field),
                "role": "assistant",
                "status": "incomplete" if self._is_cut else "completed",
                "content": [{"type": "output_text", "text": text, "annotations": [], "logprobs": []}],
            }
        return dict(item)

    def _item_id(self, prefix: str) -> str:
        return f"{prefix}_{self.head.task_id}_{len(self.parts)}"

    def _text_id(self, field: TextField) -> str:
        return self._item_id("rs" if field == "reasoning" else "msg")

    def _event(self, step: str, **fields: Any) -> Event:
        return {"type": f"response.{step}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, step: str, item: Json) -> Event:
        return self._event(f"output_item.{step}", output_index=len(self.parts), item=item)

    def _text_event(self, field: TextField, step: str, **fields: Any) -> Event:
        return self._event(step, item_id=self._text_id(field), output_index=len(self.parts), content_index=0, **fields)
