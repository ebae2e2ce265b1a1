"""Images among tokens, and the bytes behind them.

The rows of an image are negative tokens that spell a hash of its bytes. So whatever knows a prompt
by its tokens, be it a fingerprint, a cache or a held-out group, also knows its images.
"""

import hashlib
import os
import struct
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from jaxtyping import Int

from dflash_jax.errors import UserError

IMAGES_FILE = "images.bin"  # of a token store: for each image its name, its length and its bytes
_HEADER = struct.Struct("<QQ")
_BITS = 30  # of the name, in the first row and in each further one
_MOST_IN_MEMORY = 1 << 28

Tokens = Sequence[int] | Int[np.ndarray, " length"]


def name_of(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little") >> 64 - 2 * _BITS


def rows_of(name: int, count: int) -> list[int]:
    high, low = divmod(name, 1 << _BITS)
    return [-1 - (1 << _BITS) - high, *[-1 - low] * (count - 1)]


def has_images(tokens: Tokens) -> bool:
    return bool(len(tokens)) and np.min(tokens) < 0


def images_in(tokens: Tokens) -> list[tuple[int, Int[np.ndarray, " rows"]]]:
    """Each image's name and the positions of its rows, between which there may be other tokens."""
    ids = np.asarray(tokens)
    rows = np.flatnonzero(ids < 0)
    each = np.split(rows, np.flatnonzero(ids[rows] < -(1 << _BITS)))[1:]
    halves = [(-1 - (1 << _BITS) - int(ids[x[0]]), -1 - int(ids[x[-1]])) for x in each]
    return [((high << _BITS) + low, x) for (high, low), x in zip(halves, each, strict=True)]


def plain(tokens: Tokens, placeholder: int) -> Int[np.ndarray, " length"]:
    return np.where(np.asarray(tokens) < 0, placeholder, tokens).astype(np.int64)


def write_images(file: IO[bytes], images: Mapping[int, bytes]) -> None:
    for name, data in images.items():
        file.writelines([_HEADER.pack(name, len(data)), data])


class ImageShelf:
    """Images by name: in a token store, or else in memory and a temporary file."""

    def __init__(self) -> None:
        self._fresh: dict[int, bytes] = {}
        self._new = set[int]()
        self._places: dict[int, tuple[IO[bytes], int, int]] = {}
        self._spool: IO[bytes] | None = None
        self._lock, self._size = threading.Lock(), 0

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageShelf, ()  # a worker hands its own back

    def put(self, name: int, data: bytes, is_new: bool = True) -> None:
        with self._lock:
            self._fresh[name], self._size = data, self._size + len(data)
            self._new |= {name} if is_new else set()

    def take_new(self) -> dict[int, bytes]:
        """Those that were put since the last call."""
        with self._lock:
            names, self._new = self._new, set()
        new = {name: self.get(name) for name in names}
        self.settle()
        return new

    def settle(self) -> None:
        """Moves them out of memory, if they are many."""
        with self._lock:
            if self._size > _MOST_IN_MEMORY:
                self._spool = file = self._spool or tempfile.TemporaryFile()  # noqa: SIM115
                start = file.seek(0, os.SEEK_END)
                write_images(file, {n: x for n, x in self._fresh.items() if n not in self._places})
                self._index(file, start)
                self._fresh, self._size = {}, 0

    def mount(self, store: Path) -> None:
        if (store / IMAGES_FILE).exists():
            self._index((store / IMAGES_FILE).open("rb"), 0)

    def get(self, name: int) -> bytes:
        with self._lock:
            data = self._fresh.get(name, b"")
        if not data and name in self._places:
            file, offset, length = self._places[name]
            data = os.pread(file.fileno(), length, offset)
        if name_of(data) != name:
            raise UserError(
                f"The run's tokens/{IMAGES_FILE} is damaged. Delete tokens/ to have it rebuilt."
            )
        return data

    def _index(self, file: IO[bytes], offset: int) -> None:
        file.flush()
        end = os.fstat(file.fileno()).st_size
        while offset + _HEADER.size <= end:
            name, length = _HEADER.unpack(os.pread(file.fileno(), _HEADER.size, offset))
            self._places[name] = file, (offset := offset + _HEADER.size), min(length, end - offset)
            offset += length
