"""Server-sent events."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from orchestrator.api.http.replies import openai_error
from orchestrator.errors import RegattaError
from orchestrator.protocol import json_pieces

Event = Mapping[str, Any]


class Framing:
    """How a stream writes its events and its end. This is the way of OpenAI's completions."""

    def frame(self, event: Any) -> Iterator[bytes]:
        yield b"data: "
        yield from json_pieces.encode(event)
        yield b"\n\n"

    def ending(self, error: RegattaError | None) -> bytes:
        """Return the stream's last bytes. `error` is what cut it short, if anything did."""
        failure = b"data: %b\n\n" % json.dumps(openai_error(error), separators=(",", ":")).encode() if error else b""
        return failure + b"data: [DONE]\n\n"
