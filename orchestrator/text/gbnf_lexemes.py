"""Writes GBNF as Lark that matches the same texts.

GBNF describes characters, whereas llguidance first divides the text into lexemes, takes the longest, and never goes
back: after the lexeme `[a-z]+`, an "s" would never be seen. Lexemes of one character are always right, but their masks
are slow. So each regular part begins as one lexeme, and is divided for as long as it could swallow what comes next.
"""

import json
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache, reduce
from itertools import count, groupby
from operator import or_

from orchestrator.text.gbnf import Characters, Choice, Expression, Name, Ranges, Repeat, Series, read_gbnf

_LARGEST_LEXEME = 50_000
"""Rules that repeat one another can spell out exponentially many characters. A larger part is divided at once."""
_MOST_COMPARISONS = 20_000
_CAREFUL_ROUNDS = 8
"""For this many rounds a series loses only its last part, which is often white space after a closed text."""
_FIRST_OF_SEVERAL_BYTES = 128


@lru_cache(32)
def gbnf_as_lark(source: str) -> str:
    """Raises `ValueError`."""
    try:
        return "\n".join(_Division(read_gbnf(source)).lines())
    except RecursionError:
        raise ValueError("its rules nest too deeply") from None


def _parts(node: Expression) -> list[Expression]:
    return [node.part] if isinstance(node, Repeat) else node.parts if isinstance(node, Series | Choice) else []


def _union(sets: Iterable[int]) -> int:
    return reduce(or_, sets, 0)


class _Automaton:
    """Glushkov's automaton, with a state for each class. A counted repetition is taken as unbounded, which is safe."""

    def __init__(self, node: Expression, rules: dict[str, Expression], bits: Callable[[Ranges], int]) -> None:
        self._rules, self._bits = rules, bits
        self._reads = [0]
        self._moves: list[set[int]] = [set()]
        self.ends = self._add(node, {0})
        self._next = [_union(map(self._reads.__getitem__, targets)) for targets in self._moves]
        self.first, self.later = self._next[0], _union(self._next[1:])

    def swallows(self, other: "_Automaton", following: int) -> bool:
        """Whether this can read a text at which `other` may end, and then also one of the characters `following`."""
        pairs = [(frozenset({0}), frozenset({0}))]
        seen = set(pairs)
        for own, others in pairs:
            characters = _union(map(self._next.__getitem__, own))
            if len(seen) > _MOST_COMPARISONS or (0 not in own and others & other.ends and characters & following):
                return True
            characters &= _union(map(other._next.__getitem__, others))
            while character := characters & -characters:
                characters -= character
                if (pair := (self._after(own, character), other._after(others, character))) not in seen:
                    seen.add(pair)
                    pairs.append(pair)
        return False

    def _after(self, states: frozenset[int], character: int) -> frozenset[int]:
        return frozenset(target for one in states for target in self._moves[one] if self._reads[target] & character)

    def _add(self, node: Expression, before: set[int]) -> set[int]:
        """Let the node follow these states, and return the states in which it may end."""
        match node:
            case Series(parts):
                return reduce(lambda states, part: self._add(part, states), parts, before)
            case Choice(parts):
                return set().union(*(self._add(part, before) for part in parts))
            case Name(text):
                return self._add(self._rules[text], before)
        state = len(self._reads)
        self._reads.append(self._bits(node.ranges) if isinstance(node, Characters) else 0)
        self._moves.append(set())
        targets, ends = {state}, {state}
        if isinstance(node, Repeat):  # The new state only collects the first states of the repeated part.
            ends = self._add(node.part, {state})
            targets, self._moves[state] = self._moves[state], set()
            for end in ends - {state} if node.most != 1 else ():
                self._moves[end] |= targets
            ends = ends - {state} | (before if state in ends or not node.least else set())
        for earlier in before:
            self._moves[earlier] |= targets
        return ends


