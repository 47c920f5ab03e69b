"""FastDeploy's launch flags, given to `regatta up`."""

import pytest

from orchestrator.cli.roles import up
from orchestrator.errors import StartupError


def parsed(line):
    return {name: value for name, value in up.make_context("up", line.split()).params.items() if value is not None}


def test_harmless_flags_are_accepted_in_either_spelling_and_change_no_setting(capsys):
    line = (
        "--dynamic-load-weight --load_strategy rsync --enable-logprob --tensor_parallel_size 2 --max_model_len 64 "
        "--metrics-port=8181 --max-waiting-time -1 --use-warmup 1 --no-enable-prefix-caching --port 8180"
    )
    assert parsed(line) == {"max_model_len": "64", "port": "8180", "tensor_parallel_size": "2"}
    notes = capsys.readouterr().err.splitlines()
    assert len(notes) == 7 and "Note: --metrics-port 8181 has no effect: /metrics is on --port." in notes


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("--data-parallel-size 2", "--workers"),
        ("--load-strategy ipc_snapshot", "/v1/update_weights"),
        ("--quantization wint8", "--dtype"),
        ("--enable-expert-parallel", "--tensor-parallel-size"),
        ("--reasoning-parser qwen3", "from the text"),
    ],
)
def test_other_flags_are_refused_with_a_reason(line, reason):
    with pytest.raises(StartupError, match=f"^{line} is not supported: .*{reason}"):
        parsed(line)
