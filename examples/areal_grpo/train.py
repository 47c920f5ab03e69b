"""A script for AReaL's PPOTrainer. It takes AReaL's own arguments, and finds the fleet in AREAL_LLM_SERVER_ADDRS."""

import os
import sys
from typing import Any

import httpx
from areal import PPOTrainer
from areal.api.cli_args import GRPOConfig, load_expr_config
from datasets import Dataset
from transformers import AutoTokenizer

from examples.grpo import sums
from examples.trainer_process import report


def correct_sum(
    _prompt: str, reply: str, _prompt_ids: list[int], _reply_ids: list[int], problem: list[int], eos: str, **_: Any
) -> float:
    return sums.reward(sums.Problem(*problem), reply.removesuffix(eos), "stop" if reply.endswith(eos) else "length")


class AttachedLoraTrainer(PPOTrainer):
    """AReaL puts its first adapter on the command line of a server that it starts, and so refuses LoRA with a server
    that is already running. This trainer loads that adapter over HTTP, as AReaL loads all the later ones.
    """

    def _save_initial_lora_weights(self) -> None:
        adapter = {
            "lora_name": f"{self.config.gconfig.lora_name}-v0",
            "lora_path": super()._save_initial_lora_weights(),
        }
        for address in os.environ["AREAL_LLM_SERVER_ADDRS"].split(","):
            reply = httpx.post(f"http://{address}/load_lora_adapter", json=adapter, timeout=600)
            if reply.is_error:
                raise RuntimeError(f"{address} refused the first adapter: {reply.text}")


def mask_by_position(_model: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """AReaL packs samples into one row, and passes a dict of empty masks that transformers' Llama cannot read.

    Given no mask, transformers keeps the samples apart by their position ids.
    """
    return args, kwargs | {"attention_mask": None}


def report_steps(stats_logger: Any) -> None:
    """AReaL has no callbacks, so this listens to what it logs."""
    commit = stats_logger.commit

    def commit_and_report(epoch: int, step: int, global_step: int, stats: dict[str, float]) -> None:
        commit(epoch, step, global_step, stats)
        gap = max(abs(stats[f"ppo_actor/update/behave_approx_kl/{end}"]) for end in ("min", "max"))
        report(
            step=global_step + 1, reward=round(stats["ppo_actor/task_reward/avg"], 3), logprob_gap=float(f"{gap:.2g}")
        )

    stats_logger.commit = commit_and_report


def main() -> None:
    config, _ = load_expr_config(sys.argv[1:], GRPOConfig)
    eos = AutoTokenizer.from_pretrained(config.tokenizer_path).eos_token
    training, _ = sums.split()
    dataset = Dataset.from_list([{"messages": each.messages, "problem": list(each), "eos": eos} for each in training])
    trainer_class = AttachedLoraTrainer if config.actor.use_lora else PPOTrainer
    with trainer_class(config, train_dataset=dataset) as trainer:
        trainer.actor.model.register_forward_pre_hook(mask_by_position, with_kwargs=True)
        report_steps(trainer.stats_logger)
        trainer.train(
            workflow="areal.workflow.rlvr.RLVRWorkflow",
            workflow_kwargs={"reward_fn": correct_sum, "gconfig": config.gconfig, "tokenizer": trainer.tokenizer},
        )


if __name__ == "__main__":
    main()
