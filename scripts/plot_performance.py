"""Draw docs/performance.png from the first table of docs/performance.md."""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
COLOURS = ["#b5b5b0", "#77776f", "#2f6db3", "#e08a1e"]


def main() -> None:
    blocks = (DOCS / "performance.md").read_text().split("\n\n")
    table = next(block for block in blocks if block.startswith("|")).splitlines()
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


if __name__ == "__main__":
    main()
