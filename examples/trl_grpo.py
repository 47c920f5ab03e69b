"""TRL's GRPOTrainer, with its rollouts from Regatta. It needs `pip install trl` and a running `regatta up`.

Run it as `python -m examples.trl_grpo`. It replaces the fleet's weights.
"""

import functools
import random
from collections.abc import Callable
from typing import Any

import click
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from examples.grpo import sums
from orchestrator import Client
from orchestrator.settings import DEFAULT_MODEL


def sampling_fields(trainer: Any) -> dict[str, Any]:
    """Translate TRL's sampling settings. The client refuses a name in `generation_kwargs` that it does not know."""
    config = trainer.args
    overrides = config.generation_kwargs or {}
    if trainer.tools:
        raise ValueError("tools: TRL would sample the later turns itself, not on the fleet")
    if overrides.get("n", 1) != 1:
        raise ValueError("generation_kwargs: set num_generations instead of n")
    return {
        "max_tokens": config.max_completion_length,
        "temperature": config.temperature,
        "top_p": config.top_p,
        "top_k": config.top_k,
        "min_p": config.min_p,
        "repetition_penalty": config.repetition_penalty,
        "regex": config.vllm_structured_outputs_regex,
        "stop_token_ids": trainer.eos_token_ids,
        "tags": {"step": str(trainer.state.global_step)},
        "seed": random.getrandbits(63),  # TRL has seeded this generator from its config.
        # TRL takes no sampling masks from a rollout_func, so its own log-probabilities are over the whole vocabulary.
        "logprobs_mode": "tempered_logprobs",
        **overrides,
    }


class RegattaRollouts:
    """TRL's `rollout_func`. TRL repeats each prompt `num_generations` times; the fleet's prefix cache shares them."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._published_step: int | None = None

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        sampling = sampling_fields(trainer)
        if self._published_step != trainer.state.global_step:
            self._client.publish(trainer.model.state_dict())
            self._published_step = trainer.state.global_step
        rows = [{"prompt": prompt, "chat_template_kwargs": trainer.args.chat_template_kwargs} for prompt in prompts]
        with self._client.generate_many(rows, **sampling) as rollouts:
            finished = dict(rollouts)
        results = [finished[index] for index in range(len(prompts))]
        samples = [result["samples"][0] for result in results]
        return {
            "prompt_ids": [result["prompt_token_ids"] for result in results],
            "completion_ids": [sample["token_ids"] for sample in samples],
            "logprobs": [sample["logprobs"] for sample in samples],
            # TRL hands any other field to the reward.
            "finish_reason": [sample["finish_reason"] for sample in samples],
            "rollout_id": list(map(self._client.rollout_id, results)),
        }


class CorrectedGRPOTrainer(GRPOTrainer):
    """A GRPOTrainer that applies `vllm_importance_sampling_correction` to the fleet's log-probabilities.

    TRL's loss applies it only under `use_vllm`, which everywhere else makes TRL start or call vLLM.
    """

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        self.use_vllm = True
        try:
            return super().compute_loss(*args, **kwargs)
        finally:
            self.use_vllm = False


def correct_sum(completions: list[Any], problem: list[list[int]], finish_reason: list[str], **_: Any) -> list[float]:
    return [
        sums.reward(sums.Problem(*pair), messages[0]["content"], reason)
        for messages, pair, reason in zip(completions, problem, finish_reason, strict=True)
    ]


def recording(client: Client, reward: Callable[..., list[float]]) -> Callable[..., list[float]]:
    """Make a reward function also give its rewards to the fleet's archive, under the function's name."""

    @functools.wraps(reward)
    def recorded(**columns: Any) -> list[float]:
        rewards = reward(**columns)
        for rollout_id, number in zip(columns["rollout_id"], rewards, strict=True):
            client.record_scores(rollout_id, {reward.__name__: [number]}, wait=False)
        return rewards

    return recorded


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", default=DEFAULT_MODEL, help="The model that the fleet serves.")
@click.option("--steps", default=3)
@click.option("--temperature", default=1.0)
@click.option("--top-p", default=1.0)
@click.option("--top-k", default=0)
def main(model: str, steps: int, **sampling: Any) -> None:
    training, _ = sums.split()
    config = GRPOConfig(
        max_steps=steps,
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=sums.MAX_TOKENS,
        learning_rate=1e-5,
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        output_dir="build/trl",
        **sampling,
    )
    with Client() as client:
        CorrectedGRPOTrainer(
            model=model,
            args=config,
            train_dataset=Dataset.from_list([{"prompt": each.messages, "problem": list(each)} for each in training]),
            reward_funcs=recording(client, correct_sum),
            rollout_func=RegattaRollouts(client),
        ).train()
        click.echo(f"The fleet is on version {client.status()['version']}.")


if __name__ == "__main__":
    main()
