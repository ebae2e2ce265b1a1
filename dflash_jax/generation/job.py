"""Having the target rewrite the answers of a dataset, into a file that can be resumed."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from dflash_jax.config.schema import Config
from dflash_jax.data.chats import Chat
from dflash_jax.data.rows import BadRow
from dflash_jax.data.sources import Dataset, Files
from dflash_jax.data.tally import Skipped
from dflash_jax.errors import UserError
from dflash_jax.files import digest
from dflash_jax.frontend import progress
from dflash_jax.generation.journal import open_journal
from dflash_jax.generation.rewrite import Numbered, Result, chat_of
from dflash_jax.logs import log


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


class Writer(Protocol):
    """The target, in process or behind a server."""

    def rewrite(self, rows: Iterator[Numbered]) -> Iterator[Result]: ...


def output_path(out: str) -> Path:
    path = Path(out).expanduser().absolute()
    if path.suffix in (".json", ".gz", ".zst", ".parquet"):
        raise UserError(f"--out {out}: name a .jsonl file, or a folder to put one in.")
    return path if path.suffix == ".jsonl" else path / "generated.jsonl"


def generate(config: Config, data: Dataset, path: Path, writer: Writer) -> GeneratedChats:
    data, asked = _without(path, data), config.generate
    decisive = config.target.model, config.data.thinking, asked.temperature, asked.max_new_tokens
    total, skipped, cut, shortened = data.count(), Skipped(), 0, 0

    with contextlib.ExitStack() as stack:
        journal = stack.enter_context(open_journal(path, digest(data.content_hash(), decisive)))
        if done := journal.last_source:
            log.info("resuming after row %s of %s", f"{done:,}", f"{total:,}")
        if done > journal.rows:
            skipped.counts["before resuming"] = done - journal.rows
        numbered = (Numbered(number, row) for number, (_, row) in enumerate(data.rows(), 1))
        results = writer.rewrite(itertools.islice(numbered, done, None))
        stack.callback(results.close)  # type: ignore[attr-defined]
        advance = stack.enter_context(progress("Generating", total, done))
        for number, row, chat in results if done < total else ():
            advance(1)
            if isinstance(chat, BadRow):
                skipped.add(row.place, chat)
                skipped.check(total, data, config.data.max_skipped)
                continue
            journal.add(number, chat)
            cut += any(m.get("finish_reason") == "length" for m in chat.messages)
            given = chat_of(row)
            shortened += isinstance(given, Chat) and len(chat.messages) < len(given.messages)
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
    return GeneratedChats(path, journal.rows, total - journal.rows)


def _without(output: Path, data: Dataset) -> Dataset:
    """The output may lie in a folder that is being read."""
    sources = list(data.sources)
    for n, source in enumerate(sources):
        if isinstance(source, Files) and output.exists():
            if not (paths := tuple(path for path in source.paths if not path.samefile(output))):
                raise UserError(f"--out {output} is the data itself. Name another file.")
            sources[n] = Files(source.name, paths)
    return dataclasses.replace(data, sources=tuple(sources))
