"""One row of data, and the limits on it."""

import collections
import json
from typing import Any, NamedTuple

MAX_ROW_CHARACTERS = 1 << 24
MAX_DEPTH = 100


class BadRow(Exception):
    """A row that cannot be trained on. Rows are counted by `reason`."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail


class Row(NamedTuple):
    place: str  # file and line
    text: str  # JSON
    problem: BadRow | None = None  # that its reader has found
    trained: tuple[bool, ...] | None = None  # for each answer, if other rows have some of them
    group: int | None = None  # of its conversation, if its first prompt does not tell

    def parse(self) -> Any:
        if self.problem:
            raise self.problem
        if len(self.text) > MAX_ROW_CHARACTERS:
            raise BadRow("too_large", f"a row may have {MAX_ROW_CHARACTERS:,} characters")
        try:
            self.text.encode()
            return parse_json(self.text)
        except UnicodeEncodeError:
            raise BadRow("bad_encoding", "not valid text; save the file as UTF-8") from None
        except json.JSONDecodeError as error:
            # Python's versions differ in how deep they go before they give up.
            marks = collections.Counter(self.text[: error.pos])
            if marks["["] + marks["{"] - marks["]"] - marks["}"] > MAX_DEPTH:
                raise _too_deep() from None
            raise BadRow("broken_json", f"{error.msg} at column {error.colno}") from None
        except ValueError:
            raise BadRow("broken_json", "a number is too long") from None


def parse_json(text: str) -> Any:
    """`json.loads`, within the limit on nesting."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise _too_deep() from None
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return value
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (
            x.values() if isinstance(x, dict) else x if isinstance(x, list) else () for x in level
        )
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    if level:
        raise _too_deep()
    return value


def _too_deep() -> BadRow:
    return BadRow("too_deep", f"a row may be nested {MAX_DEPTH} levels deep")
