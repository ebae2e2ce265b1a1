"""Keeping the features that the decoder has computed for the chats that it writes."""

import collections
from collections.abc import Callable
from typing import NamedTuple

from dflash_jax.data.chats import Chat
from dflash_jax.data.written import WRITTEN
from dflash_jax.decoding.interface import Request
from dflash_jax.features.kept import KeptFeatures


class _Turn(NamedTuple):
    tokens: list[int]  # of its prompt and its answer
    answer: list[int]

    def opens(self, later: "_Turn") -> bool:
        """Whether the two make one document, which the later turn's features cover."""
        count = len(self.tokens)
        return count < len(later.tokens) and later.tokens[:count] == self.tokens


class Capture:
    """`decoder_bytes` is what a decoder may take of each GPU, so that training fits beside it."""

    def __init__(
        self,
        kept: KeptFeatures,
        taps: tuple[int, ...],
        decoder_bytes: float,
        now: Callable[[], float],
    ) -> None:
        self.kept, self.taps, self.decoder_bytes, self._now = kept, taps, decoder_bytes, now
        self._began: float | None = None
        self._under_way = set[Request]()
        self.tokens = 0  # of the chats that have ended
        self.takes_turns = False  # with training
        self._turns = collections.defaultdict[int, list[_Turn]](list)  # by the number of their row

    @property
    def token_seconds(self) -> float:
        """What a token of a chat has taken so far. Those under way count, since many end at once."""
        begun = sum(request.length for request in self._under_way if request.answer)
        return max(self._now() - (self._began or 0.0), 1e-3) / (self.tokens + begun)

    def asked(self, request: Request) -> None:
        self._began = self._now() if self._began is None else self._began
        self._under_way.add(request)
        request.wants_features = True

    def answered(self, number: int, request: Request) -> None:
        """The chat may yet drop this answer, and so end with the one before."""
        self._under_way.remove(request)
        self._keep_only(number, _whole(self._turns[number]))
        self._turns[number].append(turn := _Turn(request.prompt + request.answer, request.answer))
        if request.take_features:
            self.kept.put_written(turn.tokens, request.take_features())

    def ended(self, number: int, chat: Chat | None) -> None:
        answers = [m[WRITTEN].get("ids") for m in (chat.messages if chat else ()) if WRITTEN in m]
        self._keep_only(number, _whole([x for x in self._turns[number] if x.answer in answers]))
        self.tokens += sum(len(turn.tokens) for turn in self._turns.pop(number))

    def _keep_only(self, number: int, wanted: list[_Turn]) -> None:
        for turn in self._turns[number]:
            if turn not in wanted:
                self.kept.drop_written(turn.tokens)
        self._turns[number] = wanted


def _whole(turns: list[_Turn]) -> list[_Turn]:
    return [turn for turn in turns if not any(map(turn.opens, turns))]
