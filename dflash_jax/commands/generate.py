"""`dflash-jax generate`: the target rewrites the answers of a dataset."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from dflash_jax import settings
from dflash_jax.config import Config
from dflash_jax.console import log, progress
from dflash_jax.data.chats import Chat, Message, example_of
from dflash_jax.data.journal import open_journal
from dflash_jax.data.rewrite import Answer, rewrite
from dflash_jax.data.rows import BadRow, Row
from dflash_jax.data.sources import Dataset, find_data
from dflash_jax.data.tally import Skipped
from dflash_jax.errors import UserError
from dflash_jax.files import digest

Numbered = tuple[int, Row]
Result = tuple[int, Row, Chat | BadRow]


def generate(config: Config) -> Path:
    """Returns the file that it wrote."""
    settings.require(config)
    path, asked = Path(config.out).expanduser().absolute(), config.generate
    if path.suffix in (".json", ".gz", ".zst", ".parquet"):
        raise UserError(f"--out {config.out}: name a .jsonl file, or a folder to put one in.")
    path = path if path.suffix == ".jsonl" else path / "generated.jsonl"
    data = _without(
        path, find_data("data.path", config.data.path, config.data.max_rows, config.train.seed)
    )
    decisive = config.target.model, config.data.thinking, asked.temperature, asked.max_new_tokens
    total, skipped, cut, shortened = data.count(), Skipped(), 0, 0

    with contextlib.ExitStack() as stack:
        journal = stack.enter_context(open_journal(path, digest(data.content_hash(), decisive)))
        if done := journal.last_source:
            log.info("resuming after row %s of %s", f"{done:,}", f"{total:,}")
        if done > journal.rows:
            skipped.counts["before resuming"] = done - journal.rows
        rows = itertools.islice(enumerate((row for _, row in data.rows()), 1), done, None)
        run = _on_server if asked.server else _in_process
        advance = stack.enter_context(progress("Generating", total, done))
        for number, row, result in run(config, rows, stack) if done < total else ():
            advance(1)
            if isinstance(result, BadRow):
                skipped.add(row.place, result)
                skipped.check(total, data, config.data.max_skipped)
            else:
                journal.add(number, result)
                cut += any(m.get("finish_reason") == "length" for m in result.messages)
                shortened += len(result.messages) < len(_chat_of(row).messages)
    skipped.report()
    if not journal.rows:
        raise UserError(f"{data} has no chat or prompt that could be answered ({skipped}).")
    if shortened:
        log.warning("%d chats end early, at another tool call or at the context's limit", shortened)
    if cut:
        log.warning(
            "%d chats have an answer cut at generate.max_new_tokens=%d", cut, asked.max_new_tokens
        )
    log.info("wrote %s of %s rows. Train with --data %s", f"{journal.rows:,}", f"{total:,}", path)
    return path


def _without(output: Path, data: Dataset) -> Dataset:
    """The output may lie in a folder that is being read."""
    sources = [
        dataclasses.replace(
            s, files=tuple(f for f in s.files if not (output.exists() and f.samefile(output)))
        )
        for s in data.sources
    ]
    if not all(source.files for source in sources):
        raise UserError(f"--out {output} is the data itself. Name another file.")
    return dataclasses.replace(data, sources=tuple(sources))


def _attempt(function: Callable[[Any], Any], argument: Any) -> Any:
    try:
        return function(argument)
    except BadRow as bad:
        return bad


def _chat_of(row: Row) -> Chat:
    if not isinstance(example := example_of(row.parse()), Chat):
        raise BadRow("not_a_chat", 'plain text or tokens; a bare prompt is {"prompt": "..."}')
    return example


def _rewritten(batch: list[Numbered], answer: Answer) -> list[Result]:
    chats = [_attempt(_chat_of, row) for _, row in batch]
    answered = iter(rewrite([chat for chat in chats if isinstance(chat, Chat)], answer))
    results = (next(answered) if isinstance(chat, Chat) else chat for chat in chats)
    return [(*numbered, result) for numbered, result in zip(batch, results, strict=True)]


def _on_server(
    config: Config, rows: Iterable[Numbered], stack: contextlib.ExitStack
) -> Iterator[Result]:
    from dflash_jax.data.server import Server

    asked, thinking = config.generate, config.data.thinking
    options = {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}
    server = Server(asked, config.target.model, options, config.train.seed)
    stack.callback(server.close)
    pool = stack.enter_context(ThreadPool(asked.concurrency))  # its threads never delay an exit

    def answer(chats: list[Chat]) -> list[Message | BadRow]:
        return [_attempt(server.answer, chat) for chat in chats]

    # Rows are written in order. Those behind a long answer wait here, and keep the server busy.
    waiting: collections.deque[Any] = collections.deque()
    for row in rows:
        waiting.append(pool.apply_async(_rewritten, ([row], answer)))
        while waiting and (waiting[0].ready() or len(waiting) > 16 * asked.concurrency):
            yield from waiting.popleft().get()
    for task in waiting:
        yield from task.get()


def _in_process(config: Config, rows: Iterator[Numbered], _: object) -> Iterator[Result]:
    from dflash_jax.target.answers import answer_chats
    from dflash_jax.target.info import read_target
    from dflash_jax.training.corpus import encoder_for
    from dflash_jax.training.devices import load_alone

    info, asked = read_target(config.target.model, config.target.trust_remote_code), config.generate
    target, encoder = load_alone(config.target, info), encoder_for(info, config.data.thinking)
    while batch := list(itertools.islice(rows, asked.concurrency)):
        sampling = asked.max_new_tokens, asked.temperature, config.train.seed + batch[0][0]
        yield from _rewritten(batch, functools.partial(answer_chats, target, encoder, *sampling))
