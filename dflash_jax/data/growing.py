"""The packs of a run that trains while its target still writes.

The token store holds the chats that were written before the first step, the head of the file. Later
lines are packed as they come. The file is their only record: each start packs them again.
"""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, NamedTuple, Protocol

import numpy as np

from dflash_jax.data.chats import Forms
from dflash_jax.data.encoder import Document, Encoder
from dflash_jax.data.packs import (
    Pack,
    PackStream,
    fill_packs,
    make_pack,
    packed_length,
    shuffled_pack,
)
from dflash_jax.data.rows import Row
from dflash_jax.data.store import TokenStore
from dflash_jax.data.tally import Skipped
from dflash_jax.data.workers import Encoded, encode_rows
from dflash_jax.frontend import Advance

LATER_GROUPS = "later.bin"  # beside the token store: the groups of the chats that it lacks
_PENDING = 4  # packs' worth of documents, from which full packs can be made


@dataclasses.dataclass(frozen=True)
class Lines:
    """A source of the whole lines between two offsets of a JSONL file that we have written."""

    path: Path
    start: int
    stop: int

    @property
    def name(self) -> str:
        return str(self.path)

    @property
    def size(self) -> int:
        return self.stop - self.start

    @functools.cached_property
    def hashes(self) -> list[str]:
        summed = hashlib.sha256()
        for _, line in self._lines():
            summed.update(line)
        return [summed.hexdigest()]

    def rows(self, advance: Advance) -> Iterator[Row]:
        for offset, line in self._lines():
            yield Row(f"{self.path}, at byte {offset}", line.decode(errors="surrogateescape"))
            advance(len(line))

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        with self.path.open("rb") as file:
            file.seek(offset := self.start)
            while offset < self.stop and (line := file.readline()):
                yield offset, line
                offset += len(line)


class Writing(Protocol):
    """The target, as it appends chats to a file."""

    path: Path
    head_bytes: int
    pack_seconds: float  # that the chats of a pack take
    rows: float  # that it will have written in the end, if nothing winds it up

    def write_chat(self) -> bool:
        """Returns False once there will be no more."""

    def wind_up(self) -> None:
        """The chats that are under way are the last."""


class _LaterPack(NamedTuple):
    offset: int  # in the scratch file, which has its tokens and then which are supervised
    lengths: list[int]
    first_document: int
    chats: int  # that had been read when it was made


class GrowingStream:
    """As a `PackStream`, whose first epoch has the head's packs and then the later ones in order.

    Args:
        left_out: the groups of chats that are not trained on.
        scratch: takes the later packs.
        groups: takes the groups of their chats.
    """

    def __init__(
        self,
        store: TokenStore,
        head: PackStream,
        writing: Writing,
        encoder: Encoder,
        left_out: Collection[int],
        seed: int,
        scratch: IO[bytes],
        groups: IO[bytes],
    ) -> None:
        self.head, self.writing, self._encoder, self._seed = head, writing, encoder, seed
        self._left_out, self._scratch, self._groups = set(left_out), scratch, groups
        self._read, self._next_document = writing.head_bytes, len(store.lengths)
        self._head_chats, self._last_group = store.summary["rows"], -1
        self.counts = {name: store.summary[name] for name in ("kept", "tokens")}
        self.size, self.has_ended = head.size, False
        self._pending: list[Document] = []
        self._later: list[_LaterPack] = []
        self._skipped = Skipped()
        self._catch_up()

    @property
    def per_epoch(self) -> int:
        """So far."""
        return self.head.per_epoch + len(self._later)

    def reach(self, packs: int) -> None:
        """Has chats written until there are so many packs, or no more chats."""
        while self.per_epoch < packs and not self.has_ended:
            goes_on = self.writing.write_chat()
            self._catch_up()
            if not goes_on:
                self._make_packs(leave_last=False)
                self.has_ended = True

    def expected_packs(self, seen: int = 0) -> float:
        """Of the whole epoch, as its first `seen` packs suggest. Short chats end first."""
        if self.has_ended and seen >= self.per_epoch:
            return self.per_epoch
        later = self._later[: max(seen - self.head.per_epoch, 0)]
        chats = later[-1].chats if later else self._head_chats
        packs = self.head.per_epoch + len(later)
        return packs * max(self.writing.rows / chats, 1)

    def __getitem__(self, index: int) -> Pack:
        if (number := self._number(index)) < self.head.per_epoch:
            return self.head[number]
        offset, lengths, *_ = self._later[number - self.head.per_epoch]
        used, ends = sum(lengths), np.cumsum(lengths)[:-1]
        stored = os.pread(self._scratch.fileno(), 5 * used, offset)
        tokens, supervised = np.frombuffer(stored, "<i4", used), np.frombuffer(stored, bool)[-used:]
        documents = zip(np.split(tokens, ends), np.split(supervised, ends), strict=True)
        return make_pack(documents, self.size, self.head.reach)._replace(
            documents=self.documents(index)
        )

    def documents(self, index: int) -> list[int]:
        if (number := self._number(index)) < self.head.per_epoch:
            return self.head.documents(number)
        _, lengths, first, _ = self._later[number - self.head.per_epoch]
        return list(range(first, first + len(lengths)))

    def _number(self, index: int) -> int:
        return index if index < self.per_epoch else shuffled_pack(self._seed, index, self.per_epoch)

    def _catch_up(self) -> None:
        lines = Lines(self.writing.path, self._read, self.writing.path.stat().st_size)
        rows = ((0, row) for row in lines.rows(lambda size: None))
        for part in encode_rows(rows, self._encoder, Forms()):
            self._take(part)
        self._read = lines.stop

    def _take(self, part: Encoded) -> None:
        for place, bad in part.skipped:
            self._skipped.add(place, bad)
        for name, data in part.images.items():
            self._encoder.vision.shelf.put(name, data, is_new=False)
            self._encoder.vision.shelf.settle()
        stop = 0
        for length, group in part.documents.tolist():
            span = slice(stop, stop := stop + length)
            self.counts["kept"] += group != self._last_group
            self.counts["tokens"] += length
            self._last_group = group
            if group not in self._left_out:
                self._groups.write(group.to_bytes(8, "little"))
                self._pending.append((part.tokens[span], part.supervised[span]))
                if sum(self._pending_lengths()) >= _PENDING * self.size:
                    self._make_packs(leave_last=True)

    def _pending_lengths(self) -> list[int]:
        return [packed_length(mask, self.size, self.head.reach) for _, mask in self._pending]

    def _make_packs(self, leave_last: bool) -> None:
        pending = self._pending
        packs = fill_packs(self._pending_lengths(), self.size)
        self._pending = [pending[n] for n in sorted(packs.pop())] if leave_last else []
        for pack in packs:
            tokens, supervised = zip(*(pending[n] for n in pack), strict=True)
            offset, lengths = self._scratch.tell(), list(map(len, tokens))
            self._scratch.writelines(array.tobytes() for array in (*tokens, *supervised))
            self._scratch.flush()
            self._groups.flush()
            self._later.append(
                _LaterPack(offset, lengths, self._next_document, self.counts["kept"])
            )
            self._next_document += len(pack)


def later_groups(store: Path) -> list[int]:
    """Those of the chats that a run has packed beyond the token store in this folder."""
    return np.fromfile(file, "<u8").tolist() if (file := store / LATER_GROUPS).exists() else []


Stream = PackStream | GrowingStream
