"""The text of a sample, whether it comes whole or token by token."""

import pytest

from orchestrator.api.generation.deltas import DeltaTracker, TextRules
from orchestrator.protocol.tokens import Segment, Tokens
from orchestrator.text.model_text import ModelText
from tests.text.reference.cases import normalised, write_tokenizer


@pytest.mark.parametrize("size", [1, 100])
def test_the_text_ends_at_the_last_of_several_stop_strings_that_are_spelt_as_bytes(tmp_path, size):
    model = ModelText(normalised(write_tokenizer(tmp_path, "SentencePiece")))
    prompt, *output = model.encode("a b\n\n\n", add_special_tokens=False)
    *segments, last = (Segment(Tokens.unscored(output[start : start + size])) for start in range(0, len(output), size))
    segments.append(last._replace(finish_reason="stop", stop_reason="\n"))
    tracker = DeltaTracker(0, 0, TextRules(model, ["\n"]), [prompt])
    assert "".join(tracker.advance(segment, None).text for segment in segments) == " b\n\n"
