"""`dflash-jax export`: any drafter or checkpoint as a folder that engines serve."""

import os
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from dflash_jax.errors import UserError
from dflash_jax.formats import engine
from dflash_jax.formats.card import serving_commands
from dflash_jax.formats.checkpoints import RECORD, read_record, saved_steps
from dflash_jax.formats.engine import Stored
from dflash_jax.formats.load import find_drafter, read_drafter
from dflash_jax.training.folder import RunFolder, run_around
from dflash_jax.training.keeper import recipe_notes
from dflash_jax.training.metrics import read_metrics


def export(name: str, destination: str, step: int | None, target: str | None) -> dict[str, str]:
    """Returns the commands that serve it."""
    folder = Path(os.path.abspath(os.path.expanduser(destination)))
    source = find_drafter(name) if step is None else _checkpoint(RunFolder(name), step)
    _check_replaceable(folder, source)
    stored, run = read_drafter(str(source)), run_around(source)
    notes = recipe_notes(run.stored_config()) if run else {}
    if (source / RECORD).is_file():
        stored, notes = _from_checkpoint(stored, source, run, notes)
    else:
        notes |= engine.read_notes(source)
    notes |= {"target": target} if target else {}
    if stored.spec.target_depth is None or engine.lacks_shipped(stored):
        stored = _completed(stored, name, notes.get("target"))

    engine.write_export(folder, stored, notes)
    _verify(folder, stored)
    return serving_commands(stored.spec, notes.get("target"), str(folder))


def _checkpoint(run: RunFolder, step: int) -> Path:
    if step not in (steps := saved_steps(run.checkpoints)):
        raise UserError(f"{run.path} has no checkpoint of step {step}. It has: {steps or 'none'}.")
    return run.checkpoints / str(step)


def _check_replaceable(folder: Path, source: Path) -> None:
    if not folder.exists():
        return
    if folder.is_dir() and not folder.samefile(source) and not folder.samefile(Path.cwd()):
        names = {path.name for path in folder.iterdir()}
        if not names or ("config.json" in names <= engine.FILES and engine.read_notes(folder)):
            return
    raise UserError(f"{folder} holds files that an export must not replace. Name a new folder.")


def _from_checkpoint(
    stored: Stored, source: Path, run: RunFolder | None, notes: dict[str, Any]
) -> tuple[Stored, dict[str, Any]]:
    """In the precision that the run served itself with, and with what it measured at that step."""
    notes = notes | {"step": read_record(source)["step"]}
    for row in read_metrics(run.metrics) if run else ():
        if row["step"] == notes["step"] and row.get("eval_accept_length"):
            notes["accept_length"] = row["eval_accept_length"]
    dtype = np.float32 if notes.get("recipe", {}).get("train.precision") == "fp32" else jnp.bfloat16
    weights = {name: weight.astype(dtype) for name, weight in stored.weights.items()}
    if run and engine.lacks_shipped(stored) and run.export.exists():
        stored = stored._replace(shipped=engine.read_export(run.export).shipped)
    return stored._replace(weights=weights), notes


def _completed(stored: Stored, name: str, model: str | None) -> Stored:
    """With what only the target knows: its depth, or rows of its embedding or head."""
    if not model:
        raise UserError(f"To export {name}, name its target with --target.")
    from dflash_jax.target.handoff import to_numpy
    from dflash_jax.target.info import read_target
    from dflash_jax.target.model import Target
    from dflash_jax.training.derive import fitted

    stored = fitted(stored, name, info := read_target(model, False))
    if not engine.lacks_shipped(stored):
        return stored
    target = Target.load(info, [], "fp32" if stored.dtype == np.float32 else "bf16")
    matrices = to_numpy(target.embedding), to_numpy(target.head)
    return stored._replace(shipped=engine.shipped_rows(stored.spec, stored.dtype, *matrices))


def _verify(folder: Path, stored: Stored) -> None:
    back = engine.read_export(folder)
    wrote, read = stored.weights | stored.shipped, back.weights | back.shipped
    same = wrote.keys() == read.keys() and all(
        wrote[n].tobytes() == read[n].tobytes() for n in wrote
    )
    if back.spec != stored.spec or not same:
        raise OSError(f"{folder} does not read back as it was written. Do not serve it.")
