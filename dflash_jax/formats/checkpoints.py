"""Orbax checkpoints: named, unpadded float32 arrays, the same for any devices and kernels.

STEP/weights      the drafter, under the names of its export
STEP/optimizer    AdamW's count, mu and nu
STEP/record.json  format version, the drafter's config.json, and where the run stood
"""

import contextlib
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp

from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.errors import UserError, first_line
from dflash_jax.files import check_version, read_json, write_json
from dflash_jax.formats.engine import check_weights
from dflash_jax.formats.engine_config import config_of, spec_of

FORMAT_VERSION = 1
RECORD = "record.json"


class Unreadable(UserError):
    """A checkpoint is damaged."""


def saved_steps(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in folder.glob("[0-9]*") if path.name.isdigit())


def _alone() -> Any:
    """Arrays come and go through the host, so Orbax need not wait for other processes."""
    me = jax.process_index()
    context = ocp.Context()
    if jax.process_count() > 1:
        context.multiprocessing.primary_host = me
        context.multiprocessing.active_processes = {me}
    return context


def write_checkpoint(
    path: Path, spec: DrafterSpec, arrays: dict[str, Any], record: dict[str, Any]
) -> None:
    """`path` appears only when it is whole."""
    partial = path.with_name(f".{path.name}.partial").absolute()
    for stale in path.parent.glob(".*.partial*"):
        shutil.rmtree(stale, ignore_errors=True)
    try:
        with _alone():
            ocp.save_checkpointables(partial, arrays)
        fields = {"format_version": FORMAT_VERSION, "drafter": config_of(spec, "float32")}
        write_json(partial / RECORD, fields | record)
        partial.rename(path)
    except Exception as error:  # tensorstore reports a full disk as a ValueError
        for failed in path.parent.glob(".*.partial*"):
            shutil.rmtree(failed, ignore_errors=True)
        raise OSError(
            f"Cannot write the checkpoint {path}: {first_line(error)}. Earlier ones are intact; "
            "make room on the disk and run the same command again."
        ) from error


def read_record(path: Path) -> dict[str, Any]:
    try:
        record = read_json(path / RECORD)
    except UserError as error:
        raise Unreadable(str(error)) from None
    check_version(record.get("format_version"), FORMAT_VERSION, path)
    return record


def stored_spec(folder: Path) -> DrafterSpec:
    """The drafter that the checkpoints in `folder` share."""
    for step in reversed(saved_steps(folder)):
        with contextlib.suppress(Unreadable):
            return _spec(folder / str(step))
    raise UserError(f"No checkpoint in {folder} can be read. Name another --out.")


def _spec(path: Path) -> DrafterSpec:
    return spec_of(read_record(path).get("drafter", {}), str(path / RECORD))


def read_checkpoint(path: Path, parts: Sequence[str]) -> tuple[DrafterSpec, dict[str, Any]]:
    """The drafter's spec and the named parts, as numpy arrays."""
    spec = _spec(path)
    try:
        with _alone():
            arrays = ocp.load_checkpointables(path.absolute(), dict.fromkeys(parts))
    except Exception as error:  # Orbax and tensorstore raise many kinds
        raise Unreadable(f"Cannot read the checkpoint {path}: {first_line(error)}.") from None
    check_weights(spec, arrays["weights"], path)
    return spec, jax.tree.map(np.asarray, arrays)


def prune(folder: Path, newest: int, best: int | None) -> None:
    for step in saved_steps(folder)[:-newest]:
        if step != best:
            # Renamed first, so that a kill cannot leave half a checkpoint under a step's name.
            shutil.rmtree((folder / str(step)).rename(folder / f".{step}.partial"))
