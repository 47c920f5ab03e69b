"""The plots of the policy's health and the sample viewer, in a browser."""

import math
import re
from contextlib import closing

import numpy as np
from playwright.sync_api import expect

from orchestrator.archive.database import archive_path
from orchestrator.archive.writer import Writer
from tests.acceptance.conftest import MARKUP
from tests.archive.making import ended, sample, score
from tests.checks import await_progress, start

# The style sheet holds a label's text, so this reads what the browser really shows.
SWAPS = """box => [...box.querySelectorAll(".swap")].map((mark) => [
    [mark.nextSibling.start, mark.nextSibling.end], getComputedStyle(mark, "::before").content])"""
SHADES = "tokens => tokens.map((token) => [token.start, token.end, +token.style.getPropertyValue('--shade')])"


def open_samples(page, keyed, query):
    page.goto(f"{keyed.url}#samples?{query}")
    page.get_by_label("API key").fill(keyed.key)
    page.keyboard.press("Enter")


def expect_listed(page, ids):
    page.wait_for_function(
        "ids => `${[...document.querySelectorAll('.entry')].map((entry) => entry.dataset.id)}` === `${ids}`", arg=ids
    )


def plot(page, title):
    return page.locator("figure").filter(has=page.get_by_text(title, exact=True))


def test_the_worst_group_is_found_and_read_as_text(page, fleet, keyed, models, tmp_path):
    client, tags = fleet.client, {"test": "viewer", "<b>": f"{MARKUP} &a=#"}
    client.update_weights(models[0], "viewer 1")
    early = start(client, max_tokens=3, n=2, tags=tags)
    early.result()
    fleet.steer("slow")
    swapped = start(client, max_tokens=390, n=3, seed=2**62 + 1, tags=tags)
    await_progress(client, swapped)
    client.pause("keep")
    client.update_weights(models[1], "<i>viewer 2")
    fleet.steer("slow", on=False)
    client.resume()
    result = swapped.result()
    forced = client.generate(MARKUP, n=2, max_tokens=60, tags=tags, structured_outputs={"choice": [MARKUP]})
    forced_id = client.rollout_id(forced)
    untagged = start(client, max_tokens=2, n=2, tags={"test": "viewer"})
    untagged.result()
    for rollout, rewards in ((early, [1, 1]), (swapped, [0.5, -2, 0]), (forced_id, [0, 1]), (untagged, [3, 3])):
        client.record_scores(rollout, {MARKUP: rewards})

    open_samples(page, keyed, "tag=test:viewer")
    expect_listed(page, [untagged.id, forced_id, swapped.id, early.id])
    page.get_by_label("Order").select_option(label=f"Lowest {MARKUP}")
    expect_listed(page, [swapped.id, forced_id, early.id, untagged.id])
    expect(page.locator(".sample h3")).to_have_text(["Sample 1", "Sample 2", "Sample 0"])
    expect(page.locator("#reading details")).to_contain_text(f"seed: {2**62 + 1}")
    cards = [card.bounding_box() for card in page.locator(".sample").all()]
    assert cards[0]["y"] == cards[1]["y"] and cards[0]["x"] < cards[1]["x"]

    text, worst = page.locator(".sample .text").first, result["samples"][1]
    expect(text.locator(".token").first).to_be_attached()
    starts, ends, shades = np.array(text.locator(".token").evaluate_all(SHADES)).T
    assert [*starts, 390] == [0, *ends]
    shades = shades[np.argsort(np.add.reduceat(worst["logprobs"], starts.astype(int)))]
    assert shades[0] > shades[-1] and (np.diff(shades) <= 0).all()
    [[(first, end), label]] = text.evaluate(SWAPS)
    assert first <= worst["weight_versions"][1]["start"] < end and label == '"▸ <i>viewer 2"'
    is_letters = [bool(re.fullmatch("[a-z]+", piece)) for piece in text.locator(".token").all_text_contents()]
    place = int(np.flatnonzero((ends - starts == 1) & is_letters)[-1])
    text.locator(".token").nth(place).hover()
    index = int(starts[place])
    shown = rf"id {worst['token_ids'][index]}log-probability (\S+) .*token {index + 1}, from version <i>viewer 2"
    logprob = float(re.search(shown, page.get_by_role("tooltip").text_content())[1])
    assert math.isclose(logprob, worst["logprobs"][index], rel_tol=0.01)
    page.screenshot(path=tmp_path / "group.png", full_page=True)

    page.get_by_role("button", name=f"<b>:{MARKUP}").click()
    expect_listed(page, [swapped.id, forced_id, early.id])
    page.get_by_label("Finish reason").select_option("stop")
    expect(page.locator(".prompt .text")).to_have_text(re.compile(re.escape(MARKUP)))
    expect(page.locator(".sample .text")).to_have_text([re.compile(f"^{re.escape(MARKUP)}")] * 2)
    assert page.locator("img, b, i").count() == 0
    page.go_back()
    page.get_by_label("Version", exact=True).fill("viewer 1")
    page.keyboard.press("Enter")
    expect_listed(page, [swapped.id, early.id])
    expect(plot(page, MARKUP).locator(".value")).to_have_text("1")
    expect(plot(page, "Groups all alike").locator(".value")).to_have_text("0%")
    page.reload()
    expect_listed(page, [swapped.id, early.id])
    assert keyed.key not in page.url
    page.set_viewport_size({"width": 390, "height": 800})
    expect(page.locator(".sample")).to_have_count(3)
    assert page.evaluate("() => document.documentElement.scrollWidth") == 390

    page.get_by_label("Tag").fill("no colon")
    page.keyboard.press("Enter")
    expect(page.locator("#list-note")).to_contain_text("name:text")
    page.get_by_role("button", name="no colon").click()
    expect_listed(page, [swapped.id, early.id])


