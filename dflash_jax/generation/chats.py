"""A chat in progress is a generator that asks the target for one message after another.

`rewriting` is the one that answers a given chat anew. A writer runs many chats side by side.
"""

from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from dflash_jax.data.chats import Chat
from dflash_jax.data.messages import (
    LOGGED,
    Message,
    answer_places,
    as_history,
    has_words,
    with_last_turn,
)
from dflash_jax.data.rows import BadRow
from dflash_jax.files import digest
from dflash_jax.generation.deadline import Deadline


class Task(NamedTuple):
    number: int  # of its row, counted from 1 over all sources
    place: str
    chat: Chat
    answered: int = 0  # its first so many messages have the target's answers already
    follows_log: bool = False  # each turn is answered behind the data's own earlier answers


class Result(NamedTuple):
    task: Task
    chat: Chat | None  # up to its last answer
    problem: BadRow | None = None  # with the turn after that


class Question(NamedTuple):
    number: int  # of its row
    history: Chat
    opening: str | None = None  # the first words of a user's message; None asks for an answer
    attempt: int = 0
    may_cut_loop: bool = False  # an answer that loops would be dropped, so it need not be finished
    logged_calls: Sequence[Any] = ()  # those of the answer that is being replaced
    temperature: float | None = None  # of an answer, if not the run's

    def seed(self, of_run: int) -> int:
        again = [self.attempt] * bool(self.attempt)
        return int(digest(of_run, self.number, len(self.history.messages), *again)[:7], 16)


Reply = Message | BadRow
ChatInProgress = Generator[Question, Reply, Result]
OUT_OF_TIME = "out_of_time"  # the reason of a reply that is no fault of its row


class Writer(Protocol):
    """The target, in process or behind servers."""

    def run(
        self, chats: Iterator[ChatInProgress], known_good: Chat | None, deadline: Deadline
    ) -> Generator[Result, None, None]:
        """A result for each chat that it has begun, in any order.

        Args:
            chats: is asked again after each result, even if it had no more.
            known_good: a history that an earlier call has answered.
            deadline: when to wind up.
        """


def advance(chat: ChatInProgress, reply: Reply | None) -> Question | Result:
    """The chat's next question after `reply`, or its result. None starts it."""
    try:
        return next(chat) if reply is None else chat.send(reply)
    except StopIteration as finished:
        return finished.value


def rewriting(task: Task) -> ChatInProgress:
    """Tool results are the data's, so behind its own answers a chat ends at another call."""
    messages, whole = with_last_turn(task.chat.messages), task.answered
    problem = None if answer_places(messages) else BadRow("no_prompt", "nothing to answer")
    for i in answer_places(messages):
        if i < task.answered:
            continue
        history, logged = task.chat._replace(messages=as_history(messages[:i])), messages[i]
        new = yield Question(task.number, history, logged_calls=logged.get("tool_calls", ()))
        if problem := new if isinstance(new, BadRow) else emptiness(new):
            break
        assert not isinstance(new, BadRow)
        messages[i], whole = new, i + 1
        if task.follows_log and has_words(logged):
            messages[i] = new | {LOGGED: logged} if i + 1 < len(messages) else new
            continue
        if not same_tools(logged, new):
            break
        for was, now in zip(logged.get("tool_calls", ()), new.get("tool_calls", ()), strict=False):
            now |= {"id": was["id"]} if "id" in was else {}  # the results refer to it
    return Result(task, task.chat._replace(messages=messages[:whole]) if whole else None, problem)


def emptiness(answer: Message) -> BadRow | None:
    cut_in_reasoning = answer.get("finish_reason") == "length" and answer.get("reasoning_content")
    if answer["content"].strip() or answer.get("tool_calls") or cut_in_reasoning:
        return None
    return BadRow("empty_answer", "the target's answer has no text")


def same_tools(old: Message, new: Message) -> bool:
    was, now = ([c["function"]["name"] for c in m.get("tool_calls", ())] for m in (old, new))
    # Without a server's parser, calls stay in the text.
    return was == now if now else all(name in new["content"] for name in was)
