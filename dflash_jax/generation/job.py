"""Having the target rewrite the answers of a dataset, into a file that can be resumed."""

import contextlib
import dataclasses
import itertools
import random
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Protocol

import numpy as np
from jaxtyping import Bool

from dflash_jax.config.schema import Config
from dflash_jax.data.chats import Chat, report_unused
from dflash_jax.data.messages import LOGGED, Message, answer_places, with_last_turn
from dflash_jax.data.rows import BadRow, Row
from dflash_jax.data.sources import Dataset, Files
from dflash_jax.data.tally import Skipped
from dflash_jax.errors import UserError
from dflash_jax.frontend import progress
from dflash_jax.generation.chats import (
    OUT_OF_TIME,
    ChatInProgress,
    Result,
    Task,
    Writer,
    rewriting,
)
from dflash_jax.generation.deadline import Deadline
from dflash_jax.generation.journal import Journal, is_complete, open_journal
from dflash_jax.logs import log

_SHOWN = 5


@dataclasses.dataclass(frozen=True)
class GeneratedChats:
    """A JSONL file of chats. It can be passed wherever a path can.

    Attributes:
        path: the file.
        rows: the chats in it.
        skipped: the rows of the data that have none.
    """

    path: Path
    rows: int
    skipped: int

    def __fspath__(self) -> str:
        return str(self.path)


def output_path(out: str) -> Path:
    path = Path(out).expanduser().absolute()
    if path.suffix in (".json", ".gz", ".zst", ".parquet"):
        raise UserError(f"--out {out}: name a .jsonl file, or a folder to put one in.")
    return path if path.suffix == ".jsonl" else path / "generated.jsonl"


class Job(Protocol):
    """A file of chats that is being written."""

    journal: Journal

    @property
    def total(self) -> float:
        """The rows to write, those of earlier calls included."""

    @property
    def handled(self) -> int:
        """How many of those are written or skipped."""

    def write(self, writer: Writer, deadline: Deadline) -> Generator[Result, None, None]:
        """Each result, once the journal has it. The target pauses while none is asked for."""

    def conclude(self, deadline: Deadline) -> GeneratedChats:
        """Reports what was written, and raises if too much could not be."""


@contextlib.contextmanager
def showing_progress(job: Job, deadline: Deadline) -> Iterator[Callable[[], None]]:
    """Yields `update()`. What is shown is the rows or the time, whichever is further on."""
    allowed, shown = max(deadline.left, 1e-3), job.handled / max(job.total, 1)
    with progress("Generating", 1000, 1000 * shown) as show:

        def update() -> None:
            nonlocal shown
            time_gone = 1 - deadline.left / allowed if deadline.is_set else 0
            further = min(max(job.handled / job.total, time_gone), 1)
            show(1000 * (further - shown))
            shown = further

        yield update


def finish(opening: contextlib.AbstractContextManager[Job], writer: Writer) -> GeneratedChats:
    """Writes all that a job lacks."""
    with opening as job, showing_progress(job, never := Deadline()) as update:
        with contextlib.closing(job.write(writer, never)) as results:
            for _ in results:
                update()
        return job.conclude(never)


@contextlib.contextmanager
def answering(config: Config, data: Dataset, path: Path, shuffled: bool = False) -> Iterator[Job]:
    """The job of answering the rows. Files are often sorted by subject, so a run shuffles them."""
    data = _without(path, data)
    with open_journal(path, config, data) as journal:
        job = _Answering(config, data, journal, shuffled)
        if journal.is_for_other_data:
            raise UserError(
                f"{path} was begun with other data: no row is the same. Name another --out."
            )
        try:
            yield job
        finally:
            journal.tidy()


