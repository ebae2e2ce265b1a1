"""Reading a JSONL file row by row."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dflash_jax.errors import UserError, did_you_mean

MAX_ROW_CHARACTERS = 1 << 24


class BadRow(Exception):
    """A row that cannot be trained on. Rows are counted by `reason`."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail


class Row(NamedTuple):
    place: str  # file and line
    text: str

    def parse(self) -> Any:
        if len(self.text) > MAX_ROW_CHARACTERS:
            raise BadRow("too_large", f"a row may have {MAX_ROW_CHARACTERS:,} characters")
        try:
            self.text.encode()
            return json.loads(self.text)
        except UnicodeEncodeError:
            raise BadRow("bad_encoding", "not valid text; save the file as UTF-8") from None
        except json.JSONDecodeError as error:
            raise BadRow("broken_json", f"{error.msg} at column {error.colno}") from None
        except (RecursionError, ValueError):
            raise BadRow("broken_json", "nested too deeply, or a number is too long") from None


def find_file(key: str, name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        raise UserError(f"{key}: {name} is a folder. Name a JSONL file of chats.")
    near = [str(other) for other in path.parent.glob("*.json*")][:20]
    raise UserError(f"{key}: no file {name}. {did_you_mean(name, near) if near else ''}".strip())


def content_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_rows(path: Path) -> Iterator[Row]:
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        number = 0
        while line := file.readline(MAX_ROW_CHARACTERS + 1):
            number += 1
            rest = line
            while rest and not rest.endswith("\n"):  # an oversized row is never held whole
                rest = file.readline(MAX_ROW_CHARACTERS)
            if line.strip():
                yield Row(f"{path}:{number}", line.lstrip("\ufeff"))
