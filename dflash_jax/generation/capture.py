"""Keeping the features that the decoder has computed for the chats that it writes."""

import collections
from collections.abc import Callable
from typing import NamedTuple

from dflash_jax.data.chats import Chat
from dflash_jax.data.packs import lead_before
from dflash_jax.data.written import WRITTEN
from dflash_jax.decoding.interface import Request
from dflash_jax.features.kept import KeptFeatures


class _Turn(NamedTuple):
    tokens: list[int]  # of its prompt and its answer
    answer: list[int]
    lead: int  # of its document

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
        reach: int | None,
        decoder_bytes: float,
        now: Callable[[], float],
    ) -> None:
        self.kept, self.taps, self.decoder_bytes, self._now = kept, taps, decoder_bytes, now
        self._reach = reach
        self._began: float | None = None
        self._under_way = set[Request]()
        self.tokens = 0  # of the chats that have ended
        self.takes_turns = False  # with training
        self._turns = collections.defaultdict[int, list[_Turn]](list)  # by the number of their row

    @property
    def token_seconds(self) -> float:
        """What a chat's token has taken so far. Those under way count, as many end at once."""
        going = (request for request in self._under_way if request.answer)
        begun = sum(x.length - lead_before(len(x.prompt), self._reach) for x in going)
        return max(self._now() - (self._began or 0.0), 1e-3) / (self.tokens + begun)

    def asked(self, request: Request) -> None:
        self._began = self._now() if self._began is None else self._began
        self._under_way.add(request)
        request.wants_features = True

    def answered(self, number: int, request: Request) -> None:
        """The chat may yet drop this answer, and so end with the one before."""
        self._under_way.remove(request)
        self._keep_only(number, _whole(self._turns[number]))
        turn = _Turn(
            request.prompt + request.answer,
            request.answer,
            lead_before(len(request.prompt), self._reach),
        )
        if (earlier := self._turns[number]) and earlier[-1].opens(turn):
            turn = turn._replace(lead=earlier[-1].lead)
        earlier.append(turn)
        if request.take_features:
            self.kept.put_written(turn.tokens, request.take_features(turn.lead))

    def ended(self, number: int, chat: Chat | None) -> None:
        answers = [m[WRITTEN].get("ids") for m in (chat.messages if chat else ()) if WRITTEN in m]
        self._keep_only(number, _whole([x for x in self._turns[number] if x.answer in answers]))
        self.tokens += sum(len(turn.tokens) - turn.lead for turn in self._turns.pop(number))

    def _keep_only(self, number: int, wanted: list[_Turn]) -> None:
        for turn in self._turns[number]:
            if turn not in wanted:
                self.kept.drop_written(turn.tokens)
        self._turns[number] = wanted


def _whole(turns: list[_Turn]) -> list[_Turn]:
    return [turn for turn in turns if not any(map(turn.opens, turns))]
