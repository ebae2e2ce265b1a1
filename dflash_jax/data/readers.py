"""Rows from a file, whatever its name: JSON in any layout, compressed or not, Parquet or Arrow."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from dflash_jax.data import rows
from dflash_jax.data.rows import Row
from dflash_jax.errors import UserError, first_line
from dflash_jax.frontend import Advance

_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_PARQUET, _ARROW = b"PAR1", b"\xff\xff\xff\xff"
_STRETCH = 1 << 16
_GAP = re.compile(r"[\s\ufeff]*")


def read_rows(path: Path, advance: Advance = lambda size: None) -> Iterator[Row]:
    """`advance` is told how many of the file's bytes have been read since it was last called."""
    try:
        with path.open("rb") as file:
            magic, told = file.peek(4)[:4], 0
            read = _table_rows if magic in (_PARQUET, _ARROW) else _text_rows
            for number, row in enumerate(read(file, magic, path)):
                yield row
                if number % 256 == 0 and not file.closed:
                    advance(-told + (told := max(told, file.tell())))
            advance(path.stat().st_size - told)
    except UserError:
        raise
    except (OSError, EOFError, ValueError, NotImplementedError, zlib.error) as error:
        problem = first_line(error).rstrip(".")
        raise UserError(f"Cannot read {path}: {problem}. Is it damaged or cut short?") from None


def _table_rows(file: IO[bytes], magic: bytes, path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    batches: Iterable[Any]
    if magic == _PARQUET:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(256)
    else:
        batches = pyarrow.ipc.open_stream(file)
    records = (record for batch in batches for record in batch.to_pylist())
    for number, record in enumerate(records, 1):
        text = json.dumps(without_nulls(record), ensure_ascii=False, default=lambda _: None)
        yield Row(f"{path}:{number}", text)


def without_nulls(value: Any) -> Any:
    """A table gives every record all the keys that any record has."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _text_rows(file: Any, magic: bytes, path: Path) -> Iterator[Row]:
    if magic.startswith(_GZIP):
        file = gzip.open(file)  # noqa: SIM115
    elif magic == _ZSTD:
        import pyarrow

        file = pyarrow.CompressedInputStream(file, "zstd")
    buffered = io.BufferedReader(file, _STRETCH)
    head = buffered.peek(_STRETCH)
    encoding = json.detect_encoding(head[:4])
    text = io.TextIOWrapper(buffered, encoding, errors="surrogateescape")
    first, _, rest = head.decode(encoding, "ignore").lstrip("\ufeff \t\r\n").partition("\n")
    is_line_of_many = first.rstrip().endswith("]") and rest.strip()
    if (first.startswith("[") and not is_line_of_many) or first.strip() == "{":
        return _Document(text, path).rows()
    return _lines(text, path)


def _lines(file: IO[str], path: Path) -> Iterator[Row]:
    number = 0
    while line := file.readline(rows.MAX_ROW_CHARACTERS + 1):
        number += 1
        rest = line
        while rest and not rest.endswith("\n"):  # an oversized row is never held whole
            rest = file.readline(rows.MAX_ROW_CHARACTERS)
        if (line := line.lstrip("\ufeff")).strip():
            yield Row(f"{path}:{number}", line)


class _Document:
    """An array of rows, or rows that each take several lines, read a stretch at a time.

    Broken JSON is an error here, since nothing marks where the next row starts.
    """

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._at, self._line = "", 0, 1

    def rows(self) -> Iterator[Row]:
        while mark := self._next_mark():
            if mark != "[":
                yield self._row()
                continue
            self._move_to(self._at + 1)
            while (mark := self._next_mark()) != "]":
                if not mark:
                    raise self._broken("the array never ends")
                if mark == ",":
                    self._move_to(self._at + 1)
                else:
                    yield self._row()
            self._move_to(self._at + 1)

    def _move_to(self, at: int) -> None:
        self._line += self._text.count("\n", self._at, at)
        self._at = at

    def _read_more(self) -> bool:
        self._text, self._at = self._text[self._at :], 0
        more = self._file.read(max(_STRETCH, len(self._text)))
        self._text += more
        return bool(more)

    def _next_mark(self) -> str:
        while True:
            self._move_to(_GAP.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _row(self) -> Row:
        while True:
            try:
                end = json.JSONDecoder(parse_int=str).raw_decode(self._text, self._at)[1]
            except RecursionError:
                raise self._broken(f"a row may be nested {rows.MAX_DEPTH} levels deep") from None
            except json.JSONDecodeError as error:
                lines = self._text.count("\n", self._at, error.pos)
                if len(self._text) - self._at > rows.MAX_ROW_CHARACTERS:
                    limit = f"the row has more than {rows.MAX_ROW_CHARACTERS:,} characters"
                    raise self._broken(f"{error.msg}, or {limit}", lines) from None
                if not self._read_more():
                    raise self._broken(error.msg, lines) from None
                continue
            row = Row(f"{self._path}:{self._line}", self._text[self._at : end])
            self._move_to(end)
            return row

    def _broken(self, problem: str, lines_on: int = 0) -> UserError:
        return UserError(
            f"{self._path}:{self._line + lines_on}: broken JSON: {problem}. Mend it, or write one "
            "row on each line, so that a bad row can be skipped."
        )
