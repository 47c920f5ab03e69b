"""Writes a chat's reply as a message of Anthropic's Messages API."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from orchestrator.api.http.bodies import Json
from orchestrator.api.http.events import Event
from orchestrator.api.http.replies import anthropic_error
from orchestrator.api.translators.reply import Ending, Reply, TextField, as_written
from orchestrator.errors import RegattaError

if TYPE_CHECKING:
    from anthropic.types import StopReason, TextBlockParam, ThinkingBlockParam, ToolUseBlockParam

_SIGNATURE = "regatta"
"""Nothing checks this, but clients send thinking back only if it has a signature."""


def _text_block(field: TextField, text: str, signature: str) -> "TextBlockParam | ThinkingBlockParam":
    if field == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": signature}
    return {"type": "text", "text": text}


class MessagesReply(Reply):
    def started(self) -> Iterator[Event]:
        yield {"type": "message_start", "message": self.document()}

    def text_opened(self, field: TextField) -> Iterator[Event]:
        yield self._event("start", content_block=_text_block(field, "", ""))

    def text_added(self, field: TextField, text: str) -> Event:
        kind = "thinking" if field == "reasoning" else "text"
        return self._event("delta", delta={"type": f"{kind}_delta", kind: text})

    def text_closed(self, field: TextField, text: str) -> Iterator[Event]:
        if field == "reasoning":
            yield self._event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        yield self._event("stop")
        self.parts.append(_text_block(field, text, _SIGNATURE))

    def called(self, call_id: str, name: str, arguments: str) -> Iterator[Event]:
        block: ToolUseBlockParam = {"type": "tool_use", "id": call_id, "name": name, "input": {}}
        yield self._event("start", content_block=block)
        yield self._event("delta", delta={"type": "input_json_delta", "partial_json": arguments})
        yield self._event("stop")
        self.parts.append(block | {"input": as_written(arguments)})

    def finished(self, ending: Ending) -> Iterator[Event]:
        yield {"type": "message_delta", "delta": self._stop(ending), "usage": self._usage(), "choice": ending.choice}
        yield {"type": "message_stop"}

    def ending(self, error: RegattaError | None) -> bytes:
        return b"".join(self.frame(anthropic_error(error))) if error else b""

    def document(self) -> Json:
        message = {"id": self.head.id, "type": "message", "role": "assistant", "model": self.head.model}
        fields = {"content": list(self.parts), "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        if ending := self.ending_of_sample:
            fields |= self._stop(ending) | {"choice": ending.choice}
        return message | fields

    def _event(self, step: str, **fields: object) -> Event:
        return {"type": f"content_block_{step}", "index": len(self.parts), **fields}

    def _usage(self) -> Json:
        output_tokens = self.ending_of_sample.output_tokens if self.ending_of_sample else 0
        return {"input_tokens": self.head.input_tokens, "output_tokens": output_tokens}

    def _stop(self, ending: Ending) -> Json:
        reason: StopReason
        stop = ending.choice["stop_reason"]
        if ending.choice["finish_reason"] == "abort" and stop in ("constraint", "grammar"):
            reason = "schema_enforcement_failed"
        elif ending.choice["finish_reason"] != "stop":  # The API has no word for any other abort.
            reason = "model_context_window_exceeded" if ending.fills_context else "max_tokens"
        elif self.parts[-1]["type"] == "tool_use":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if isinstance(stop, str) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop if reason == "stop_sequence" else None}
