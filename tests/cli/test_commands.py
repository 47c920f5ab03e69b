import json
import signal
import subprocess
import sys

from tests.stack import ROOT, clean_environment, until


def start(fleet, *arguments):
    return subprocess.Popen(
        [sys.executable, "-m", "orchestrator", *map(str, arguments)],
        cwd=ROOT,
        env=clean_environment() | {"REGATTA_REDIS_URL": fleet.redis_url},
        text=True,
        **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
    )


def run(fleet, *arguments, stdin=""):
    process = start(fleet, *arguments)
    output, errors = process.communicate(stdin)
    return process.returncode, output, errors


def test_output_is_in_input_order_with_each_rows_own_fields(fleet, tmp_path):
    rows = [
        {"id": "slowest", "prompt": "one", "max_tokens": 200, "ignore_eos": True},
        {"messages": [{"role": "user", "content": "two"}], "answer": 2},
        {"prompt_token_ids": [5, 6], "n": 1},
    ]
    source, target = tmp_path / "my prompts.jsonl", tmp_path / "out.jsonl"
    source.write_text("\r\n\r\n".join(map(json.dumps, rows)), "utf-16")
    assert run(fleet, "generate", source, "-o", target, "-n", 2, "--max-tokens", 2, "--seed", 10) == (0, "", "")

    lines = [json.loads(line) for line in target.read_text().splitlines()]
    assert all(row.items() <= line.items() for row, line in zip(rows, lines, strict=True))
    assert [len(line["samples"]) for line in lines] == [2, 2, 1]
    wanted = fleet.client.generate(rows[1]["messages"], n=2, max_tokens=2, seed=11)["samples"]
    assert lines[1]["samples"] == [sample | {"text": fleet.client.decode(sample["token_ids"])} for sample in wanted]


def test_a_samples_text_ends_where_it_does_over_http(fleet, http):
    asked = {"prompt": "one", "seed": 3, "max_tokens": "12", "allowed_token_ids": fleet.client.encode("abcdefgh")}
    (drawn,) = fleet.client.generate(**asked | {"max_tokens": 12})["samples"]
    whole = fleet.client.decode(drawn["token_ids"])
    rows = [asked | {"stop": whole[4:6]}, asked | {"stop_token_ids": drawn["token_ids"][3:4]}]
    _, output, _ = run(fleet, "generate", stdin="\n".join(map(json.dumps, rows)))
    texts = [json.loads(line)["samples"][0]["text"] for line in output.splitlines()]
    assert texts == [http.post("/v1/completions", json=row).json()["choices"][0]["text"] for row in rows]
    assert texts[0] == whole.partition(whole[4:6])[0]


def test_a_prompt_may_be_an_argument(fleet):
    prompt = "Is 1/2 small? Answer in pom.xml"
    code, output, _ = run(fleet, "generate", prompt, "--chat", "--max-tokens", 1)
    assert code == 0
    assert json.loads(output)["prompt_token_ids"] == fleet.client.encode([{"role": "user", "content": prompt}])


def test_a_missing_file_is_not_taken_for_a_prompt(fleet):
    assert run(fleet, "generate", "nothing.jsonl") == (
        1,
        "",
        "regatta: cannot read nothing.jsonl: No such file or directory\n",
    )


def test_nothing_is_generated_if_a_later_line_cannot_run(fleet):
    accepted = fleet.redis.get("regatta:order")
    code, output, errors = run(fleet, "generate", "--max-in-flight", 1, stdin='{"prompt": "a"}\n\n{"prompt": [999]}\n')
    assert (code, output) == (1, "")
    assert errors.startswith("regatta: standard input, line 3: prompt_token_ids: id 999")
    assert accepted and fleet.redis.get("regatta:order") == accepted


def test_ctrl_c_cancels_the_rollouts_in_flight(fleet, tmp_path):
    source = tmp_path / "prompts.txt"
    source.write_text("a prompt\n" * 10)
    fleet.client.pause("keep")
    process = start(fleet, "generate", source, "--max-in-flight", 4)
    until(lambda: fleet.client.status()["queued"] == 4)
    process.send_signal(signal.SIGINT)
    _, errors = process.communicate()
    assert (process.returncode, fleet.client.status()["queued"]) == (130, 0)
    assert "cancelled" in errors


def test_update_uploads_when_it_has_an_api_url(fleet, http, models):
    code, output, errors = run(fleet, "update", models[1], "--api-url", http.base_url)
    assert (code, errors) == (0, "")
    assert json.loads(output)["changed"]
    assert set(fleet.client.operations(1)[0]["arguments"]) == {"upload"}
