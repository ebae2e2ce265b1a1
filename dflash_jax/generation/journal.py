"""The file that `generate` writes: rows in the input's order, so its last line says where it stood.

FILE         JSONL; each row has `source_row`, the one-based number of the row that it came from
FILE.state   format version, and a fingerprint of the data and settings
"""

import contextlib
import fcntl
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from dflash_jax.data.chats import Chat
from dflash_jax.errors import UserError
from dflash_jax.files import check_version, read_json, write_json

FORMAT_VERSION = 1


class Journal:
    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._file = file
        self.rows = self.last_source = 0
        file.seek(0)
        whole, last = 0, b""
        for line in file:
            if line.endswith(b"\n"):
                self.rows, whole, last = self.rows + 1, whole + len(line), line
        try:
            self.last_source = int(json.loads(last)["source_row"]) if last else 0
        except (ValueError, LookupError, TypeError):
            raise UserError(
                f"{path}:{self.rows} was edited. Undo that, or delete the line."
            ) from None
        file.truncate(whole)  # a kill can cut the last line short

    def add(self, source_row: int, chat: Chat) -> None:
        tools = {"tools": chat.tools} if chat.tools else {}
        row = {"messages": chat.messages, **tools, "source_row": source_row}
        line = json.dumps(row, ensure_ascii=False) + "\n"
        self._file.write(line.encode(errors="backslashreplace"))
        self._file.flush()
        self.rows += 1


@contextlib.contextmanager
def open_journal(path: Path, fingerprint: str) -> Iterator[Journal]:
    state = path.with_name(f"{path.name}.state")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another `generate` is writing {path}. Wait for it.") from None
        if not path.stat().st_size:
            write_json(state, {"format_version": FORMAT_VERSION, "fingerprint": fingerprint})
        if not state.exists():
            raise UserError(f"{path} exists and is not from `generate`. Name another --out.")
        record = read_json(state)
        check_version(record.get("format_version"), FORMAT_VERSION, state)
        if record.get("fingerprint") != fingerprint:
            raise UserError(
                f"{path} was begun with other data, another --target, or another data.thinking, "
                "generate.temperature or generate.max_new_tokens. Name another --out."
            )
        yield Journal(file, path)
