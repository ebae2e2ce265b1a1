"""Each answer once, although every later request of its conversation repeats it.

One pass hashes each answer with all that precedes it. The longest row that has an answer trains it,
and the others have it as context. A row with no answer left is dropped. Only hashes are kept.
"""

import array
import collections
import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int, UInt64

from dflash_jax.data.chats import Chat, Forms
from dflash_jax.data.images.parts import IMAGES, images_of
from dflash_jax.data.logs.exchanges import exchange_in
from dflash_jax.data.logs.joins import Joins, needs_joins
from dflash_jax.data.logs.paths import as_text, label_at, matches
from dflash_jax.data.messages import Message, answer_places, fields_of, has_words, with_last_turn
from dflash_jax.data.rows import BadRow, Row
from dflash_jax.data.templates.reasoning import UNTHINK
from dflash_jax.data.templates.turns import CUT
from dflash_jax.data.written import WRITTEN
from dflash_jax.errors import UserError
from dflash_jax.logs import log

Rows = Iterator[tuple[int, Row]]  # each with the number of its source
_SHOWN = 8  # values of a column


class _Copies(NamedTuple):
    """One entry for each answer in each row, and for a last turn that has none."""

    row: Any
    prompt: Any  # a hash of all that precedes it
    answer: Any  # of that and its words; 0 for none
    whole: Any  # of that and what histories leave out: its reasoning, and whether it was cut
    exchange: Any  # of only its words and the message before
    rank: Any  # the messages of its row
    is_last: Any
    is_logged: Any


class Conversations:
    """`read` gives the same rows at each call. They are read once, or thrice to join any."""

    def __init__(
        self, read: Callable[[], Rows], columns: Mapping[Any, Any] | None, where: Mapping[str, Any]
    ) -> None:
        self._forms, self._where = Forms(columns), where
        self._joins: Joins | None = None
        self.has_images = False
        if not self._index(read()):
            self._joins = Joins(row for _, row in read())
            self._index(read())

    def rows(self, every: Rows) -> Rows:
        for number, (source, row) in enumerate(self._joined(every)):
            if number >= len(self._sizes) or self._sizes[number] != len(row.text):
                raise UserError(f"{row.place} changed while it was read. Train on a copy of it.")
            if self.is_kept[number]:
                trained = self._is_trained[self._starts[number] : self._starts[number + 1]]
                own = None if trained.all() else tuple(trained.tolist())
                yield source, row._replace(trained=own, group=int(self._groups[number]) or None)

    def _joined(self, every: Rows) -> Rows:
        for source, row in every:
            if whole := self._joins.joined(row) if self._joins else row:
                yield source, whole

    def _index(self, every: Rows) -> bool:
        """False if it meets a row that has to be joined."""
        self._sizes, self._is_wanted = array.array("q"), array.array("b")
        copies, openings = array.array("Q"), array.array("Q")
        self._values = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
        for number, (_, row) in enumerate(self._joined(every)):
            self._sizes.append(len(row.text))
            self._is_wanted.append(True)
            try:
                fields = fields_of(value := row.parse())
                if not self._joins and needs_joins(row, fields):
                    return False
                self._is_wanted[-1] = self._wants(value)
                chat = self._forms.example_of(value) if self._is_wanted[-1] else None
            except BadRow:
                continue
            self.has_images |= isinstance(chat, Chat) and bool(images_of(chat.messages))
            if isinstance(chat, Chat) and _may_repeat(chat):
                is_logged = exchange_in(fields) is not None
                copies.extend(x for copy in _copies(chat, number, is_logged) for x in copy)
                openings.extend([number, question_group(chat), _opening(chat)] * is_logged)
        table = _Copies(*np.frombuffer(copies, np.uint64).reshape(-1, len(_Copies._fields)).T)
        self._starts = np.searchsorted(table.row, np.arange(len(self._sizes) + 1, dtype=np.uint64))
        self._is_trained = _trained(table, self._starts)
        self.is_kept = np.diff(self._starts) == 0  # by the row; these have no answer to repeat
        self.is_kept[table.row[self._is_trained]] = True
        self.is_kept &= np.array(self._is_wanted, bool)
        self._groups = _shared_groups(np.frombuffer(openings, np.uint64), len(self._sizes))
        self._report(table)
        return True

    def _wants(self, row: Any) -> bool:
        is_wanted = matches(row, self._where)
        for column in ["model"] * is_wanted or self._where:
            counts = self._values[column if is_wanted else f"no {column}"]
            value = label_at(row, column)
            if value is not None and (len(counts) < 1000 or as_text(value)[:80] in counts):
                counts[as_text(value)[:80]] += 1
        return is_wanted

    def _report(self, copies: _Copies) -> None:
        def commonest(key: str) -> str:
            counts = self._values[key].most_common(_SHOWN)
            return ", ".join(f"{value} ({count:,})" for value, count in counts) or "no row"

        rows, wanted = len(self._sizes), sum(self._is_wanted)
        if self._where and rows and not wanted:
            found = "; ".join(f"{column} has {commonest(f'no {column}')}" for column in self._where)
            raise UserError(f"data.where keeps none of the {rows:,} rows: {found}.")
        if self._where:
            log.info(f"data: data.where keeps {wanted:,} of {rows:,} rows")
        if len(self._values["model"]) > 1 and "model" not in self._where:
            log.warning(
                f"the rows name several models: {commonest('model')}. To keep one, set "
                "data.where={model: NAME}"
            )
        if repeats := int((~self._is_trained).sum()):
            left = len(np.unique(copies.row)) - len(np.unique(copies.row[self._is_trained]))
            log.info(
                f"data: {repeats:,} turns repeat those of other rows and count once, so "
                f"{left:,} of {wanted:,} rows are only the start of another"
            )


