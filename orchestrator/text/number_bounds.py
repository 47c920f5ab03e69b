"""Restates a schema's bounds so that llguidance allows no number outside them.

It reads every number as a float, sometimes wrongly in the last place, and holds whole parts in 64 bits. It lets 0 pass
an exclusive minimum of 0. It also lets 0.99999999999999999 pass an exclusive maximum of 1, which a client reads as 1.
"""

import math
from decimal import ROUND_FLOOR, Context, Decimal
from typing import Any

EXACT_INTEGERS = 2**53
_LARGEST_INTEGER = 2**63 - 1
_DIGITS = Context(prec=15, rounding=ROUND_FLOOR, Emin=-26)
"""A float keeps any 15 digits. The smallest step is 1e-40, since each decimal place nests the regex more deeply."""
_EXACT_PLACES = 22
_SMALL_DIVISOR, _MOST_MULTIPLES = 1000, 20_000
_SIDES = (("minimum", "exclusiveMinimum", -1), ("maximum", "exclusiveMaximum", 1))


def narrow_bounds(schema: dict[str, Any]) -> None:
    """Make the bounds inclusive, and move them inwards to the nearest numbers that llguidance holds exactly."""
    is_integer, bounds = schema.get("type") in ("integer", ["integer", "null"]), {}
    highest = _highest_integer if is_integer else _highest_number
    for inclusive, exclusive, sign in _SIDES:
        if schema.get(exclusive) is True:  # This is how draft 4 and OpenAPI 3.0 say it.
            schema[exclusive] = schema.pop(inclusive, False)
        given = [name for name in (inclusive, exclusive) if type(schema.get(name)) in (int, float)]
        if given:
            bounds[inclusive] = sign * min(highest(sign * schema.pop(name), name == exclusive) for name in given)
    if any(abs(bound) >= 10**18 for bound in bounds.values()):
        # llguidance can negate no larger integer than this, and fails on an open range that begins near it.
        edge = _highest_integer(_LARGEST_INTEGER - 1, False) if is_integer else _highest_number(2**63, False)
        least = max(bounds.get("minimum", -edge), -edge)
        bounds = {"minimum": least, "maximum": bounds.get("maximum", edge) if least <= edge else edge}
    # Up to 0.99, llguidance allows 0.90 but not 0.9, which would force a model to add a digit.
    shorter = [one for bound in bounds.values() for one in _beginnings(bound)]
    shorter = [one for one in shorter if bounds.get("minimum", one) <= one <= bounds.get("maximum", one)]
    if shorter and isinstance(schema.get("allOf", []), list):
        bounds = {"allOf": [*schema.get("allOf", []), {"anyOf": [bounds, {"enum": shorter}]}]}
    schema.update(bounds)


def list_multiples(schema: dict[str, Any]) -> None:
    """Between bounds, llguidance's search for a multiple of a large number fails in the middle of an output."""
    match schema:
        case {"type": "integer" | "number", "multipleOf": int(step), "minimum": int(least), "maximum": int(most)}:
            is_few = (most - least) <= step * _MOST_MULTIPLES and max(-least, most) <= EXACT_INTEGERS
            if step > _SMALL_DIVISOR and is_few and "enum" not in schema:
                schema["enum"] = list(range(least + -least % step, most + 1, step))
                del schema["multipleOf"], schema["minimum"], schema["maximum"]


def _highest_integer(bound: float, is_exclusive: bool) -> Any:
    whole = math.ceil(bound) - 1 if is_exclusive else math.floor(bound)
    if whole >= _LARGEST_INTEGER:
        return _LARGEST_INTEGER  # Its float is too large for 64 bits, and so becomes this integer again.
    nearest = float(max(whole, -(2**64)))
    return int(nearest if nearest <= whole else math.nextafter(nearest, -math.inf))


def _highest_number(bound: float, is_exclusive: bool) -> Any:
    if not is_exclusive and abs(bound) <= EXACT_INTEGERS and bound == int(bound):
        return int(bound)
    found = _DIGITS.create_decimal(repr(max(min(bound, 2**63), -(2**64))))
    scaled = found.scaleb(_EXACT_PLACES)
    if is_exclusive or abs(bound) > EXACT_INTEGERS or scaled != int(scaled):
        found = _DIGITS.next_minus(found)
    return int(found) if found == int(found) else float(found)


def _beginnings(number: float) -> list[float]:
    whole, _, places = format(Decimal(repr(number)), "f").partition(".")
    ends = range(1, min(len(places), _EXACT_PLACES))
    return [float(f"{whole}.{places[:end]}") for end in ends if places[end - 1] != "0"]
