"""Gathering what a run's `report.html` shows."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from dflash_jax.config.keys import Settings, settings_of
from dflash_jax.config.schema import Config
from dflash_jax.data.encoder import Encoder
from dflash_jax.data.prompts import described
from dflash_jax.evaluation.kinds import by_kind
from dflash_jax.files import write_text
from dflash_jax.formats.gain import Gain
from dflash_jax.formats.notes import without_words
from dflash_jax.run.checkpointer import Best
from dflash_jax.run.clock import Clock
from dflash_jax.run.folder import RunFolder
from dflash_jax.run.loop.validation import NEUTRAL_QUESTION, Validation
from dflash_jax.run.metrics import read_metrics

if TYPE_CHECKING:
    from dflash_jax.plots.report import Sample


def write_report(
    folder: RunFolder,
    config: Config,
    encoder: Encoder,
    validation: Validation | None,
    clock: Clock,
    start: Best | None,
    best: Best | None,
    gains: Sequence[Gain],
    caveats: Sequence[str],
    forecast: Sequence[str],
) -> None:
    from dflash_jax.plots.report import Evaluated, report_page  # matplotlib would slow the start

    evaluated = None
    if validation:
        held_out, sample = validation.held_out, _sample(validation, config, encoder)
        step, sampled = (best.step, best.sampled) if best else (None, None)
        replay, latest = held_out.replay, validation.latest
        rounds = latest.of_first(held_out.prompts).rounds if latest else []
        evaluated = Evaluated(
            best_step=step,
            sampled=sampled,
            prompts=described(held_out.prompts, held_out.later_turns),
            cut_share=held_out.cut_share,
            caveats=caveats,
            forecast=forecast,
            sample=sample,
            kinds=by_kind(encoder, replay.prompts, replay.answers, rounds),
            beside_the_start=beside_the_start(start, best),
        )
    rows = read_metrics(folder.metrics)
    page = report_page(folder.path.name, _shown(config), rows, evaluated, gains, clock.spent)
    write_text(folder.report, page)


def beside_the_start(start: Best | None, best: Best | None) -> list[tuple[str, float, float]]:
    """For each kind of request, τ of the drafter that the run began from, and of its export."""
    if not (start and best):
        return []
    rows = [("for greedy requests", start.accept_length, best.accept_length)]
    if start.sampled and best.sampled:
        rows.append(
            (best.sampled.condition, start.sampled.accept_length, best.sampled.accept_length)
        )
    return rows


def _shown(config: Config) -> Settings:
    """The settings without servers' addresses and the user's own words."""
    hidden = "generate.system", "generate.topics", "generate.server", "target.servers", "data.where"
    unused = ("generate.",) * (config.data.answers != "target")
    shown = {k: v for k, v in settings_of(config).items() if not k.startswith((*hidden, *unused))}
    return shown | {"data.template_args": without_words(config.data.template_args or {}) or None}


def _sample(validation: Validation, config: Config, encoder: Encoder) -> "Sample | None":
    from dflash_jax.plots.report import Sample

    replay, count = validation.held_out.replay, validation.held_out.prompts
    is_own = config.report.sample == "data"
    every = validation.latest.rounds if validation.latest else []
    scored = sorted(
        (sum(r) / len(r), n) for n, r in enumerate(every) if r and (n < count) == is_own
    )
    if not scored:
        return None
    # The answer of median acceptance, so that the page neither flatters nor maligns.
    rounds = every[chosen := scored[len(scored) // 2][1]]
    ends = itertools.accumulate([1, *(n for gain in rounds for n in (gain - 1, 1))])
    first, *rest = encoder.pieces(replay.answers[chosen], ends)
    prompt = encoder.decode(replay.prompts[chosen]) if is_own else f"{NEUTRAL_QUESTION}\n\n"
    return Sample(is_own, prompt, first, list(zip(rest[::2], rest[1::2], rounds, strict=True)))
