"""The pages of the cache. Prompts that start alike share those of that start."""

import collections
import hashlib
from collections.abc import Sequence

import numpy as np

from dflash_jax.decoding.layout import PAGE


def page_names(tokens: Sequence[int]) -> list[bytes]:
    """For each full page, a hash of its tokens and of all before them."""
    ids, summed, names = np.array(tokens, np.int32), hashlib.blake2b(digest_size=16), []
    for page in ids[: len(ids) - len(ids) % PAGE].reshape(-1, PAGE):
        summed.update(page.data)
        names.append(summed.digest())
    return names


class Pages:
    """A named page keeps its contents after its last user, until no other page is free."""

    def __init__(self, count: int) -> None:
        self._blank = list(reversed(range(1, count)))  # page 0 takes padding
        self._idle = collections.OrderedDict[int, None]()  # the longest unused first
        self._users = [0] * count
        self._by_name: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def find(self, names: Sequence[bytes]) -> list[int]:
        """The pages of as many of the first names as are there."""
        found = []
        for name in names:
            if name not in self._by_name:
                break
            found.append(self._by_name[name])
        return found

    def unused(self, pages: Sequence[int]) -> int:
        return sum(page in self._idle for page in pages)

    def share(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._users[page] += 1

    def take(self) -> int:
        if not self._blank:
            page, _ = self._idle.popitem(last=False)
            del self._by_name[self._names.pop(page)]
            self._blank.append(page)
        self._users[self._blank[-1]] = 1
        return self._blank.pop()

    def name(self, pages: Sequence[int], names: Sequence[bytes]) -> None:
        for page, name in zip(pages, names, strict=False):
            if name not in self._by_name:
                self._by_name[name], self._names[page] = page, name

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # a prompt's end is the first to go
            self._users[page] -= 1
            if not self._users[page] and page in self._names:
                self._idle[page] = None
            elif not self._users[page]:
                self._blank.append(page)