class _Division:
    """A set of characters is an integer here, with a bit for each run of code points that no class divides."""

    def __init__(self, rules: dict[str, Expression]) -> None:
        self._rules, self._root = rules, rules["root"]
        self._sizes: dict[Expression, float] = {}
        self._divided: dict[Expression, Expression] = {}
        """What each node consists of, unless it is a lexeme."""
        nodes = list(rules.values())
        for node in nodes:
            nodes += _parts(node)
        ranges = {one for node in nodes if isinstance(node, Characters) for one in node.ranges}
        self._edges = sorted({_FIRST_OF_SEVERAL_BYTES, *(edge for start, end in ranges for edge in (start, end + 1))})
        bits = cache(self._bits)
        self._automaton = cache(lambda node: _Automaton(node, rules, bits))
        for round_ in count() if self._size(self._root) == math.inf else ():
            if not (greedy := self._greedy(self._nodes())):
                break
            for node in greedy:
                is_peeled = isinstance(node, Series) and len(node.parts) > 2 and round_ < _CAREFUL_ROUNDS
                self._divided[node] = Series([Series(_parts(node)[:-1]), _parts(node)[-1]]) if is_peeled else node

    def lines(self) -> Iterator[str]:
        """Each node gets a line of its own, as a rule or as a terminal, so that no parentheses nest."""
        waiting: list[tuple[Expression, bool]] = []

        @cache
        def name(node: Expression, is_rule: bool) -> str:
            waiting.append((node, is_rule))
            return f"{'part' if is_rule else 'PART'}_{len(waiting)}"

        def names(parts: Iterable[Expression], in_rule: bool) -> list[str]:
            return [name(part, in_rule and part in self._divided) for part in parts]

        yield f"start: {name(self._root, self._root in self._divided)}"
        for node, is_rule in waiting:
            match self._divided[node] if is_rule else node:
                case Characters(ranges):
                    body = "/[" + "".join(rf"\x{{{first:x}}}-\x{{{last:x}}}" for first, last in ranges) + "]/"
                case Name(text):
                    body = text if is_rule else name(self._rules[text], False)
                case Repeat(part, least, most):
                    body = f"{names([part], is_rule)[0]}{{{least},{most or ''}}}"
                case Choice(parts):
                    body = " | ".join(names(parts, is_rule))
                case Series(parts):
                    text = "".join(map(_character, parts))
                    is_text = len(text) == len(parts) and not is_rule
                    body = json.dumps(text) if is_text else " ".join(names(parts, is_rule))
            yield f"{name(node, is_rule)}: {body}"

    def _bits(self, ranges: Ranges) -> int:
        return sum(2 ** bisect_left(self._edges, end + 1) - 2 ** bisect_left(self._edges, at) for at, end in ranges)

    def _size(self, node: Expression) -> float:
        """The number of classes that a node spells out. It is infinite if the node is not regular."""
        if node not in self._sizes:
            self._sizes[node] = math.inf  # A node that is met again before its size is known lies on a cycle.
            if not isinstance(node, Name):
                self._sizes[node] = sum(map(self._size, _parts(node)), isinstance(node, Characters))
            elif node.text in self._rules:
                self._sizes[node] = self._size(self._rules[node.text])
        return self._sizes[node]

    def _nodes(self) -> list[Expression]:
        """Return all rules and lexemes, and on the way divide the nodes that can be no lexeme."""
        nodes, seen = [self._root], {self._root}
        for node in nodes:
            if isinstance(node, Name) and node not in self._divided:
                self._divided[node] = Series([self._rules[node.text]]) if node.text in self._rules else node
            elif node not in self._divided and self._size(node) > _LARGEST_LEXEME:
                self._divided[node] = self._with_regular_runs(node) if self._size(node) == math.inf else node
            nodes += (found := [part for part in _parts(self._divided.get(node, Series([]))) if part not in seen])
            seen.update(found)
        return nodes

    def _with_regular_runs(self, node: Expression) -> Expression:
        if isinstance(node, Repeat) and node.least < 2 and node.most is None:
            return self._with_regular_loop(node)
        if not isinstance(node, Series | Choice):
            return node
        parts: list[Expression] = []
        for is_regular, group in groupby(node.parts, lambda part: self._size(part) < math.inf):
            run = list(group)
            parts += [type(node)(run)] if is_regular and len(run) > 1 else run
        return type(node)(parts)

    def _with_regular_loop(self, loop: Repeat) -> Expression:
        """Write `(text | tag)*` as `text* (tag text*)*`. No text then follows another, so it need not be divided."""
        options = [loop.part]
        for option in options:
            if self._only_chooses(option) and self._size(option) == math.inf:
                inner = [self._rules[option.text]] if isinstance(option, Name) else _parts(option)
                options += [one for one in inner if one not in options]
        regular = [one for one in options if self._size(one) < math.inf]
        others = [one for one in options if one not in regular and not self._only_chooses(one)]
        if not (regular and others):
            return loop
        texts = Repeat(Choice(regular), 0, None)
        tagged = Series([Choice(others), texts])
        first = Choice([Repeat(texts.part, 1, None), tagged]) if loop.least else texts
        return Series([first, Repeat(tagged, 0, None)])

    def _only_chooses(self, node: Expression) -> bool:
        return isinstance(node, Choice) or (isinstance(node, Name) and node.text in self._rules)

    def _greedy(self, nodes: list[Expression]) -> list[Expression]:
        """Return the lexemes that may go on where some lexeme has to end. Any two are assumed to meet."""
        lexemes = {node: self._automaton(node) for node in nodes if node not in self._divided}
        following = self._following(nodes, lexemes)
        # The lexer reads bytes, so it cannot tell two characters apart if they begin with the same one.
        wide = 2 ** len(self._edges) - 2 ** self._edges.index(_FIRST_OF_SEVERAL_BYTES)
        ends = []
        for node, one in lexemes.items():
            # If `x*` swallows another use of itself, the text still matches, with the second one empty.
            harmless = one if isinstance(node, Repeat) and (node.least, node.most) == (0, None) else None
            others = (other for bit, other in enumerate(lexemes.values()) if following[node] >> bit & 1)
            after = _union(other.first for other in others if other is not harmless)
            ends.append((one, after | wide if after & wide else after))
        return [
            node
            for node, one in lexemes.items()
            if one.later
            and any(one.first & end.first and one.later & after and one.swallows(end, after) for end, after in ends)
        ]

    def _following(self, nodes: list[Expression], lexemes: dict[Expression, _Automaton]) -> dict[Expression, int]:
        """Compute parsing theory's FIRST and FOLLOW sets, with a bit for each lexeme and one for the empty text."""
        empty, first, follow = 2 ** len(lexemes), defaultdict[Expression, int](int), defaultdict[Expression, int](int)
        for bit, (node, one) in enumerate(lexemes.items()):
            first[node] = 2**bit | empty * (0 in one.ends)

        def then(earlier: int, later: int) -> int:
            return earlier - empty | later if earlier & empty else earlier

        rules, before = [(node, self._divided[node]) for node in nodes if node not in lexemes], None
        while before != (before := (dict(first), dict(follow))):
            for node, rule in rules + rules[::-1]:
                found, after = empty * isinstance(rule, Series), follow[node]
                for part in reversed(_parts(rule)):
                    follow[part] |= after | (first[part] if isinstance(rule, Repeat) and rule.most != 1 else 0)
                    if isinstance(rule, Series):
                        found, after = then(first[part], found), then(first[part], after)
                    else:
                        found |= first[part]
                first[node] |= found | empty * (isinstance(rule, Repeat) and not rule.least)
        return follow


def _character(node: Expression) -> str:
    """Return the one character that the node matches, or else nothing."""
    match node:
        case Characters(((first, last),)) if first == last:
            return chr(first)
    return ""
