"""The token store: documents tokenized once, memory-mapped afterwards.

store.json       format version, fingerprint and counts
tokens.bin       int32, all documents end to end
supervised.bin   one byte per token
documents.bin    per document: its length, and a hash of its chat's first prompt
"""

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from dflash_jax.errors import UserError
from dflash_jax.files import check_version, read_json

FORMAT_VERSION = 1
_DOCUMENT = np.dtype([("length", "<i8"), ("group", "<u8")])


class TokenStore:
    def __init__(self, folder: Path) -> None:
        self.record = read_json(folder / "store.json")
        check_version(self.record.get("format_version"), FORMAT_VERSION, folder)
        damaged = UserError(f"The token store {folder} is damaged. Delete it to have it rebuilt.")
        try:
            self.fingerprint: str = self.record["fingerprint"]
            self.summary: dict[str, Any] = self.record["summary"]
            self.tokens = np.memmap(folder / "tokens.bin", "<i4", "r")
            self.supervised = np.memmap(folder / "supervised.bin", np.bool_, "r")
            documents = np.fromfile(folder / "documents.bin", _DOCUMENT)
        except (KeyError, OSError, ValueError):
            raise damaged from None
        self.lengths, self.groups = documents["length"], documents["group"]
        self.offsets = np.concatenate([[0], np.cumsum(self.lengths)])
        if not self.offsets[-1] == len(self.tokens) == len(self.supervised):
            raise damaged

    def span(self, document: int) -> slice:
        return slice(self.offsets[document], self.offsets[document + 1])

    def split(self, prompts: int) -> tuple[Int[np.ndarray, " documents"], list[list[int]]]:
        """The documents to train on, and held-out prompts.

        Chats that open with the same prompt fall on the same side, whatever the seed.
        """
        groups, first = np.unique(self.groups, return_index=True)
        held_out = []
        for document in first[:prompts]:
            span = self.span(document)
            held_out.append(self.tokens[span][: self.supervised[span].argmax()].tolist())
        return np.flatnonzero(~np.isin(self.groups, groups[:prompts])), held_out

    def used_tokens(self, vocabulary: int) -> Bool[np.ndarray, " V"]:
        used = np.zeros(vocabulary, bool)
        for start in range(0, len(self.tokens), 1 << 24):
            used[self.tokens[start : start + (1 << 24)]] = True
        return used


class StoreWriter:
    def __init__(self, tokens: Any, supervised: Any, documents: Any) -> None:
        self._tokens, self._supervised, self._documents = tokens, supervised, documents

    def add(self, tokens: np.ndarray, supervised: np.ndarray, group: int) -> None:
        self._tokens.write(tokens.astype("<i4").tobytes())
        self._supervised.write(supervised.tobytes())
        self._documents.write(np.array((len(tokens), group), _DOCUMENT).tobytes())


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[StoreWriter]:
    with contextlib.ExitStack() as stack:
        names = "tokens", "supervised", "documents"
        yield StoreWriter(*(stack.enter_context((folder / f"{n}.bin").open("wb")) for n in names))


def group_of(tokens: np.ndarray, supervised: np.ndarray) -> int:
    prompt = tokens[: supervised.argmax()].astype("<i4").tobytes()
    return int.from_bytes(hashlib.blake2b(prompt, digest_size=8).digest(), "little")
