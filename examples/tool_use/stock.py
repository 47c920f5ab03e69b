"""The task: ask a tool how many of an item are in stock, and tell the user. The agent knows nothing of Regatta."""

import json
import random
import re
from typing import Any, NamedTuple

from openai import OpenAI

MAX_TOKENS = 22
_TRAINING_ITEMS = """apples chairs pencils spoons hats books candles boxes bottles plates shirts towels nails ropes
    cups forks pillows onions lemons batteries brushes mirrors blankets gloves tables clocks carrots hammers baskets
    socks bowls keys"""
_HELD_OUT_ITEMS = """pears jackets ladders buckets tomatoes crayons kettles helmets napkins bricks scarves peaches
    shovels wallets cables stamps"""
_QUESTIONS = (
    "How many {item} are in stock?",
    "Count the {item}.",
    "We have enough {other}. How many {item} are left?",
    "I need {item}, not {other}. How many do we have?",
)

_PARAMETERS = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
_COUNT = {"name": "count", "description": "Says how many of an item are in stock.", "parameters": _PARAMETERS}
TOOLS: list[Any] = [{"type": "function", "function": _COUNT}]

# The model was never taught to call tools. One worked example makes it succeed often enough to learn.
_CALL = {"id": "example", "type": "function", "function": {"name": "count", "arguments": '{"item": "lamps"}'}}
EXAMPLE = [
    {"role": "user", "content": "How many lamps are in stock?"},
    {"role": "assistant", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "example", "content": "42"},
    {"role": "assistant", "content": "We have 42 lamps."},
]


class Problem(NamedTuple):
    question: str
    item: str
    stock: dict[str, int]
    """Each problem has counts of its own, which only the tool can tell."""


def split() -> tuple[list[Problem], list[Problem]]:
    """Training and held-out problems, the same for every seed. They have no item in common."""
    generator = random.Random(0)

    def problem(items: list[str]) -> Problem:
        item, other = generator.sample(items, 2)
        stock = dict(zip(items, generator.sample(range(100, 1000), len(items)), strict=True))
        return Problem(generator.choice(_QUESTIONS).format(item=item, other=other), item, stock)

    training, held_out = _TRAINING_ITEMS.split(), _HELD_OUT_ITEMS.split()
    return [problem(training) for _ in range(1000)], [problem(held_out) for _ in range(64)]


def solve(openai: OpenAI, problem: Problem, seed: int) -> str | None:
    """Let the model call the tool and then answer. Returns its answer, or None if it did not finish one."""
    messages: list[Any] = [*EXAMPLE, {"role": "user", "content": problem.question}]
    seeds = random.Random(seed)
    for _ in range(2):
        choice = openai.chat.completions.create(
            model="default", messages=messages, tools=TOOLS, max_tokens=MAX_TOKENS, seed=seeds.getrandbits(32)
        ).choices[0]
        if not choice.message.tool_calls:
            return choice.message.content if choice.finish_reason == "stop" else None
        messages.append(choice.message)
        for call in choice.message.tool_calls:
            assert call.type == "function"
            count = problem.stock.get(str(json.loads(call.function.arguments).get("item")), "No such item.")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(count)})
    return None


def reward(problem: Problem, answer: str | None) -> float:
    """The reward is 1 if the answer names the item, and its only number is that item's count."""
    numbers = re.findall(r"[0-9]+", answer or "")
    return float(numbers == [str(problem.stock[problem.item])] and problem.item in (answer or ""))
