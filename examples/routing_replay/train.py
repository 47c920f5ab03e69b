"""Trains a LoRA adapter with GRPO, replaying the fleet's routing. It needs a running `regatta up` on the same model."""

import random
from typing import Any

import click
import numpy as np
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from transformers import AutoModelForCausalLM

from examples.grpo import sums
from examples.routing_replay.replay import RoutingReplay
from examples.trainer_process import report
from orchestrator import Batch, Client, pad

POLICY = "routing-replay"
GROUP_SIZE = 8
MAX_IMPORTANCE = 2.0
SYSTEM = {"role": "system", "content": "You are a helpful assistant."}  # Granite's own is longer than all the rest.


def sample(client: Client, problems: list[sums.Problem], seed: int) -> list[tuple[Batch, np.ndarray]]:
    """Return each problem's group of samples, and their rewards."""
    prompts, groups = [[SYSTEM, *problem.messages] for problem in problems], {}
    options = {"n": GROUP_SIZE, "max_tokens": sums.MAX_TOKENS, "seed": seed, "return_routed_experts": True}
    with client.generate_many(prompts, **options) as rollouts:
        for index, result in rollouts:
            replies = [(client.decode(each["token_ids"]), each["finish_reason"]) for each in result["samples"]]
            groups[index] = pad([result]), np.array([sums.reward(problems[index], *reply) for reply in replies])
    return [groups[index] for index in sorted(groups)]


def logprobs(model: Any, batch: Batch) -> torch.Tensor:
    """Return the log-probabilities of the outputs, in one flat tensor. Padding comes last, so it needs no mask."""
    ids, is_output = (torch.as_tensor(each, device=model.device) for each in (batch.token_ids, batch.loss_mask[:, 1:]))
    logits = model(ids, use_cache=False).logits[:, :-1][is_output].float()
    return logits.log_softmax(-1).gather(-1, ids[:, 1:][is_output, None])[:, 0]


def learn(model: Any, replay: RoutingReplay, groups: list[tuple[Batch, np.ndarray]]) -> dict[str, float]:
    """Add up the gradient of one step, and return how far the trainer's log-probabilities are from the fleet's."""
    gaps: dict[str, list[torch.Tensor]] = {"with_replay": [], "without_replay": []}
    differing, output_tokens = [], sum(batch.loss_mask.sum() for batch, _ in groups)
    for batch, rewards in groups:
        experts = torch.as_tensor(batch.routed_experts, device=model.device)
        drawn_with = torch.as_tensor(batch.logprobs[batch.loss_mask], device=model.device)

        # This pass is only for the comparison. Leave it out of your own trainer.
        replay.experts = None
        with torch.no_grad():
            gaps["without_replay"].append(logprobs(model, batch) - drawn_with)
        differing.append(replay.differing(experts)[experts.flatten(2).amax(-1) >= 0])

        replay.experts = experts
        ours = logprobs(model, batch)
        gaps["with_replay"].append(gap := ours.detach() - drawn_with)
        advantages = np.repeat((rewards - rewards.mean()) / (rewards.std() + 1e-4), batch.loss_mask.sum(axis=1))
        weights = gap.exp().clamp(max=MAX_IMPORTANCE) * torch.as_tensor(advantages).to(gap)
        (-(weights * ours).sum() / output_tokens).backward()

    figures = {"reward": np.mean([rewards for _, rewards in groups])}
    for name, parts in gaps.items():
        figures |= {f"mean_gap_{name}": torch.cat(parts).abs().mean(), f"max_gap_{name}": torch.cat(parts).abs().max()}
    figures["share_with_other_experts"] = torch.cat(differing).float().mean()
    return {name: float(f"{float(value):.3g}") for name, value in figures.items()}


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", "source", required=True)
@click.option("--steps", type=click.IntRange(1), default=8)
@click.option("--groups", type=click.IntRange(1), default=4, help=f"The groups of {GROUP_SIZE} samples in a step.")
@click.option("--learning-rate", type=click.FloatRange(0), default=3e-4)
@click.option("--dtype", type=click.Choice(["bfloat16", "float32"]), default="bfloat16")
@click.option("--seed", type=click.IntRange(0, 2**30 - 1), default=0)
def main(source: str, steps: int, groups: int, learning_rate: float, dtype: str, seed: int) -> None:
    torch.manual_seed(seed)
    base = AutoModelForCausalLM.from_pretrained(source, dtype=dtype).to("cuda" if torch.cuda.is_available() else "cpu")
    replay = RoutingReplay(base)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trained, learning_rate)
    problems, generator = sums.split()[0], random.Random(seed)

    with Client(policy=POLICY) as client:

        def publish() -> None:
            client.publish(get_peft_model_state_dict(model), adapter_config=model.peft_config["default"])

        publish()  # The new adapter changes nothing yet, but it makes the policy.
        for step in range(1, steps + 1):
            batches = sample(client, generator.sample(problems, groups), generator.getrandbits(62))
            figures = learn(model, replay, batches)
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            publish()
            report(step=step, **figures)


if __name__ == "__main__":
    main()
