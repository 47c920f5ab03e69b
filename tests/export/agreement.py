"""Checks that exports give the fleet's log-probabilities in transformers and PEFT.

    python -m tests.export.agreement [FAMILY or HUB_ID]...

Without arguments it checks a tiny model of every family. It needs the environment of `make trl`.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.families import FAMILIES
from orchestrator.checkpoints.hub import find_model
from tests.deltas import stepped
from tests.published import write_published_model
from tests.stack import ROOT, Stack
from tests.tiny import SEPARATE_EXPERTS, VOCAB_SIZE, read_tensors, write_tiny_adapter
from tests.torch_python import TORCH_PYTHON

TEXT = "Name three rivers."
UNEVEN = {
    "use_rslora": True,
    "lora_alpha": 3,
    "rank_pattern": {r"layers\.1\..*o_proj": 7, "down_proj": 2},
    "alpha_pattern": {r"layers\.0\..*": 1.7},
    "target_modules": r".*\.(o_proj|in_proj_a|layers\.0\..*up_proj|layers\.0\..*gate_proj)|lm_head",
}


def adapter_configs(architecture):
    adapters = {"all-linear": {}, "uneven": UNEVEN}
    if architecture.router:
        adapters["uneven"] = UNEVEN | {"target_modules": ["o_proj", "lm_head"], "target_parameters": ["down_proj"]}
    if architecture.model_type == "qwen3_moe":
        adapters["single experts"] = {"like": SEPARATE_EXPERTS}
    return adapters


def export_cases(client, model, folder):
    """Publish each kind of version to the client's policy, and return a case of `in_torch` for each by its kind."""
    architecture, cases = Architecture.from_folder(model), {}

    def publish(kind, weights):
        published = client.publish(weights, kind)
        prompt = [{"role": "user", "content": TEXT}]
        result = client.generate(prompt, n=2, max_tokens=16, ignore_eos=True, seed=1)
        client.export(folder / kind, with_base=True)
        cases[kind] = {"folder": str(folder / kind), "result": result, "text": TEXT}
        return published

    # These values need a wider type than the one in the model's config.
    full = {name: tensor.astype("float32") * 1.001 for name, tensor in read_tensors(model, architecture)}
    assert not publish("full", full)["delta"]
    assert publish("delta", stepped(full, seed=2, share=0.002))["delta"]
    for kind, config in adapter_configs(architecture).items():
        assert publish(kind, write_tiny_adapter(folder / f"given {kind}", model, **config))["base"] == "delta"
    return cases


def gaps_in_torch(python, cases):
    command = [python, "-m", "tests.export.in_torch"]
    done = subprocess.run(command, input=json.dumps(list(cases.values())), cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return dict(zip(cases, json.loads(done.stdout.splitlines()[-1]), strict=True))


def tiny_model(folder, family):
    """It is saved as its publisher would save it, and half of the families tie their head."""
    options = {"tie_word_embeddings": list(FAMILIES).index(family) % 2 == 0, "pad_token_id": 0}
    options["vocab_size"] = VOCAB_SIZE + 4  # The tokenizer class of Qwen adds a token, for which PEFT needs room.
    return write_published_model(folder, family, dtype="bfloat16", **options)


def main(names):
    cases = {}
    with tempfile.TemporaryDirectory() as scratch:
        for number, name in enumerate(names or FAMILIES):
            folder = Path(scratch, str(number))
            model = tiny_model(folder / "model", name) if name in FAMILIES else find_model(name)
            with Stack(folder, model) as stack:
                found = export_cases(stack.start().client, model, folder)
            cases |= {f"{name}, {kind}": case for kind, case in found.items()}
        gaps = gaps_in_torch(TORCH_PYTHON, cases)
    print("\n".join(f"{name}: {gap:.1e}" for name, gap in gaps.items()))
    return max(gaps.values()) > 1e-3


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
