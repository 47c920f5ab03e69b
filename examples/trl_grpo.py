"""An ordinary script for TRL's GRPOTrainer with LoRA. All that it knows of Regatta is the server's URL.

It needs `pip install trl peft click requests` and a running `regatta up`. Run it as `python -m examples.trl_grpo`.
"""

from importlib.util import find_spec
from typing import Any

import click
import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer
from trl.generation import vllm_client, vllm_generation
from trl.trainer import grpo_trainer

from examples.grpo import sums


def correct_sum(completions: list[Any], problem: list[list[int]], **_: Any) -> list[float]:
    return [
        sums.reward(sums.Problem(*pair), messages[0]["content"], "stop")
        for messages, pair in zip(completions, problem, strict=True)
    ]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--url", default="http://127.0.0.1:8000/policies/trl")
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="The model that the fleet serves.")
@click.option("--output-dir", default="build/trl", help="The fleet must be able to read it.")
@click.option("--steps", default=3)
@click.option("--temperature", default=1.0)
@click.option("--top-p", default=1.0, help="TRL needs --top-k with it.")
@click.option("--top-k", default=0)
def main(url: str, model: str, steps: int, **settings: Any) -> None:
    if not find_spec("vllm"):  # TRL asks for the package, although an adapter is sent over HTTP alone.
        for module in (vllm_client, vllm_generation, grpo_trainer):
            module.is_vllm_available = lambda *_, **__: True
    training, _ = sums.split()
    config = GRPOConfig(
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=url,
        max_steps=steps,
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=sums.MAX_TOKENS,
        learning_rate=3e-4,
        model_init_kwargs={"dtype": "float32"},
        bf16=torch.cuda.is_available(),
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **settings,
    )
    GRPOTrainer(
        model=model,
        args=config,
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
        train_dataset=Dataset.from_list([{"prompt": each.messages, "problem": list(each)} for each in training]),
        reward_funcs=correct_sum,
    ).train()


if __name__ == "__main__":
    main()
