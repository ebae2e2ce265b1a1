"""Answers from one copy of the target in this process."""

import functools
import itertools
from collections.abc import Generator, Iterator, Sequence

from dflash_jax.config.schema import Config
from dflash_jax.data.chats import Chat
from dflash_jax.data.encoder import Encoder
from dflash_jax.data.messages import Message
from dflash_jax.data.rows import BadRow
from dflash_jax.generation.rewrite import Question, Result, Task, rewrite
from dflash_jax.logs import log
from dflash_jax.target.decoding import Sampling, answer
from dflash_jax.target.info import TargetInfo
from dflash_jax.target.load import Target, default_dtype


class InProcess:
    """`gpus` is empty for the CPU. The weights are loaded only if there are rows to answer."""

    def __init__(self, config: Config, info: TargetInfo, gpus: Sequence[int]) -> None:
        self._config, self._info, self._gpus = config, info, gpus

    def rewrite(
        self, tasks: Iterator[Task], known_good: Chat | None
    ) -> Generator[Result, None, None]:
        config, asked, gpus = self._config, self._config.generate, self._gpus
        log.info("target: one copy, on %s", f"GPUs {gpus}" if gpus else "the CPU")
        target = Target.load(self._info, gpus, config.target.dtype or default_dtype(bool(gpus)))
        encoder = self._info.encoder(config.data, self._info.max_positions)
        while batch := list(itertools.islice(tasks, asked.concurrency)):
            seed = config.train.seed + batch[0].number
            sampling = Sampling(asked.max_new_tokens, encoder.max_length, asked.temperature, seed)
            yield from rewrite(batch, functools.partial(_answer, target, encoder, sampling))


def _answer(
    target: Target, encoder: Encoder, sampling: Sampling, questions: Sequence[Question]
) -> list[Message | BadRow]:
    """The assistant's next message in each chat, as a server would return it."""
    chats = [question.history for question in questions]
    results: dict[int, Message | BadRow] = {}
    prompts = {}
    for n, chat in enumerate(chats):
        try:
            prompts[n] = encoder.prompt(chat)
        except BadRow as bad:
            results[n] = bad
    for n, tokens in zip(prompts, answer(target, [*prompts.values()], sampling), strict=True):
        stopped = tokens[-1] in target.info.stop_tokens
        text = encoder.decode(tokens[:-1] if stopped else tokens)
        message = encoder.template.read_answer(chats[n], text)
        results[n] = message | {"finish_reason": "stop" if stopped else "length"}
    return [results[n] for n in range(len(chats))]
