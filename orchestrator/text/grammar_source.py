"""Writes any structured output as a grammar in llguidance's Lark, and compiles that."""

import json
import re
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark

from orchestrator.text.gbnf import RULE_START
from orchestrator.text.gbnf_lexemes import gbnf_as_lark
from orchestrator.text.json_schema import close_objects, enforceable

MARKER = b"\xff"
"""In llguidance's vocabulary this byte begins a token that no text matches, and that a grammar has to name."""
DEAD_END = "NoExtensionBias"
"""llguidance's error begins with this when no token can continue the output."""

_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,20}"
"""Without a bound, a weak policy may spend all its tokens on spaces."""
_LIMITS = LLParserLimits(max_lexer_states=100_000, step_max_items=500_000, verbose_errors=False)
"""Where a grammar goes character by character, a mask over a large vocabulary takes many of the parser's items."""
_LARK_WORD = re.compile(r"""(?:#|//).*|"(?:\\.|[^"\\])*"|<[^<>\s]+>|/(?:\\.|[^/\\])+/|(?P<json>%json\s*(?=\{))""")
"""It finds a schema, and whatever could hide one: a comment, a text, a special token or a regex."""
_DECODER = json.JSONDecoder()


def to_lark(structured_outputs: Mapping[str, Any]) -> str:
    """Raises `ValueError` for the faults that would not show when the result is compiled."""
    if "regex" in structured_outputs:
        regex = structured_outputs["regex"]
        if regex.replace("\\\\", "").endswith("\\"):  # llguidance would drop it in silence.
            raise ValueError("the regex ends in a backslash that escapes nothing")
        # As in a JSON schema's patterns, \d and \w mean ASCII characters.
        return f"start: /{regex_to_lark(regex, 'dw')}/"
    if "choice" in structured_outputs:
        return "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, structured_outputs["choice"]))
    if "grammar" in structured_outputs:
        grammar: str = structured_outputs["grammar"]
        try:
            return gbnf_as_lark(grammar) if RULE_START.search(grammar) else grammar
        except ValueError as error:
            raise ValueError(f"the grammar is not valid GBNF: {error}") from None
    schema = json.loads(structured_outputs.get("json", '{"type": "object"}'))
    if structured_outputs.get("disable_additional_properties"):
        close_objects(schema)
    options = schema.setdefault("x-guidance", {})
    if isinstance(options, dict) and not options.keys() & {"whitespace_flexible", "whitespace_pattern"}:
        if structured_outputs.get("disable_any_whitespace"):
            options["whitespace_flexible"] = False
        else:
            options["whitespace_pattern"] = structured_outputs.get("whitespace_pattern", _WHITESPACE)
    return f"start: %json {json.dumps(schema)}"


def enforceable_lark(structured_outputs: Mapping[str, Any]) -> str:
    """Return the grammar to compile, with every JSON schema in it rewritten, whoever put it there."""
    lark, pieces, done, position = to_lark(structured_outputs), [], 0, 0
    while found := _LARK_WORD.search(lark, position):
        position = found.end()
        if found["json"]:
            schema, position = _DECODER.raw_decode(lark, position)
            pieces += [lark[done : found.end()], json.dumps(enforceable(schema))]
            done = position
    # By default llguidance allows only the tokenizer's own spelling of text that the grammar dictates. Here a mask
    # has every token that fits, so it depends on nothing but the grammar and the tokens' bytes.
    return "".join([*pieces, lark[done:], '\n%llguidance {"no_forcing": true}'])


def vocabulary(tokens: Sequence[bytes]) -> LLTokenizer:
    """llguidance gets an end token of its own, after the last id. A mask allows it where the output is complete."""
    described = SimpleNamespace(tokens=[*tokens, MARKER + b"<the end>"], eos_token_id=len(tokens), bos_token_id=None)
    return LLTokenizer(TokenizerWrapper(described))


def new_matcher(tokens: LLTokenizer, lark: str) -> LLMatcher:
    return LLMatcher(tokens, lark, log_level=0, limits=_LIMITS)


def first_fault(matcher: LLMatcher) -> str | None:
    """Compute a new matcher's first mask, and say what is wrong with its grammar."""
    matcher.compute_bitmask()
    error = matcher.get_error()
    return "no output can match it" if error.startswith(DEAD_END) else shortened(error) or None


def shortened(error: str) -> str:
    """llguidance quotes the grammar's lines, which may be very long."""
    lines = error.partition("<backtrace>")[0].replace("<non-verbose/>", "").strip().splitlines()
    return "\n".join(line if len(line) <= 300 else f"{line[:150]} ... {line[-150:]}" for line in lines[:8])
