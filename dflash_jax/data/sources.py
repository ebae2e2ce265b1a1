"""From what `data.path` says to files: a file, a folder, a glob or a hub id, or several of them."""

import contextlib
import dataclasses
import functools
import glob
import hashlib
import importlib.util
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from jaxtyping import Bool

from dflash_jax.config.keys import Settings
from dflash_jax.config.schema import DataConfig
from dflash_jax.data.chats import Chat, Forms
from dflash_jax.data.conversations import Conversations
from dflash_jax.data.images.access import ImageAccess
from dflash_jax.data.images.parts import images_of
from dflash_jax.data.readers import read_rows
from dflash_jax.data.rows import BadRow, Row
from dflash_jax.errors import UserError, did_you_mean, first_line
from dflash_jax.files import RUN_ENTRIES, RUN_LOCK, digest
from dflash_jax.frontend import Advance, progress
from dflash_jax.logs import log

_DATA_FILE = re.compile(r"\.((jsonl?|ndjson)(\.(gz|zstd?))?|parquet|arrow)$", re.IGNORECASE)
_TABLE_FILE = re.compile(r"\.[ct]sv(\.(gz|zstd?))?$", re.IGNORECASE)
_NOT_ROWS = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))??(?::([\w.-]+))?")


class Source(Protocol):
    """Files, or rows in memory."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int:
        """What the amounts that `rows` passes to `advance` add up to."""

    @property
    def hashes(self) -> list[str]: ...

    def rows(self, advance: Advance) -> Iterator[Row]: ...


@dataclasses.dataclass(frozen=True)
class Files:
    name: str  # as a run stores it: an absolute path or glob, or a hub id
    paths: tuple[Path, ...]

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.paths)

    @functools.cached_property
    def hashes(self) -> list[str]:
        return [_hash(path) for path in self.paths]

    def rows(self, advance: Advance) -> Iterator[Row]:
        for path in self.paths:
            yield from read_rows(path, advance)


@dataclasses.dataclass(frozen=True)
class Dataset:
    """The sources' rows, with each answer in one of them only.

    With `max_rows` they are a sample, which only the seed decides.
    """

    sources: tuple[Source, ...]
    max_rows: int | None = None
    seed: int = 0
    columns: Mapping[Any, Any] | None = None  # the setting `data.columns`
    where: Mapping[str, Any] | None = None
    image_root: str | None = None
    fetch_images: bool = False
    is_final: bool = False  # its rows are ours, or have been through this once
    # By the sources. Copies with another `max_rows` share it.
    _indexed: dict[Any, Conversations] = dataclasses.field(default_factory=dict, compare=False)

    def __str__(self) -> str:
        return ", ".join(source.name for source in self.sources)

    @property
    def setting(self) -> str | list[str]:
        names = [source.name for source in self.sources]
        return names if len(names) > 1 else names[0]

    @property
    def size(self) -> int:
        return sum(source.size for source in self.sources)

    def forms(self) -> Forms:
        return Forms(self.columns, ImageAccess(self.image_root, self.fetch_images))

    @property
    def has_images(self) -> bool:
        return self._conversations().has_images

    def images_hash(self) -> str:
        """Of the files that its rows name. Web addresses are known by name alone."""
        summed, forms, access = hashlib.sha256(), self.forms(), ImageAccess(self.image_root)
        for _, row in self.rows():
            with contextlib.suppress(BadRow):
                example = forms.example_of(row.parse())
                for name in images_of(example.messages) if isinstance(example, Chat) else ():
                    summed.update(b"" if name.startswith("data:") else access.read(name, row.place))
        return summed.hexdigest()

    def content_hash(self) -> str:
        """Blind to where the files lie. For one whole file it is that file's SHA-256."""
        hashes = [source.hashes for source in self.sources]
        if self.where:
            return digest(hashes, self.max_rows, self.seed, self.where)
        if self.max_rows:
            return digest(hashes, self.max_rows, self.seed)
        return hashes[0][0] if sum(map(len, hashes)) == 1 else digest(hashes)

    def rows(self, advance: Advance = lambda size: None) -> Iterator[tuple[int, Row]]:
        """Each row, with the number of its source."""
        if (chosen := self.sample()) is None:
            return self._all_rows(advance)
        return (row for row, wanted in zip(self._all_rows(advance), chosen, strict=True) if wanted)

    def sample(self) -> Bool[np.ndarray, " rows"] | None:
        """Which of all rows `max_rows` takes."""
        if not self.max_rows:
            return None
        chosen = np.zeros(count := self.count_all(), bool)
        chosen[np.random.default_rng([self.seed, 2]).permutation(count)[: self.max_rows]] = True
        return chosen

    def count_all(self) -> int:
        """The rows, whatever `max_rows` is."""
        if self.is_final:
            return sum(1 for _ in self._as_stored(lambda size: None))
        return int(self._conversations().is_kept.sum())

    def _all_rows(self, advance: Advance) -> Iterator[tuple[int, Row]]:
        rows = self._as_stored(advance)
        return rows if self.is_final else self._conversations().rows(rows)

    def _conversations(self) -> Conversations:
        if self.sources not in self._indexed:
            with progress("Reading", self.size) as read:
                again = functools.partial(self._as_stored, read)
                self._indexed[self.sources] = Conversations(again, self.columns, self.where or {})
        return self._indexed[self.sources]

    def _as_stored(self, advance: Advance) -> Iterator[tuple[int, Row]]:
        for number, source in enumerate(self.sources):
            for row in source.rows(advance):
                yield from ((number, part) for part in _instances(row))


