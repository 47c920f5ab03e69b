"""Writes any structured output as a grammar in llguidance's Lark, and compiles that.

This file is also the program that tries a large grammar in a process of its own, so it imports nothing of Regatta's.
"""

import json
import pickle
import re
import resource
import sys
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

MARKER = b"\xff"
"""In llguidance's vocabulary this byte begins a token that no text matches, and that a grammar has to name."""

_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,20}"
"""Without a bound, a weak policy may spend all its tokens on spaces."""
_LIMITS = LLParserLimits(max_lexer_states=100_000, verbose_errors=False)
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_TRIAL_MEMORY, _TRIAL_STACK = 2**31, 2**21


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
            return gbnf_to_lark(grammar) if _GBNF_RULE.search(grammar) else grammar
        except Exception as error:  # The converter raises Exception itself.
            raise ValueError(f"the grammar is not valid GBNF: {error}") from None
    schema = json.loads(structured_outputs.get("json", '{"type": "object"}'), object_hook=_refuse_rounded)
    if structured_outputs.get("disable_additional_properties"):
        _close_objects(schema)
    options = schema.setdefault("x-guidance", {})
    if isinstance(options, dict) and not options.keys() & {"whitespace_flexible", "whitespace_pattern"}:
        if structured_outputs.get("disable_any_whitespace"):
            options["whitespace_flexible"] = False
        else:
            options["whitespace_pattern"] = structured_outputs.get("whitespace_pattern", _WHITESPACE)
    return f"start: %json {json.dumps(schema)}"


def _refuse_rounded(schema: dict[str, Any]) -> dict[str, Any]:
    """llguidance reads numbers as floats, so it would round a large integer and force the wrong value."""
    listed = schema.get("enum")
    for value in [schema.get("const"), *(listed if isinstance(listed, list) else ())]:
        if isinstance(value, int) and abs(value) > 2**53:
            raise ValueError("an integer in const or enum must be at most 2**53 in size; write it as a string")
    return schema


def _close_objects(schema: object) -> None:
    """Forbid further properties wherever a schema lists some and is silent about others."""
    found = [schema]
    for part in found:
        if isinstance(part, list):
            found += part
        elif isinstance(part, dict):
            found += [part[name] for name in _SUBSCHEMAS if name in part]
            found += [list(part[name].values()) for name in _SCHEMAS_BY_NAME if isinstance(part.get(name), dict)]
            if "properties" in part or "patternProperties" in part:
                part.setdefault("additionalProperties", False)


def vocabulary(tokens: Sequence[bytes]) -> LLTokenizer:
    """llguidance gets an end token of its own, after the last id. A mask allows it where the output is complete."""
    described = SimpleNamespace(tokens=[*tokens, MARKER + b"<the end>"], eos_token_id=len(tokens), bos_token_id=None)
    return LLTokenizer(TokenizerWrapper(described))


def new_matcher(tokens: LLTokenizer, structured_outputs: Mapping[str, Any]) -> LLMatcher:
    # By default llguidance allows only the tokenizer's own spelling of text that the grammar dictates. Here a mask
    # has every token that fits, so it depends on nothing but the grammar and the tokens' bytes.
    lark = to_lark(structured_outputs) + '\n%llguidance {"no_forcing": true}'
    return LLMatcher(tokens, lark, log_level=0, limits=_LIMITS)


def _trial() -> None:
    """Exits with 0 if compiling comes to an end within the limits, whether or not the grammar is valid."""
    structured_outputs, markers, size, seconds = pickle.load(sys.stdin.buffer)
    for limit, most in (
        (resource.RLIMIT_CPU, seconds),
        (resource.RLIMIT_DATA, _TRIAL_MEMORY),
        (resource.RLIMIT_CORE, 0),
    ):
        resource.setrlimit(limit, (most, most))
    tokens = [*(bytes([byte]) for byte in range(255)), *markers]
    tokens += [b""] * (size - len(tokens))
    threading.stack_size(_TRIAL_STACK)  # Every thread that compiles the grammar later has a larger stack.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: new_matcher(vocabulary(tokens), structured_outputs).compute_bitmask())


if __name__ == "__main__":
    _trial()
