"""Having the target answer chats anew, turn by turn, each time behind its own earlier answers."""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

from dflash_jax.data.chats import Chat, Message, example_of
from dflash_jax.data.rows import BadRow, Row

Answer = Callable[[list[Chat]], Sequence[Message | BadRow]]


class Numbered(NamedTuple):
    number: int  # counted from 1, over all sources
    row: Row


class Result(NamedTuple):
    number: int
    row: Row
    chat: Chat | BadRow


def chat_of(row: Row) -> Chat | BadRow:
    try:
        example = example_of(row.parse())
    except BadRow as bad:
        return bad
    if not isinstance(example, Chat):
        return BadRow("not_a_chat", 'plain text or tokens; a bare prompt is {"prompt": "..."}')
    return example


def rewrite_rows(rows: Sequence[Numbered], answer: Answer) -> list[Result]:
    chats = [chat_of(row) for _, row in rows]
    answered = iter(rewrite([chat for chat in chats if isinstance(chat, Chat)], answer))
    return [
        Result(number, row, next(answered) if isinstance(chat, Chat) else chat)
        for (number, row), chat in zip(rows, chats, strict=True)
    ]


def rewrite(chats: Sequence[Chat], answer: Answer) -> list[Chat | BadRow]:
    """`answer` is given the next turn of every unfinished chat at once."""
    walks = dict(enumerate(map(_turns, chats)))
    replies: dict[int, Message | BadRow | None] = dict.fromkeys(walks)
    done: dict[int, Chat | BadRow] = {}
    while replies:
        asking = {}
        for n, reply in replies.items():
            try:
                asking[n] = walks[n].send(reply)  # type: ignore[arg-type]
            except StopIteration as finished:
                done[n] = finished.value
        replies = dict(zip(asking, answer([*asking.values()]) if asking else (), strict=True))
    return [done[n] for n in walks]


def _turns(chat: Chat) -> Generator[Chat, Message | BadRow, Chat | BadRow]:
    """Yields each history that needs an answer.

    Tool results are the data's, so a chat ends at an answer that does not call the same tools. It
    also ends where it has outgrown the target's context.
    """
    messages, whole = list(chat.messages), 0
    if messages[-1]["role"] in ("user", "tool"):
        messages.append({"role": "assistant", "content": ""})
    for i in range(1, len(messages)):
        if (old := messages[i])["role"] != "assistant" or old.get("weight") == 0:
            continue
        new = yield Chat(messages[:i], chat.tools)
        if isinstance(new, BadRow):
            return Chat(messages[:whole], chat.tools) if whole else new
        messages[i], whole = new, i + 1
        if not _same_tools(old, new):
            break
        for was, now in zip(old.get("tool_calls", ()), new.get("tool_calls", ()), strict=False):
            now |= {"id": was["id"]} if "id" in was else {}  # the results refer to it
    return Chat(messages[:whole], chat.tools) if whole else BadRow("no_prompt", "nothing to answer")


def _same_tools(old: Message, new: Message) -> bool:
    was, now = ([c["function"]["name"] for c in m.get("tool_calls", ())] for m in (old, new))
    # Without a server's parser, calls stay in the text.
    return was == now if now else all(name in new["content"] for name in was)
