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
