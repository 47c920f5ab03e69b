"""Which policy the status page opens on, and two versions side by side, in a browser."""

import re

from playwright.sync_api import expect

from tests.acceptance.conftest import MARKUP

POLICY = "<b>trained"


def test_the_page_opens_on_the_trained_policy_and_sets_two_versions_side_by_side(page, fleet, http, models, tmp_path):
    client, drawn = fleet.client, []

    def draw(prompt, text, **weights):
        return client.generate(prompt, n=2, structured_outputs={"choice": [text]}, **weights)

    for number, label in enumerate(["first", MARKUP, "last"]):
        client.update_weights(models[number], label, policy=POLICY)
        drawn.append(draw(f"<i>{MARKUP}?", f"{MARKUP} {number}", policy=POLICY))
        client.record_scores(drawn[-1], {"reward": [number, number + 1]})
    alone = draw(f"<i>{MARKUP}!", "alone", policy=POLICY)
    draw("The base is sampled last", "idle")
    same = client.list_rollouts(same_prompt_as=drawn[1]["id"])
    assert [one["id"] for one in same] == [one["id"] for one in drawn]

    page.goto(str(http.base_url))
    expect(page.get_by_label("Plotted policy")).to_have_value(POLICY)
    expect(page.locator("#version-title, #version")).to_have_text([f"Version of {POLICY}", "last"])
    page.screenshot(path=tmp_path / "opening.png")
    page.get_by_label("Plotted policy").select_option("tiny")
    expect(page.locator("#version-title")).to_have_text("Version")

    def expect_sides(*numbers):
        texts = [re.compile(f"^{re.escape(MARKUP)} {number}") for number in numbers for _ in range(2)]
        expect(page.locator(".side .sample .text")).to_have_text(texts)

    page.get_by_role("link", name="Samples").click()
    page.locator(f".entry[data-id='{drawn[2]['id']}']").click()
    expect(page.locator("#reading h2")).to_contain_text(drawn[2]["id"])
    page.get_by_role("link", name="Compare versions").click()
    expect_sides(2, 0)
    left, right = (side.bounding_box() for side in page.locator(".side").all())
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]
    page.get_by_label("The other rollout").select_option(drawn[1]["id"])
    expect_sides(2, 1)
    page.reload()
    expect_sides(2, 1)
    expect(page.get_by_label("The other rollout").locator(":checked")).to_contain_text(f"{POLICY}, version {MARKUP}")
    expect(page.locator(".side > .row .score")).to_have_text(["reward 2.5", "reward 1.5"])
    assert page.locator("img, b, i").count() == 0
    page.screenshot(path=tmp_path / "sides.png")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("() => document.documentElement.scrollWidth") == 390

    page.locator(f".entry[data-id='{alone['id']}']").click()
    expect(page.locator(".sides")).to_contain_text("no rollout of this prompt from another version")
    client.take_over(POLICY)
    client.update_weights(models[0], "last", policy=POLICY)
    again = draw(f"<i>{MARKUP}!", "again", policy=POLICY)
    assert client.read_rollout(again["id"])
    page.reload()
    expect(page.get_by_label("The other rollout").locator(":checked")).to_contain_text("version last of run ")
    page.get_by_role("link", name="Stop comparing").click()
    expect(page.locator("#reading h2")).to_contain_text(alone["id"])
    client.drop_policy(POLICY)
