"""An ordinary script for TRL's AsyncGRPOTrainer with LoRA. All that it knows of Regatta is the server's URL."""

from typing import Any

import click
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint
from trl import AsyncGRPOConfig, AsyncGRPOTrainer

from examples.grpo import sums
from examples.trainer_process import report
from examples.trl_async import without_gpu


def correct_sum(
    completions: list[Any], completion_ids: list[list[int]], problem: list[list[int]], eos: list[int], **_: Any
) -> list[float]:
    return [
        sums.reward(sums.Problem(*pair), messages[0]["content"], "stop" if ids[-1] == last else "length")
        for messages, ids, pair, last in zip(completions, completion_ids, problem, eos, strict=True)
    ]


class Reporter(TrainerCallback):
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._first_step = state.global_step + 1

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" not in logs:
            return
        figures = {"step": state.global_step}
        if logs.get("reward") is not None:  # There is none if no group was scored during this step.
            figures["reward"] = round(logs["reward"], 3)
        if state.global_step == self._first_step:  # Later steps also train on samples of older adapters.
            figures["logprob_gap"] = float(f"{logs['sampling/sampling_logp_difference/max']:.2g}")
        report(**figures)


@click.command(help=__doc__)
@click.option("--url", required=True)
@click.option("--model", required=True)
@click.option("--output-dir", required=True, help="The fleet must be able to read it. A checkpoint in it is resumed.")
@click.option("--steps", type=int, required=True)
@click.option("--save-steps", type=int, required=True)
@click.option("--learning-rate", type=float, required=True)
@click.option("--top-k", default=0)
@click.option("--top-p", default=1.0)
@click.option("--seed", default=0)
def main(url: str, model: str, output_dir: str, steps: int, **settings: Any) -> None:
    if not torch.cuda.is_available():
        without_gpu.replace_helpers()
    eos = AutoTokenizer.from_pretrained(model).eos_token_id
    training, _ = sums.split()
    config = AsyncGRPOConfig(
        vllm_server_base_url=url,
        output_dir=output_dir,
        max_steps=steps,
        num_generations=8,
        max_completion_length=sums.MAX_TOKENS,
        token_budget=512,
        max_concurrent_rollouts=64,
        max_staleness=2,
        bf16=torch.cuda.is_available(),
        gradient_checkpointing=False,
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    AsyncGRPOTrainer(
        model=model,
        args=config,
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
        train_dataset=Dataset.from_list(
            [{"prompt": each.messages, "problem": list(each), "eos": eos} for each in training]
        ),
        reward_funcs=correct_sum,
        callbacks=[Reporter()],
    ).train(resume_from_checkpoint=get_last_checkpoint(output_dir))


if __name__ == "__main__":
    main()
