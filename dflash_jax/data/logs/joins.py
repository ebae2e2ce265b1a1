"""Rows of a log that need another: a batch's answers, and requests with `previous_response_id`.

What may be needed waits in a temporary database, which has no name and ends with the process.
"""

import json
import os
import re
import sqlite3
from collections.abc import Iterable
from typing import Any

from dflash_jax.data.logs.exchanges import Exchange, exchange_in, flattened
from dflash_jax.data.messages import fields_of
from dflash_jax.data.rows import BadRow, Row
from dflash_jax.errors import UserError

_LINKED = re.compile(r'custom_id|previous_response_id\\*"\s*:\s*\\*"')
_LONGEST_CHAIN = 10_000


def needs_joins(row: Row, fields: dict[str, Any]) -> bool:
    if not _LINKED.search(row.text):
        return False
    return _is_batch_output(fields) or bool(flattened(fields).get("previous_response_id"))


def _is_batch_output(fields: dict[str, Any]) -> bool:
    has_request = flattened(fields).keys() & {"messages", "input", "prompt"}
    return (
        "custom_id" in fields
        and bool(fields.keys() & {"response", "result", "error"})
        and not has_request
    )


def _folder(row: Row) -> str:
    return ascii(os.path.dirname(row.place.rpartition(":")[0]))


class Joins:
    def __init__(self, rows: Iterable[Row]) -> None:
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.execute("create table kept (kind, id, folder, place, json)")
        for row in rows:
            try:
                self._keep(row, fields_of(row.parse()))
            except BadRow:
                continue
        self._db.execute("create index by_id on kept (kind, id)")

    def joined(self, row: Row) -> Row | None:
        """The row with all that it needs. None for a batch's answer that its request has taken."""
        try:
            fields = fields_of(row.parse())
        except BadRow:
            return row
        if _is_batch_output(fields):
            return None if self._found("request", fields["custom_id"]) else row
        whole = self._with_history(self._with_output(row, fields))
        return row if whole is fields else Row(row.place, json.dumps(whole, ensure_ascii=False))

    def _keep(self, row: Row, fields: dict[str, Any]) -> None:
        def keep(kind: str, name: Any, value: Any) -> None:
            entry = kind, json.dumps(name), _folder(row), json.dumps(row.place), json.dumps(value)
            self._db.execute("insert into kept values (?, ?, ?, ?, ?)", entry)

        if "custom_id" in fields:
            is_output = _is_batch_output(fields)
            keep("output" if is_output else "request", fields["custom_id"], is_output and fields)
        exchange = exchange_in(fields)
        if (
            exchange
            and (response := exchange.response)
            and "output" in response
            and "id" in response
        ):
            previous = exchange.request.get("previous_response_id")
            keep("turn", response["id"], [previous, [*exchange.items, *(response["output"] or ())]])

    def _found(self, kind: str, name: Any) -> list[tuple[str, str, str]]:
        query = "select folder, place, json from kept where kind = ? and id = ? limit 10000"
        return self._db.execute(query, (kind, json.dumps(name))).fetchall()

    def _with_output(self, row: Row, fields: dict[str, Any]) -> dict[str, Any]:
        """Batches often repeat their ids, so those of one folder belong together."""
        if "custom_id" not in fields or not (outputs := self._found("output", fields["custom_id"])):
            return fields
        requests = self._found("request", fields["custom_id"])
        if len(outputs) > 1 or len(requests) > 1:
            outputs, requests = (
                [x for x in found if x[0] == _folder(row)] for found in (outputs, requests)
            )
            if len(outputs) > 1 or len(requests) > 1:
                one, other, *_ = (
                    json.loads(place) for _, place, _ in max(outputs, requests, key=len)
                )
                raise UserError(
                    f"{one} and {other} have the same custom_id, so an answer could meet the wrong "
                    "request. Put each batch's input and output into a folder of their own."
                )
        return fields | json.loads(outputs[0][2]) if outputs else fields

    def _with_history(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Earlier `instructions` do not carry over, in the API as here."""
        exchange: Exchange | None = exchange_in(fields)
        if not (exchange and (previous := exchange.request.get("previous_response_id"))):
            return fields
        items = exchange.items
        for _ in range(_LONGEST_CHAIN):
            if not (found := self._found("turn", previous)):
                break
            previous, earlier = json.loads(found[0][2])
            items = earlier + items
            if not previous:
                return exchange.request | {"messages": items, "previous_response_id": None}
        return fields
