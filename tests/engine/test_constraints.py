"""What a constrained sample may draw, and the log-probabilities that it reports."""

import json
import re

import numpy as np
import pytest

from orchestrator.errors import InvalidRequest
from orchestrator.text import grammars
from orchestrator.text.tokenizer import Tokenizer
from tests import plain_llama
from tests.engine.chunks import Sample, chunks_of
from tests.engine.driving import Run, generate, load, rollout, start, swap
from tests.tiny import EOS_TOKEN_ID, VOCAB_SIZE, sentencepiece_tokenizer, write_tiny_model

SCHEMA = {
    "type": "object",
    "properties": {"z": {"type": "string", "maxLength": 5}, "a": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["z", "a"],
    "additionalProperties": False,
}
WORDS = ["the", "the hat", "that", 'a"\\é\N{SAILBOAT}\U0001f600', "th|e"]
A, B, C = (ord(letter) + 3 for letter in "abc")
END = {"logit_bias": {EOS_TOKEN_ID: 100}}


@pytest.fixture(scope="module")
def engine(model_a):
    return start(model_a, kernels="cpu")


def constrained(prompt=(5, 17, 99), fields=None, **structured_outputs):
    given = {"ignore_eos": False, "max_tokens": 200, "n": 4, "structured_outputs": structured_outputs}
    return rollout(prompt, **given | (fields or {}))


def texts(folder, samples):
    assert [(sample.finish_reason, sample.stop_reason) for sample in samples] == [("stop", None)] * len(samples)
    return [Tokenizer.from_folder(folder).decode(sample.token_ids[:-1], prompt=[A]) for sample in samples]


def log_softmax(scores):
    return scores - np.logaddexp.reduce(scores)


def model_rows(folder, one, sample):
    return plain_llama.logprobs(folder, one.prompt_token_ids + sample.token_ids[:-1])[len(one.prompt_token_ids) - 1 :]


def fitting_words(tokenizer, output, ends=(EOS_TOKEN_ID,)):
    """The ids that keep `output` the start of one of `WORDS`, found by trying every one."""
    so_far, words = b"".join(map(tokenizer.token_bytes, output)), [word.encode() for word in WORDS]
    texts = {token: tokenizer.token_bytes(token) for token in range(3, VOCAB_SIZE) if token not in ends}
    found = [token for token, text in texts.items() if any(word.startswith(so_far + text) for word in words)]
    return sorted(found + list(ends) * (so_far in words))


def masks_of(engine, one):
    """The sample of a rollout of one, and the sampling mask of each of its tokens."""
    engine.add("masked", one.model_copy(update={"return_sampling_mask": True}))
    sample, masks = Sample(), []
    while engine.has_work:
        output = engine.step_columns()
        sample.extend(*chunks_of(output)["masked"])
        masks.append(output.masks.ids.tolist())
    return sample, masks


@pytest.mark.parametrize(
    ("structured_outputs", "pattern"),
    [
        ({"regex": r"\d{3}/\w+\."}, r"[0-9]{3}/[0-9A-Za-z_]+\."),
        ({"regex": "a\n[/]\\/"}, "a\n//"),
        ({"regex": r"a\\"}, r"a\\"),
        ({"choice": WORDS}, "|".join(map(re.escape, WORDS))),
        ({"choice": [""]}, ""),
        ({"grammar": 'start: "(" start? ")" | "x"'}, r"\(*x?\)*"),
        ({"grammar": '?start: "a" rest\n?rest: "::=" | "c"'}, "a(::=|c)"),
        ({"grammar": 'root ::= item ("," item){2}\nitem ::= [a-c]'}, "[a-c],[a-c],[a-c]"),
        ({"json": SCHEMA, "disable_any_whitespace": True}, r'\{"z":".*","a":\d+\}'),
        ({"json": {"const": [1, 2]}, "whitespace_pattern": "_"}, r"\[_?1_?,_?2_?\]"),
        ({"json": {"type": "object", "properties": {}}, "disable_additional_properties": True}, r"\{\s{0,20}\}"),
    ],
)
def test_each_kind_of_constraint_is_kept(engine, model_a, structured_outputs, pattern):
    favour_full_stops = {"logit_bias": {ord(".") + 3: 6}}
    for text in texts(model_a, generate(engine, constrained(fields=favour_full_stops, **structured_outputs))):
        assert re.fullmatch(pattern, text, re.S), text


def test_json_follows_its_schema_in_the_order_of_its_properties(engine, model_a):
    for text in texts(model_a, generate(engine, constrained(json=SCHEMA, fields={"n": 16}))):
        found = json.loads(text)
        assert list(found) == ["z", "a"] and len(found["z"]) <= 5 and 0 <= found["a"] <= 99
    closing = {"logit_bias": {ord("}") + 3: 30}}
    assert texts(model_a, generate(engine, constrained(json_object=True, fields=closing))) == ["{}"] * 4


def test_whitespace_in_json_is_bounded(engine, model_a):
    one = constrained(json={"const": [1]}, fields={"logit_bias": {ord(" ") + 3: 100}, "n": 1})
    assert texts(model_a, generate(engine, one)) == [f"[{' ' * 20}1{' ' * 20}]"]


@pytest.mark.parametrize("mode", ["processed_logprobs", "tempered_logprobs", "raw_logprobs"])
@pytest.mark.parametrize("temperature", [0.7, 0.0])
def test_log_probabilities_are_those_of_the_masked_distribution(model_a, kernels, mode, temperature):
    fields = {"n": 1, "temperature": temperature, "top_k": 2, "logprobs": 4, "logprobs_mode": mode}
    tokenizer = Tokenizer.from_folder(model_a)
    one = constrained(choice=WORDS, fields=fields | {"logit_bias": {A: -100}})
    sample, masks = masks_of(start(model_a, kernels=kernels), one)
    for place, row in enumerate(model_rows(model_a, one, sample)):
        scores, allowed = np.full(VOCAB_SIZE, -np.inf), fitting_words(tokenizer, sample.token_ids[:place])
        scores[allowed] = (row - 100 * (np.arange(VOCAB_SIZE) == A))[allowed] / (temperature or 1)
        best = [token for token in np.argsort(-scores)[: 2 if temperature else 1] if token in allowed]
        assert masks[place] == sorted(best)
        if mode == "processed_logprobs" and temperature:
            scores[np.argsort(-scores)[2:]] = -np.inf
        expected = row if mode == "raw_logprobs" else log_softmax(scores)
        assert sample.logprobs[place] == pytest.approx(expected[sample.token_ids[place]], abs=1e-4)
        top = {token: expected[token] for token in np.argsort(-expected)[:4] if expected[token] > -np.inf}
        assert dict(sample.top_logprobs[place]) == pytest.approx(top, abs=1e-4)


@pytest.mark.parametrize("vocab_size", [VOCAB_SIZE, 320, 333])
@pytest.mark.parametrize("sentencepiece", [False, True])
def test_a_mask_has_every_token_that_fits_and_all_end_tokens(tmp_path, vocab_size, sentencepiece):
    """The larger vocabularies have ids that the tokenizer lacks. One of the end tokens has text that would fit."""
    ends = [EOS_TOKEN_ID, 270, vocab_size - 1]
    folder = write_tiny_model(tmp_path, vocab_size=vocab_size, eos_token_id=ends)
    if sentencepiece:
        (folder / "tokenizer.json").write_text(json.dumps(sentencepiece_tokenizer()))
        (folder / "tokenizer_config.json").unlink()
    engine, tokenizer = start(folder), Tokenizer.from_folder(folder)
    for seed in range(6):
        sample, masks = masks_of(engine, constrained(choice=WORDS, fields={"n": 1, "seed": seed, "temperature": 9.0}))
        assert masks == [fitting_words(tokenizer, sample.token_ids[:place], ends) for place in range(len(masks))]
        assert texts(folder, [sample])[0] in WORDS
    _, masks = masks_of(engine, constrained(regex="(?s).+", fields={"n": 1, "max_tokens": 1}))
    assert masks[0][0] == 3 and masks[0][-1] < VOCAB_SIZE and 258 not in masks[0]


def test_a_grammar_names_special_tokens_and_text_never_matches_them(engine):
    one = constrained(grammar='start: <|start|> "<|pad|>" <[0]>', fields={"n": 1, "logit_bias": {0: 100}})
    assert generate(engine, one)[0].token_ids == [1, *(byte + 3 for byte in b"<|pad|>"), 0, EOS_TOKEN_ID]
    all_but_the_end = constrained(grammar=f'start: <[^{EOS_TOKEN_ID}]> "a"', fields={"n": 1} | END)
    assert generate(engine, all_but_the_end)[0].token_ids[1:] == [A, EOS_TOKEN_ID]


def test_a_bias_does_not_bring_on_the_repetition_penalty(model_a, kernels, monkeypatch):
    biases, listed = {A: 1.5, B: -2.0, C: 3.0, 17: 0.5}, [A, B, C, 17, 99, 200]
    fields = {"repetition_penalty": 1.7, "frequency_penalty": 0.5, "logprobs": 6}
    one, engine = rollout(logit_bias=biases, allowed_token_ids=listed, **fields), start(model_a, kernels=kernels)
    [sample] = generate(engine, one)
    monkeypatch.setattr(plain_llama, "_log_softmax", lambda logits: logits)  # The penalty depends on a logit's sign.
    for place, row in enumerate(model_rows(model_a, one, sample)):
        output, scores = sample.token_ids[:place], row[listed]
        seen = np.isin(listed, one.prompt_token_ids + output)
        scores = np.where(seen, np.where(scores > 0, scores / 1.7, scores * 1.7), scores)
        scores += [biases.get(token, 0) - 0.5 * output.count(token) for token in listed]
        expected = dict(zip(listed, log_softmax(scores), strict=True))
        assert dict(sample.top_logprobs[place]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("regex", "fields", "token_ids", "ending"),
    [
        ("a+", END, [A, EOS_TOKEN_ID], ("stop", None)),
        ("a+", END | {"min_tokens": 3}, [A, A, A, EOS_TOKEN_ID], ("stop", None)),
        ("aa", {"min_tokens": 4}, [A, A, EOS_TOKEN_ID], ("stop", None)),
        ("a+", END | {"ignore_eos": True}, [A] * 5, ("length", None)),
        ("aa", {"ignore_eos": True}, [A, A, EOS_TOKEN_ID], ("stop", None)),
        ("a{9}", END, [A] * 5, ("length", None)),
        ("aa+", {"stop_token_ids": [1], "logit_bias": {1: 100}}, [A, A, 1], ("stop", 1)),
        ("abc", {"stop_token_ids": [B]}, [A, B], ("stop", B)),
        ("abc", {"stop": ["b"]}, [A, B], ("stop", "b")),
        ("a[bc]", {"allowed_token_ids": [A, C, EOS_TOKEN_ID]}, [A, C, EOS_TOKEN_ID], ("stop", None)),
        ("ab", {"allowed_token_ids": [A, C, EOS_TOKEN_ID]}, [A], ("abort", "constraint")),
        ("a", {"allowed_token_ids": [A]}, [A], ("abort", "constraint")),
        ("b", {"allowed_token_ids": [A]}, [], ("abort", "constraint")),
        (None, END | {"allowed_token_ids": [A, EOS_TOKEN_ID], "min_tokens": 2}, [A, A, EOS_TOKEN_ID], ("stop", None)),
        (None, {"allowed_token_ids": [EOS_TOKEN_ID], "min_tokens": 2}, [EOS_TOKEN_ID], ("stop", None)),
        (None, {"allowed_token_ids": [EOS_TOKEN_ID], "ignore_eos": True}, [EOS_TOKEN_ID] * 5, ("length", None)),
        (None, {"logit_bias": {EOS_TOKEN_ID: 100, A: 50}, "min_tokens": 1}, [A, EOS_TOKEN_ID], ("stop", None)),
    ],
)
def test_how_a_constrained_sample_ends(engine, regex, fields, token_ids, ending):
    given = {"ignore_eos": False, "max_tokens": 5, "n": 2, "structured_outputs": regex and {"regex": regex}} | fields
    for sample in generate(engine, rollout(**given)):
        assert (sample.token_ids, (sample.finish_reason, sample.stop_reason)) == (token_ids, ending)


def mixed():
    return [
        constrained(json=SCHEMA, fields={"logprobs": 2, "presence_penalty": 0.3, "logit_bias": {A: 2}}),
        constrained(regex="[a-t ]{30,}", fields={"max_tokens": 40, "min_tokens": 25}),
        rollout(allowed_token_ids=list(range(50, 150)), max_tokens=40, n=2),
        rollout(max_tokens=40, n=2),
    ]


@pytest.fixture(scope="module")
def alone(engine):
    return [generate(engine, one) for one in mixed()]


def test_samples_keep_their_bits_in_a_batch_that_is_preempted_and_runs_ahead(model_a, alone):
    crowded = start(model_a, threads=2, block_size=4, num_kv_blocks=60, max_model_len=220, max_num_batched_tokens=16)
    run = Run(crowded, *mixed()).step(9)
    swap(crowded, load(crowded, model_a), "0", 0, keep_kv=False)
    assert run.finish() == alone
    assert crowded.stats().preemptions
    assert Run(crowded, *mixed()[2:]).finish() == alone[2:]


@pytest.mark.parametrize("steps", [1, 7, 26])
def test_another_engine_goes_on_with_the_same_bits(engine, model_a, alone, steps):
    run = Run(engine, *mixed()).step(steps)
    run.engine = start(model_a)
    for index, (one, saved) in enumerate(zip(mixed(), run.samples(), strict=True)):
        engine.drop(f"r{index}")
        run.engine.add(f"r{index}", one, saved)
    assert run.finish() == alone


def test_saved_tokens_that_break_the_grammar_end_their_sample(engine):
    run = Run(engine)
    engine.add("r0", constrained(regex="a+", fields={"n": 1}), [Sample([B], [0.0])])
    run.finish()
    assert [chunk[-3:-1] for chunk in run.chunks["r0"]] == [("abort", "grammar")]


# After a `b` the lexer needs more work for one mask than llguidance allows.
EXPLOSIVE = "a{40}|bbb((.?){1000}){1000}b"


def test_a_grammar_that_reaches_a_limit_ends_only_the_samples_that_led_it_there(model_a, caplog):
    def led_to(letter):
        return constrained(regex=EXPLOSIVE, fields={"n": 2, "logit_bias": {letter: 100}})

    engine = start(model_a)
    expected = [generate(engine, one) for one in (led_to(A), rollout())]
    good, plain, bad = Run(engine, led_to(A), rollout(), led_to(B)).finish()
    assert {(sample.finish_reason, sample.stop_reason) for sample in bad} == {("abort", "grammar")}
    assert all(sample.token_ids for sample in bad) and "lexer" in caplog.text
    assert [good, plain] == expected
    assert generate(engine, led_to(A)) == good


def test_many_samples_of_a_grammar_get_a_lexer_for_each_thread_and_keep_their_bits(model_a, monkeypatch):
    monkeypatch.setattr(grammars, "_LEXERS_SECONDS", 1e6)
    engine, serial = start(model_a, threads=3), start(model_a, threads=1)
    batch = [
        constrained(regex=EXPLOSIVE, fields={"n": n, "logit_bias": {shunned: -100}})
        for n, shunned in ((20, B), (2, A), (40, B))
    ]
    grammar, *_ = map(engine.compile_grammar, batch)
    assert (len(grammar.lexers), len(serial.compile_grammar(batch[2]).lexers)) == (3, 1)
    first, bad, last = Run(engine, *batch).finish()
    assert [first, last] == [generate(serial, one) for one in batch[::2]]
    assert {sample.stop_reason for sample in bad} == {"grammar"}


def test_only_samples_that_run_together_get_more_lexers_and_few_of_those_outlive_them(model_a, monkeypatch):
    monkeypatch.setattr(grammars, "_LEXERS_SECONDS", 1e6)
    monkeypatch.setattr(grammars, "_SPARE_LEXERS", 2)
    engine = start(model_a, threads=3)
    run = Run(engine)

    def add(regex):
        one = constrained(regex=regex, fields={"n": 16})
        grammar = engine.compile_grammar(one)
        run.add(one)
        return grammar

    for _ in range(3):
        in_turn = add("a")
        run.finish()
    older, newer = [add(regex) for regex in "bbbccc"][::3]
    assert [len(grammar.lexers) for grammar in (in_turn, older, newer)] == [1, 3, 3]
    run.finish()
    assert [len(grammar.lexers) for grammar in (in_turn, older, newer)] == [1, 1, 3]


def test_a_grammar_that_is_slow_to_compile_gets_no_second_lexer(model_a, monkeypatch):
    monkeypatch.setattr(grammars, "_LEXERS_SECONDS", 0)
    assert len(start(model_a, threads=3).compile_grammar(constrained(regex="a+", fields={"n": 64})).lexers) == 1


def test_a_grammar_is_compiled_once_and_a_bad_one_changes_nothing(engine, monkeypatch):
    compiled, compile = [], grammars.new_matcher
    monkeypatch.setattr(grammars, "new_matcher", lambda *given: compiled.append(given) or compile(*given))
    for number in [0, 0, *range(1, grammars.CACHED_GRAMMARS + 1), 0]:
        generate(engine, constrained(choice=[f"once {number}"], fields={"max_tokens": 1}))
    assert len(compiled) == grammars.CACHED_GRAMMARS + 2
    with pytest.raises(InvalidRequest, match=r"structured_outputs: .*invalid regex"):
        engine.add("bad", constrained(regex="("))
    assert not engine.has_work and not engine._samples.uses("")
