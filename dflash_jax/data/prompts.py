"""The prompts to measure a drafter on. Every turn of a conversation is one, as in serving."""

import contextlib
import random
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from dflash_jax.data.chats import Chat, Example, report_unused
from dflash_jax.data.conversations import question_group
from dflash_jax.data.encoder import Encoder
from dflash_jax.data.logs.paths import label_at
from dflash_jax.data.messages import answer_places, has_words, with_last_turn
from dflash_jax.data.rows import BadRow, Row
from dflash_jax.data.sources import Dataset
from dflash_jax.data.store import group_of_prompt
from dflash_jax.data.tally import Skipped
from dflash_jax.errors import UserError

T = TypeVar("T")


class Turn(NamedTuple, Generic[T]):
    prompt: T
    example: Example  # up to the answer
    row: Row

    @property
    def is_later(self) -> bool:
        return isinstance(self.example, Chat) and self.example.is_later_turn

    def label(self, column: str) -> Any:
        return label_at(self.row.parse(), column)


def read_turns(
    data: Dataset,
    count: int | None,
    convert: Callable[[Example], T],
    first_only: bool = False,
    read_too: str | None = None,
) -> list[Turn[T]]:
    """`count` turns from all over the first `count` usable rows, or all turns of all.

    `convert` makes a prompt, or raises `BadRow`. `read_too` is a column that is not unused.
    """
    skipped, forms = Skipped(), data.forms()
    candidates: list[Turn[T | None]] = []
    usable = 0
    with contextlib.closing(data.rows()) as rows:  # type: ignore[type-var]
        for _, row in rows if count != 0 else ():
            try:
                first, *later = _turns(forms.read(row), first_only)
                candidates.append(Turn(convert(first), first, row))
            except BadRow as bad:
                skipped.add(row.place, bad)
                continue
            candidates += [Turn(None, example, row) for example in later]
            if (usable := usable + 1) == count:
                break
    chosen: dict[int, Turn[T]] = {}
    for n in random.Random(0).sample(range(len(candidates)), len(candidates)):
        prompt, example, row = candidates[n]
        try:
            chosen[n] = Turn(convert(example) if prompt is None else prompt, example, row)
        except BadRow as bad:
            skipped.add(row.place, bad)
        if len(chosen) == count:
            break
    skipped.report()
    report_unused(forms.unused - {(read_too or "").lower().partition(".")[0]})
    if count != 0 and not chosen:
        raise UserError(f'{data} has no usable prompt. A row is {{"prompt": "..."}}, or a chat.')
    return [chosen[n] for n in sorted(chosen)]


def _turns(example: Example, first_only: bool) -> Sequence[Example]:
    """A turn behind an answer that is yet to be written is none."""
    if not isinstance(example, Chat):
        return [example]
    if first_only:
        return [example.first_question()]
    turns, messages = [], with_last_turn(example.messages)
    for place in answer_places(messages):
        turns.append(example.before(place))
        if not has_words(messages[place]):
            break
    return turns or [example]


def groups_of_turn(turn: Turn[list[int]], encoder: Encoder) -> set[int]:
    """Those that a token store may have given its conversation."""
    if not isinstance(chat := turn.example, Chat):
        return {group_of_prompt(np.array(turn.prompt))}
    opening = encoder.prompt(chat.first_question()) if turn.is_later else turn.prompt
    return {group_of_prompt(np.array(opening)), question_group(chat)}


def described(prompts: int, later: int) -> str:
    return f"{prompts} prompts" + f", {later} of them later turns" * bool(later)
