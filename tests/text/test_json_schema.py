"""No output breaks a schema that was accepted, and what Pydantic writes is accepted."""

import datetime
import enum
import json
import random
import uuid
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import UUID4, BaseModel, Field, HttpUrl, SecretStr, TypeAdapter, conint, conlist, constr

from orchestrator.text.reply_grammar import arguments_schema
from orchestrator.text.xml_grammar import parameter_rules
from tests.text.matching import accepts, compiled, walk

NUMBERS = [0, 1, 2, 10, 99, 0.5, 0.05, 0.1, 0.99, 1.5, 1e-7, 1e-30, 1e15, 1e18, 1e22, 1e308, 2**53, 2**63 - 1, 2**64]
BOUNDS = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
PATTERNS = ["^a", "b$", "^[ab]+$", r"^\d{2}$", "a|^b", r"^\w\.$", '"', r"^[^a]\\"]
PATTERNS += [r'^[^"]*$', r"^[^\\,]+$", r"^[\x00-9]+$", r"^a\x01?b\v$"]
FORMATS = ["date", "uuid", "ipv4", "ipv6", "email", "path"]
UNENFORCEABLE = [{"uniqueItems": True}, {"not": {"type": "null"}}, {"dependentRequired": {"a": ["b"]}}]
KEYS = ["a", "b", "ab", "é", "\n", "\x01"]


def exact_multiple(validator, divisor, instance, schema):
    """The library divides floats, and so finds that 0.3 is no multiple of 0.1."""
    if (
        validator.is_type(instance, "number")
        and abs(instance) < 1e14
        and Fraction(str(instance)) % Fraction(str(divisor))
    ):
        yield jsonschema.ValidationError(f"{instance} is not a multiple of {divisor}")


Validator = jsonschema.validators.extend(jsonschema.Draft202012Validator, {"multipleOf": exact_multiple})


def number(rng):
    precise = [rng.random(), rng.uniform(0, 1e6), rng.randrange(2**63), round(rng.random(), 3)]
    return rng.choice([1, 1, -1]) * rng.choice(rng.choice([NUMBERS, NUMBERS, precise]))


def value(rng):
    one = rng.choice([number(rng), number(rng), rng.choice(KEYS), None, True])
    return rng.choice([one, one, one, [one], {"a": one}])


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1)

    def some(most, **keywords):
        return {name: keywords[name]() for name in rng.sample(list(keywords), rng.randint(0, most))}

    def small():
        return rng.randrange(4)

    def tagged():
        properties = {"a": {"const": rng.choice(KEYS), "default": "a"}, "b": inner()}
        return {"type": "object", "properties": properties} | some(1, required=lambda: [rng.choice("ab")])

    match rng.choice(["number", "number", "integer", "string", "listed"] + ["array", "object", "joined"] * depth):
        case "number" | "integer" as kind:
            bounds = dict.fromkeys(BOUNDS, lambda: number(rng))
            return {"type": kind} | some(
                3, **bounds, multipleOf=lambda: rng.choice([2, 7, 0.25, 0.01, 1.5, 3600, 10**6, 2**31])
            )
        case "string":
            texts = {"pattern": lambda: rng.choice(PATTERNS), "format": lambda: rng.choice(FORMATS)}
            return {"type": "string"} | some(2, minLength=small, maxLength=small, **texts)
        case "listed":
            return rng.choice([{"const": value(rng)}, {"enum": [value(rng), value(rng)]}, {"type": ["null", "number"]}])
        case "array":
            lists = {"items": inner, "prefixItems": lambda: [inner(), inner()], "additionalItems": inner}
            return {"type": "array"} | some(3, minItems=small, maxItems=small, **lists)
        case "object":
            return {"type": "object"} | some(
                4,
                properties=lambda: {key: inner() for key in rng.sample(KEYS, 2)},
                required=lambda: rng.sample(KEYS, 1),
                additionalProperties=lambda: rng.choice([False, inner()]),
                patternProperties=lambda: {rng.choice(PATTERNS): inner()},
                propertyNames=lambda: rng.choice([{"enum": KEYS[:2]}, {"maxLength": 1}, {"pattern": "^a"}]),
                minProperties=small,
                maxProperties=small,
            )
    joined = {name: [inner(), inner()] for name in [rng.choice(["allOf", "anyOf", "oneOf"])]}
    other = rng.choice([joined, joined, {"oneOf": [tagged(), tagged()]}, {"$ref": "#/$defs/shared"}])
    return rng.choice([{}, {}, {}, inner(), rng.choice(UNENFORCEABLE)]) | other


