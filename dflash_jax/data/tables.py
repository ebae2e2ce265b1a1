"""Rows from tables: CSV and TSV as people and spreadsheets save them, Parquet and Arrow."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from dflash_jax.data.chats import ALL_COLUMNS, FORM_COLUMNS
from dflash_jax.data.images.access import unreadable
from dflash_jax.data.rows import MAX_ROW_CHARACTERS, BadRow, Row
from dflash_jax.errors import UserError
from dflash_jax.logs import log

_SEPARATORS = ",;\t|"


def find_header(opening: list[str]) -> tuple[int, str] | None:
    """The first of these lines that names a column which we know, and its separator."""
    for number, line in enumerate(opening):
        widths = {s: len(cells) for s in _SEPARATORS if _names_a_column(cells := _cells(line, s))}
        if widths:
            return number, max(widths, key=widths.__getitem__)
    return None


def is_header(line: str) -> bool:
    """Whether a line of a text file names columns, and is no prompt that begins like one."""
    if not ((found := find_header([line])) and found[1] in line):
        return False
    cells = _cells(line, found[1])
    if sum(cell.lower() in ALL_COLUMNS for cell in cells) > 1:
        return True
    return f"{found[1]} " not in line and all(re.fullmatch(r"[\w .-]{0,40}", x) for x in cells)


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip().strip('"') for cell in line[:10_000].split(separator)]


def _names_a_column(cells: list[str]) -> bool:
    return not FORM_COLUMNS.isdisjoint(cell.lower() for cell in cells)


def _header_and_separator(opening: list[str], path: Path, usual: str) -> tuple[int, str]:
    stated = re.fullmatch(r'"?sep=(.)"?', opening[0])  # Excel's hint
    first = int(bool(stated) and len(opening) > 1)
    found = find_header(opening)
    separators = [s for s in _SEPARATORS if s in re.sub(r'"[^"]*"', "", opening[first])]
    # A title fills one cell. A first line that fills more is the header, whatever follows.
    is_title = all(len([*filter(None, _cells(opening[first], s))]) < 2 for s in separators)
    if found and (found[0] <= first or is_title or found[1] not in separators):
        return found[0], found[1] if found[1] in opening[found[0]] else usual
    if len(separators) > 1 and not stated:
        shown = " and ".join(map(repr, separators))
        raise UserError(
            f"{path}: the first line has {shown}, so the separator is unclear. A table needs a "
            "header, such as prompt,response."
        )
    return first, stated[1] if stated else (separators or usual)[0]


def separated_rows(file: IO[str], path: Path, opening: list[str], usual: str) -> Iterator[Row]:
    """`opening` holds the file's first lines that are not blank.

    The separator is the `usual` one of the file's kind, unless the header shows another.
    """
    above, separator = _header_and_separator(opening, path, usual)
    start = 0
    for line in file:
        start += 1
        if line.strip(" \t\n") == opening[above]:
            break
    if titles := [text for text in opening[:above] if "sep=" not in text and text.strip(separator)]:
        log.warning(
            "%s: the header is on line %d, and %r is passed over", path, start, titles[0][:60]
        )

    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    spaced = f"{separator} " in opening[above]
    options: dict[str, Any] = {"delimiter": separator, "skipinitialspace": spaced}
    names = [name.strip() for name in next(csv.reader([line], **options))]
    lowered = [name.lower() for name in names if name]
    if twice := sorted({name for name in lowered if lowered.count(name) > 1}):
        raise UserError(f"{path}:{start}: two columns are named {twice[0][:60]!r}. Rename one.")

    lines: list[str] = []  # of the row that is being read
    reader = csv.reader((lines.append(line) or line for line in file), strict=True, **options)  # type: ignore[func-returns-value]
    below, at = opening[above + 1 :], start + 1
    is_spaced = spaced or 2 * sum(bool(_spaced_cells(text, separator)) for text in below) > len(
        below
    )
    try:
        for cells in reader:
            place, at = f"{path}:{at}", start + reader.line_num + 1
            _refuse_swallowed_rows(place, lines, len(names), separator)
            stripped = [cell.strip() for cell in cells]
            if any(stripped) and stripped not in (names, ["```"]):  # as a pasted table ends
                problem = _broken_sentence("".join(lines), names, separator, is_spaced)
                yield (
                    Row(place, "", problem)
                    if problem
                    else _separated_row(place, names, cells, separator)
                )
            lines.clear()
    except csv.Error as error:
        raise UserError(
            f"{path}:{at}: broken quoting ({error}). Put quotes around the whole cell, and double "
            "those inside it."
        ) from None


def _refuse_swallowed_rows(place: str, lines: list[str], columns: int, separator: str) -> None:
    """A quotation mark that opens one row and an inch mark that ends a later one make one cell."""
    is_tabbed = separator == "\t"  # such files are often written without any quoting
    if len(lines) < (2 if is_tabbed else 4):
        return
    if columns == 1 and not re.search(r'\d"$', lines[-1]):  # any line would look like a row
        return
    if all(
        line.strip() and line.count(separator) == columns - 1 for line in lines
    ) and '""' not in "".join(lines):
        raise UserError(
            f"{place}: a quote opens a cell of {len(lines)} lines, each of which looks like a row. "
            "If they are rows, put quotes around that first cell, and double those inside it. If "
            "not, save the file as JSONL."
        )


def _spaced_cells(text: str, separator: str) -> list[tuple[int, str, str]]:
    """For each bare cell that opens with a space: its column, the cell before, and itself."""
    cells = re.sub(r'"[^"]*"', '"', text).rstrip("\n").split(separator)
    pairs = enumerate(itertools.pairwise(cells), 1)
    return [(n, a, b) for n, (a, b) in pairs if re.match(r' [^\s"]', b) and not a.endswith('"')]


def _broken_sentence(text: str, names: list[str], separator: str, is_spaced: bool) -> BadRow | None:
    """In prose a space follows a comma. `is_spaced` says that most rows of the file have one."""
    for column, before, cell in _spaced_cells(text, separator) if separator in ",;" else ():
        if column >= len(names) or before.endswith((".", "?", "!")):
            continue
        goes_on = cell[1].islower() and cell.rstrip().endswith((".", "?", "!"))
        if (goes_on and (names[column].lower() not in ALL_COLUMNS or "?" in cell)) or not is_spaced:
            problem = (
                f"{separator!r} may end a cell here, or lie inside one; put quotes around the cell"
            )
            return BadRow("broken_table", problem)
    return None


def _separated_row(place: str, names: list[str], cells: list[str], separator: str) -> Row:
    if any(cell.strip() for cell in cells[len(names) :]):
        problem = (
            f"{len(cells)} cells under {len(names)} columns; a cell with {separator!r} needs quotes"
        )
        return Row(place, "", BadRow("broken_table", problem))
    # A first column without a name is a data frame's index.
    keys = [name or ("index" if n == 0 else f"column {n + 1}") for n, name in enumerate(names)]
    fields = {key: cell for key, cell in zip(keys, cells, strict=False) if cell.strip()}
    return Row(place, json.dumps(fields, ensure_ascii=False))


def arrow_rows(file: IO[bytes], path: Path, is_parquet: bool) -> Iterator[Row]:
    batches: Iterable[Any]
    if is_parquet:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(256)
    else:
        batches = pyarrow.ipc.open_stream(file)
    number = 0
    for batch in batches:
        kind = pyarrow.struct(batch.schema)
        has_json = "arrow.json" in str(kind)
        for record in batch.to_pylist():
            number += 1
            record = without_nulls(record)
            record = _with_json_parsed(record, kind) if has_json else record
            yield Row(
                f"{path}:{number}", json.dumps(record, ensure_ascii=False, default=unreadable)
            )


def _with_json_parsed(value: Any, kind: Any) -> Any:
    """Arrow keeps a value of type JSON as text, at any depth."""
    if getattr(kind, "extension_name", None) == "arrow.json" and isinstance(value, str):
        return json.loads(value)
    if isinstance(value, dict):
        return {key: _with_json_parsed(item, kind.field(key).type) for key, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_with_json_parsed(item, kind.value_type) for item in value]
    return value


def without_nulls(value: Any) -> Any:
    """A table gives every record all the keys that any record has."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
