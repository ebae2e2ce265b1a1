"""What `dflash-jax eval` is asked for, checked before jax or torch is imported."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from dflash_jax import settings
from dflash_jax.config import Config
from dflash_jax.data.sources import Dataset, find_data
from dflash_jax.errors import UserError
from dflash_jax.training.folder import run_around

_ALL_BUDGETS = "16,32,64,128,256,512,1024"
_FROM_A_RUN = "target.model", "data.thinking"


@dataclasses.dataclass(frozen=True)
class Request:
    drafters: Sequence[str]
    config: Config  # the target, the GPUs, data.thinking and train.tree_budgets
    datasets: Sequence[Dataset]
    prompts: int | None  # of each dataset
    max_new_tokens: int
    temperature: float
    seed: int
    cache: Path | None
    plot: Path | None


def read_request(
    words: Sequence[str],
    flags: Mapping[str, str | None],
    data: Sequence[str],
    prompts: int | None,
    max_new_tokens: int,
    temperature: float,
    seed: int,
    budgets: Sequence[str],
    cache: Path | None,
    plot: Path | None,
) -> Request:
    pairs = [word for word in words if "=" in word and not os.path.exists(word)]
    if not (drafters := [word for word in words if word not in pairs]):
        raise UserError("Name a drafter: a run, a checkpoint, an export or a hub id.")
    given = settings.gather(pairs, flags)
    for key in given.keys() - {"data.thinking", "train.gpus"}:
        if not key.startswith("target."):
            raise UserError(f"eval does not use {key}. `dflash-jax eval --help` has its options.")
    if budgets:
        given |= settings.check(
            {"train.tree_budgets": ",".join(budgets).replace("all", _ALL_BUDGETS)}
        )
    if run := next(filter(None, map(run_around, map(Path, drafters))), None):
        stored = run.stored_settings()
        given = {key: stored[key] for key in _FROM_A_RUN if key in stored} | given
    if not given.get("target.model"):
        raise UserError("Missing --target, which only a run folder implies.")
    if not 0 <= temperature <= 100:
        raise UserError(f"--temperature takes a number from 0 to 100, not {temperature}.")
    if plot and (plot.suffix.lower() not in (".png", ".svg", ".pdf") or not plot.parent.is_dir()):
        raise UserError(f"--plot {plot} must be a .png, .svg or .pdf in a folder that exists.")
    datasets = [find_data("--data", name) for name in data]
    sampling = max_new_tokens, temperature, seed
    return Request(drafters, settings.build(given), datasets, prompts, *sampling, cache, plot)
