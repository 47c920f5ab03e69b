"""GBNF matches the texts that it matches in llama.cpp, which knows characters and no lexemes."""

import random
from itertools import product

import pytest

from orchestrator.text.gbnf_lexemes import gbnf_as_lark
from tests.text.matching import accepts, compiled

LETTERS = "abéè"
CLASSES = {"[ab]": "ab", "[^a]": "béè", ".": LETTERS, r"[a\u00e9]": "aé", r"[b-\xe8]": "bè"}
COUNTS = {"*": (0, 9), "+": (1, 9), "?": (0, 1), "{2}": (2, 2), "{1,2}": (1, 2), "{2,}": (2, 9), "{0}": (0, 0)}
LONGEST = 4
TEXTS = ["".join(letters) for length in range(LONGEST + 1) for letters in product(LETTERS, repeat=length)]
JSON = r"""
root ::= value
value ::= "[" space (value ("," space value)*)? "]" space | text | number
text ::= "\"" ([^"\\] | "\\" ["\\n] | "\\u" [0-9a-f]{4})* "\"" space
number ::= [0-9]+ ("." [0-9]+)? space
space ::= | " " | "\n" [ \t]{0,20}
"""


def joined(left, right):
    return {one + other for one in left for other in right if len(one) + len(other) <= LONGEST}


def expression(rng, names, depth):
    """Return GBNF, and a function from the short texts of each rule to the short texts that it matches."""
    kind = rng.choice(["text", "class", "name"] + ["series", "series", "choice", "repeat"] * depth)
    if kind == "text":
        text = "".join(rng.choices(LETTERS, [4, 4, 1, 1], k=rng.choice([0, 1, 1, 2, 3])))
        return f'"{text}"', lambda _: {text}
    if kind == "class":
        return (chosen := rng.choice(list(CLASSES))), lambda _: set(CLASSES[chosen])
    if kind == "name":
        return (name := rng.choice(names)), lambda rules: rules[name]
    (first, left), (second, right) = (expression(rng, names, depth - 1) for _ in range(2))
    if kind == "series":
        return f"{first} {second}", lambda rules: joined(left(rules), right(rules))
    if kind == "choice":
        return f"({first} | {second})", lambda rules: left(rules) | right(rules)
    least, most = COUNTS[count := rng.choice(list(COUNTS))]

    def repeated(rules):
        powers, once = [{""}], left(rules)
        for _ in range(min(most, LONGEST)):
            powers.append(joined(powers[-1], once))
        return set().union(*powers[least:])

    return f"({first}){count}", repeated


def check_random_grammar(seed):
    rng, names = random.Random(seed), ["root", "a-b", "A-b"]
    rules = {
        name: [expression(rng, names[rng.choice([0, 1, 2]) :], 2), expression(rng, names[2:], rng.randrange(3))]
        for name in names[:2]
    }
    source = "".join(f"{name} ::= {one} | {other}\n" for name, ((one, _), (other, _)) in rules.items())
    source += 'A-b ::= "b" | [ab]+ "é"'
    texts = {name: set() for name in names} | {"A-b": {"b"} | {t for t in TEXTS if t.lstrip("ab") == "é" != t}}
    while texts != (texts := texts | {name: a(texts) | b(texts) for name, ((_, a), (_, b)) in rules.items()}):
        pass
    try:
        matcher = compiled(grammar=source)
    except ValueError:
        assert not texts["root"], source
        return
    assert {text for text in TEXTS if accepts(matcher, text)} == texts["root"], source


def test_random_grammars_match_what_their_rules_spell_out():
    for seed in range(120):
        check_random_grammar(seed)


@pytest.mark.parametrize(
    ("source", "matched", "unmatched"),
    [
        ('root ::= word "s" | "(" root ")"\nword ::= [a-z]+', ["cats", "((ss))"], ["cat", "(s)"]),
        (r'root ::= "\u00e9cart" "\x41b\U0001F600f"', ["écartAb\U0001f600f"], ["\ue9cart"]),
        ("root ::= . .", ["\n\r", "é\x7f"], ["a"]),
        (r'root ::= "\[\]\-\\\"\t#/" [\]^/#-] [^\n-\r] # "a"', ['[]-\\"\t#/-a', '[]-\\"\t#/^ '], ['[]-\\"\t#/-\n']),
        (r"root ::= [\\d&~ ]", ["\\", "d", "&", " "], ["1"]),
        ('root ::= "ab"{ 2 } "c"+? start\r\nstart ::= "x"\r\nstart ::= | "y"', ["abab", "ababccy"], ["abb", "ababx"]),
        ('root ::=\n  ( "a" # one\n  | "b" )\n  | my_rule\nmy_rule ::= "%json {"', ["b", "%json {"], [""]),
        (JSON, ['[1.5, ["a\\u00e9" ,[]]\n ]', "12"], ["[1 2]", '"\\u00"']),
    ],
)
def test_a_grammar_is_read_as_llama_cpp_reads_it(source, matched, unmatched):
    matcher = compiled(grammar=source)
    assert [text for text in matched + unmatched if accepts(matcher, text)] == matched


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        (r'"\d"', "line 1"),
        (r'"\u00e"', "line 1"),
        ('"a', "line 1"),
        ('"a"{,2}', "line 1"),
        ("!<think>", "only Lark"),
        ("<[5]>", "only Lark"),
        ('("a"', "closing parenthesis"),
        ('"a")', "did not open"),
        ("*", "of nothing"),
        ('"a"{2,1}', "larger number first"),
        ("[z-a]", "without any character"),
        (r'"\ud800"', "surrogate"),
        ("other", "no rule other"),
        ("(" * 2000 + '"a"' + ")?" * 2000, "too deeply"),
    ],
    ids=range(14),
)
def test_what_cannot_be_read_that_way_is_refused(rule, reason):
    with pytest.raises(ValueError, match=f"not valid GBNF: .*{reason}"):
        compiled(grammar=f"root ::= {rule}")


def test_only_lexemes_that_could_swallow_something_are_divided():
    """A repetition in a rule costs the parser a step for each character, which makes masks far slower."""

    def repeating_rules(source):
        return [line for line in gbnf_as_lark(source).splitlines() if line.startswith("part") and "{" in line]

    assert len(repeating_rules(JSON)) == 2  # These are the list's optional items, and its further ones.
    assert len(repeating_rules('root ::= "<b>" (text | root)* "</b>"\ntext ::= [^<]+')) == 1
    assert not repeating_rules('root ::= text ("<" root ">" | ) text\ntext ::= [^<>]*')
    assert not repeating_rules('root ::= word "s"\nword ::= [a-z]+')
