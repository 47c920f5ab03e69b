"""The status page and Flower in a browser."""

import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from playwright.sync_api import expect

from orchestrator.errors import InvalidCheckpoint
from tests.acceptance.conftest import KEY, MARKUP
from tests.checks import await_progress, start
from tests.stack import free_port, until


def test_the_status_page_follows_a_busy_fleet(page, fleet, http, models, tmp_path):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(str(http.base_url))
    expect(page.locator("#state")).to_have_text("serving")
    expect(page.locator("#model")).to_have_text("tiny")

    fleet.steer("slow")
    for _ in range(40):
        start(fleet.client, n=4)
    expect(page.locator("#running")).to_have_text("16")
    expect(page.locator("#rate")).to_have_text(re.compile(r"^[1-9]"))
    expect(page.locator("#queued")).to_have_text(re.compile(r"^[1-9]"))
    expect(page.locator("#workers tr")).to_have_text(re.compile(r"serving.*[1-9]\d* of 512"))
    expect(page.locator("#archive")).to_have_text(re.compile(r"keeping.* of [\d.]+ [GT]iB"))
    assert page.locator("#line").bounding_box()["width"] > 0
    assert page.locator("#workers .meter span").bounding_box()["width"] > 0

    fleet.client.update_weights(models[1], MARKUP)
    with pytest.raises(InvalidCheckpoint):
        fleet.client.update_weights(f"/{MARKUP}")
    fleet.client.pause("keep")
    expect(page.locator("#state")).to_have_text("paused (keep)")
    expect(page.locator("#version")).to_have_text(MARKUP)
    expect(page.locator("#commits")).to_have_attribute("d", re.compile(r"^M"))
    operations = page.locator("#operations tr")
    expect(operations.nth(1)).to_contain_text(re.compile(rf"failed.*{re.escape(MARKUP)} does not exist"))
    expect(operations.nth(2)).to_contain_text(re.compile(rf"done.*→ {re.escape(MARKUP)}, ingest .*, stall [\d.]+ m?s"))
    assert page.locator("img").count() == 0
    assert {httpx.URL(url).path for url in requested} == {"/", "/v1/overview", "/v1/policy_health"}

    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        page.screenshot(path=tmp_path / f"{scheme}.png", full_page=True)
        backgrounds.add(page.evaluate("() => getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("() => document.documentElement.scrollWidth") == 390


def test_the_status_page_asks_for_the_key_and_reports_outages(page, stack, tmp_path):
    stack.start_coordinator(archive_bytes=0)
    http = stack.start_api(api_key=KEY)
    page.goto(str(http.base_url))
    problem = page.get_by_role("alert")
    for key, answer in (("wrong", "refused that key"), (KEY, "no engine is alive")):
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        expect(problem).to_contain_text(answer)
        page.screenshot(path=tmp_path / f"{answer}.png")
    page.reload()
    expect(page.locator("#workers")).to_have_text("No worker is alive.")
    expect(page.locator("#archive")).to_contain_text("The archive is off")
    assert page.url.rstrip("/") == str(http.base_url).rstrip("/")
    page.get_by_role("link", name="Samples").click()
    expect(page.locator("#gaps")).to_contain_text("The archive is off")

    stack.redis_server.stop()
    expect(problem).to_contain_text("The fleet is unreachable: Redis at")
    stack.start_redis()
    expect(page.locator("#state")).to_have_text("unhealthy")
    http.process.stop()
    expect(problem).to_have_text("The fleet is unreachable: the API does not answer")


def test_another_sites_page_cannot_pause_a_loopback_fleet(page, fleet, http, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        page.goto(f"http://other.test:{site.server_port}/")
        site.shutdown()
    page.set_content(f'<form method="post" action="{http.base_url.join("/v1/pause")}"><button>Go</button></form>')
    with page.expect_response("**/v1/pause") as posted:
        page.get_by_role("button").click()
    assert posted.value.status == 403
    assert page.goto(f"http://other.test:{http.base_url.port}/v1/status").status == 403
    assert not fleet.client.status()["paused"]


@pytest.fixture
def flower(fleet):
    """The URL of a Flower that is hearing the fleet's events."""
    port = free_port()
    process = fleet.start_role("flower", flower_port=port, api_key=KEY)
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", auth=("anyone", KEY), trust_env=False) as http:
        until(lambda: fleet.client.resume() and "regatta.resume" in http.get("/api/tasks").text, interval=0.2)
    yield f"http://127.0.0.1:{port}"
    process.stop()


def test_flower_shows_tasks_from_queued_to_ended(page, fleet, flower, models, tmp_path):
    def row(task_id, state):
        def shown():
            page.goto(f"{flower}/tasks")
            expect(page.locator("#tasks-table")).to_contain_text("regatta.")
            return next((text for text in page.locator("tr", has_text=task_id).all_inner_texts() if state in text), "")

        return until(shown)

    fleet.client.pause("keep")
    rollout = start(fleet.client, prompt=list(range(10, 110)), n=2)
    assert "prompt_token_ids=<100 ids>" in row(rollout.id, "PENDING")
    fleet.steer("slow")
    fleet.client.resume()
    await_progress(fleet.client, rollout)
    fleet.client.pause("keep")
    dropped = start(fleet.client)
    row(rollout.id, "STARTED")
    page.screenshot(path=tmp_path / "busy.png", full_page=True)

    dropped.cancel()
    fleet.client.update_weights(models[1], "seen in flower")
    with pytest.raises(InvalidCheckpoint):
        fleet.client.update_weights("/missing")
    fleet.steer("slow", on=False)
    fleet.client.resume()
    rollout.result()
    _, refused, update = (operation["id"] for operation in fleet.client.operations(3))
    ended = row(rollout.id, "SUCCESS")
    assert re.search(r"tokens\W+800", ended) and len(ended) < 400
    assert "abort" in row(dropped.id, "SUCCESS")
    assert "seen in flower" in row(update, "SUCCESS")
    row(refused, "FAILURE")
    page.screenshot(path=tmp_path / "ended.png", full_page=True)
    page.goto(f"{flower}/task/{refused}")
    expect(page.locator("body")).to_contain_text("/missing does not exist")
