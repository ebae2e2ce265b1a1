"""The first words of the prompts that a target writes. They spread its chats over kinds of task."""

import bisect
import importlib.resources
import itertools
import random
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import yaml

from dflash_jax.data.chats import Chat
from dflash_jax.data.messages import tools_of
from dflash_jax.data.rows import BadRow
from dflash_jax.data.templates.turns import Template

_GOLDEN = (5**0.5 - 1) / 2
_LOOK_BACK = 64  # rows, for those to draw on
_WITH_SYSTEM = 0.1  # of the chats
_GOES_ON = "…"


class Opening(NamedTuple):
    category: str
    words: str
    is_whole: bool = False  # or else the target goes on from them
    temperature: float | None = None  # of its answer, if not the run's
    start: Chat = Chat([])  # a system prompt or tools


class Openings:
    """With `topics`, every opening names one of them. `openings.yaml` has the words."""

    def __init__(self, topics: Sequence[str] | None, seed: int, template: Template) -> None:
        file = importlib.resources.files("dflash_jax.generation") / "openings.yaml"
        words = yaml.safe_load(file.read_text("utf-8"))
        self._fillers: dict[str, list[str]] = words["fillers"]
        self._tools, categories = tools_of(words["tools"]) or [], words["categories"]
        if not _shows(template, Chat([], self._tools), words["tools"][0]["name"]):
            categories = [category for category in categories if category["name"] != "tools"]
        has_system = _shows(template, Chat([{"role": "system", "content": "SHOWN"}]), "SHOWN")
        self._systems: list[str] = words["system prompts"] * (has_system and not topics)
        if topics:
            self._fillers["subject"] = list(topics)
            categories = [{"name": "topics", "share": 1, "openings": words["on a topic"]}]
        self._categories, self._offset = categories, random.Random(seed).random()

    def sources(self, number: int) -> list[int]:
        """The earlier rows whose answers this one draws on, the main one first."""
        if not (wanted := self._category(number).get("draws_on")):
            return []
        earlier = range(number - 1, max(number - _LOOK_BACK, 0), -1)
        return [n for n in earlier if self._category(n)["name"] == wanted][:2]

    def is_source(self, number: int) -> bool:
        return any(x.get("draws_on") == self._category(number)["name"] for x in self._categories)

    def draw(
        self, number: int, attempt: int, dice: random.Random, passages: Sequence[str]
    ) -> Opening:
        """`passages` are the answers of its `sources`. A further attempt draws on none."""
        category = self._category(number)
        if attempt or ("draws_on" in category and not passages):
            free = [each for each in self._categories if "draws_on" not in each]
            category = _at(free, dice.random())
        patterns, draws = category["openings"], "draws_on" in category
        # By the number, so that the rows which share a passage ask different things of it.
        pattern = patterns[number % len(patterns)] if draws else dice.choice(patterns)
        own = {"passage": passages[:1], "other": passages[-1:]}

        def filled(text: str) -> str:
            return re.sub(r"<(\w+)>", lambda x: dice.choice((self._fillers | own)[x[1]]), text)

        start = Chat([])
        if category["name"] == "tools":
            start = Chat([], dice.sample(self._tools, dice.randint(1, len(self._tools))))
        elif self._systems and dice.random() < _WITH_SYSTEM:
            start = Chat([{"role": "system", "content": filled(dice.choice(self._systems))}])
        is_whole = draws and not pattern.endswith(_GOES_ON)
        words = filled(pattern.removesuffix(_GOES_ON).rstrip(" "))
        return Opening(category["name"], words, is_whole, category.get("temperature"), start)

    def _category(self, number: int) -> dict[str, Any]:
        """Even a few rows have the categories in their shares."""
        return _at(self._categories, (self._offset + number * _GOLDEN) % 1)


def _at(categories: list[dict[str, Any]], point: float) -> dict[str, Any]:
    ends = list(itertools.accumulate(category["share"] for category in categories))
    return categories[bisect.bisect(ends, point * ends[-1])]


def _shows(template: Template, start: Chat, word: str) -> bool:
    asked = start._replace(messages=[*start.messages, {"role": "user", "content": "?"}])
    try:
        return word in template.prompt(asked)
    except BadRow:
        return False
