"""Draw the docs' pictures."""

import json
from pathlib import Path

from matplotlib.figure import Figure

from dflash_jax import BlockLayout

DOCS = Path(__file__).parent.parent / "docs"
COLOURS = ["#b5b5b0", "#77776f", "#2f6db3", "#e08a1e"]


def performance() -> None:
    """From its page's table of trainers."""
    blocks = (DOCS / "performance.md").read_text().split("\n\n")
    table = next(block for block in blocks if block.startswith("| Trainer")).splitlines()
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in table)
    figure = Figure(figsize=(10, 2.6), layout="constrained")
    for column, axes in enumerate(figure.subplots(1, len(header) - 1, sharey=True), start=1):
        words = [row[column].split()[0] for row in rows]
        times = [float(word) if word[0].isdigit() else 0 for word in words]
        bars = axes.barh([row[0] for row in rows], times, color=COLOURS)
        axes.bar_label(bars, [f"{ms:.0f}" if ms else "not run" for ms in times], padding=3)
        axes.set(title=header[column], xlabel="ms a step", xlim=(0, 450), ylim=(3.6, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "performance.png", dpi=110)


def recipes() -> None:
    """From recipes.json: for each set-up and recipe, each seed's [seconds, τ] points."""
    setups = json.loads((DOCS / "recipes.json").read_text())
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    for axes, (setup, curves) in zip(figure.subplots(1, len(setups)), setups.items(), strict=True):
        for (name, seeds), colour in zip(curves.items(), COLOURS[1:], strict=False):
            for seed, points in enumerate(seeds):
                times, lengths = zip(*points, strict=True)
                axes.plot(times, lengths, "o-", color=colour, ms=4, label=None if seed else name)
        axes.set(title=setup, xlabel="seconds, target included", ylabel="held-out τ")
        axes.axhline(sum(seed[-1][1] for seed in curves["paper"]) / 2, color=COLOURS[0], ls=":")
        axes.set_xlim(0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="upper left", fontsize=8)
    figure.savefig(DOCS / "recipes.png", dpi=110)


def mask() -> None:
    words = "The cat sat on the warm mat . Two plus two is four ."
    figure = BlockLayout([3, 6, 11], 4, [8, 6]).plot(words.split())
    figure.set_size_inches(8, 3.8)
    figure.savefig(DOCS / "mask.png", dpi=100)


if __name__ == "__main__":
    performance()
    recipes()
    mask()
