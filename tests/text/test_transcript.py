"""Episodes with real chat templates and no servers. A scripted model draws ids that its text does not encode to."""

import json
import random
import re
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from orchestrator.protocol.episode_settings import EpisodeSettings
from orchestrator.protocol.episodes import Drawn, Episode, pack
from orchestrator.protocol.tokens import Tokens
from orchestrator.protocol.trajectories import paths
from orchestrator.text.model_text import ModelText
from orchestrator.text.replies import ReplyRules
from orchestrator.text.transcript import Transcript
from tests.text.templates import DESCRIBES, XML
from tests.tiny import VOCAB_SIZE, byte_level_tokenizer, sentencepiece_tokenizer

TEMPLATES = Path(__file__).parent / "reference/templates"
SPECIAL = ["<|im_start|>", "<|im_end|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|begin_of_text|>"]
SPECIAL.insert(-1, "<|eom_id|>")
END = {"qwen2_5": "<|im_end|>", "qwen3": "<|im_end|>", "llama3_1": "<|eot_id|>"}
END |= {"describes": "<|im_end|>", "xml": "<|im_end|>"}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in ("add", "see")]
WORDS = ["the", " rain", " ", "\n", "é", "🙂", "{", '"', "}", "hat", "<", "so"]
ARGUMENTS = {"b": 1.0, "a": "é"}


def load(folder, template, tokenizer):
    flags = tokenizer["added_tokens"][0]
    tokenizer["added_tokens"] += [flags | {"id": VOCAB_SIZE + n, "content": text} for n, text in enumerate(SPECIAL)]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": SPECIAL[-1]}))
    (folder / "chat_template.jinja").write_text(template)
    return ModelText(folder)


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    sources = {name: (TEMPLATES / f"{name}.jinja").read_text() for name in ("qwen2_5", "qwen3", "llama3_1")}
    sources |= {"describes": DESCRIBES, "xml": XML}
    return {name: load(tmp_path_factory.mktemp(name), text, byte_level_tokenizer()) for name, text in sources.items()}


class Scripted:
    """Plays the API and the model of one episode."""

    def __init__(self, model, end):
        self.model, self.end = model, VOCAB_SIZE + SPECIAL.index(end)
        self.episode, self.drawn, self.rendered = Episode("e", EpisodeSettings(policy_id="")), {}, {}

    def turn(self, messages, text, ending="token", **fields):
        """The model writes `text` a byte at a time. `ending` is `token`, `length` or a stop string."""
        fields = {"messages": messages, "tools": TOOLS} | fields
        transcript, turn_id = Transcript(self.model, fields, self.episode), str(len(self.drawn))
        stop = "" if ending in ("token", "length") else ending
        ids = [byte + 3 for byte in (text + stop).encode()] + [self.end] * (ending == "token")
        rules = ReplyRules(
            self.model.reasoning_after(transcript.prompt_ids), self.model.call_format, {"add": {}, "see": {}}
        )
        message = rules.message(text, turn_id, stop)
        spans, reason = [{"version": "0", "start": 0, "end": len(ids)}], "length" if ending == "length" else "stop"
        drawn = Drawn(
            spans, reason, stop or None, 0, Tokens({"token_ids": np.array(ids), "logprobs": -np.ones(len(ids))})
        )
        parts = transcript.opening, drawn, transcript.answer(message, text, stop)
        self.episode.feed(self.episode.position[0], [pack(turn_id, part) for part in parts])
        self.drawn[turn_id], self.rendered[turn_id] = ids, self.model.render_chat(fields)
        return message

    def trajectories(self):
        return [path.to_json(np.ndarray.tolist) for path in paths(self.episode)]

    def reasons(self):
        return [trajectory["branched"] for trajectory in self.trajectories()]

    def prompt_of(self, trajectory, turn):
        return self.model.decode(trajectory["token_ids"][: turn["start"]], skip_special_tokens=False)


def user(text="go"):
    return {"role": "user", "content": text}


def result(text="3"):
    return {"role": "tool", "tool_call_id": "x", "content": text}


def call(name, arguments=None):
    arguments = arguments or json.dumps(ARGUMENTS, ensure_ascii=False)
    if name == "xml":
        values = "".join(f"<parameter={key}>{value}</parameter>" for key, value in json.loads(arguments).items())
        return f"<tool_call>\n<function=add>{values}</function></tool_call>"
    if name == "llama3_1":
        return f'{{"name": "add", "parameters": {arguments}}}'
    return f'<tool_call>\n{{"name": "add", "arguments": {arguments}}}\n</tool_call>'


def without_spelling(text):
    return re.sub(r"\s|</?think>|</tool_call>", "", text)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1"])
