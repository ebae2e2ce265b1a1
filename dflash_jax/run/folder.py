"""The run folder: what lies where, and who may write to it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from dflash_jax.config.keys import Settings, build
from dflash_jax.config.schema import Config
from dflash_jax.config.stored import is_stored_config, read_stored, resumed_settings
from dflash_jax.errors import UserError
from dflash_jax.files import recover_folder


class RunFolder:
    def __init__(self, name: str) -> None:
        self.path = path = Path(name).expanduser().absolute()
        self.config, self.log = path / "config.yaml", path / "train.log"
        self.metrics, self.checkpoints = path / "metrics.jsonl", path / "checkpoints"
        self.export, self.tokens, self.answers = path / "export", path / "tokens", path / "answers"
        self.report = path / "report.html"
        self._lock = path / ".dflash_jax.lock"

    def check_usable(self) -> None:
        """Refuse a folder in which a run could overwrite something that is not its own."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"--out {self.path} is a file. Name a folder.")
        is_run = self._lock.exists() or self.has_config()
        ours = (
            self.config,
            self.log,
            self.metrics,
            self.checkpoints,
            self.export,
            self.tokens,
            self.report,
        )
        if not is_run and (clashes := [path.name for path in ours if path.exists()]):
            raise UserError(
                f"--out {self.path} is not a run, and its {clashes[0]} would be overwritten. "
                "Name another folder."
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        # The file stays, since it marks the folder as a run's.
        lock = filelock.FileLock(
            self._lock, blocking=False, fallback_to_soft=False, preserve_lock_file=True
        )
        try:
            held = lock.acquire()
        except filelock.Timeout:
            raise UserError(
                f"Another run is using {self.path}. Wait for it, or name another --out."
            ) from None
        with held:
            recover_folder(self.export)
            yield

    def has_config(self) -> bool:
        return is_stored_config(self.config)

    def has_checkpoint(self) -> bool:
        return self.checkpoints.is_dir() and any(map(str.isdigit, os.listdir(self.checkpoints)))

    def stored_config(self) -> Config:
        if not self.has_config():
            raise UserError(f"{self.path} is not a run: it has no config.yaml of one.")
        return build(read_stored(self.config))

    def settings_for(self, given: Settings) -> Settings:
        """Those of a new run here, or of the resumed one."""
        return resumed_settings(self.config, given) if self.has_checkpoint() else given


def run_around(path: Path) -> RunFolder | None:
    """The run that `path` is, or whose export or checkpoint it is."""
    path = path.expanduser().absolute()
    up = 1 if path.name == "export" else 2 if path.parent.name == "checkpoints" else 0
    folder = RunFolder(str([path, *path.parents][up]))
    return folder if folder.has_config() else None
