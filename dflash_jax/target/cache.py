"""The target's features on disk, so that later epochs and sweeps do not run it.

FOLDER/KEY/cache.json     format version, and how many documents are safely written
FOLDER/KEY/features.bin   one row per token of the token store, in the target's dtype
"""

import fcntl
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from dflash_jax.data.packs import Pack, fill_packs, pack_of
from dflash_jax.data.store import TokenStore
from dflash_jax.errors import UserError
from dflash_jax.files import check_version, read_json, write_json
from dflash_jax.frontend import progress
from dflash_jax.logs import log
from dflash_jax.target.features import FeatureSource

FORMAT_VERSION = 1
_COMMIT_BYTES = 1 << 27


class FeatureCache:
    """`folder` must be named after everything that decides the features."""

    def __init__(self, folder: Path, store: TokenStore, width: int, dtype: torch.dtype) -> None:
        self._folder, self._store, self._dtype = folder, store, dtype
        self._row_bytes = width * dtype.itemsize
        self._shape = len(store.tokens), self._row_bytes
        self._file = folder / "features.bin"

    def fill(self, sources: Sequence[FeatureSource], size: int) -> None:
        """Write what is missing. Another run that is filling the same cache is waited for."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._file.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            total = self._shape[0] * self._row_bytes
            done = self._documents_done() if self._file.stat().st_size == total else 0
            log.info("feature cache: %.2f GiB in %s", total / 2**30, self._folder)
            if not done:
                self._reserve(file.fileno(), total)
            if done < len(self._store.lengths):
                self._write(sources, size, done)
        self._rows = np.memmap(self._file, np.uint8, "r", shape=self._shape)

    def _documents_done(self) -> int:
        path = self._folder / "cache.json"
        if not path.exists():
            return 0
        record = read_json(path)
        check_version(record.get("format_version"), FORMAT_VERSION, self._folder)
        return record["documents"]

    def _record(self, documents: int) -> None:
        record = {"format_version": FORMAT_VERSION, "documents": documents}
        write_json(self._folder / "cache.json", record)

    def _reserve(self, descriptor: int, total: int) -> None:
        self._record(0)
        os.ftruncate(descriptor, 0)
        if total > (free := shutil.disk_usage(self._folder).free):
            raise UserError(
                f"The feature cache needs {total / 2**30:.1f} GiB, and {self._folder} has "
                f"{free / 2**30:.1f} GiB free. Point data.feature_cache elsewhere, or unset it."
            )
        os.ftruncate(descriptor, total)

    def _write(self, sources: Sequence[FeatureSource], size: int, done: int) -> None:
        store = self._store
        with (
            self._file.open("r+b") as file,
            progress("Caching features", store.offsets[-1], store.offsets[done]) as advance,
        ):
            while done < len(store.lengths):
                reach = store.offsets[done] + max(16 * size, _COMMIT_BYTES // self._row_bytes)
                stop = int(np.searchsorted(store.offsets, reach, "right")) - 1
                groups = fill_packs(store.lengths[done:stop].tolist(), size)
                for first in range(0, len(groups), len(sources)):
                    chosen = groups[first : first + len(sources)]
                    packs = [pack_of(store, [done + i for i in group], size) for group in chosen]
                    runs = zip(sources, packs, strict=False)
                    for pack, features in [(p, source.features(p)) for source, p in runs]:
                        rows = features.cpu().view(torch.uint8).numpy()
                        for stored, packed in self._spans(pack):
                            file.seek(stored.start * self._row_bytes)
                            file.write(rows[packed].data)
                        advance(pack.used)
                file.flush()
                os.fsync(file.fileno())
                self._record(done := stop)

    def _spans(self, pack: Pack) -> list[tuple[slice, slice]]:
        """Where each document of a pack lies in the cache, and where in the pack."""
        spans, start = [], 0
        for document in pack.documents:
            stop = start + self._store.lengths[document]
            spans.append((self._store.span(document), slice(start, stop)))
            start = stop
        return spans

    def features(self, pack: Pack) -> Float[Tensor, "T F"]:
        rows = np.zeros((len(pack.tokens), self._row_bytes), np.uint8)
        for stored, packed in self._spans(pack):
            rows[packed] = self._rows[stored]
        return torch.from_numpy(rows).view(self._dtype)
