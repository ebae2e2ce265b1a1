"""Having the target answer chats anew, turn by turn, each time behind its own earlier answers."""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

from dflash_jax.data.chats import Chat
from dflash_jax.data.messages import Message
from dflash_jax.data.rows import BadRow


class Task(NamedTuple):
    number: int  # of its row, counted from 1 over all sources
    place: str
    chat: Chat
    answered: int = 0  # its first so many messages have the target's answers already


class Result(NamedTuple):
    task: Task
    chat: Chat | None  # up to its last answer
    problem: BadRow | None = None  # with the turn after that


class Question(NamedTuple):
    number: int  # of its row
    history: Chat


Answer = Callable[[list[Question]], Sequence[Message | BadRow]]


def rewrite(tasks: Sequence[Task], answer: Answer) -> list[Result]:
    """`answer` is given the next turn of every unfinished chat at once."""
    walks = dict(enumerate(map(_turns, tasks)))
    replies: dict[int, Message | BadRow | None] = dict.fromkeys(walks)
    done: dict[int, Result] = {}
    while replies:
        asking = {}
        for n, reply in replies.items():
            try:
                asking[n] = walks[n].send(reply)  # type: ignore[arg-type]
            except StopIteration as finished:
                done[n] = finished.value
        replies = dict(zip(asking, answer([*asking.values()]) if asking else (), strict=True))
    return [done[n] for n in walks]


def with_last_turn(messages: Sequence[Message]) -> list[Message]:
    """With a place for the answer, if the chat ends without one."""
    is_open = messages[-1]["role"] in ("user", "tool")
    return [*messages, *[{"role": "assistant", "content": ""}] * is_open]


def answer_places(messages: Sequence[Message]) -> list[int]:
    return [
        i for i, m in enumerate(messages) if i and m["role"] == "assistant" and m.get("weight") != 0
    ]


def _turns(task: Task) -> Generator[Question, Message | BadRow, Result]:
    """Yields each history that needs an answer.

    Tool results are the data's, so a chat ends at an answer that does not call the same tools.
    """
    messages, whole = with_last_turn(task.chat.messages), task.answered
    problem = None if answer_places(messages) else BadRow("no_prompt", "nothing to answer")
    for i in answer_places(messages):
        if i < task.answered:
            continue
        new = yield Question(task.number, task.chat._replace(messages=messages[:i]))
        if problem := new if isinstance(new, BadRow) else _emptiness(new):
            break
        assert not isinstance(new, BadRow)
        old, messages[i], whole = messages[i], new, i + 1
        if not same_tools(old, new):
            break
        for was, now in zip(old.get("tool_calls", ()), new.get("tool_calls", ()), strict=False):
            now |= {"id": was["id"]} if "id" in was else {}  # the results refer to it
    return Result(task, task.chat._replace(messages=messages[:whole]) if whole else None, problem)


def _emptiness(answer: Message) -> BadRow | None:
    cut_in_reasoning = answer.get("finish_reason") == "length" and answer.get("reasoning_content")
    if answer["content"].strip() or answer.get("tool_calls") or cut_in_reasoning:
        return None
    return BadRow("empty_answer", "the target's answer has no text")


def same_tools(old: Message, new: Message) -> bool:
    was, now = ([c["function"]["name"] for c in m.get("tool_calls", ())] for m in (old, new))
    # Without a server's parser, calls stay in the text.
    return was == now if now else all(name in new["content"] for name in was)
