"""What all pictures share."""

import io
from typing import Any

from matplotlib.figure import Figure

from dflash_jax.logs import printable

BLUE, ORANGE, GREEN, GREY, PAPER = "#2f6db3", "#e08a1e", "#2e8b57", "#555555", "#f3f3f0"


class Picture(Figure):
    """A figure that a notebook shows without pyplot."""

    def _repr_png_(self) -> bytes:
        self.savefig(picture := io.BytesIO(), format="png")
        return picture.getvalue()


def new_figure(width: float, height: float, rows: int = 1, columns: int = 1) -> tuple[Picture, Any]:
    figure = Picture(figsize=(width, height), dpi=110, layout="constrained")
    return figure, figure.subplots(rows, columns)


def plain(text: str, limit: int = 14) -> str:
    """A user's text as a label: one short line, in glyphs that the font has, never a formula."""
    text = printable(text).replace("\n", "\\n")
    text = "".join(c if ord(c) < 0x500 else ascii(c)[1:-1] for c in text)
    return (text if len(text) <= limit else f"…{text[1 - limit :]}").replace("$", r"\$")


def tidy(axes: Any, title: str, xlabel: str) -> None:
    axes.set_title(title, loc="left", fontsize=11)
    axes.set_xlabel(xlabel)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e4e4e4")
    axes.set_axisbelow(True)
