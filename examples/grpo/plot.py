"""Plot held-out reward from the logs of examples.grpo.train, one line per log. It needs `pip install matplotlib`."""

import json
from pathlib import Path
from typing import TextIO

import click
import matplotlib.pyplot as plt


@click.command(help=__doc__)
@click.argument("logs", nargs=-1, required=True, type=click.File())
@click.option("-o", "--output", type=click.Path(path_type=Path), required=True, help="An .svg or .png file.")
def main(logs: tuple[TextIO, ...], output: Path) -> None:
    plt.rcParams["svg.fonttype"] = "none"  # Text stays text, which keeps the file small.
    figure, axes = plt.subplots(figsize=(6, 3.2), layout="constrained")
    for log in logs:
        reports = [json.loads(line) for line in log if line.strip()]
        if not reports:
            raise click.ClickException(f"{log.name} is empty")
        steps, rewards = ([report[name] for report in reports] for name in ("step", "held_out_reward"))
        label = f"seed {reports[0]['seed']}"
        axes.plot(steps, rewards, marker="o", markersize=4, label=label)
        gap, seconds = max(report["logprob_gap"] for report in reports), reports[-1]["seconds"]
        click.echo(f"{label}: {rewards[0]} to {rewards[-1]} in {seconds} s; largest log-probability gap {gap}")
    axes.set(xlabel="Training step", ylabel="Held-out sums answered correctly", ylim=(0, 1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(output, dpi=120)


if __name__ == "__main__":
    main()
