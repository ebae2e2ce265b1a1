"""A run's report: one page that needs no other file and runs no script."""

import base64
import importlib.resources
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np

from dflash_jax.evaluation.summary import OfKind
from dflash_jax.formats.gain import Gain, Sampled
from dflash_jax.logs import duration
from dflash_jax.plots.curves import Rows, plot_curves, series


class Sample(NamedTuple):
    is_held_out: bool  # or else a fixed question
    prompt: str
    first: str  # the answer's first token, which no round gains
    rounds: list[tuple[str, str, int]]  # the accepted text, the target's own token, and their count


class Evaluated(NamedTuple):
    best_step: int | None  # the rows of earlier starts may be of other prompts
    sampled: Sampled | None
    prompts: str  # in words
    cut_share: float
    caveats: Sequence[str]
    forecast: Sequence[str]
    sample: Sample | None
    kinds: Sequence[OfKind]  # in the last evaluation
    beside_the_start: Sequence[tuple[str, float, float]]


def report_page(
    name: str,
    settings: Mapping[str, Any],
    rows: Rows,
    evaluated: Evaluated | None,
    gains: Sequence[Gain],
    spent: Callable[[], Mapping[str, float]],
) -> str:
    """`spent` gives the seconds of each phase. It is asked last, so that drawing counts too."""
    speeds = series(rows, "tokens_per_s")[1]
    facts = {"steps": f"{max((row['step'] for row in rows), default=0):,}"}
    step = evaluated and evaluated.best_step
    if best := next((r for r in rows if r["step"] == step and r.get("eval_accept_length")), None):
        facts[f"best held-out acceptance length (step {step:,})"] = (
            f"{best['eval_accept_length']:.3f}"
        )
        if best.get("eval_interval_low"):
            interval = "{eval_interval_low:.3f} to {eval_interval_high:.3f}"
            facts["its 95% interval"] = interval.format_map(best)
    if evaluated and (sampled := evaluated.sampled):
        facts[f"the same {sampled.condition}"] = f"{sampled.accept_length:.3f}"
    for gain in gains:
        kind = "sampled" if gain.sampling.temperature else "greedy"
        facts[f"estimated speed-up on {gain.card}, {kind}"] = f"{gain.speedup[0].speedup:.2f}x"
    if len(speeds):
        facts["tokens/s, median"] = f"{np.median(speeds):,.0f}"
    curves = base64.b64encode(plot_curves(rows)._repr_png_()).decode()
    phases = spent()
    facts["in all"] = duration(sum(phases.values()))
    source = (
        importlib.resources.files("dflash_jax.plots").joinpath("report.html").read_text("utf-8")
    )
    return jinja2.Template(source, autoescape=True).render(
        name=name,
        facts=facts,
        curves=curves,
        phases=phases,
        gains=gains,
        evaluated=evaluated,
        sample=evaluated and evaluated.sample,
        settings={key: value for key, value in settings.items() if value is not None},
    )