def reading(asked: DataConfig) -> dict[str, Any]:
    """The fields of a `Dataset` that say how its rows are read."""
    return asked.model_dump(include={"columns", "where", "image_root", "fetch_images"})


def eval_data_of(asked: DataConfig) -> Dataset | None:
    """`data.where` chooses among the rows to train on, and not among these."""
    if not asked.eval_path:
        return None
    return find_data("data.eval_path", asked.eval_path, **reading(asked) | {"where": None})


def with_vision(settings: Settings, *datasets: Dataset | None) -> Settings:
    """The settings with `target.vision`, if that is open and some row has an image."""
    is_wanted = settings.get("target.vision") is None and any(x and x.has_images for x in datasets)
    return settings | {"target.vision": True} if is_wanted else settings


def _instances(row: Row) -> list[Row]:
    """Self-Instruct keeps an instruction's inputs and outputs in a list. Each is a row."""
    if '"instances"' not in row.text:
        return [row]
    try:
        fields = row.parse()
    except BadRow:
        return [row]
    instances = fields.get("instances") if isinstance(fields, dict) else None
    if not (instances and isinstance(instances, list) and all(type(i) is dict for i in instances)):
        return [row]
    del fields["instances"]
    return [Row(row.place, json.dumps(fields | instance)) for instance in instances]


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def find_data(key: str, names: str | Sequence[str], **options: Any) -> Dataset:
    """`key` is the setting that `names` came from, and `options` are fields of the result."""
    if isinstance(names, str):
        listed = "," in names and not _local_files(names)
        names = [name.strip() for name in names.strip("[]").split(",")] if listed else [names]
    return Dataset(tuple(_find_source(key, name) for name in names), **options)


def _local_files(name: str) -> list[Path]:
    name = os.path.expanduser(name)
    if os.path.isfile(name):
        return [Path(name)]
    files = []
    for path in map(Path, [name] if os.path.exists(name) else glob.glob(name, recursive=True)):
        files += _files_below(path) if path.is_dir() else [path] * path.is_file()
    return sorted({path for path in files if not _written_by_a_run(path)})


def _files_below(folder: Path) -> list[Path]:
    """CSV files count only where there are no others, since they often describe the data."""
    shown = [
        path
        for path in folder.rglob("*")
        if path.name not in _NOT_ROWS
        and not any(part[0] == "." for part in path.relative_to(folder).parts)
        and path.is_file()
        and not _written_by_a_run(path)
    ]
    files, tables = (
        [p for p in shown if kind.search(p.name)] for kind in (_DATA_FILE, _TABLE_FILE)
    )
    if files and tables:
        log.warning("%s is not read with its folder. To read it, name it too", tables[0])
    return files or tables


def _written_by_a_run(path: Path) -> bool:
    path = path.absolute()
    return any(
        RUN_ENTRIES.fullmatch(entry.name) and (entry.parent / RUN_LOCK).exists()
        for entry in (path, *path.parents)
    )


def _find_source(key: str, name: str) -> Files:
    path = os.path.abspath(os.path.expanduser(name))
    if name and (files := _local_files(name)):
        return Files(path, tuple(files))
    if name and os.path.isdir(path):
        raise UserError(f"{key}: the folder {name} holds no JSON, CSV, Parquet or Arrow file.")
    if os.path.exists(path):
        raise UserError(f"{key}: {name!r} is no regular file. Data is read twice; save it first.")
    folder = os.path.dirname(path)
    if (hub := _HUB_ID.fullmatch(name)) and not (
        _DATA_FILE.search(name) or _TABLE_FILE.search(name) or os.path.isdir(folder)
    ):
        return Files(name, _download(key, *hub.groups()))
    near = glob.glob(os.path.join(glob.escape(os.path.dirname(name)), "*.json*"))[:20]
    raise UserError(f"{key}: no file {name}. {did_you_mean(name, near) if near else ''}".strip())


def _download(key: str, name: str, subset: str | None, split: str | None) -> tuple[Path, ...]:
    if not importlib.util.find_spec("datasets"):
        raise UserError(
            f"{key}: no file {name}. To read it from the hub, install the `datasets` extra."
        )
    import datasets

    try:
        dataset = datasets.load_dataset(name, subset, split=split or "train")
    except Exception as error:  # datasets and the hub raise many kinds
        raise UserError(
            f"{key}: {name} is no file, and the hub says: {first_line(error).rstrip('.')}. A hub "
            "id is OWNER/NAME, OWNER/NAME:SPLIT or OWNER/NAME:SUBSET:SPLIT."
        ) from None
    log.info("%s: %s rows from the hub", name, f"{len(dataset):,}")
    return tuple(Path(file["filename"]) for file in dataset.cache_files)


def is_prose(name: str | os.PathLike[str]) -> bool:
    """Whether this is a prompt rather than the name of data, even a mistyped one."""
    if not isinstance(name, str) or os.path.exists(os.path.expanduser(name)):
        return False
    if (
        re.fullmatch(r"[^\n]*\.(txt|gz|zstd?)", name)
        or _DATA_FILE.search(name)
        or _TABLE_FILE.search(name)
    ):
        return False
    return not name.startswith(("/", "./", "../", "~/")) and bool(
        re.search(r"\s|[?!]$|[^\x00-\x7f]", name)
    )