def test_a_character_of_several_tokens_is_read_as_one_on_the_keyboard(page, fleet, http):
    tags, written = {"test": "keys"}, "a⛵é"
    result = fleet.client.generate("Boat?", tags=tags, structured_outputs={"choice": [written]})
    fleet.client.generate("Later", max_tokens=1, tags=tags)
    ids, logprobs = (result["samples"][0][name] for name in ("token_ids", "logprobs"))
    page.goto(f"{http.base_url}#samples?tag=test:keys")
    expect(page.locator(".prompt .text")).to_contain_text("Later")
    page.get_by_role("button", name="Refresh").press("Tab")
    page.keyboard.press("ArrowDown")
    expect(page.locator(".prompt .text")).to_contain_text("Boat?")
    expect(page.locator(".sample .token")).to_contain_text(list(written))
    text = page.locator(".sample .text")
    for _ in range(4):  # The tag, the link to a comparison and the prompt come first.
        page.keyboard.press("Tab")
    expect(text).to_be_focused()
    for key in ("ArrowRight", "ArrowRight", "ArrowRight", "ArrowLeft"):
        page.keyboard.press(key)
    shown = rf'"⛵", ids {ids[1]} {ids[2]} {ids[3]}log-probability (\S+) .*tokens 2 to 4,'
    logprob = float(re.match(shown, page.get_by_role("tooltip").text_content())[1])
    assert math.isclose(logprob, sum(logprobs[1:4]), rel_tol=0.01, abs_tol=1e-9)