def test_a_trajectory_decodes_to_what_the_template_renders_or_a_new_one_begins(texts, name):
    reasons, longest = set(), 0
    for seed in range(40):
        chance, script = random.Random(seed), Scripted(texts[name], END[name])

        def words(chance=chance):
            return "".join(chance.choices(WORDS, k=chance.randrange(4)))

        histories, fields = [[{"role": "system", "content": words()}] * chance.randrange(2) + [user(words())]], {}
        for _ in range(8):
            messages = list(histories[-1] if chance.random() < 0.8 else chance.choice(histories))
            if chance.random() < 0.1:
                place = chance.randrange(len(messages))
                messages[place] = {"role": messages[place]["role"], "content": messages[place]["content"] or words()}
                messages[place]["content"] += words()
            if chance.random() < 0.1:
                fields = chance.choice([{"tools": TOOLS[:1]}, {"chat_template_kwargs": {"enable_thinking": False}}])
            text = chance.choice(["", "", f"<think>\n{words()}\n</think>\n\n", "<think>\n"]) if name == "qwen3" else ""
            text += chance.choice([words(), words(), call(name), call(name), call(name, '{"a":1}'), call(name)[:-16]])
            reply = script.turn(messages, text, "length" if text and chance.random() < 0.3 else "token", **fields)
            histories.append([*messages, reply, result(words()) if "tool_calls" in reply else user(words())])
        trajectories = script.trajectories()
        turns = [(trajectory, turn) for trajectory in trajectories for turn in trajectory["turns"]]
        assert sorted(turn["task_id"] for _, turn in turns) == sorted(script.drawn)
        assert sum(sum(one["loss_mask"]) for one in trajectories) == sum(map(len, script.drawn.values()))
        for trajectory, turn in turns:
            seen, rendered = script.prompt_of(trajectory, turn), script.rendered[turn["task_id"]]
            assert without_spelling(seen) == without_spelling(rendered), seed
            assert trajectory["token_ids"][turn["start"] : turn["end"]] == script.drawn[turn["task_id"]]
        reasons.update(script.reasons())
        longest = max(longest, *(len(trajectory["turns"]) for trajectory in trajectories))
    assert longest >= 5 and {None, "retry", "history", "tools"} <= reasons
    assert ("template" in reasons) == (name == "qwen3")


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "describes"])
def test_a_call_goes_on_however_its_arguments_are_spelt(texts, name):
    def reasons(written, sent_back):
        script, function = Scripted(texts[name], END[name]), {"name": "add", "arguments": sent_back}
        script.turn([user()], call(name, written))
        echo = {"role": "assistant", "content": "", "refusal": None, "tool_calls": [{"id": "a", "function": function}]}
        script.turn([user(), echo, result()], "3")
        return script.reasons()

    compact = '{"b":1.00,"a":"\\u00e9"}'
    assert reasons(None, compact) == [None]
    assert reasons(compact, compact) == [None]
    assert reasons(None, '{"a": "é", "b": 1}') == [None]
    assert reasons(None, '{"a": "é", "b": 2}') == [None, "history"]


@pytest.mark.parametrize("end", ["own", "<|eom_id|>"])
@pytest.mark.parametrize("thinks", [True, False])
@pytest.mark.parametrize("name", END)
def test_a_tool_loop_is_one_trajectory_however_the_model_spells_its_replies(texts, name, thinks, end):
    end, own = END[name] if end == "own" else end, END[name]
    script, messages, one = Scripted(texts[name], end), [user()], call(name, '{"b":1,"a":"x"}')
    replies = [f"Sure.\n\n{one}", f"\n{one}\n", f"{one}; {one}", f"{one}\nDone.", one.removesuffix("</tool_call>")]
    thoughts = {"qwen3": "<think>", "describes": "<think>", "xml": ""}
    if thinks and name in thoughts:
        replies = [f"{thoughts[name]} so \n\n</think>{reply}" for reply in replies]
        replies += [f"{thoughts[name]}\nso\n{one}", f"{thoughts[name]}\n\n</think>\n\n{one}"]
    elif name == "xml":
        replies = [f"\n</think>\n\n{reply}" for reply in replies]
    for text in [*replies, "3"]:
        reply = script.turn(messages, text, enable_thinking=thinks)
        messages += [reply, result() if "tool_calls" in reply else user()]
    (trajectory,) = script.trajectories()
    whole = script.model.decode(trajectory["token_ids"], skip_special_tokens=False)
    assert whole.startswith(script.rendered["0"]) and whole.endswith("3" + end)
    for turn, later in pairwise(trajectory["turns"]):
        between = script.model.decode(trajectory["token_ids"][turn["end"] : later["start"]], skip_special_tokens=False)
        assert script.rendered[later["task_id"]].endswith(own + between) and between.count(own) == 1


@pytest.mark.parametrize("name", ["qwen3", "xml"])
def test_empty_reasoning_that_the_template_drops_later_ends_no_trajectory(texts, name):
    script, messages, closed = Scripted(texts[name], END[name]), [user()], "\n</think>\n\n" * (name == "xml")
    for text in (call(name), "3", call(name), "4", "5"):
        reply = script.turn(messages, closed + text, enable_thinking=False)
        messages += [reply, result() if "tool_calls" in reply else user()]
    assert script.reasons() == [None]


