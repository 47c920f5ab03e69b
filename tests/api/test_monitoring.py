import re

from prometheus_client.parser import text_string_to_metric_families

from tests.checks import await_progress, start
from tests.stack import ROOT, until


def scrape(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def test_metrics_count_what_happened_alike_from_every_api(fleet, http, keyed, models):
    until(lambda: fleet.total("running") == 0)
    before = scrape(http)
    fleet.steer("hold_step")
    handle = start(fleet.client, max_tokens=400, prompt=list(range(10, 50)), n=2, cache_salt="metrics")
    fleet.steer("slow")
    fleet.steer("hold_step", on=False)
    await_progress(fleet.client, handle)
    fleet.client.pause("keep")
    held = start(fleet.client, max_tokens=5, prompt=[7])
    # A worker that was already asking for work when the pause came pops it, and puts it back.
    until(lambda: fleet.client.status()["queued"] == 1)
    worker = fleet.client.status()["workers"][0]
    # The archive may still be taking in the rollouts of the test before.
    busy = until(lambda: (scraped := scrape(http)) == scrape(keyed) and scraped)
    assert (busy["regatta_paused",], busy["regatta_queued_rollouts",], busy["regatta_workers", "paused"]) == (1, 1, 1)
    assert busy["regatta_running_sequences", worker["id"]] == 2
    assert busy["regatta_kv_blocks_used", worker["id"]] == worker["kv_blocks_used"] > 0

    fleet.client.update_weights(models[1])
    fleet.steer("slow", on=False)
    fleet.client.resume()
    handle.result(), held.result()
    after = scrape(keyed)
    expected = {
        ("generated_tokens_total",): 805,
        ("prompt_tokens_total",): 81,
        ("prefix_hit_tokens_total",): 40,
        ("commits_total",): 1,
        ("time_to_first_token_seconds_count",): 2,
        ("rollout_seconds_count",): 2,
        ("update_stall_seconds_count",): 1,
        ("version_lag_bucket", "0.0"): 1,
        ("version_lag_bucket", "1.0"): 2,
        ("version_lag_sum",): 1,
        ("operation_seconds_count", "pause"): 1,
        ("tasks_total", "success", "generate"): 2,
    }
    keys = {key: (f"regatta_{key[0]}", *key[1:]) for key in expected}
    assert {key: after[full] - before[full] for key, full in keys.items()} == expected
    buckets = [count for key, count in after.items() if key[0] == "regatta_rollout_seconds_bucket"]
    assert buckets == sorted(buckets) and buckets[-1] == after["regatta_rollout_seconds_count",]


def test_the_manual_lists_every_metric(http):
    served = set(re.findall(r"^# TYPE ([\w:]+)", http.get("/metrics").text, re.MULTILINE))
    assert served == set(re.findall(r"`(regatta_\w+|vllm:\w+)", (ROOT / "docs/reference/metrics.md").read_text()))
