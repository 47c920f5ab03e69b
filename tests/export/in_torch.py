"""Scores rollouts with transformers and PEFT. It reads a JSON list of cases, and prints the largest gap of each.

A case has an exported `folder`, a rollout's `result` and the `text` of its prompt, which is one user's message.
"""

import json
import sys
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file


def load_model(folder):
    """Every weight must be in the folder, with the type that the config names."""
    model, found = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values()), found
    return model.float()


def load(folder):
    if not (folder / "adapter_config.json").exists():
        return load_model(folder)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(str(folder), dtype=torch.float32)
    # PEFT passes over a tensor whose name it does not expect, and invents one that the file lacks.
    loaded = [tensor for name, tensor in model.named_parameters() if ".lora_" in name]
    saved = load_file(folder / "adapter_model.safetensors").values()
    assert sorted(int(tensor.count_nonzero()) for tensor in loaded) == sorted(int(one.count_nonzero()) for one in saved)
    return model


def largest_gap(folder, result, text):
    model, prompt, gaps = load(Path(folder)).eval(), result["prompt_token_ids"], []
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
    assert chat["input_ids"] == prompt
    for sample in result["samples"]:
        ids = torch.tensor([prompt + sample["token_ids"]])
        with torch.no_grad():
            logprobs = model(ids).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        chosen = logprobs.gather(1, ids[0, len(prompt) :, None])[:, 0]
        gaps.append((chosen - torch.tensor(sample["logprobs"])).abs().max().item())
    return max(gaps)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps([largest_gap(**case) for case in json.load(sys.stdin)]))