@pytest.mark.parametrize("name", ["qwen3", "describes", "xml"])
def test_reasoning_that_the_agent_began_goes_on_as_one_message(texts, name):
    script, begun = Scripted(texts[name], END[name]), {"role": "assistant", "content": "<think>\nI will first"}
    reply = script.turn([user(), begun], f"\nadd.\n</think>\n\n{call(name)}", continue_final_message=True)
    assert (reply["reasoning"], reply["content"]) == ("\nadd.", None)
    script.turn([user(), reply | {"reasoning": "I will first\nadd."}, result()], "3")
    assert script.reasons() == [None]


def test_dropped_reasoning_costs_no_rendering_for_each_earlier_turn(texts, monkeypatch):
    script, messages = Scripted(texts["qwen3"], END["qwen3"]), [user()]
    for _ in range(10):
        messages += [script.turn(messages, "<think>\nso\n</think>\n\n3"), user()]
    rendered, render = [], script.model.render_chat
    monkeypatch.setattr(script.model, "render_chat", lambda fields: rendered.append(fields) or render(fields))
    transcript = Transcript(script.model, {"messages": messages, "tools": TOOLS}, script.episode)
    assert (transcript.opening.reason, len(rendered)) == ("template", 1)


def test_a_reply_to_a_message_that_the_agent_began_goes_on_as_one_message(texts):
    script, text = Scripted(texts["qwen2_5"], END["qwen2_5"]), "Well,"
    for more, ending in ((" it", "length"), (" rains", "token")):
        begun = [user(), {"role": "assistant", "content": text}]
        text += script.turn(begun, more, ending, continue_final_message=True)["content"]
    script.turn([user(), {"role": "assistant", "content": text}, user()], "so")
    (trajectory,) = script.trajectories()
    assert script.prompt_of(trajectory, trajectory["turns"][2]) == script.rendered["2"]


def test_each_way_to_leave_a_trajectory_is_named(texts):
    script = Scripted(texts["qwen3"], END["qwen3"])
    history = [user(), script.turn([user()], "<think>\nthe sum\n</think>\n\n" + call("qwen3")), result()]
    answer = script.turn(history, "<think>\nso\n</think>\n\n3")
    script.turn(history, "again")
    script.turn([*history[:2], result("4")], "4")
    script.turn([*history, answer, user("and now?")], "no")
    script.turn(history, "3", tools=TOOLS[:1])
    script.turn([user("a summary")], "yes")
    assert script.reasons() == [None, "retry", "branch", "template", "tools", "history"]
    first, retry, *_ = script.trajectories()
    shared = first["turns"][1]["start"]
    assert retry["token_ids"][:shared] == first["token_ids"][:shared] and not any(retry["loss_mask"][:shared])


def test_reasoning_may_come_back_in_either_field_or_in_the_content(texts):
    script, thought = Scripted(texts["qwen3"], END["qwen3"]), "<think>\nso\n</think>\n\n"
    messages = [user()]
    for echo in ({"reasoning": "so"}, {"reasoning_content": "so"}, {"content": thought}, {}):
        calls = script.turn(messages, thought + call("qwen3"))["tool_calls"]
        messages += [{"role": "assistant", "tool_calls": calls} | echo, result()]
    assert script.reasons() == [None]
    script.turn(messages, "3")
    assert script.reasons() == [None, "history"]


def test_a_stop_string_stays_in_the_ids_once_and_the_closing_follows(texts):
    script, messages = Scripted(texts["qwen2_5"], END["qwen2_5"]), [user()]
    for text, stop in (("one", "<"), (call("qwen2_5").removesuffix("</tool_call>"), "</tool_call>"), ("two", "\n")):
        messages += [script.turn(messages, text, stop), user()]
    (trajectory,) = script.trajectories()
    between = "<|im_end|>\n<|im_start|>user\ngo<|im_end|>\n<|im_start|>assistant\n"
    whole = script.model.decode(trajectory["token_ids"], skip_special_tokens=False)
    assert whole == f"{script.rendered['0']}one<{between}{call('qwen2_5')}{between}two\n<|im_end|>\n"
    assert trajectory["loss_mask"][-3:] == [1, 0, 0]


def test_only_new_text_is_encoded_and_it_gains_no_space(tmp_path, monkeypatch):
    template = "{% for one in messages %}{{ one.content }}.\n{% endfor %}"
    script, messages = Scripted(load(tmp_path, template, sentencepiece_tokenizer()), END["qwen3"]), [user("earlier")]
    messages += [script.turn(messages, "drawn", "length", tools=None), user("later")]
    encoded, encode = [], script.model.encode
    monkeypatch.setattr(script.model, "encode", lambda text, **options: encoded.append(text) or encode(text, **options))
    script.turn(messages, "x", tools=None)
    (trajectory,) = script.trajectories()
    assert script.prompt_of(trajectory, trajectory["turns"][1]) == "earlier.\ndrawn.\nlater.\n"
    assert "".join(encoded).replace("\0", "") == ".\nlater.\n"
