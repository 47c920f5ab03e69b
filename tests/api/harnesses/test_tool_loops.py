"""The makers' own agents and clients, each in a tool loop that stays one exact trajectory."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pydantic
import pytest

from tests.api.harnesses.fleet import call, thought

QUESTION = "What is 2 * 3 * 4 * 5?"
LOOP = [
    thought("Pairs\u2028first.") + f"Both at once.\n{call('multiply', a=2, b=3)}\n{call('multiply', a=4, b=5)}",
    thought("Now the two products, which are six and twenty, as the tool says.") + call("multiply", a=6, b=20),
    thought("Done.") + "It is 120.",
]
both_ways = pytest.mark.parametrize("streamed", [False, True])


class Product(pydantic.BaseModel):
    is_even: bool


@contextmanager
def looping(qwen, with_faults, says=LOOP):
    """Yield an episode's `base_url` and a tool. The faults come in the middle of the second turn."""
    qwen.script(*says)
    (episode, _), calls, faults = qwen.episode(), [], []

    def multiply(a: int, b: int) -> str:
        """Multiply two numbers."""
        calls.append((a, b))
        if with_faults and (a, b) == (2, 3):
            qwen.steer("slow")
            faults.append(pool.submit(qwen.kill_and_update_in_next_turn))
        return str(a * b)

    with ThreadPoolExecutor(1) as pool:
        yield episode["base_url"], multiply
    assert [fault.result() for fault in faults] == [None] * with_faults
    assert qwen.said_in(episode) == says and sorted(calls) == [(2, 3), (4, 5), (6, 20)]
    text = qwen.client.decode(qwen.trajectory["token_ids"])
    assert all(f"<tool_response>\n{a * b}\n</tool_response>" in text for a, b in calls)
    second = qwen.trajectory["turns"][1]
    spans = [span for span in qwen.trajectory["weight_versions"] if second["start"] <= span["start"] < second["end"]]
    assert len({span["version"] for span in spans}) == 1 + with_faults


@pytest.fixture
def agents(monkeypatch):
    """The Agents SDK would send its traces to OpenAI. Its import takes seconds, so only these tests pay for it."""
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    import agents

    agents.set_tracing_disabled(True)
    monkeypatch.setattr("agents.models.openai_provider._http_client", None)  # It belongs to an earlier event loop.
    return agents


@pytest.mark.parametrize("streamed", [False, True], ids=["defaults", "streamed and reasoning"])
def test_the_agents_sdk(qwen, agents, monkeypatch, streamed):
    """With its default model, it asks for no reasoning."""

    async def run(agent):
        if not streamed:
            return await agents.Runner.run(agent, QUESTION)
        result = agents.Runner.run_streamed(agent, QUESTION)
        assert "tool_called" in {getattr(event, "name", None) async for event in result.stream_events()}
        return result

    says = LOOP if streamed else [reply.partition("</think>\n\n")[2] for reply in LOOP]
    with looping(qwen, with_faults=not streamed, says=says) as (base_url, multiply):
        monkeypatch.setenv("OPENAI_BASE_URL", base_url)
        tools, model = [agents.function_tool(multiply)], "any" if streamed else None
        agent = agents.Agent(name="Calculator", instructions="Use the tool.", tools=tools, model=model)
        assert asyncio.run(run(agent)).final_output == "It is 120."


@both_ways
def test_the_anthropic_client(qwen, streamed):
    import anthropic

    with (
        looping(qwen, with_faults=streamed) as (base_url, multiply),
        anthropic.Anthropic(base_url=base_url.removesuffix("/v1"), api_key="none", max_retries=0) as client,
    ):
        tool, messages, stops = anthropic.beta_tool(multiply), [{"role": "user", "content": QUESTION}], []
        asked = {"model": "any", "system": "Use the tool.", "tools": [tool.to_dict()], "messages": messages}
        while stops[-1:] != ["end_turn"]:
            counted = client.messages.count_tokens(**asked)
            if streamed:
                with client.messages.stream(**asked, max_tokens=1024) as stream:
                    reply = stream.get_final_message()
            else:
                reply = client.messages.create(**asked, max_tokens=1024)
            assert reply.usage.input_tokens == counted.input_tokens
            stops.append(reply.stop_reason)
            calls = [block for block in reply.content if block.type == "tool_use"]
            results = [{"type": "tool_result", "tool_use_id": one.id, "content": tool.call(one.input)} for one in calls]
            messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
        assert (stops, reply.content[-1].text) == (["tool_use", "tool_use", "end_turn"], "It is 120.")


@both_ways
def test_the_anthropic_clients_tool_runner(qwen, streamed):
    """It first asks the server to keep the history."""
    import anthropic

    with (
        looping(qwen, with_faults=False) as (base_url, multiply),
        anthropic.Anthropic(base_url=base_url.removesuffix("/v1"), api_key="none", max_retries=0) as client,
    ):
        asked = {"model": "any", "messages": [{"role": "user", "content": QUESTION}], "max_tokens": 1024}
        runner = client.beta.messages.tool_runner(**asked, tools=[anthropic.beta_tool(multiply)], stream=streamed)
        assert runner.until_done().content[-1].text == "It is 120."


@pytest.mark.parametrize(("api", "streamed"), [("responses", False), ("responses", True), ("messages", True)])
def test_pydantic_ai(qwen, monkeypatch, api, streamed):
    monkeypatch.setenv("PYDANTIC_AI_NO_BANNER", "1")
    monkeypatch.setenv("PYDANTIC_AI_NO_VERSION_CHECK", "1")
    from pydantic_ai import Agent

    async def read_events(_context, events):
        async for _ in events:
            pass

    with looping(qwen, with_faults=False) as (base_url, multiply):
        monkeypatch.setenv("OPENAI_BASE_URL", base_url)
        monkeypatch.setenv("ANTHROPIC_BASE_URL", base_url.removesuffix("/v1"))
        for maker in ("OPENAI", "ANTHROPIC"):
            monkeypatch.setenv(f"{maker}_API_KEY", "none")
        agent = Agent("openai:any" if api == "responses" else "anthropic:any", tools=[multiply])
        result = asyncio.run(agent.run(QUESTION, event_stream_handler=read_events if streamed else None))
        assert result.output == "It is 120."


def test_a_random_model_gives_each_client_the_type_that_it_asks_for(qwen):
    import anthropic
    import openai

    root, extra = str(qwen.http.base_url), {"seed": 1}
    with openai.OpenAI(base_url=root + "/v1", api_key="none") as client:
        asked = {"model": "default", "input": QUESTION, "reasoning": {"effort": "none"}, "extra_body": extra}
        with client.responses.stream(**asked, text_format=Product) as stream:
            response = stream.get_final_response()
    with anthropic.Anthropic(base_url=root, api_key="none") as client:
        asked = {"model": "default", "messages": [{"role": "user", "content": QUESTION}], "extra_body": extra}
        message = client.messages.parse(**asked, max_tokens=200, thinking={"type": "disabled"}, output_format=Product)
    assert response.output_parsed == Product(**json.loads(response.output_text))
    assert message.parsed_output == Product(**json.loads(message.content[0].text))
