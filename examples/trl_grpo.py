"""TRL's GRPOTrainer, with its rollouts from Regatta. It needs `pip install trl` and a running `regatta up`.

Run it as `python -m examples.trl_grpo`. It replaces the fleet's weights.
"""

from typing import Any

import click
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from examples.grpo import sums
from orchestrator import Client
from orchestrator.settings import DEFAULT_MODEL


class RegattaRollouts:
    """TRL's `rollout_func`. TRL repeats each prompt `num_generations` times; the fleet's prefix cache shares them."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._published_step: int | None = None

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        if self._published_step != trainer.state.global_step:
            self._client.publish(trainer.model.state_dict())
            self._published_step = trainer.state.global_step
        with self._client.generate_many(
            prompts, max_tokens=trainer.args.max_completion_length, temperature=trainer.args.temperature
        ) as rollouts:
            finished = dict(rollouts)
        results = [finished[index] for index in range(len(prompts))]
        samples = [result["samples"][0] for result in results]
        return {
            "prompt_ids": [result["prompt_token_ids"] for result in results],
            "completion_ids": [sample["token_ids"] for sample in samples],
            "logprobs": [sample["logprobs"] for sample in samples],
            "finish_reason": [sample["finish_reason"] for sample in samples],  # TRL hands this to the reward.
        }


def correct_sum(completions: list[Any], problem: list[list[int]], finish_reason: list[str], **_: Any) -> list[float]:
    return [
        sums.reward(sums.Problem(*pair), messages[0]["content"], reason)
        for messages, pair, reason in zip(completions, problem, finish_reason, strict=True)
    ]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", default=DEFAULT_MODEL, help="The model that the fleet serves.")
@click.option("--steps", default=3)
def main(model: str, steps: int) -> None:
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
    )
    with Client() as client:
        GRPOTrainer(
            model=model,
            args=config,
            train_dataset=Dataset.from_list([{"prompt": each.messages, "problem": list(each)} for each in training]),
            reward_funcs=correct_sum,
            rollout_func=RegattaRollouts(client),
        ).train()
        click.echo(f"The fleet is on version {client.status()['version']}.")


if __name__ == "__main__":
    main()
