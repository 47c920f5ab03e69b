"""Decides when a sample is finished."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.checkpoints.architecture import Architecture
from workers.engine.output import Ending

if TYPE_CHECKING:
    from orchestrator.protocol.rollouts import Rollout
    from orchestrator.text.tokenizer import Tokenizer


def load_tokenizer(base: Path) -> "Tokenizer | None":
    """An engine for a model without a tokenizer runs where the `tokenizers` package is absent."""
    if not (base / "tokenizer.json").exists():
        return None
    from orchestrator.text.tokenizer import Tokenizer

    return Tokenizer.from_folder(base)


def model_end_tokens(architecture: Architecture, tokenizer: "Tokenizer | None") -> frozenset[int]:
    # Tuning a base model for chat often changes the tokenizer's end token and leaves config.json as it was.
    if tokenizer and tokenizer.eos_token_id is not None and tokenizer.eos_token_id < architecture.vocab_size:
        return frozenset((*architecture.eos_token_ids, tokenizer.eos_token_id))
    return frozenset(architecture.eos_token_ids)


class StopStrings:
    """Watches the text that one sample adds to its prompt."""

    def __init__(self, rollout: "Rollout", tokenizer: "Tokenizer", earlier: Iterable[int]) -> None:
        self._strings = rollout.stop
        self._longest = max(map(len, rollout.stop))
        self._stream = tokenizer.stream(rollout.skip_special_tokens, rollout.prompt_token_ids)
        self._tail = self._stream.extend(earlier)[-self._longest :]
        self._held = len(self._stream.held())
        """This many characters after the tail were searched already, while the stream still held them back."""

    def push(self, token_id: int) -> str | None:
        """Return the string that this token completes; of several, the one that ends first."""
        searched = len(self._tail) + self._held
        released = self._tail + self._stream.push(token_id)
        # SentencePiece spells a newline as a byte, which the stream holds back. It must still stop the sample now.
        text = released + self._stream.held()
        self._tail, self._held = released[-self._longest :], max(len(text), searched) - len(released)
        found = ((text.find(string, max(searched - len(string) + 1, 0)), string) for string in self._strings)
        matches = [(start + len(string), start, string) for start, string in found if start >= 0]
        return min(matches)[2] if matches else None


class Stopping:
    """The rules that end a rollout's samples."""

    def __init__(
        self, rollout: "Rollout", architecture: Architecture, max_model_len: int, tokenizer: "Tokenizer | None"
    ) -> None:
        self._rollout, self._tokenizer = rollout, tokenizer
        room = max_model_len - len(rollout.prompt_token_ids)
        self.max_tokens = min(rollout.max_tokens or room, room)
        model_ends = model_end_tokens(architecture, tokenizer)
        self._reasons: dict[int, int | None] = {token_id: token_id for token_id in rollout.stop_token_ids}
        if not rollout.ignore_eos:
            self._reasons.update(dict.fromkeys(model_ends))
        self.end_tokens = frozenset(self._reasons)
        self.possible_ends = self.end_tokens | model_ends
        """A constraint that has nothing else left ends a sample with one of these, in spite of `ignore_eos`."""
        # If every token ends the sample, forbidding them all until `min_tokens` would leave nothing to draw.
        self.forbidden_early = self.end_tokens if len(self.end_tokens) < architecture.vocab_size else frozenset()

    def watch(self, output: Iterable[int]) -> StopStrings | None:
        """Start looking for the stop strings in a sample that has drawn `output` so far."""
        return StopStrings(self._rollout, self._tokenizer, output) if self._rollout.stop and self._tokenizer else None

    def closed_by(self, token_id: int) -> Ending:
        """Return the ending of a sample whose constraint left it only end tokens."""
        return "stop", self._reasons.get(token_id)

    def after(self, token_id: int, length: int, strings: StopStrings | None) -> Ending | None:
        """Return the ending that this token brings, if any. `length` counts the sample's tokens, this one included."""
        string = strings.push(token_id) if strings else None
        if length >= self._rollout.min_tokens:
            if token_id in self._reasons:
                return "stop", self._reasons[token_id]
            if string is not None:
                return "stop", string
        return ("length", None) if length >= self.max_tokens else None
