import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.errors import ContextFull, InvalidCheckpoint, InvalidRequest
from orchestrator.text.normalise import normalise
from orchestrator.text.tokenizer import Tokenizer
from tests.tiny import EOS_TOKEN_ID, byte_level_tokenizer, sentencepiece_tokenizer


def byte_ids(text):
    """Both test vocabularies have the bytes straight after three special tokens."""
    return [byte + 3 for byte in text.encode()]


@pytest.fixture(scope="module")
def byte_level():
    return Tokenizer({"tokenizer.json": json.dumps(byte_level_tokenizer())})


@pytest.fixture(scope="module")
def sentencepiece():
    return Tokenizer({"tokenizer.json": json.dumps(sentencepiece_tokenizer())})


@pytest.fixture(scope="module", params=["byte_level", "sentencepiece"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


def test_text_survives_a_round_trip(tokenizer):
    text = "a naïve 帆船 ⛵\n"
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_special_tokens_are_added_and_shown_on_request(sentencepiece):
    assert sentencepiece.encode("a") == [1, *sentencepiece.encode("a", add_special_tokens=False)]
    assert sentencepiece.decode([2]) == ""
    assert sentencepiece.decode([2], skip_special_tokens=False) == "</s>"


runs = st.one_of(
    st.lists(st.integers(0, 310), max_size=3),
    st.lists(st.sampled_from([EOS_TOKEN_ID, 35, 259, 260, 261]), max_size=3),
    st.text(max_size=2).map(byte_ids),
)


@settings(deadline=None, max_examples=200, derandomize=True)
@given(runs=st.lists(runs, max_size=8), skip=st.booleans(), cut=st.integers(0, 8))
def test_streamed_pieces_add_up_to_the_decoded_text(tokenizer, runs, skip, cut):
    ids = [token_id for run in runs for token_id in run]
    prompt, output = ids[:cut], ids[cut:]
    text = tokenizer.decode(output, skip, prompt)
    one_by_one, at_once = tokenizer.stream(skip, prompt), tokenizer.stream(skip, prompt)
    assert "".join(map(one_by_one.push, output)) + one_by_one.finish() == text
    assert at_once.extend(output) + at_once.finish() == text
    assert one_by_one.finish() == ""


def test_an_output_may_complete_its_prompts_last_character(tokenizer):
    ids = byte_ids("⛵b")
    assert tokenizer.decode(ids[1:], prompt=ids[:1]) == "⛵b"


def test_a_character_is_released_whole_as_soon_as_it_is_complete(byte_level):
    stream = byte_level.stream()
    assert [stream.push(token_id) for token_id in byte_ids("a⛵b")] == ["a", "", "", "⛵", "b"]


def test_ids_beyond_the_vocabulary_have_no_text(tokenizer):
    assert (tokenizer.stream().push(5000), tokenizer.token_text(5000), tokenizer.token_bytes(5000)) == ("", "", b"")


def test_token_bytes_join_into_characters(tokenizer):
    assert b"".join(map(tokenizer.token_bytes, byte_ids("é ⛵\n"))) == "é ⛵\n".encode()
    assert tokenizer.token_text(byte_ids("é")[0]) == "\N{REPLACEMENT CHARACTER}"


def test_a_listed_token_keeps_its_leading_space(tokenizer):
    assert tokenizer.token_text(tokenizer.encode("a a")[-1]) == " a"


def test_half_a_surrogate_pair_is_a_bad_request(byte_level):
    with pytest.raises(InvalidRequest, match="surrogate"):
        byte_level.encode("a\ud83d")


def test_a_tokenizer_may_be_absent_but_not_broken():
    assert Tokenizer.from_files(normalise({"tokenizer_config.json": "{}"})) is None
    with pytest.raises(InvalidCheckpoint, match=r"tokenizer\.json"):
        normalise({"tokenizer.json": "{}"})


@pytest.mark.parametrize("unit", ["7", " ", "ta", "<|end|>", "</s>", "帆船 ⛵", " the sail\n"])
def test_a_long_text_is_refused_only_if_it_cannot_fit(tokenizer, unit, monkeypatch):
    monkeypatch.setattr(Tokenizer, "_estimate", lambda *_: 1e9)  # The guess must not decide the outcome.
    text = "x" + unit * (140_000 // len(unit))
    ids = tokenizer.encode(text)
    assert tokenizer.encode(text, limit=len(ids)) == ids
    with pytest.raises(ContextFull):
        tokenizer.encode(text, limit=len(ids) - 100)


def test_blanks_that_a_token_takes_in_do_not_count_against_a_text(monkeypatch):
    monkeypatch.setattr(Tokenizer, "_estimate", lambda *_: 1e9)
    saved = byte_level_tokenizer()
    saved["added_tokens"][EOS_TOKEN_ID]["rstrip"] = True
    tokenizer = Tokenizer({"tokenizer.json": json.dumps(saved)})
    assert tokenizer.encode("<|end|>" + " " * 300_000 + "7", limit=2) == [EOS_TOKEN_ID, *byte_ids("7")]


def test_a_long_list_is_decoded_in_parts_that_split_no_character(tokenizer):
    text = "a⛵ 帆" * 20_000
    assert tokenizer.decode(tokenizer.encode(text)) == text
