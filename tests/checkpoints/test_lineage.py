import pytest

from orchestrator.checkpoints.lineage import check_trained_on
from orchestrator.errors import InvalidCheckpoint

BASE, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
SNAPSHOT = "/cache/hub/models--HuggingFaceTB--SmolLM2-135M{}/snapshots/12fd25f"
INSTRUCT_FLEETS = [
    [INSTRUCT],
    [f"{INSTRUCT}@main", BASE],
    ["/out/step-7", INSTRUCT, "policy"],
    [SNAPSHOT.format("-Instruct")],
    ["/models/SmolLM2-135M-Instruct", "team/policy"],
    ["/models/current", INSTRUCT],
]


@pytest.mark.parametrize("served", INSTRUCT_FLEETS)
def test_only_another_model_is_refused(served):
    for named in (BASE, "unsloth/smollm2-135m", SNAPSHOT.format(""), "/data/SmolLM2-135M/"):
        with pytest.raises(InvalidCheckpoint, match="base_model_name_or_path"):
            check_trained_on(named, served, "0")
    mirrors = ("unsloth/SmolLM2-135M-Instruct", "unsloth/SmolLM2-135M-Instruct-bnb-4bit", SNAPSHOT.format("-Instruct"))
    folders = ("/data/sft", "./a/b", "outputs/sft", "/data/SmolLM2-135M-Instruct-sft", "")
    for named in (INSTRUCT, *mirrors, *folders):
        check_trained_on(named, served, "0")


def test_a_folder_of_any_name_may_hold_the_model_but_a_hub_id_says_which_it_is():
    check_trained_on("somebody/math-135M", ["/models/current", "policy"], "0")
    check_trained_on(BASE, [SNAPSHOT.format(""), INSTRUCT], "1")
    with pytest.raises(InvalidCheckpoint):
        check_trained_on("somebody/math-135M", [INSTRUCT], "0")


@pytest.mark.parametrize(
    ("named", "served"),
    [
        (BASE, "/models/HuggingFaceTB--SmolLM2-135M-Instruct"),
        (BASE, "/models/HuggingFaceTB_SmolLM2-135M-Instruct"),
        ("Qwen/Qwen2.5-Math-1.5B", "/models/Qwen2.5-1.5B"),
        ("/models/Qwen2.5-Coder-1.5B", "Qwen/Qwen2.5-1.5B"),
        ("Qwen/Qwen2-1.5B", "/models/qwen2.5-1.5b"),
        ("Qwen/Qwen3-0.6B-Base", "/models/Qwen_Qwen3-0.6B"),
        ("HuggingFaceTB/SmolLM-135M-Instruct", "/models/SmolLM2-135M-Instruct"),
        ("acme/tiny", "acme/tiny-Instruct"),
        ("acme/tiny", "tiny-Instruct"),
        ("acme/tiny", "/models/acme_tiny-Instruct"),
        ("acme/other", "acme/tiny"),
    ],
)
def test_another_model_is_refused_however_its_folder_is_spelled(named, served):
    for names in ([served], ["/srv/model", served]):
        with pytest.raises(InvalidCheckpoint, match="base_model_name_or_path"):
            check_trained_on(named, names, "0")


@pytest.mark.parametrize(
    ("named", "served"),
    [
        *((path, INSTRUCT) for path in ("experiments/sft", "pretrained/smol", "hf_models/policy", "alice/start")),
        ("hf_models/smol-135m", INSTRUCT),
        ("/workspace/base_model", "/srv/model"),
        (INSTRUCT, "/models/HuggingFaceTB--SmolLM2-135M-Instruct"),
        (INSTRUCT, "/models/HuggingFaceTB_SmolLM2-135M-Instruct"),
        ("meta-llama/Llama-3.1-8B", "/models/llama3_1-8b"),
        ("meta-llama/Llama-3.1-8B", "/models/Meta-Llama-3.1-8B"),
        *(("Qwen/Qwen2.5-1.5B", f"/out/{name}") for name in ("qwen-1.5b", "run3-1.5b", "Qwen2.5-1.5B-sft")),
    ],
)
def test_a_name_that_may_be_the_served_models_passes(named, served):
    check_trained_on(named, [served], "0")