def check_random_schema(seed, walks=12):
    """Return how many outputs were checked."""
    rng = random.Random(seed)
    schema = random_schema(rng, rng.randrange(3)) | {"$defs": {"shared": random_schema(rng, 0)}}
    try:
        matcher = compiled(json=json.dumps(schema), disable_any_whitespace=seed % 4 > 0)
    except ValueError:
        return 0
    validator = Validator(schema, format_checker=Validator.FORMAT_CHECKER)
    outputs = list(filter(None, (walk(matcher, rng) for _ in range(walks))))
    for output in outputs:
        assert validator.is_valid(json.loads(output)), (seed, schema, output)
    return len(outputs)


def test_random_outputs_follow_random_schemas():
    assert sum(map(check_random_schema, range(400))) > 2000


@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        ({"exclusiveMinimum": 0, "maximum": 0.5}, ["0.5", "0.1", "0.000001"], ["0", "0.0", "0." + "0" * 400 + "1"]),
        ({"minimum": 0, "exclusiveMaximum": 1}, ["0", "0.0", "0.9", "0.99", "0.95"], ["1", "0." + "9" * 20]),
        ({"minimum": -0.25, "maximum": 0.25}, ["-0.25", "-0.2", "0.2", "0.25"], ["0.251", "-0.3"]),
        ({"minimum": 0, "exclusiveMinimum": True, "maximum": 1e308}, ["0.1", "12345678"], ["0"]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, [str(2**63 - 1), "-5"], [str(2**63)]),
        ({"type": "integer", "exclusiveMinimum": 2**53 + 2}, [str(2**53 + 4)], [str(2**53 + 2)]),
        ({"type": ["integer", "null"], "minimum": 2**63, "maximum": 2**64}, ["null"], [str(2**63 - 1)]),
        ({"properties": {"a": {"const": 1}}}, ['{"a":1,"b":"x"}'], ['{"a":1,"\\u0061":"x"}']),
        ({"properties": {"a": {"const": "\x01"}}}, ['{"a":"\\u0001"}'], ['{"\\u0061":"x"}']),
        ({"pattern": r'^[^-"\\]+$'}, ['"a\\n"'], ['"\\""', '"\\\\"', '"-"']),
        ({"patternProperties": {'^[^"]$': {}}, "additionalProperties": False}, ['{"a":1}'], ['{"\\"":1}']),
        ({"pattern": r"^a\x01$"}, ['"a\\u0001"'], ['"a"']),
        ({"properties": {"a": {"pattern": r"^[^\u0000]$", "title": "\x01"}}, "required": ["b"]}, ['{"b":1}'], ["{}"]),
        ({"enum": [1e16, 1e20]}, [str(10**16), str(10**20)], ["1"]),
        ({"type": "integer", "multipleOf": 10**6}, ["3000000"], ["300000"]),
        ({"type": "integer", "multipleOf": 2**20, "minimum": 1, "maximum": 2**30}, [str(2**20), str(2**30)], ["0"]),
        ({"format": "date"}, ['"2024-02-29"', '"2000-02-29"', '"1999-12-31"'], ['"1900-02-29"', '"0000-01-01"']),
    ],
)
def test_the_edges_of_a_schema(schema, allowed, forbidden):
    for given in (
        {"json": json.dumps(schema)},
        {"grammar": f'// "\nstart: /"/? "%json {{"? %json {json.dumps(schema)}'},
    ):
        matcher = compiled(**given)
        assert [text for text in allowed + forbidden if accepts(matcher, text)] == allowed


@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize("listed", [1234567890123456789, [{"id": -(2**53) - 1}], 1e23, 0.9022894896703999])
def test_a_listed_number_that_would_change_is_refused(listed, lenient):
    schema = {"properties": {"id": {"$ref": "#/parts/0"}}, "parts": [{"enum": [listed]}]}
    with pytest.raises(ValueError, match="write it as a string"):
        compiled(grammar=f"start: %json {json.dumps(schema | {'x-guidance': {'lenient': lenient}})}")


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"
    weight: float = Field(0.1, gt=0, le=0.5)