class _Answering:
    """Building it finds out which rows the journal has answered."""

    def __init__(self, config: Config, data: Dataset, journal: Journal, shuffled: bool) -> None:
        self._config, self._data, self.journal, self._shuffled = config, data, journal, shuffled
        self._forms, self._done = data.forms(), set[int]()
        self._known_good: Chat | None = None
        self.skipped, self.total = Skipped(), 0
        self._cut = self._other_tools = self._stopped = 0
        self._is_wanted = data.sample()  # None for all rows
        for number, row in self._rows():
            self.total += 1
            if journal.unclaimed:
                self._claim(number, row)
        if self._is_wanted is not None and journal.unclaimed:
            self._prefer_answered(self._is_wanted)
        self.handled = len(self._done)

    def _rows(self, wanted: bool = True) -> Iterator[tuple[int, Row]]:
        """The rows of the sample, or the others, each with its number in the whole data."""
        everything = dataclasses.replace(self._data, max_rows=None).rows()
        for number, (_, row) in enumerate(everything, 1):
            if (self._is_wanted is None or self._is_wanted[number - 1]) == wanted:
                yield number, row

    def _claim(self, number: int, row: Row) -> bool:
        chat = self._chat_of(row)
        if not (isinstance(chat, Chat) and (written := self.journal.claim(number, chat))):
            return False
        self._known_good = written.opening()
        if is_complete(written, chat):
            self._done.add(number)
        return True

    def _prefer_answered(self, is_wanted: Bool[np.ndarray, " rows"]) -> None:
        """One row more or less changes the whole sample, so answered rows take others' places."""
        vacant = [n for n in np.flatnonzero(is_wanted).tolist() if not self.journal.written(n + 1)]
        random.Random(self._config.train.seed).shuffle(vacant)
        swaps = []
        for number, row in self._rows(wanted=False):
            if not (vacant and self.journal.unclaimed):
                break
            if self._claim(number, row):
                swaps.append((vacant.pop(), number - 1))
        for leaving, coming in swaps:
            is_wanted[leaving], is_wanted[coming] = False, True

    def write(self, writer: Writer, deadline: Deadline) -> Generator[Result, None, None]:
        if done := len(self._done):
            log.info(f"resuming: {done:,} of {self.total:,} rows have their answers")
        if (first := next(chats := self._chats(), None)) is None:
            return
        results = writer.run(itertools.chain([first], chats), self._known_good, deadline)
        with contextlib.closing(results):
            for result in results:
                self._keep(result)
                self.handled += 1
                yield result

    def _chats(self) -> Iterator[ChatInProgress]:
        """The chats to write. They end once too many rows are skipped, so the rest can finish."""
        rows: Iterable[tuple[int, Row]] = self._rows()
        if self._shuffled:
            random.Random(self._config.train.seed).shuffle(rows := list(rows))
        for number, row in rows:
            if self.skipped.is_too_many(self.total, self._config.data.max_skipped):
                return
            if number in self._done:
                continue
            if isinstance(chat := self._chat_of(row), BadRow):
                self.skipped.add(row.place, chat)
                self.handled += 1
                continue
            so_far = written.messages if (written := self.journal.written(number)) else []
            chat = chat._replace(messages=so_far + chat.messages[len(so_far) :])
            yield rewriting(
                Task(number, row.place, chat, len(so_far), self._follows_log(chat, so_far))
            )

    def _follows_log(self, chat: Chat, so_far: list[Message]) -> bool:
        """A chat that is partly written goes on as it began."""
        if so_far:
            return LOGGED in so_far[-1]
        has_results = any(message["role"] == "tool" for message in chat.messages)
        return (self._config.generate.history or ("logged" if has_results else "own")) == "logged"

    def _keep(self, result: Result) -> None:
        task, chat, problem = result
        is_late = problem and problem.reason == OUT_OF_TIME
        if chat is None:
            assert problem
            if not is_late:
                self.skipped.add(task.place, problem)
            return
        if len(chat.messages) > task.answered:
            self.journal.add(task.number, chat)
        if is_late:
            return
        self._cut += any(m.get("finish_reason") == "length" for m in chat.messages)
        if problem:
            self._stopped += 1
            if self._stopped <= _SHOWN:
                log.warning("%s: ends early (%s): %s", task.place, problem.reason, problem.detail)
        else:
            self._other_tools += (
                len(chat.messages) <= answer_places(with_last_turn(task.chat.messages))[-1]
            )

    def conclude(self, deadline: Deadline) -> GeneratedChats:
        self._report()
        rows, path = self.journal.rows, self.journal.path
        if not rows and not deadline.has_passed:
            raise UserError(
                f"{self._data} has no chat or prompt that could be answered ({self.skipped})."
            )
        log.info(f"wrote {rows:,} of {self.total:,} rows to {path}")
        return GeneratedChats(path, rows, self.total - rows)

    def _report(self) -> None:
        self.skipped.check(self.total, self._data, self._config.data.max_skipped)
        self.skipped.report()
        report_unused(self._forms.unused)
        if self._stopped:
            log.warning(
                f"{self._stopped} chats lack later answers. The same command asks for them again"
            )
        if self._other_tools:
            log.warning(
                f"{self._other_tools} chats end early, where the answer calls another tool. "
                "generate.history=logged answers all turns"
            )
        if self._cut:
            limit = self._config.generate.max_new_tokens
            log.warning(
                f"{self._cut} chats have an answer cut at generate.max_new_tokens={limit}, or by "
                "the chat's length or the clock"
            )

    def _chat_of(self, row: Row) -> Chat | BadRow:
        try:
            example = self._forms.read(row)
        except BadRow as bad:
            return bad
        if isinstance(example, Chat):
            return example
        return BadRow(
            "not_a_chat", "plain text or tokens; data.columns={prompt: text} makes text a prompt"
        )


def _without(output: Path, data: Dataset) -> Dataset:
    """The output may lie in a folder that is being read."""
    sources = list(data.sources)
    for n, source in enumerate(sources):
        if isinstance(source, Files) and output.exists():
            if not (paths := tuple(path for path in source.paths if not path.samefile(output))):
                raise UserError(f"--out {output} is the data itself. Name another file.")
            sources[n] = Files(source.name, paths)
    return dataclasses.replace(data, sources=tuple(sources))
