"""The file that `generate` writes, and which rows of the data it has answered.

FILE         JSONL; each row has `source_row`, the one-based number of the row that it came from
FILE.state   the model and the settings that wrote it
FILE.stale   answers to rows that the data no longer has; they return with their rows

Answers are appended as they come, and put in the data's order when the command ends. A line is
known by the prompts that it holds, so the data may be mended, reordered or extended in between.
No chat is ever deleted.
"""

import collections
import contextlib
import io
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from dflash_jax.config.schema import Config
from dflash_jax.data.chats import GROUP, Chat
from dflash_jax.data.images.parts import as_parts
from dflash_jax.data.messages import LOGGED, answer_places, messages_of, tools_of, with_last_turn
from dflash_jax.data.rows import BadRow
from dflash_jax.data.sources import Dataset
from dflash_jax.data.written import WRITTEN, attached, detached
from dflash_jax.errors import UserError
from dflash_jax.files import digest, locked, naming, replacing_file
from dflash_jax.generation.chats import same_tools
from dflash_jax.generation.state import State, checked_state
from dflash_jax.logs import log


class _Line(NamedTuple):
    is_stale: bool
    offset: int
    source_row: int


class Journal:
    def __init__(self, file: IO[bytes], stale: IO[bytes], path: Path, state: State) -> None:
        self._file, self._stale, self.path, self.state = file, stale, path, state
        # By the prompts that they answer, and then by their `source_row`.
        self._unclaimed: dict[str, dict[int, list[_Line]]] = collections.defaultdict(dict)
        self._claimed: dict[int, _Line] = {}  # by the number of the row that it answers now
        self._unreadable: list[_Line] = []  # stale lines that no row can claim
        self._lines = self.unclaimed = 0  # of FILE; of both
        self.keeps_order = False  # a run that trains on the lines as they come needs that
        self._index(is_stale=False)
        self._index(is_stale=True)

    def _index(self, is_stale: bool) -> None:
        file, end = self._stale if is_stale else self._file, 0
        file.seek(0)
        for number, text in enumerate(file, 1):
            offset, end = end, end + len(text)
            if not text.strip():
                continue
            try:
                row = json.loads(text)
                line = _Line(is_stale, offset, int(row["source_row"]))
                [*_, key] = _keys(_chat_of(row))
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError, BadRow):
                if is_stale:
                    self._unreadable.append(_Line(True, offset, 0))
                    continue
                if not text.endswith(b"\n"):  # a kill can cut the last line short
                    file.truncate(offset)
                    return
                raise UserError(
                    f"{self.path}:{number} was edited. Undo that, or delete the line."
                ) from None
            self._unclaimed[key].setdefault(line.source_row, []).append(line)
            self._lines, self.unclaimed = self._lines + (not is_stale), self.unclaimed + 1
            if not (is_stale or text.endswith(b"\n")):  # as an editor may leave it
                file.write(b"\n")
                return

    @property
    def rows(self) -> int:
        return len(self._claimed)

    @property
    def is_for_other_data(self) -> bool:
        """Whether no row has claimed a line. Ask once every row has had its chance."""
        return self._lines > 1 and not self._claimed

    def claim(self, number: int, chat: Chat) -> Chat | None:
        """Give row `number` the line that answers most of it, if there is one."""
        for key in reversed(_keys(chat._replace(messages=with_last_turn(chat.messages)))):
            if by_row := self._unclaimed.get(key):
                row, lines = (number, by_row.pop(number)) if number in by_row else by_row.popitem()
                self._claimed[number], self.unclaimed = lines.pop(), self.unclaimed - 1
                by_row |= {row: lines} if lines else {}
                return self.written(number)
        return None

    def claim_all(self) -> Iterator[tuple[int, Chat]]:
        """Claims the lines of a file that has no data behind it.

        Each keeps its number, unless an earlier line has that too, as in files that were joined.
        """
        lines = [line for line in self._left_over() if not line.is_stale]
        spare = itertools.count(1 + max([self.state.begun or 0, *(x.source_row for x in lines)]))
        for line in lines:
            number = next(spare) if line.source_row in self._claimed else line.source_row
            self._claimed[number] = line
            yield number, _chat_of(self._read(line))
        stale = [line for line in self._left_over() if line.is_stale]
        self._unclaimed, self._unreadable = {}, self._unreadable + stale

    def written(self, number: int) -> Chat | None:
        return _chat_of(self._read(self._claimed[number])) if number in self._claimed else None

    def add(self, source_row: int, chat: Chat, labels: dict[str, str] | None = None) -> None:
        messages, records = detached(chat.messages)
        row: dict[str, Any] = {"messages": list(map(as_parts, messages)), "tools": chat.tools}
        row |= (
            {"chat_template_kwargs": chat.variables, GROUP: chat.group and f"{chat.group:016x}"}
            | (labels or {})
            | {"source_row": source_row, WRITTEN: records}
        )
        line = _Line(False, self._file.seek(0, os.SEEK_END), source_row)
        self._file.write(_encoded({key: value for key, value in row.items() if value}))
        self._file.flush()
        self._claimed[source_row] = line
        self._lines += 1

    def tidy(self) -> None:
        """Leave one line for each answered row, in the data's order."""
        if self.keeps_order:
            return
        ordered, left_over = sorted(self._claimed.items()), self._left_over()
        lines = [line for _, line in ordered]
        is_in_place = all(n == line.source_row and not line.is_stale for n, line in ordered)
        if is_in_place and lines == sorted(lines) and len(lines) == self._lines:
            return
        aside = _stale_path(self.path)
        # A line is in its new file before it leaves its old one.
        if leaving := [line for line in left_over if not line.is_stale]:
            self._rewrite(aside, [*left_over, *self._unreadable, *(x for x in lines if x.is_stale)])
            log.warning(f"{len(leaving):,} answers are to no row of the data, and wait in {aside}")
        with replacing_file(self.path.resolve()) as file:
            for number, line in ordered:
                if number == line.source_row:
                    file.write(self._text(line))
                else:
                    file.write(_encoded(self._read(line) | {"source_row": number}))
        if any(line.is_stale for line in lines):
            self._rewrite(aside, [*left_over, *self._unreadable])

    def _rewrite(self, path: Path, lines: list[_Line]) -> None:
        if not lines:
            return path.unlink()
        with replacing_file(path) as file:
            file.writelines(map(self._text, lines))

    def _left_over(self) -> list[_Line]:
        groups = (lines for by_row in self._unclaimed.values() for lines in by_row.values())
        return sorted(line for lines in groups for line in lines)

    def _read(self, line: _Line) -> dict[str, Any]:
        return json.loads(self._text(line))

    def _text(self, line: _Line) -> bytes:
        file = self._stale if line.is_stale else self._file
        file.seek(line.offset)
        return file.readline().removesuffix(b"\n") + b"\n"


