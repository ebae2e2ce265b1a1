"""Chats without any data: the target writes the prompts as well as the answers."""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
import random
import re
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

from dflash_jax.config.schema import Config
from dflash_jax.data.chats import Chat
from dflash_jax.data.messages import Message
from dflash_jax.data.rows import BadRow
from dflash_jax.data.tally import Skipped
from dflash_jax.data.templates.turns import Template
from dflash_jax.errors import UserError
from dflash_jax.files import digest
from dflash_jax.generation.chats import (
    OUT_OF_TIME,
    ChatInProgress,
    Question,
    Reply,
    Result,
    Task,
    Writer,
    emptiness,
)
from dflash_jax.generation.deadline import Deadline
from dflash_jax.generation.job import GeneratedChats, Job
from dflash_jax.generation.journal import Journal, open_journal
from dflash_jax.generation.loops import loops
from dflash_jax.generation.openings import Opening, Openings
from dflash_jax.logs import log

_ATTEMPTS = 30  # at one row
_FOLLOW_UPS = (0,) * 17 + (1, 1, 2)  # each as likely
_DROPPED = {"empty_prompt", "repeated_prompt", "looping_prompt", "prompt_too_long"}
_DROPPED |= {"empty_answer", "looping_answer"}


@contextlib.contextmanager
def prompting(config: Config, template: Template, path: Path) -> Iterator[Job]:
    """The job of writing `generate.rows` chats, or any number."""
    with open_journal(path, config) as journal:
        job = _PromptWriter(config, template, journal)
        try:
            yield job
        finally:
            journal.tidy()
            journal.state.model_copy(update=job.numbering()).write(path)


@dataclasses.dataclass
class _AsTheyAreReady(Iterator[ChatInProgress]):
    """It may have more after it has stopped, once a row that others draw on has ended."""

    take: Callable[[], ChatInProgress]

    def __next__(self) -> ChatInProgress:
        return self.take()


