"""Features that stay in memory: the replicas' GPUs' spare memory, and then the host's."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from dflash_jax.data.packs import Pack
from dflash_jax.target.gpus import pin_in_parallel

HOST = -1  # in place of a GPU's number
_PAGE = 32  # tokens
_CHUNK_BYTES = 1 << 28  # taken at a time; torch rounds pinned memory up to a power of two


class _Stretch(NamedTuple):
    """The features of consecutive tokens."""

    device: torch.device  # whose queue alone reads and writes its pages
    pages: list[Float[Tensor, "PAGE F"]]
    length: int

    def filled_pages(self) -> list[Float[Tensor, "n F"]]:
        return [*self.pages[:-1], self.pages[-1][: (self.length - 1) % _PAGE + 1]]


class KeptFeatures:
    """Holds packs, and chats that the target has just written. One thread uses it at a time.

    Args:
        spare: the bytes that it may still take, by GPU and for the `HOST`.
    """

    def __init__(self, width: int, dtype: torch.dtype, spare: dict[int, int]) -> None:
        if spare.keys() - {HOST}:
            pin_in_parallel()
        self._width, self._dtype, self.spare = width, dtype, spare
        self._page_bytes, self._pages = _PAGE * width * dtype.itemsize, 0
        self._free: dict[torch.device, list[Tensor]] = {}
        self._packs: dict[tuple[int, ...], list[_Stretch]] = {}  # by their documents
        self._written: dict[bytes, list[_Stretch]] = {}  # by their tokens, oldest first

    @property
    def total_bytes(self) -> int:
        """What it has taken, and may still take."""
        return self._pages * self._page_bytes + sum(self.spare.values())

    def holds(self, documents: Sequence[int]) -> bool:
        return tuple(documents) in self._packs

    def get(self, pack: Pack) -> Float[Tensor, "T F"] | None:
        if not (stretches := self._packs.get(tuple(pack.documents)) or self._adopt(pack)):
            return None
        size, device = len(pack.tokens), stretches[0].device
        found = torch.zeros(size, self._width, dtype=self._dtype, device=device)
        spans = found[: pack.used].split([stretch.length for stretch in stretches])
        for stretch, span in zip(stretches, spans, strict=True):
            own = (
                span
                if stretch.device == device
                else span.new_empty(span.shape, device=stretch.device)
            )
            _copy(own.split(_PAGE), stretch.filled_pages())
            span.copy_(own)
        return found

    def put(self, pack: Pack, features: Float[Tensor, "T F"]) -> None:
        """Does nothing if there is no room."""
        if stretch := self._copied(features[: pack.used]):
            self._packs[tuple(pack.documents)] = [stretch]

    def drop(self, pack: Pack) -> None:
        self._release(self._packs.pop(tuple(pack.documents), []))

    def put_written(self, tokens: Sequence[int], features: Float[Tensor, "length F"]) -> None:
        """They wait for the pack that has a document of these tokens, and are without its lead."""
        if stretch := self._copied(features):
            self._written.setdefault(_name(tokens), []).append(stretch)

    def drop_written(self, tokens: Sequence[int]) -> None:
        self._release(self._take_written(_name(tokens)))

    def _adopt(self, pack: Pack) -> list[_Stretch] | None:
        documents = pack.whole_documents() if self._written else []
        found = [x for tokens, _ in documents for x in self._take_written(_name(tokens))]
        if not found or [x.length for x in found] != [at.stop - at.start for _, at in documents]:
            self._release(found)
            return None
        self._packs[tuple(pack.documents)] = found
        return found

    def _take_written(self, name: bytes) -> list[_Stretch]:
        alike = self._written.get(name, [])
        if len(alike) == 1:
            del self._written[name]
        return [alike.pop()] if alike else []

    def _release(self, stretches: list[_Stretch]) -> None:
        for stretch in stretches:
            self._free[stretch.device] += stretch.pages

    def _copied(self, features: Float[Tensor, "length F"]) -> _Stretch | None:
        """The oldest chats give way, since no pack may ever ask for them."""
        parts, free = features.split(_PAGE), self._free.setdefault(features.device, [])
        while len(free) < len(parts):
            if self._grow(features.device):
                continue
            own = (name for name, x in self._written.items() if x[-1].device == features.device)
            if (oldest := next(own, None)) is None:
                return None
            self._release(self._take_written(oldest))
        stretch = _Stretch(features.device, [free.pop() for _ in parts], len(features))
        _copy(stretch.filled_pages(), parts)
        return stretch

    def _grow(self, device: torch.device) -> bool:
        on_gpu = device.type == "cuda"
        for place in [*[device.index] * on_gpu, HOST]:
            room = min(self.spare.get(place, 0), _CHUNK_BYTES)
            if count := room // self._page_bytes:
                where = torch.device("cpu") if place == HOST else device
                pinned = on_gpu and place == HOST
                shape = count, _PAGE, self._width
                chunk = torch.empty(shape, dtype=self._dtype, device=where, pin_memory=pinned)
                self._free[device] += chunk.unbind()
                self.spare[place] -= room
                self._pages += count
                return True
        return False


def _copy(places: Sequence[Tensor], parts: Sequence[Tensor]) -> None:
    """In one call, since after each a thread has to wait its turn in the interpreter."""
    torch._foreach_copy_(list(places), list(parts), non_blocking=True)


def _name(tokens: Sequence[int] | np.ndarray) -> bytes:
    return hashlib.blake2b(np.asarray(tokens, "<i4").tobytes(), digest_size=16).digest()