def test_an_episode_is_read_turn_by_turn(page, fleet, keyed):
    episode = keyed.post("/v1/episodes", json={"tags": {"test": "turns"}}).json()
    messages = []
    for number in range(11):
        messages.append({"role": "user", "content": f"Q{number}?"})
        body = {"messages": messages, "max_tokens": 8, "structured_outputs": {"choice": [f"A{number}"]}}
        reply = keyed.post(f"{episode['base_url']}/chat/completions", json=body).raise_for_status().json()
        messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
    fleet.client.end_episode(episode)
    fleet.client.record_scores(episode, {"reward": [0.25]})

    open_samples(page, keyed, "tag=test:turns")
    page.get_by_role("link", name="Read the episode").click()
    expect(page.locator(".turn")).to_have_count(10)
    page.get_by_role("button", name="More turns").click()
    expect(page.locator(".turn .sample .text")).to_have_text([re.compile(rf"^A{n}\b") for n in range(11)])
    prompts = page.locator(".turn .prompt .text").all_text_contents()
    assert [re.findall(r"[QA]\d+", prompt) for prompt in prompts] == [[f"Q{number}"] for number in range(11)]
    expect(page.locator(".turn .score")).to_have_text(["reward 0.25"] * 11)
    expect(page.get_by_role("button", name="More turns")).to_be_hidden()


