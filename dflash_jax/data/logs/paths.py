"""Values inside a row, named by paths such as `request.messages` or `choices[0].message`."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from dflash_jax.data.logs.exchanges import flattened
from dflash_jax.data.messages import fields_of, unquoted


def value_at(row: Any, path: str) -> Any:
    """None if there is none. A column's own name may hold dots, and JSON may be text."""
    path, row = path.strip().lower(), unquoted(row)
    if isinstance(row, dict) and path in (fields := fields_of(row)):
        return fields[path]
    if not (step := re.match(r"\[?([^.\[\]]+)\]?\.?", path)):
        return None
    if isinstance(row, list) and re.fullmatch(r"-?\d{1,9}", step[1]):
        inner = row[int(step[1])] if -len(row) <= int(step[1]) < len(row) else None
    else:
        inner = fields_of(row).get(step[1])
    rest = path[step.end() :]
    return value_at(inner, rest) if rest and inner is not None else inner


def label_at(row: Any, path: str) -> Any:
    """Also finds the fields of a logged request, such as its `model`, by their bare names."""
    found = value_at(row, path)
    return value_at(flattened(fields_of(row)), path) if found is None else found


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def matches(row: Any, where: Mapping[str, str | Sequence[str]]) -> bool:
    """Whether each column has one of its wanted values. A list, as of tags, has all its items."""
    return all(_has(label_at(row, path), wanted) for path, wanted in where.items())


def _has(value: Any, wanted: str | Sequence[str]) -> bool:
    wanted = [wanted] if isinstance(wanted, str) else wanted
    if isinstance(value, bool):
        return as_text(value) in map(str.lower, wanted)
    listed = unquoted(value) if str(value).startswith("[") else None
    return any(as_text(item) in wanted for item in (listed if type(listed) is list else [value]))