def question_group(chat: Chat) -> int:
    """A name for the conversations that open with the same words of a user."""
    return _hash(next((m["content"] for m in chat.messages if m["role"] == "user"), ""))


def _opening(chat: Chat) -> int:
    """Of all that precedes the first question."""
    before = itertools.takewhile(lambda message: message["role"] != "user", chat.messages)
    return _hash(list(before), chat.tools, chat.variables)


def _may_repeat(chat: Chat) -> bool:
    """Not one that the target has written, nor one that lists turns for it to answer."""
    answers = [chat.messages[place] for place in answer_places(chat.messages)]
    return all(has_words(answer) and WRITTEN not in answer for answer in answers)


def _copies(chat: Chat, row: int, is_logged: bool) -> Iterator[_Copies]:
    messages = with_last_turn(chat.messages)
    places, so_far, before = answer_places(messages), _hash(chat.tools, chat.variables), 0
    for place, message in enumerate(messages):
        prompt, said = so_far, _hash(_words(message))
        so_far = _hash(prompt, said)
        if place in places:
            is_given = place < len(chat.messages)
            thoughts = message.get("reasoning_content") or message["content"].rpartition(UNTHINK)[0]
            more = [thoughts.strip(), message.get("finish_reason") in CUT]
            whole = _hash(so_far, more) if any(more) else so_far
            is_last = place == len(chat.messages) - 1
            answer = so_far * is_given
            yield _Copies(
                row, prompt, answer, whole, _hash(before, said), len(messages), is_last, is_logged
            )
        before = said


def _words(message: Message) -> list[Any]:
    """What a client sends back unchanged."""
    is_answer, content = message["role"] == "assistant", message["content"]
    words = content.rpartition(UNTHINK)[2].strip() if is_answer else content
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return [message["role"], words, calls, message.get(IMAGES)]


def _hash(*parts: Any) -> int:
    text = json.dumps(parts, sort_keys=True, default=str).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def _trained(copies: _Copies, starts: Int[np.ndarray, " rows+1"]) -> Bool[np.ndarray, " copies"]:
    is_last, is_logged = copies.is_last.astype(bool), copies.is_logged.astype(bool)
    is_given, is_rich = copies.answer != 0, (copies.answer != 0) & (copies.whole != copies.answer)
    is_fit = is_rich | ~np.isin(copies.answer, copies.answer[is_rich])
    is_fit &= is_given | ~np.isin(copies.prompt, copies.prompt[is_given])
    # A log's history may have another system prompt than the request that got the answer.
    is_adrift = is_logged & is_given & ~np.isin(copies.answer, copies.answer[is_last])
    is_fit &= ~(is_adrift & np.isin(copies.exchange, copies.exchange[is_last]))
    names = np.where(is_adrift, copies.exchange, copies.whole)
    order = np.argsort(-copies.rank.astype(np.int64), kind="stable")
    trained = np.zeros(len(order), bool)
    trained[order[np.unique(names[order], return_index=True)[1]]] = True
    trained &= is_fit

    # Rows that are given twice in a dataset count twice. In a log they are retries.
    ends = starts[1:][starts[1:] > starts[:-1]] - 1
    ends = ends[~is_logged[ends]]
    _, firsts, twins = np.unique(copies.whole[ends], return_index=True, return_inverse=True)
    for end, first in zip(ends, ends[firsts][twins], strict=True):
        start, first_start = starts[copies.row[end]], starts[copies.row[first]]
        if end != first and end - start == first - first_start:
            trained[start : end + 1] = trained[first_start : first + 1]
    return trained


def _shared_groups(openings: UInt64[np.ndarray, " n"], rows: int) -> UInt64[np.ndarray, " rows"]:
    """Where a log's system prompt changes, as with the time, the user's words name the group."""
    row, question, opening = openings.reshape(-1, 3).T
    distinct = np.unique(np.stack([question, opening]), axis=1)[0]
    varies = np.isin(question, distinct[1:][distinct[1:] == distinct[:-1]])
    groups = np.zeros(rows, np.uint64)
    groups[row[varies]] = question[varies]
    return groups