def test_groups_of_episodes_are_compared_by_their_messages(page, fleet, keyed, tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": '{"at":"<b>"}'}}
    history = [
        {"role": "user", "content": [{"type": "text", "text": MARKUP}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "user", "content": "And?"},
    ]
    good, bad = (keyed.post("/v1/episodes", json={"n": 2, "tags": {"test": "groups"}}).json() for _ in range(2))
    for group, rewards in ((good, [0, 1]), (bad, [0.25, 0.125])):
        for index, episode in enumerate(group["episodes"]):
            body = {"messages": history, "max_tokens": 8, "structured_outputs": {"choice": [f"A{index}"]}}
            keyed.post(f"{episode['base_url']}/chat/completions", json=body).raise_for_status()
            fleet.client.end_episode(episode)
        fleet.client.record_scores(group, {"success": rewards})

    open_samples(page, keyed, "tag=test:groups&sort=success")
    page.get_by_label("Show").select_option("episodes")
    expect_listed(page, [bad["group"], good["group"]])
    expect(page.locator(".sample h3")).to_have_text(["Episode 1", "Episode 0"])
    shown = [f"user{MARKUP}", re.compile(r'^assistantlook\({"at": ?"<b>"}\)$'), "userAnd?", "assistantA1"]
    expect(page.locator(".sample").first.locator(".message")).to_have_text(shown)
    assert page.locator("img, b").count() == 0
    page.screenshot(path=tmp_path / "episodes.png", full_page=True)
    page.get_by_role("link", name="Read its tokens").first.click()
    expect(page.locator(".turn .sample .text")).to_contain_text("A1")
    page.get_by_role("link", name="Compare its group").click()
    expect(page.locator(".sample .score")).to_have_text(["success 0.125", "success 0.25"])


def test_a_session_is_read_turn_by_turn(page, fleet, keyed):
    for prompt in ("One", "Two"):
        fleet.client.generate(prompt, max_tokens=1, session_id=f"{MARKUP}&a=#", tags={"test": "session"})
    open_samples(page, keyed, "tag=test:session")
    page.get_by_role("link", name="Read the session").click()
    expect(page.locator(".turn .prompt .text")).to_contain_text(["One", "Two"])
    assert page.locator("img").count() == 0


def test_a_long_run_is_followed_from_an_empty_archive_to_a_broken_one(page, stack):
    stack.start_coordinator(served_model_name="tiny")
    data_dir = stack.folder / "written here"
    http = stack.start_api(data_dir=data_dir)
    page.goto(f"{http.base_url}#samples")
    expect(page.locator("#list-note")).to_have_text("The archive is empty.")

    long = sample(np.arange(32_000) % 26 + ord("a") + 3)._replace(
        weight_versions=[
            {"version": "399", "start": 0, "end": 30_000},
            {"version": "400", "start": 30_000, "end": 32_000, "stale_kv": True},
        ]
    )
    rollouts = [ended(step, version=str(step)) for step in range(1200)]
    rollouts[400:401] = [ended("long", samples=[long] * 2), *(ended(f"400-{k}", version="400") for k in range(40))]
    with closing(Writer(archive_path(data_dir), 2**30)) as writer:
        writer.add(rollouts)
        score(writer, "long", {"reward": [-1, -1]})
        for step in {*range(0, 1200, 4)} - {400}:
            score(writer, str(step), {"reward": [1, 1]} | ({f"step {step}": [0, 1]} if step < 80 else {}))
        reward = plot(page, "reward")
        expect(reward.locator(".last")).to_have_text("1199")
        writer.add([ended("new", version="1200"), ended("failed", samples=[], error=MARKUP, policy="other")])
        expect(reward.locator(".last")).to_have_text("1200")
    expect(page.locator(".entry")).to_have_count(30)
    expect(page.locator("figure")).to_have_count(16 + 5)
    expect(reward.locator(".bottom")).to_have_text("-1")
    assert http.get("/v1/policy_health?after=x").json()["error"]["param"] == "after"

    def point_at(version):
        box = reward.locator("svg").bounding_box()
        page.mouse.move(box["x"] + box["width"] * version / 1200, box["y"] + box["height"] - 2)

    point_at(410)  # Many versions share a pixel, and the pointer finds the one that stands out.
    expect(page.get_by_role("tooltip")).to_contain_text("Version 400-1 on average100% of groups are tied")
    page.mouse.down()
    page.mouse.up()
    expect_listed(page, [f"400-{k}" for k in range(39, 9, -1)])
    page.get_by_role("button", name="More rollouts").click()
    expect_listed(page, [*(f"400-{k}" for k in reversed(range(40))), "long"])

    page.locator(".entry").last.click()
    text = page.locator(".sample .text").first
    expect(text.locator(".token").first).to_have_text("a")
    assert len(text.text_content()) == 32_000 and page.locator(".token").count() < 10_000
    page.get_by_role("button", name="400, over kept KV").first.click()
    expect(text.locator(".swap + .token")).to_be_in_viewport()
    assert text.locator(".swap + .token").evaluate("token => token.start") == 30_000
    page.get_by_role("button", name="End").first.click()
    expect(page.get_by_role("tooltip")).to_contain_text("token 32,000, from version 400, over kept KV")
    expect(text.locator(".token").last).to_be_in_viewport()

    reward.scroll_into_view_if_needed()
    point_at(300)
    page.mouse.down()
    point_at(600)
    page.mouse.up()
    expect(reward.locator(".span")).to_have_text(re.compile(r"^(29|30)\d(59|60)\d$"))
    expect(page.locator("figure")).to_have_count(1 + 5)
    page.get_by_role("button", name="All versions").click()
    reward.locator("svg").press("+")
    expect(reward.locator(".first")).to_have_text("250")
    reward.locator("svg").press("ArrowRight")
    expect_listed(page, ["401"])

    page.get_by_label("Version", exact=True).fill("never")
    page.keyboard.press("Enter")
    expect(page.locator("#list-note")).to_contain_text("No archived rollout passes these filters")
    page.goto(f"{http.base_url}#samples?finish_reason=error")
    expect(page.locator("#reading")).to_contain_text(f"This rollout failed: {MARKUP}")
    with closing(Writer(archive_path(data_dir), 2**23)) as writer:
        writer.add([ended("bare", length=100_000)])
    page.goto(f"{http.base_url}#samples?id=bare")
    expect(page.locator(".sample").first).to_contain_text(re.compile("has evicted these tokens.*100,000 tokens"))
    page.goto(f"{http.base_url}#samples?id=gone")
    expect(page.locator("#reading .alert")).to_contain_text("'gone'")

    for folder in (data_dir, stack.data_dir):
        archive_path(folder).with_name("junk").write_bytes(b"junk" * 4096)
        for path in archive_path(folder).parent.glob("rollouts.*-*"):
            path.unlink()
        archive_path(folder).with_name("junk").replace(archive_path(folder))
    page.get_by_role("button", name="Refresh").click()
    for place in ("#list-note", "#health-problem", "#gaps"):
        expect(page.locator(place)).to_contain_text("is damaged")
