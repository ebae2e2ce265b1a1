"""Answers from copies of the target in this process. One thread keeps them all busy."""

import itertools
import time
from collections.abc import Callable, Generator, Iterator, Sequence

from dflash_jax.config.schema import Config
from dflash_jax.data.chats import Chat
from dflash_jax.data.rows import BadRow
from dflash_jax.decoding.choice import choose_decoder
from dflash_jax.decoding.interface import Decoder, Demand, Request
from dflash_jax.decoding.overlap import side_by_side
from dflash_jax.generation.capture import Capture
from dflash_jax.generation.chats import (
    OUT_OF_TIME,
    ChatInProgress,
    Question,
    Reply,
    Result,
    advance,
)
from dflash_jax.generation.deadline import Deadline
from dflash_jax.generation.loops import loops
from dflash_jax.generation.tokens import Completions
from dflash_jax.logs import log
from dflash_jax.target.load import Target

_WORTH_KEEPING = 16  # tokens of an answer that the clock has cut


class InProcess:
    """`load` gives the replicas. It is called only if there are rows to answer."""

    def __init__(
        self,
        config: Config,
        completions: Completions,
        load: Callable[[], Sequence[Target]],
        capture: Capture | None = None,
    ) -> None:
        self._config, self._encoder, self._load = config, completions.encoder, load
        self._completions, self._capture = completions, capture

    def run(
        self, chats: Iterator[ChatInProgress], known_good: Chat | None, deadline: Deadline
    ) -> Generator[Result, None, None]:
        rows, sampler = self._config.generate.concurrency, self._completions.sampler
        targets = self._load()
        longest, in_fp8 = self._encoder.max_length, targets[0].in_fp8
        demand = Demand(longest, rows, sampler=sampler, cache_in_fp8=in_fp8)
        if capture := self._capture:
            demand = demand._replace(taps=capture.taps, most_bytes=capture.decoder_bytes)
        decoders = [choose_decoder(target, demand) for target in targets]
        log.info("answers: %d x %s", len(decoders), decoders[0].description)
        with side_by_side(decoders, lambda: _seconds_left(deadline)) as working:
            for result in self._write(working, chats, deadline):
                if capture:
                    capture.ended(result.task.number, result.chat)
                yield result

    def _write(
        self, decoders: Sequence[Decoder], chats: Iterator[ChatInProgress], deadline: Deadline
    ) -> Iterator[Result]:
        began, tokens = time.monotonic(), 0
        # A few at a time to each, so that a small job is spread over all of them.
        while takers := [decoder for decoder in decoders if decoder.wanted > 0]:
            if not (first := list(itertools.islice(chats, len(takers)))):
                break
            for decoder, chat in zip(takers, first, strict=False):
                yield from self._ask(decoder, chat, None)

        for decoder in decoders:
            decoder.launch()
        while any(decoder.busy for decoder in decoders):
            for decoder in decoders:
                ended = decoder.collect(_seconds_left(deadline))
                if deadline.has_passed:
                    ended += decoder.drain()
                    yield from map(self._wind_up, ended)
                else:
                    decoder.launch()
                    yield from self._refill(decoder, ended, chats)
                tokens += sum(len(request.answer) for request in ended)
        seconds = time.monotonic() - began
        rate = f"{tokens / seconds:,.0f} tokens/s"
        rate += ", beside training" * bool(self._capture and self._capture.takes_turns)
        log.info(f"answers: {tokens:,} tokens in {seconds:.1f} s, {rate}")

    def _refill(
        self, decoder: Decoder, ended: list[Request], chats: Iterator[ChatInProgress]
    ) -> Iterator[Result]:
        """The host's work for a round, while the device is at the next."""
        for request in ended:
            yield from self._ask(decoder, request.owner[0], self._reply(request))
        while decoder.wanted > 0 and (chat := next(chats, None)):
            yield from self._ask(decoder, chat, None)

    def _ask(self, decoder: Decoder, chat: ChatInProgress, reply: Reply | None) -> Iterator[Result]:
        """Give the decoder the chat's next question, or yield its result."""
        while isinstance(step := advance(chat, reply), Question):
            try:
                return decoder.add(self._request(chat, step))
            except BadRow as bad:
                reply = bad
        yield step

    def _wind_up(self, request: Request) -> Result:
        (chat, question), late = request.owner, BadRow(OUT_OF_TIME, "")
        is_useful = request.stopped or len(request.answer) >= min(_WORTH_KEEPING, request.limit)
        reply = self._reply(request) if is_useful and question.opening is None else late
        while isinstance(step := advance(chat, reply), Question):
            reply = late
        return step

    def _request(self, chat: ChatInProgress, question: Question) -> Request:
        request = Request(*self._completions.of(question))
        request.seed, request.owner = question.seed(self._config.train.seed), (chat, question)
        request.should_abort = self._loops if question.may_cut_loop else None
        if self._capture and question.opening is None:
            self._capture.asked(request)
        return request

    def _loops(self, tokens: list[int]) -> bool:
        return loops(self._encoder.decode(tokens))

    def _reply(self, request: Request) -> Reply:
        question = request.owner[1]
        if self._capture and request.wants_features:
            self._capture.answered(question.number, request)
        return self._completions.from_tokens(question, request.prompt, request.answer)


def _seconds_left(deadline: Deadline) -> float | None:
    return deadline.left if deadline.is_set else None
