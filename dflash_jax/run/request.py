"""What a run is asked for, checked before jax or torch is imported."""

import dataclasses
import time
from pathlib import Path

from dflash_jax.config.keys import Settings, build
from dflash_jax.config.schema import Config
from dflash_jax.data.records import Records
from dflash_jax.data.sources import Dataset, find_data
from dflash_jax.errors import UserError
from dflash_jax.run.folder import RunFolder


@dataclasses.dataclass(frozen=True)
class RunRequest:
    config: Config  # with the data's paths as the run stores them
    folder: RunFolder
    data: Dataset
    eval_data: Dataset | None
    started: float  # on `time.monotonic`'s clock

    def keep_rows(self) -> None:
        """Write rows that came from Python into the folder, so that `--out` alone resumes."""
        for source in self.data.sources:
            if isinstance(source, Records):
                source.save(Path(str(self.config.data.path)))


def read_request(given: Settings, rows: Records | None) -> RunRequest:
    """`rows` take the place of `data.path`."""
    started = time.monotonic()
    if not given.get("out"):
        require(build(given), rows)
    folder = RunFolder(given["out"])
    folder.check_usable()
    settings = folder.settings_for(given)
    asked = build(settings)
    require(asked, rows)

    data = dataset_of(asked, rows)
    if asked.data.weights and len(asked.data.weights) != len(data.sources):
        raise UserError(f"data.weights needs one number for each of {len(data.sources)} sources.")
    eval_data = (
        find_data("data.eval_path", asked.data.eval_path, columns=asked.data.columns)
        if asked.data.eval_path
        else None
    )
    paths = {
        "data.path": str(folder.path / f"rows-{rows.hashes[0][:12]}.jsonl")
        if rows
        else data.setting,
        "data.eval_path": eval_data.setting if eval_data else None,
    }
    return RunRequest(build(settings | paths), folder, data, eval_data, started)


def require(config: Config, rows: Records | None) -> None:
    needs = {
        "--target": config.target.model,
        "--data": rows or config.data.path,
        "--out": config.out,
    }
    if missing := [flag for flag, value in needs.items() if not value]:
        raise UserError(f"Missing {', '.join(missing)}. A run needs --target, --data and --out.")


def dataset_of(config: Config, rows: Records | None) -> Dataset:
    asked = config.data
    if rows:
        return Dataset((rows,), asked.max_rows, config.train.seed, asked.columns)
    return find_data("data.path", asked.path, asked.max_rows, config.train.seed, asked.columns)
