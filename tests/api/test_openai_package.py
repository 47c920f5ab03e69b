import openai
import pytest

from tests.api.calls import expected, post

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Grüß dich"}]
RENDERED = "<|start|>system\nBe brief.<|end|>\n<|start|>user\nGrüß dich<|end|>\n<|start|>assistant\n"


@pytest.fixture
def client(http):
    with openai.OpenAI(base_url=str(http.base_url.join("/v1")), api_key="none", max_retries=0) as client:
        yield client


def test_models(client):
    [model] = client.models.list()
    assert (model.id, model.max_model_len) == ("tiny", 512)
    assert client.models.retrieve("tiny") == model
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("another/model")


def test_chat_uses_the_models_template(client, fleet, models):
    reply = client.chat.completions.create(
        model="tiny",
        messages=MESSAGES,
        n=2,
        max_completion_tokens=12,
        logprobs=True,
        top_logprobs=2,
        extra_body={"return_token_ids": True, "prompt_logprobs": 0},
    )
    prompt = fleet.client.text().encode(RENDERED)
    assert (reply.prompt_token_ids, reply.usage.prompt_tokens) == (prompt, len(prompt))
    scores = [entry[str(token)]["logprob"] for token, entry in zip(prompt[1:], reply.prompt_logprobs[1:], strict=True)]
    assert scores == expected(models[0], prompt[:1], prompt[1:])
    assert len(reply.choices) == 2
    for choice in reply.choices:
        entries = choice.logprobs.content
        assert (choice.message.role, choice.message.content) == (
            "assistant",
            fleet.client.text().decode(choice.token_ids),
        )
        assert [entry.logprob for entry in entries] == expected(models[0], prompt, choice.token_ids)
        assert {len(entry.top_logprobs) for entry in entries} == {2}
        spelled = bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace")
        assert spelled == fleet.client.text().decode(choice.token_ids, skip_special_tokens=False)


def test_a_chat_stream_adds_up_to_the_whole_reply(client, fleet):
    asked = {"model": "tiny", "messages": MESSAGES, "n": 2, "max_tokens": 20, "seed": 5, "logprobs": True}
    whole = client.chat.completions.create(**asked)
    fleet.steer("slow")
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        stream.until_done()
        added = stream.current_completion_snapshot
    assert added.usage == whole.usage
    for streamed, choice in zip(added.choices, whole.choices, strict=True):
        assert (streamed.message.role, streamed.message.content) == ("assistant", choice.message.content)
        assert streamed.finish_reason == choice.finish_reason
        assert [entry.bytes for entry in streamed.logprobs.content] == [
            entry.bytes for entry in choice.logprobs.content
        ]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The package marks the whole route.
def test_completions_stream(client):
    asked = {"model": "tiny", "prompt": "the", "seed": 2, "max_tokens": 30}
    streamed = "".join(event.choices[0].text for event in client.completions.create(**asked, stream=True))
    assert streamed == client.completions.create(**asked).choices[0].text


def test_text_parts_and_template_arguments(client, fleet):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    reply = client.chat.completions.create(
        model="tiny",
        messages=[{"role": "user", "content": parts}],
        max_tokens=1,
        tools=[{"type": "function", "function": {"name": "f"}}],
        tool_choice="none",
        extra_body={
            "return_token_ids": True,
            "add_generation_prompt": False,
            "chat_template_kwargs": {"eos_token": "!"},
        },
    )
    listed = '<|start|>system\nYou may call these tools:\n{"type": "function", "function": {"name": "f"}}!\n'
    assert reply.prompt_token_ids == fleet.client.text().encode(f"{listed}<|start|>user\na\nb!\n")


def test_refusals_are_typed_and_name_their_field(client, http):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(model="tiny", messages=MESSAGES, max_completion_tokens=-1)
    assert refusal.value.param == "max_completion_tokens"
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    for name, body in [
        *(("messages", {"messages": given}) for given in (None, [], "hi", ["hi"], [{}], [image])),
        ("messages", {"messages": [{"role": "user", "content": "x" * 600}]}),
        ("tool_choice", {"tools": [{"type": "function"}]}),
        ("tool_choice", {"tool_choice": "required"}),
        ("top_logprobs", {"top_logprobs": 2}),
        ("chat_template", {"chat_template": "{{ 1 }}"}),
        ("chat_template_kwargs", {"chat_template_kwargs": {"messages": []}}),
        ("echo", {"echo": True}),
    ]:
        assert post(http, "/v1/chat/completions", 400, **{"messages": MESSAGES} | body)["error"]["param"] == name


def test_tools_need_a_template_that_has_them_unless_the_caller_rendered_the_prompt(http):
    asked = {"tools": [{"type": "function", "function": {"name": "f"}}], "max_tokens": 1}
    assert "--chat-template" in post(http, "/v1/chat/completions", 400, messages=MESSAGES, **asked)["error"]["message"]
    [choice] = post(http, "/v1/chat/completions", prompt_token_ids=[5], **asked)["choices"]
    assert choice["message"].keys() == {"role", "content"}
