"""The token store: documents tokenized once, memory-mapped afterwards.

store.json       format version, fingerprint, counts, the documents of each source, checksums,
                 the number of the rules that tokenized it, and the columns that were not used
tokens.bin       int32, all documents end to end
supervised.bin   one byte per token
documents.bin    per document: its length, and a hash of its chat's first prompt
"""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Int, UInt64

from dflash_jax import migrations
from dflash_jax.data.images.tokens import IMAGES_FILE
from dflash_jax.errors import UserError
from dflash_jax.files import checksum_of, read_json

DOCUMENT = np.dtype([("length", "<i8"), ("group", "<u8")])
COUNTS = "rows", "kept", "tokens", "supervised_tokens", "truncated"
_FILES = "tokens.bin", "supervised.bin", "documents.bin"
_OPENING = 32
_SINCE_LOGS = 4  # rules


class TokenStore:
    def __init__(self, folder: Path) -> None:
        record = read_record(folder)
        self._damaged = damaged = UserError(
            f"The token store {folder} is damaged. Delete it to have it rebuilt."
        )
        try:
            self.fingerprint: str = record["fingerprint"]
            self.summary: dict[str, Any] = record["summary"]
            self.rules, self.checksums = int(record["rules"]), record["checksums"]
            self.sources: list[int] = record["sources"]
            self.unused_columns = list(map(str, record["unused_columns"]))
            self.tokens = np.memmap(folder / "tokens.bin", "<i4", "r")
            self.supervised = np.memmap(folder / "supervised.bin", np.bool_, "r")
            documents = np.fromfile(folder / "documents.bin", DOCUMENT)
        except (KeyError, OSError, OverflowError, TypeError, ValueError):
            raise damaged from None
        self._has_images = (folder / IMAGES_FILE).exists()
        self.lengths, self.groups = documents["length"], documents["group"]
        self.offsets = np.concatenate([[0], np.cumsum(self.lengths)])
        if not (self.checksums == checksums(folder) and self._is_whole()):
            raise damaged

    def _is_whole(self) -> bool:
        def counts(values: Any) -> bool:
            return all(type(value) is int and value >= 0 for value in values)

        summary = self.summary
        return (
            isinstance(summary, dict)
            and isinstance(summary.get("skipped"), dict)
            and isinstance(self.sources, list)
            and counts([*map(summary.get, COUNTS), *summary["skipped"].values(), *self.sources])
            and sum(self.sources) == len(self.lengths)
            and bool(np.all((self.lengths > 1) & (self.lengths <= len(self.tokens))))
            and self.offsets[-1] == len(self.tokens) == len(self.supervised) == summary["tokens"]
        )

    def document(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """A document's tokens, and which of them are supervised."""
        return self.tokens[self.span(number)], self.supervised[self.span(number)]

    def span(self, document: int) -> slice:
        return slice(self.offsets[document], self.offsets[document + 1])

    def split(self, prompts: int) -> tuple[Int[np.ndarray, " documents"], list[list[int]]]:
        """The documents to train on, and held-out prompts.

        Chats that open with the same prompt fall on the same side, whatever the seed. The prompts
        are drawn from all their turns.
        """
        is_held_out = np.isin(self.groups, self.held_out_groups(prompts))
        turns: dict[int, np.ndarray] = {}
        documents = np.flatnonzero(is_held_out)
        for number in documents[np.argsort(self.groups[documents], kind="stable")].tolist():
            tokens, supervised = self.document(number)
            starts = np.flatnonzero(supervised[1:] & ~supervised[:-1]) + 1
            if not self.is_current or supervised[0]:
                turns.setdefault(int(self.groups[number]), tokens[: prompt_length(supervised)])
            else:
                turns |= {group_of_prompt(tokens[:start]): tokens[:start] for start in starts}
        every = list(turns.values())
        chosen = np.sort(np.random.default_rng(0).permutation(len(every))[:prompts])
        return np.flatnonzero(~is_held_out), [every[n].tolist() for n in chosen]

    def held_out_groups(self, count: int) -> UInt64[np.ndarray, " count"]:
        return np.unique(self.groups)[:count]

    @property
    def is_current(self) -> bool:
        """A run of 0.3 packs its documents whole, and evaluates on their first prompts."""
        return self.rules >= _SINCE_LOGS

    def by_source(self, documents: Int[np.ndarray, " documents"]) -> list[np.ndarray]:
        """Ascending documents, divided among their sources."""
        return np.split(documents, np.searchsorted(documents, np.cumsum(self.sources)[:-1]))

    def token_counts(
        self, vocabulary: int, documents: Int[np.ndarray, " documents"] | None = None
    ) -> Int[np.ndarray, " V"]:
        """How often each token occurs in these documents, or in all."""
        wanted = np.zeros(len(self.lengths), bool)
        wanted[slice(None) if documents is None else documents] = True
        counts = np.zeros(vocabulary, np.int64)
        for first in range(0, len(self.lengths), 4096):
            part = slice(first, min(first + 4096, len(self.lengths)))
            tokens = self.tokens[self.offsets[part.start] : self.offsets[part.stop]]
            tokens = tokens[np.repeat(wanted[part], self.lengths[part])]
            tokens = tokens[tokens >= 0] if self._has_images else tokens
            if len(tokens) and not 0 <= tokens.min() <= tokens.max() < vocabulary:
                raise self._damaged
            counts += np.bincount(tokens, minlength=vocabulary)
        return counts


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[Callable[..., None]]:
    """Yields `write(tokens, supervised, documents)`, which appends to the three files."""
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context((folder / name).open("wb")) for name in _FILES]

        def write(*arrays: np.ndarray) -> None:
            for file, array in zip(files, arrays, strict=True):
                file.write(array.tobytes())

        yield write


def read_record(folder: Path) -> dict[str, Any]:
    return migrations.token_store(read_json(folder / "store.json"), folder)


def checksums(folder: Path) -> list[int]:
    return [checksum_of(folder / name) for name in _FILES]


def prompt_length(supervised: Bool[np.ndarray, " length"]) -> int:
    """Plain text has no prompt, so its opening serves as one."""
    return int(supervised.argmax()) or min(_OPENING, len(supervised) // 2)


def group_of(tokens: np.ndarray, supervised: np.ndarray) -> int:
    return group_of_prompt(tokens[: prompt_length(supervised)])


def group_of_prompt(prompt: np.ndarray) -> int:
    summed = hashlib.blake2b(prompt.astype("<i4").tobytes(), digest_size=8)
    return int.from_bytes(summed.digest(), "little")
