"""The run folder: what lies where, who may write to it, and which settings a resume may change."""

import contextlib
import dataclasses
import fcntl
import importlib.metadata
import os
from collections.abc import Iterator
from pathlib import Path

import yaml

import dflash_jax
from dflash_jax import settings
from dflash_jax.config import Config
from dflash_jax.errors import UserError
from dflash_jax.files import check_version, recover_folder, write_text
from dflash_jax.settings import Settings

FORMAT_VERSION = 1
# What a run did that was stored before a key existed, where that is not the key's default.
_BEFORE_THE_KEY = {"loss.vocabulary": "all"}
_PACKAGES = ("jax", "flax", "optax", "orbax-checkpoint", "torch", "transformers")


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
        with self._lock.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(
                    f"Another run is using {self.path}. Wait for it, or name another --out."
                ) from None
            recover_folder(self.export)
            yield

    def has_config(self) -> bool:
        return self.config.is_file() and "format_version" in settings.read_yaml(self.config)

    def stored_config(self) -> Config:
        if not self.has_config():
            raise UserError(f"{self.path} is not a run: it has no config.yaml of one.")
        return settings.build(self.stored_settings())

    def has_checkpoint(self) -> bool:
        return self.checkpoints.is_dir() and any(map(str.isdigit, os.listdir(self.checkpoints)))

    def stored_settings(self) -> Settings:
        stored = settings.flatten(settings.read_yaml(self.config))
        check_version(stored.pop("format_version", None), FORMAT_VERSION, self.config)
        stored.pop("versions", None)
        try:
            return settings.check(_BEFORE_THE_KEY | stored)
        except UserError as error:
            raise UserError(f"{self.config}: {error}") from None

    def configure(self, given: Settings) -> Config:
        """A new run's config, or the stored one with what may change. No newer default enters."""
        if not self.has_checkpoint():
            return settings.build(given)
        stored = self.stored_settings()
        fixed = {key for key in given if settings.KEYS[key].metadata["fixed"]}
        for key in sorted(fixed):
            if (value := given[key]) not in (None, stored.get(key)):
                raise UserError(
                    f"{key} is {stored.get(key)} in the run {self.path} and cannot become {value}. "
                    "Leave it out, or name another --out."
                )
        free = {key: value for key, value in given.items() if key not in fixed}
        return settings.build(settings.overlay(stored, free))

    def write_config(self, config: Config) -> None:
        versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
        versions = {"dflash_jax": dflash_jax.__version__, **versions}
        tree = {
            "format_version": FORMAT_VERSION,
            **dataclasses.asdict(config),
            "versions": versions,
        }
        write_text(self.config, yaml.safe_dump(tree, sort_keys=False, allow_unicode=True))


def run_around(path: Path) -> RunFolder | None:
    """The run that `path` is, or whose export or checkpoint it is."""
    path = path.expanduser().absolute()
    up = 1 if path.name == "export" else 2 if path.parent.name == "checkpoints" else 0
    folder = RunFolder(str([path, *path.parents][up]))
    return folder if folder.has_config() else None
