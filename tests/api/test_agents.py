"""Unmodified agents run a tool loop in an episode, with Qwen2.5's template. `tool_choice` makes a random model call."""

import asyncio
import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.plain_llama import logprobs
from tests.stack import Stack
from tests.text.reference.cases import HERE
from tests.tiny import write_tiny_model

Digit = Literal[1, 2, 3, 4, 5, 6, 7, 8, 9]
QUESTION = "Multiply some digits."
RAW = {"logprobs_mode": "raw_logprobs"}
"""The plain implementation knows the log-probabilities only as they are before a grammar's mask."""


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    with Stack(folder, write_tiny_model(folder / "model", max_position_embeddings=4096)) as stack:
        stack.start(coordinator={"chat_template": HERE / "templates/qwen2_5.jinja"}).start_api()
        yield stack


def assert_one_trajectory(stack, episode, calls):
    """The model's calls have the loss, and each is followed by the tool's result. Returns the last turn's ids."""
    (trajectory,) = stack.client.end_episode(episode)["trajectories"]
    ids, turns, decode = trajectory["token_ids"], trajectory["turns"], stack.client.text().decode
    assert len(calls) == 2 and len(turns) == 3
    for (a, b), turn, following in zip(calls, turns, turns[1:], strict=False):
        call = json.dumps({"name": "multiply", "arguments": {"a": a, "b": b}})
        assert decode(ids[turn["start"] : turn["end"]]) == f"<tool_call>\n{call}\n</tool_call>"
        assert f"<tool_response>\n{a * b}\n</tool_response>" in decode(ids[turn["end"] : following["start"]])
    drawn = [place for turn in turns for place in range(turn["start"], turn["end"])]
    assert [place for place, has_loss in enumerate(trajectory["loss_mask"]) if has_loss] == drawn
    rows = logprobs(stack.model, ids)
    expected = [rows[place - 1][ids[place]] for place in drawn]
    assert [trajectory["logprobs"][place] for place in drawn] == pytest.approx(expected, abs=1e-3)
    return ids[turns[-1]["start"] : turns[-1]["end"]]


def test_the_openai_package(qwen):
    class Multiply(pydantic.BaseModel):
        a: Digit
        b: Digit

    episode, calls = qwen.client.episode(), []
    messages, tools = (
        [{"role": "user", "content": QUESTION}],
        [openai.pydantic_function_tool(Multiply, name="multiply")],
    )
    with openai.OpenAI(base_url=episode["base_url"], api_key="none", max_retries=0) as agent:
        asked = {"model": "gpt-4o", "messages": messages, "tools": tools, "parallel_tool_calls": False}
        asked["extra_body"] = RAW | {"return_token_ids": True}
        for seed in range(2):
            message = agent.chat.completions.parse(**asked, tool_choice="required", seed=seed).choices[0].message
            (call,) = message.tool_calls
            digits = call.function.parsed_arguments
            calls.append((digits.a, digits.b))
            messages += [message, {"role": "tool", "tool_call_id": call.id, "content": str(digits.a * digits.b)}]
        reply = agent.chat.completions.create(**asked, max_tokens=12, seed=2)
    assert assert_one_trajectory(qwen, episode, calls) == reply.choices[0].token_ids


@pytest.mark.parametrize("streamed", [False, True])
def test_pydantic_ai(qwen, monkeypatch, streamed):
    # Its tracing is off unless asked for, so with these it talks to no other host.
    monkeypatch.setenv("PYDANTIC_AI_NO_BANNER", "1")
    monkeypatch.setenv("PYDANTIC_AI_NO_VERSION_CHECK", "1")
    # The import takes seconds, which every pytest process would otherwise pay while it collects.
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    def multiply(a: Digit, b: Digit) -> int:
        calls.append((a, b))
        return a * b

    def settings(_context):
        tool = "multiply" if len(calls) < 2 else "final_result"
        return {"tool_choice": [tool], "seed": len(calls), "extra_body": RAW}

    async def run():
        provider = OpenAIProvider(base_url=episode["base_url"], api_key="none")
        model = OpenAIChatModel("default", provider=provider)
        async with Agent(model, tools=[multiply], output_type=bool, model_settings=settings) as agent:
            if not streamed:
                return (await agent.run(QUESTION)).output
            async with agent.run_stream(QUESTION) as stream:
                return await stream.get_output()

    episode, calls = qwen.client.episode(), []
    output = asyncio.run(run())
    last = qwen.client.decode(assert_one_trajectory(qwen, episode, calls))
    assert json.dumps({"name": "final_result", "arguments": {"response": output}}) in last
