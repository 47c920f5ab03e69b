"""The engine's stopping rules, where they depend on the tokenizer."""

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.protocol.rollouts import Rollout
from orchestrator.text.tokenizer import Tokenizer
from tests.text.reference.cases import normalised, write_tokenizer
from tests.tiny import EOS_TOKEN_ID, tiny_config
from workers.engine.stopping import Stopping


def first_ending(tokenizer, output, prompt=(5,), vocab_size=310, **fields):
    """Return how many of the output's tokens are drawn, and what ends them."""
    rollout = Rollout(prompt_token_ids=list(prompt), **fields)
    stopping = Stopping(rollout, Architecture.from_config(tiny_config(vocab_size=vocab_size)), 100, tokenizer)
    strings = stopping.watch([])
    endings = ((length, stopping.after(token_id, length, strings)) for length, token_id in enumerate(output, 1))
    return next(((length, *ending) for length, ending in endings if ending), None)


def test_the_tokenizers_end_token_and_the_configs_both_end_a_sample(tmp_path):
    tokenizer = Tokenizer.from_folder(normalised(write_tokenizer(tmp_path, "tokens only in the config")))
    for end in (EOS_TOKEN_ID, *tokenizer.encode("<|im_end|>")):
        assert first_ending(tokenizer, [9, end, 9]) == (2, "stop", None)
        assert first_ending(tokenizer, [9, end, 9], ignore_eos=True) is None
    assert first_ending(tokenizer, [300], vocab_size=300) is None


def test_a_stop_string_may_begin_with_the_outputs_first_space(tmp_path):
    tokenizer = Tokenizer.from_folder(normalised(write_tokenizer(tmp_path, "SentencePiece")))
    *prompt, word = tokenizer.encode("a b")
    assert first_ending(tokenizer, [word], prompt, stop=" b") == (1, "stop", " b")
    assert first_ending(tokenizer, [word], prompt, stop="a b") is None


def test_a_newline_that_is_spelt_as_a_byte_stops_at_once(tmp_path):
    tokenizer = Tokenizer.from_folder(normalised(write_tokenizer(tmp_path, "SentencePiece")))
    output = tokenizer.encode("a\n⛵b\n\n", add_special_tokens=False)
    assert first_ending(tokenizer, output, stop="\n") == (2, "stop", "\n")
    assert first_ending(tokenizer, output, stop="\n", min_tokens=3) == (7, "stop", "\n")
