"""Chats whose questions are with servers. Only the requests run on other threads."""

import collections
import contextlib
import functools
import queue
import time
from collections.abc import Callable, Iterable

from dflash_jax.data.messages import Message
from dflash_jax.data.rows import BadRow
from dflash_jax.errors import UserError
from dflash_jax.generation.chats import (
    OUT_OF_TIME,
    ChatInProgress,
    Question,
    Reply,
    Result,
    advance,
)
from dflash_jax.generation.deadline import Deadline
from dflash_jax.servers.endpoints import Endpoint
from dflash_jax.servers.hedging import HedgedRequest, HedgedRequests

_GRACE, _LEAST_GRACE = 0.2, 1.0  # for answers under way at the deadline: of the time, and seconds
_POLL = 0.1  # seconds


class ChatsOnServers:
    """`reply(question, tried)` asks the servers. Its length is that of the unfinished chats."""

    def __init__(
        self,
        hedging: HedgedRequests,
        reply: Callable[[Question, list[Endpoint]], Message],
        deadline: Deadline,
    ) -> None:
        self._hedging, self._reply, self._deadline = hedging, reply, deadline
        self._last_call = Deadline(
            deadline.at + max(_GRACE * deadline.left, _LEAST_GRACE), deadline.now
        )
        self._asking: dict[HedgedRequest, ChatInProgress] = {}
        self._answered = queue.SimpleQueue[HedgedRequest]()
        self._ended = collections.deque[Result | UserError]()
        self._reviewed = time.monotonic()

    def __len__(self) -> int:
        return len(self._asking) + len(self._ended)

    def begin(self, chats: Iterable[ChatInProgress]) -> None:
        for chat in chats:
            self._go_on(chat, None)

    def next_result(self) -> Result | UserError:
        """Waits until a chat ends, or a request shows that no server can be used."""
        while not self._ended:
            if self._last_call.has_passed and self._answered.empty():
                self._go_on(self._asking.popitem()[1], BadRow(OUT_OF_TIME, ""))
                continue
            with contextlib.suppress(queue.Empty):
                self._take(self._answered.get(timeout=_POLL))
            if time.monotonic() > self._reviewed + _POLL:
                self._hedging.resend_late(self._asking)
                self._reviewed = time.monotonic()
        return self._ended.popleft()

    def _take(self, request: HedgedRequest) -> None:
        if not (chat := self._asking.pop(request, None)):  # it came too late
            return
        try:
            self._go_on(chat, request.reply.result())
        except BadRow as bad:
            self._go_on(chat, bad)
        except UserError as failure:
            self._ended.append(failure)
            self._go_on(chat, BadRow(OUT_OF_TIME, ""))  # which keeps its earlier answers

    def _go_on(self, chat: ChatInProgress, reply: Reply | None) -> None:
        step = advance(chat, reply)
        while isinstance(step, Question) and self._deadline.has_passed:
            step = advance(chat, BadRow(OUT_OF_TIME, ""))
        if isinstance(step, Result):
            return self._ended.append(step)
        request = self._hedging.start(functools.partial(self._reply, step))
        self._asking[request] = chat
        request.reply.add_done_callback(lambda _: self._answered.put(request))
