"""The run folder: what lies where, and who may write to it."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from dflash_jax import migrations
from dflash_jax.config.keys import Settings, build, check
from dflash_jax.config.schema import Config
from dflash_jax.config.sources import overlay
from dflash_jax.config.stored import is_stored_config, read_stored, resumed_settings
from dflash_jax.errors import UserError
from dflash_jax.files import RUN_ENTRIES, RUN_LOCK, locked, recover_folder, replacing_files
from dflash_jax.formats.notes import LOCAL_FILE, SHARED_FILES, read_notes
from dflash_jax.logs import log
from dflash_jax.run.decisions import Decisions
from dflash_jax.run.metrics import read_metrics


class RunFolder:
    def __init__(self, name: str) -> None:
        self.path = path = Path(name).expanduser().absolute()
        self.config, self.log = path / "config.yaml", path / "train.log"
        self.metrics, self.checkpoints = path / "metrics.jsonl", path / "checkpoints"
        self.export, self.tokens, self.answers = path / "export", path / "tokens", path / "answers"
        self.report, self.clock = path / "report.html", path / "clock.json"
        self.chats, self.features = path / "model-written.jsonl", path / "features"
        self._lock = path / RUN_LOCK

    def check_usable(self) -> None:
        """Refuse a folder in which a run could overwrite something that is not its own."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"--out {self.path} is a file. Name a folder.")
        # A config alone proves nothing, since people copy one to start from it.
        if self._lock.exists() or (
            self.has_config() and any(self.checkpoints.glob("*/record.json"))
        ):
            return
        ours = [self.log, self.metrics, self.checkpoints, self.export, self.tokens, self.report]
        ours += [self.clock]
        ours += [] if self.has_config() else [self.config]
        if clashes := [path.name for path in ours if path.exists() and not _is_empty_folder(path)]:
            raise UserError(
                f"--out {self.path} is not a run, and its {clashes[0]} would be overwritten. "
                "Name another folder."
            )

    def check_restartable(self) -> None:
        """Without a checkpoint a run starts afresh. Refuse that if its checkpoints were removed."""
        if self.has_checkpoint() or not self.has_config():
            return
        train, exported = self.stored_config().train, self._exported_step()
        reached = max([exported, *(row["step"] for row in read_metrics(self.metrics))])
        # A run may end a few steps past a checkpoint that it failed to write, but not twice as far.
        if (exported and reached >= (train.steps or 0)) or reached >= 2 * train.save_every:
            raise UserError(
                f"The run {self.path} reached step {reached} but has no checkpoint, so it would "
                "start again and replace its export and metrics. Name another --out; "
                f"drafter.init_from={self.path} builds on the export."
            )

    def set_export_aside(self) -> None:
        """A run that starts afresh keeps what it had exported before it was interrupted."""
        if step := self._exported_step():
            aside = self.path / "export-interrupted"
            with replacing_files(aside) as partial:
                for name in (*SHARED_FILES, LOCAL_FILE):
                    if (self.export / name).exists():
                        shutil.copy(self.export / name, partial / name)
            log.warning(
                "no checkpoint, so the run starts again. Its export of step %d is in %s",
                step,
                aside,
            )

    def _exported_step(self) -> int:
        with contextlib.suppress(UserError, KeyError, TypeError, ValueError):
            return int(read_notes(self.export)["step"])
        return 0

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        taken = f"Another run is using {self.path}. Wait for it, or name another --out."
        with locked(self._lock, taken, keep_file=True):  # the file marks the folder as a run's
            for folder in (self.export, self.tokens):
                migrations.restore_set_aside(folder)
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
        """The settings of a new run here, or of the resumed one.

        Before its first checkpoint a run may be asked for anew, and is if a target is given.
        """
        if self.has_checkpoint():
            return self._with_own_rows(resumed_settings(self.config, given))
        if given.get("target.model") or given.get("drafter.init_from"):
            return given
        asked = Decisions.read(self.clock).asked
        try:
            return self._with_own_rows(overlay(check(asked), given))
        except UserError as error:
            raise UserError(f"{self.clock}: {error}") from None

    def _with_own_rows(self, settings: Settings) -> Settings:
        """Rows that came from Python lie in the folder, and move with it."""
        own = self.path / Path(str(settings.get("data.path"))).name
        is_kept = own.name.startswith("rows-") and RUN_ENTRIES.fullmatch(own.name) and own.is_file()
        return settings | {"data.path": str(own)} if is_kept else settings


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


def run_around(path: Path) -> RunFolder | None:
    """The run that `path` is, or whose export or checkpoint it is."""
    path = path.expanduser().absolute()
    up = 1 if path.name == "export" else 2 if path.parent.name == "checkpoints" else 0
    folder = RunFolder(str([path, *path.parents][up]))
    return folder if folder.has_config() else None
