"""Rows that a Python caller hands over: a list of them, or a `datasets.Dataset`."""

import functools
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dflash_jax.data.images.access import unreadable
from dflash_jax.data.rows import Row
from dflash_jax.data.tables import without_nulls
from dflash_jax.errors import UserError, first_line
from dflash_jax.files import replacing_file
from dflash_jax.frontend import Advance


class Records:
    """A source that reads, and hashes, like the JSONL file that `save` writes."""

    name = "rows"

    def __init__(self, records: Any) -> None:
        self._is_table = hasattr(records, "with_format") and hasattr(records, "__len__")
        if isinstance(records, Mapping) or not (self._is_table or isinstance(records, Sequence)):
            raise UserError(
                f"data takes a path, a hub id, a list of rows or a datasets.Dataset, not a "
                f"{type(records).__name__}. Choose a split, or make a list of its rows."
            )
        self._records = records.with_format(None) if self._is_table else records
        self.size = len(records)
        if not self.size:
            raise UserError("data has no rows.")

    def rows(self, advance: Advance) -> Iterator[Row]:
        for number, record in enumerate(self._records, 1):
            try:
                record = without_nulls(record) if self._is_table else record
                text = json.dumps(record, ensure_ascii=False, default=_plain)
            except (TypeError, ValueError, RecursionError) as error:
                raise UserError(f"Row {number} of data is no JSON: {first_line(error)}.") from None
            yield Row(f"row {number}", text)
            advance(1)

    def _lines(self) -> Iterator[bytes]:
        for row in self.rows(lambda count: None):
            yield row.text.encode(errors="backslashreplace") + b"\n"

    @functools.cached_property
    def hashes(self) -> list[str]:
        summed = hashlib.sha256()
        for line in self._lines():
            summed.update(line)
        return [summed.hexdigest()]

    def save(self, path: Path) -> None:
        with replacing_file(path) as file:
            file.writelines(self._lines())


def _plain(value: Any) -> Any:
    """Arrays become lists. What JSON cannot hold is marked, as it is in a table's file."""
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else unreadable(value)