class _PromptWriter:
    def __init__(self, config: Config, template: Template, journal: Journal) -> None:
        self._config, self.journal = config, journal
        self.total = config.generate.rows or math.inf
        self._openings = Openings(config.generate.topics, config.train.seed, template)
        system = config.generate.system
        self._start = Chat([{"role": "system", "content": system}] if system else [])
        self.dropped, self.failed = Skipped(), Skipped()
        self._prompts = set[str]()  # a hash of the essence of each so far
        self._categories: dict[int, str] = {}  # of the rows under way
        self._done = set[int]()
        self._open: dict[int, list[int]] = {}  # rows that have not ended, each with its sources
        self._waiting: list[int] = []  # those of them whose sources have not either
        for number, chat in journal.claim_all():
            self._done.add(number)
            self._prompts |= {_name(m["content"]) for m in chat.messages if m["role"] == "user"}
        # A row that was written once and is gone has been deleted by the user.
        begun = max(self._done, default=0) if journal.state.begun is None else journal.state.begun
        self._begun, self._unfinished = begun, set(journal.state.unfinished)

    def numbering(self) -> dict[str, Any]:
        """What the state keeps, so that a later call writes no row again."""
        begun = max([self._begun, *self._done])
        unfinished = self._unfinished.union(range(self._begun + 1, begun + 1)) - self._done
        return {"begun": begun, "unfinished": sorted(unfinished)}

    @property
    def has_failed(self) -> bool:
        return self.failed.is_too_many(self.journal.rows, self._config.data.max_skipped)

    @property
    def handled(self) -> int:
        return len(self._done) + self.failed.counts.total()

    def write(self, writer: Writer, deadline: Deadline) -> Generator[Result, None, None]:
        if done := len(self._done):
            log.info(f"resuming: {done:,} chats are written")
        if done >= self.total:
            return
        numbers = itertools.chain(sorted(self._unfinished), itertools.count(self._begun + 1))
        missing: Iterator[int] = (number for number in numbers if number not in self._done)
        missing = itertools.islice(
            missing, None if math.isinf(self.total) else int(self.total - done)
        )
        chats = _AsTheyAreReady(functools.partial(self._next_chat, missing))
        with contextlib.closing(writer.run(chats, None, deadline)) as results:
            for result in results:
                self._keep(result)
                yield result

    def conclude(self, deadline: Deadline) -> GeneratedChats:
        rows, path = self.journal.rows, self.journal.path
        log.info("dropped and written anew: %s", str(self.dropped) or "nothing")
        if self.has_failed or (self.failed.counts and not rows):
            raise UserError(
                f"{self._config.target.model} could not write chats of its own ({self.failed}). "
                "Give it prompts with --data."
            )
        self.failed.report()
        log.info(f"wrote {rows:,} model-written chats to {path}")
        return GeneratedChats(path, rows, self.failed.counts.total())

    def _next_chat(self, numbers: Iterator[int]) -> ChatInProgress:
        while not self.has_failed:
            ready = (n for n in self._waiting if self._open.keys().isdisjoint(self._open[n]))
            if number := next(ready, None):
                self._waiting.remove(number)
                return self._write_chat(number)
            self._waiting.append(number := next(numbers))
            self._open[number] = self._openings.sources(number)
        raise StopIteration

    def _keep(self, result: Result) -> None:
        task, chat, problem = result
        category = self._categories.pop(task.number)
        del self._open[task.number]
        if chat:
            labels = {"source": "model-written", "model": self._config.target.model}
            self.journal.add(task.number, chat, labels | {"category": category})
            self._done.add(task.number)
        elif problem and problem.reason != OUT_OF_TIME:
            self.failed.add(task.place, problem)

    def _write_chat(self, number: int) -> ChatInProgress:
        """A first turn that is dropped is tried again. A later one ends the chat."""
        task, problem = Task(number, f"chat {number}", self._start), None
        seed, sources = self._config.train.seed, self._open[number]
        passages = [_first_answer(x) for x in map(self.journal.written, sources) if x]
        for attempt in range(_ATTEMPTS):
            dice = random.Random(digest(seed, number, attempt))
            opening = self._openings.draw(number, attempt, dice, list(filter(None, passages)))
            self._categories[number] = opening.category
            chat = start = opening.start._replace(
                messages=self._start.messages or opening.start.messages
            )
            for turn in range(1 + dice.choice(_FOLLOW_UPS)):
                asking = Opening(opening.category, "") if turn else opening
                longer, problem = yield from self._exchange(
                    Question(number, chat, attempt=attempt), asking, passages
                )
                if problem or (chat := longer).messages[-1]["finish_reason"] == "length":
                    break
            if is_dropped := (reason := problem.reason if problem else "") in _DROPPED:
                self.dropped.counts[reason] += 1
            if chat is not start:
                # A passage is held out with the rows that copy from it.
                has_group = sources or self._openings.is_source(number)
                group = int(digest(seed, [*sources, number][0])[:16], 16) if has_group else None
                return Result(task, chat._replace(group=group))
            if not is_dropped:
                break
        return Result(task, None, problem)

    def _exchange(
        self, question: Question, opening: Opening, passages: list[str]
    ) -> Generator[Question, Reply, tuple[Chat, BadRow | None]]:
        """The chat with a further prompt and its answer, or else a problem."""
        chat = question.history
        prompt: Reply = {"role": "user", "content": opening.words}
        if not opening.is_whole:
            prompt = yield question._replace(opening=opening.words)
        if problem := self._fault_of_prompt(prompt, "" if opening.is_whole else opening.words):
            return chat, problem
        question = question._replace(may_cut_loop=True, temperature=opening.temperature)
        answer = yield question._replace(history=(chat := _with(chat, prompt)))
        if problem := _fault_of_answer(answer):
            return chat, problem
        chat = _with(chat, answer)
        if calls := chat.messages[-1].get("tool_calls"):
            results = [_result(call, passages) for call in calls]
            told = chat._replace(messages=[*chat.messages, *results])
            answer = yield question._replace(history=told)
            chat = chat if _fault_of_answer(answer) else _with(told, answer)
        return chat, None

    def _fault_of_prompt(self, prompt: Reply, opening: str) -> BadRow | None:
        if isinstance(prompt, BadRow):
            return prompt
        essence = _essence(prompt["content"])
        if len(essence) <= len(_essence(opening)):
            return BadRow("empty_prompt", "the target wrote no words")
        if loops(prompt["content"]):
            return BadRow("looping_prompt", "the target's prompt repeats itself")
        if (name := _name(prompt["content"])) in self._prompts:
            return BadRow("repeated_prompt", "the target writes the same prompt again")
        self._prompts.add(name)
        return None


def _fault_of_answer(answer: Reply) -> BadRow | None:
    if isinstance(answer, BadRow):
        return answer
    text = answer["content"] or answer.get("reasoning_content", "")
    if loops(text, is_cut=answer["finish_reason"] == "length"):
        return BadRow("looping_answer", "the target's answer repeats itself")
    return emptiness(answer)


def _first_answer(chat: Chat) -> str:
    return chat.messages[len(chat.opening().messages)]["content"].strip()


def _result(call: dict[str, Any], passages: list[str]) -> Message:
    found = json.dumps({"results": [{"text": text} for text in passages[:1]]}, ensure_ascii=False)
    return {"role": "tool", "tool_call_id": call.get("id"), "content": found}


def _with(chat: Chat, message: Message | BadRow) -> Chat:
    assert not isinstance(message, BadRow)
    return chat._replace(messages=[*chat.messages, message])


def _name(prompt: str) -> str:
    return digest(_essence(prompt))[:16]


def _essence(text: str) -> str:
    """Prompts that differ only in case, spaces and punctuation are the same."""
    return re.sub(r"[\W_]+", "", text.casefold())
