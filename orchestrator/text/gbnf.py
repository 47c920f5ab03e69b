"""Reads llama.cpp's GBNF. As in XGrammar, a rule may also go on over several lines, and a name may have underscores."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

Ranges = tuple[tuple[int, int], ...]
"""A set of characters, as the first and last code point of each of its runs."""


@dataclass(eq=False)
class Characters:
    ranges: Ranges


@dataclass(eq=False)
class Series:
    parts: list["Expression"]


@dataclass(eq=False)
class Choice:
    parts: list["Expression"]


@dataclass(eq=False)
class Repeat:
    part: "Expression"
    least: int
    most: int | None


@dataclass(eq=False)
class Name:
    """A rule, or between angle brackets a special token."""

    text: str


Expression = Characters | Series | Choice | Repeat | Name

RULE_START = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_LAST_CHARACTER = 0x10FFFF
_SURROGATES = (0xD800, 0xDFFF)
_CHARACTER = r"""\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\[trn\\"\[\]-]|[^\\]"""
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?")
_WORD = re.compile(
    rf"""(?:[ \t\r\n]+|\#[^\r\n]*)
    |(?P<rule>[a-zA-Z0-9_-]+)[ \t]*::=
    |(?P<name>[a-zA-Z0-9_-]+|<[^\s<>\[][^\s<>]*>)
    |"(?P<text>(?:(?!")(?:{_CHARACTER}))*)"
    |\[(?P<set>(?:(?!\])(?:{_CHARACTER}))*)\]
    |\{{\s*(?P<count>[0-9]+\s*(?:,\s*[0-9]*\s*)?)\}}
    |(?P<sign>[()|.*+?])""",
    re.VERBOSE,
)
_COUNTS = {"*": "0,", "+": "1,", "?": "0,1"}


def read_gbnf(source: str) -> dict[str, Expression]:
    """Return the rules by name. Raises `ValueError`."""
    rules: dict[str, Expression] = {}
    groups: list[list[list[Expression]]] = []  # Each group that is open has its alternatives so far.
    name, used = "", {"root"}
    for kind, word in [*_words(source), ("rule", "")]:
        if kind == "rule":
            if len(groups) > 1:
                raise ValueError(f"the rule {name[:60]} lacks a closing parenthesis")
            if groups:
                rules[name] = _group(groups.pop())
            name, groups = word, [[[]]]
        elif not groups:
            raise ValueError("it must begin with a name and ::=")
        elif kind == "count":
            if not (series := groups[-1][-1]):
                raise ValueError(f"the rule {name[:60]} has a repetition of nothing")
            series.append(_repeat(series.pop(), word))
        elif (kind, word) == ("sign", "("):
            groups.append([[]])
        elif (kind, word) == ("sign", "|"):
            groups[-1].append([])
        elif (kind, word) == ("sign", ")"):
            if len(groups) == 1:
                raise ValueError(f"the rule {name[:60]} closes a parenthesis that it did not open")
            closed = _group(groups.pop())
            groups[-1][-1].append(closed)
        else:
            groups[-1][-1].append(_item(kind, word))
            used |= {word} if kind == "name" and not word.startswith("<") else set()
    if missing := used - rules.keys():
        raise ValueError(f"it has no rule {min(missing)[:60]}")
    return rules


def _words(source: str) -> Iterator[tuple[str, str]]:
    position = 0
    while position < len(source):
        if not (found := _WORD.match(source, position)):
            line, rest = source.count("\n", 0, position) + 1, source[position : position + 40]
            advice = "; only Lark can name a token by its id or exclude one" if rest[0] in "<!" else ""
            raise ValueError(f"line {line} cannot be read from {rest!r}{advice}")
        position = found.end()
        if kind := found.lastgroup:
            yield ("count", _COUNTS[found[0]]) if found[0] in _COUNTS else (kind, found[kind])


def _group(alternatives: list[list[Expression]]) -> Expression:
    parts = [series[0] if len(series) == 1 else Series(series) for series in alternatives]
    return parts[0] if len(parts) == 1 else Choice(parts)


def _repeat(part: Expression, count: str) -> Expression:
    least, *_, most = ["".join(number.split()) for number in count.split(",")] * 2
    if most and int(most) < int(least):
        raise ValueError(f"the repetition {{{count[:60]}}} has its larger number first")
    return Series([]) if most and not int(most) else Repeat(part, int(least), int(most) if most else None)


def _item(kind: str, word: str) -> Expression:
    if kind == "name":
        return Name(word)
    if kind == "text":
        return _group([[_characters([(code, code)]) for code in map(_code, re.findall(_CHARACTER, word))]])
    if kind == "sign":
        return _characters([(0, _LAST_CHARACTER)])
    ranges = [(_code(first), _code(last or first)) for first, last in _RANGE.findall(word.removeprefix("^"))]
    return _characters(_all_but(ranges) if ranges and word.startswith("^") else ranges)


def _code(character: str) -> int:
    if len(character) > 2:
        return int(character[2:], 16)
    return ord({r"\t": "\t", r"\r": "\r", r"\n": "\n"}.get(character, character[-1]))


def _characters(ranges: list[tuple[int, int]]) -> Characters:
    if not (found := _all_but([*_all_but(ranges), _SURROGATES])):
        raise ValueError("it has a surrogate, or a class without any character")
    return Characters(tuple(found))


def _all_but(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    found, start = [], 0
    for first, last in [*sorted(one for one in ranges if one[0] <= one[1]), (_LAST_CHARACTER + 1, 0)]:
        if start < min(first, _LAST_CHARACTER + 1):
            found.append((start, min(first - 1, _LAST_CHARACTER)))
        start = max(start, last + 1 if last >= first else first)
    return found