def is_complete(written: Chat, given: Chat) -> bool:
    """Whether it has every answer, or ends where the target called other tools than the data."""
    messages, last = with_last_turn(given.messages), len(written.messages) - 1
    if last >= max(answer_places(messages), default=0):
        return True
    return LOGGED not in written.messages[-1] and not same_tools(
        messages[last], written.messages[-1]
    )


def _keys(chat: Chat) -> list[str]:
    """For each answer, a digest of all before it but the earlier answers."""
    keys, so_far = [], digest(chat.tools, chat.variables)
    for n, message in enumerate(chat.messages):
        is_answer = n and message["role"] == "assistant" and message.get("weight") != 0
        so_far = digest(so_far, None if is_answer else message)[:24]
        keys += [so_far] * bool(is_answer)
    return keys


def _chat_of(row: dict[str, Any]) -> Chat:
    own = [
        m if isinstance(m["content"], str) else messages_of([m], set())[0] for m in row["messages"]
    ]
    messages = attached(own, row.get(WRITTEN) or ())
    return Chat(messages, tools_of(row.get("tools")), row.get("chat_template_kwargs"))


def _encoded(row: dict[str, Any]) -> bytes:
    """Tokens would take a fifth more room with spaces between them."""
    text = json.dumps(row, ensure_ascii=False, separators=(",", ":"))
    return (text + "\n").encode(errors="backslashreplace")


def _stale_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.stale")


@contextlib.contextmanager
def open_journal(path: Path, config: Config, data: Dataset | None = None) -> Iterator[Journal]:
    """Without `data` the target writes the prompts too."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = path.resolve().with_name(f".{path.resolve().name}.lock")
    with locked(lock, f"Another `generate` is writing {path}. Wait for it."), naming(path):
        state, aside = checked_state(path, config, data), _stale_path(path)
        if aside.exists() and not state.owns_stale:
            names = (aside.with_name(f"{aside.name}.{n}") for n in itertools.count(1))
            aside.rename(next(name for name in names if not name.exists()))
        (state := state.model_copy(update={"owns_stale": True})).write(path)
        with (
            path.open("a+b") as file,
            aside.open("rb") if aside.exists() else io.BytesIO() as stale,
        ):
            yield Journal(file, stale, path, state)
