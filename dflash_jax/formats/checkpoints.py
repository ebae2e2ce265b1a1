"""Orbax checkpoints: named, unpadded float32 arrays, the same for any devices and kernels.

STEP/weights      the drafter, under the names of its export
STEP/optimizer    count, mu and nu; a matrix that Muon trains has its momentum in mu, and no nu
STEP/record.json  format version, the drafter's config.json and vocabulary, and the step
"""

import contextlib
import dataclasses
import importlib
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pydantic

from dflash_jax import migrations
from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.drafter.subset import Subset
from dflash_jax.errors import UserError, first_line
from dflash_jax.files import read_json, write_json
from dflash_jax.formats.engine import Stored, check_weights
from dflash_jax.formats.engine_config import config_of, spec_of

RECORD = "record.json"
_SETTLING_SECONDS = 10  # what a failed write leaves after this long goes at the next save


class Unreadable(UserError):
    """A checkpoint is damaged."""


class CheckpointRecord(pydantic.BaseModel, frozen=True, strict=True):
    """Where a run stood, and what it must be resumed with. None is unknown."""

    step: int
    skipped_steps: int = 0
    target: str | None = None  # the fingerprint of its weights
    target_checksum: int | None = None
    target_config: dict[str, Any] | None = None  # the keys that decide its outputs
    target_matrices: int | None = None  # a checksum, which a target on servers has too
    data: str | None = None  # the fingerprint of the token store
    data_rules: int | None = None  # by which that was tokenized
    kept_out: list[int] = []  # groups of chats that open with a prompt of data.eval_path
    evaluation: str | None = None  # of the prompts and limit by which the best drafter is chosen
    first_evaluation: str | None = None  # the same at step 0
    wandb_id: str | None = None


def _orbax() -> Any:
    """Orbax's import takes a second or two, which a run's first step need not wait for."""
    return importlib.import_module("orbax.checkpoint.experimental.v1")


def saved_steps(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in folder.glob("[0-9]*") if path.name.isdigit())


def begin_checkpoint(
    path: Path, spec: DrafterSpec, arrays: dict[str, Any], record: CheckpointRecord
) -> Callable[[], None]:
    """Start to write, and return the call that finishes. `path` appears only when it is whole.

    With several processes all must call both, and this one in step with their other collectives,
    since Orbax runs some of its own. The first process does the writing.
    """
    partial = path.with_name(f".{path.name}.partial").absolute()
    writes, orbax = jax.process_index() == 0, _orbax()

    @contextlib.contextmanager
    def explained() -> Iterator[None]:
        try:
            yield
        except Exception as error:  # tensorstore reports a full disk as a ValueError
            if writes:
                _remove_failed(path.parent)
            code = re.search(r"os_error_code='(\d+)'", str(error))
            cause = os.strerror(int(code[1])) if code else first_line(error)
            raise OSError(
                f"Cannot write the checkpoint {path}: {cause}. Earlier ones are "
                "intact; make room on the disk and run the same command again."
            ) from error

    def finish() -> None:
        with explained():
            saving.result()
            if writes:
                fields = {
                    "format_version": migrations.FORMAT_VERSION,
                    "drafter": config_of(spec, "float32"),
                }
                fields["vocabulary"] = spec.vocabulary.tokens
                write_json(partial / RECORD, fields | record.model_dump())
                partial.rename(path)

    with explained():
        if writes:
            _remove_partial(path.parent)
        path.parent.mkdir(exist_ok=True)
        saving = orbax.save_checkpointables_async(partial, arrays)
    return finish


def _remove_partial(folder: Path) -> bool:
    """Delete what unfinished writes left, and say whether there was any."""
    found = list(folder.glob(".*.partial*"))
    for partial in found:
        shutil.rmtree(partial, ignore_errors=True)
    return bool(found)


def _remove_failed(folder: Path) -> None:
    """Orbax raises while other arrays are still being written, and those make the folder again."""
    _remove_partial(folder)
    for _ in range(_SETTLING_SECONDS):
        time.sleep(1)
        if not _remove_partial(folder):
            break


def read_record(path: Path) -> tuple[DrafterSpec, CheckpointRecord]:
    try:
        fields = read_json(path / RECORD)
    except UserError as error:
        raise Unreadable(str(error)) from None
    fields = migrations.checkpoint_record(fields, path)
    try:
        record = CheckpointRecord.model_validate(fields)
        drafter, tokens = dict(fields["drafter"]), tuple(fields.get("vocabulary") or ())
    except (KeyError, TypeError, ValueError):
        raise Unreadable(f"{path / RECORD} is damaged.") from None
    spec = spec_of(drafter, str(path / RECORD))
    return dataclasses.replace(spec, vocabulary=Subset(tokens or None)), record


def stored_spec(folder: Path) -> DrafterSpec:
    """The drafter that the checkpoints in `folder` share."""
    for step in reversed(saved_steps(folder)):
        with contextlib.suppress(Unreadable):
            return read_record(folder / str(step))[0]
    raise UserError(f"No checkpoint in {folder} can be read. Name another --out.")


def read_checkpoint(path: Path, parts: Sequence[str]) -> tuple[DrafterSpec, dict[str, Any]]:
    """The drafter's spec and the named parts, as numpy arrays."""
    (spec, _), orbax = read_record(path), _orbax()
    try:
        arrays = orbax.load_checkpointables(path.absolute(), dict.fromkeys(parts))
    except Exception as error:  # Orbax and tensorstore raise many kinds
        raise Unreadable(f"Cannot read the checkpoint {path}: {first_line(error)}.") from None
    check_weights(Stored(spec, arrays["weights"], {}), path)
    return spec, jax.tree.map(np.asarray, arrays)


def prune(folder: Path, newest: int, best: int | None) -> None:
    """Delete all checkpoints but the `newest` and that of the step `best`."""
    for step in saved_steps(folder)[:-newest]:
        if step != best:
            # Renamed first, so that a kill cannot leave half a checkpoint under a step's name.
            shutil.rmtree((folder / str(step)).rename(folder / f".{step}.partial"))