class Bud(BaseModel):
    kind: Literal["bud", "shoot"] = "bud"
    colour: Literal["green"] = "green"


class Bloom(BaseModel):
    kind: Literal["bud", "shoot"] = "bud"
    colour: Literal["red"] = "red"


class Branch(BaseModel):
    kind: Literal["branch"] = "branch"
    part: Annotated["Leaf | Branch", Field(discriminator="kind")] | None = Field(None, deprecated=True)


class Decimal212(BaseModel):
    """Pydantic 2.12 wrote these patterns, and later versions write none."""

    free: Decimal
    money: Decimal = Field(max_digits=5, decimal_places=2)
    short: Decimal = Field(max_digits=5)
    cents: Decimal = Field(decimal_places=2)

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema, handler):
        start, schema = r"^(?!^[-+.]*$)[+-]?0*", handler(core_schema)
        ends = {"free": r"\d*\.?\d*$", "money": r"(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"}
        ends |= {"short": r"(?:\d{0,5}|(?=[\d.]{1,6}0*$)\d*\.\d*0*$)", "cents": r"\d*\.?\d{0,2}0*$"}
        return schema | {"properties": {name: {"type": "string", "pattern": start + ends[name]} for name in ends}}


TYPES = [
    Branch,
    Decimal212,
    Annotated[Leaf | Annotated[Bud | Bloom, Field(discriminator="colour")], Field(discriminator="kind")],
    conint(ge=-(2**63), le=2**63 - 1) | None,
    conint(ge=0, lt=2**64),
    tuple[datetime.date, datetime.datetime, datetime.time, uuid.UUID, UUID4],
    tuple[Path, bytes, SecretStr, constr(pattern=r"^[a-z]+$", max_length=3)],
    dict[Colour, conlist(bool, min_length=1)],
    dict[constr(max_length=2), None],
]
LOOSER_THAN_PYDANTIC = [Decimal, HttpUrl, datetime.timedelta]


@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize("kind", TYPES + LOOSER_THAN_PYDANTIC, ids=range(len(TYPES + LOOSER_THAN_PYDANTIC)))
def test_what_pydantic_writes_is_served(kind, lenient):
    adapter, rng = TypeAdapter(kind), random.Random(0)
    schema = adapter.json_schema() | {"x-guidance": {"lenient": lenient}}
    matcher = compiled(json=json.dumps(schema))
    outputs = list(filter(None, (walk(matcher, rng) for _ in range(25))))
    assert len(outputs) > 10
    for output in outputs:
        Validator(schema).validate(json.loads(output))
        if kind in TYPES:
            adapter.validate_json(output)


@pytest.mark.parametrize(
    ("schema", "output"),
    [
        (TypeAdapter(set[int]).json_schema(), "[1,2]"),
        (TypeAdapter(Fraction).json_schema(), '"1/2"'),
        ({"type": "string", "pattern": r"^(?=.*\d)\w+$"}, '"a1"'),
        ({"type": "number", "multipleOf": 0.07}, "0.14"),
        ({"type": "object", "minProperties": 2}, '{"a":1,"b":2}'),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "1.5"),
    ],
)
def test_what_cannot_be_enforced_is_refused_unless_the_schema_is_lenient(schema, output):
    with pytest.raises(ValueError):
        compiled(json=json.dumps(schema))
    assert accepts(compiled(json=json.dumps(schema | {"x-guidance": {"lenient": True}})), output)


@pytest.mark.parametrize("strict", [False, True])
def test_a_decimal_keeps_to_its_digits_in_an_xml_call(strict):
    schema = {"properties": {"a": Decimal212.model_json_schema()["properties"]["money"]}, "required": ["a"]}
    matcher = compiled(grammar="\n".join(["start: call", *parameter_rules("call", arguments_schema(schema, strict))]))
    taken = [accepts(matcher, f"<parameter=a>\n{value}\n</parameter>\n") for value in ("+12.50", "+123456", "abc")]
    assert taken == [True, False, False]
