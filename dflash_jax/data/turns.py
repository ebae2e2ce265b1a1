"""What a chat template says about one turn: the prompt that serving builds, and the answer to it.

Templates are written to render history, which may differ from what the model generates: many drop
the reasoning, or open a reasoning block only in the generation prompt. Everything here is worked
out by rendering the template. There is no table of models.
"""

import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from dflash_jax.data.chats import Chat, Message, quoted_arguments
from dflash_jax.data.rows import BadRow
from dflash_jax.errors import first_line

_REASONING_KEYS = "reasoning_content", "reasoning", "thinking"
_MARK, _OTHER_MARK = "\ue000content\ue000", "\ue001reasoning\ue001"
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {}}}
_THINK = "<think>", "</think>"


class Turn(NamedTuple):
    prompt: str
    answer: str  # with its end of turn, unless a length limit cut it


def _as_given(message: Message) -> Message:
    return message


def _null_beside_calls(message: Message) -> Message:
    return message | {"content": None} if message.get("tool_calls") else message


def _content_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


# The ways in which templates want a message. The first that renders all of it is used.
_DIALECTS: tuple[Callable[[Message], Message], ...] = (
    _as_given,
    quoted_arguments,
    _null_beside_calls,
    lambda message: _null_beside_calls(quoted_arguments(message)),
    _content_parts,
)


class Template:
    def __init__(self, tokenizer: Any, thinking: bool | None) -> None:
        self._tokenizer = tokenizer
        self.options = {} if thinking is None else {"enable_thinking": thinking}
        self._has_think_tags = any(tag in str(tokenizer.chat_template) for tag in _THINK)
        # DeepSeek's templates have another name for the switch.
        alias = {} if thinking is None else {"thinking": thinking}
        self._variables = self.options | alias

    def prompt(self, chat: Chat) -> str:
        """What serving would give the model after these messages."""
        answered = Chat([*chat.messages, {"role": "assistant", "content": _MARK}], chat.tools)
        return self.turn(answered).prompt

    def turn(self, chat: Chat) -> Turn:
        """The last message, which is the assistant's."""
        *history, last = map(self._with_reasoning_apart, chat.messages)
        problems = []
        for dialect in _DIALECTS:

            def render(*more: Message, dialect: Any = dialect) -> str:
                messages = [dialect(_aliased(message)) for message in (*history, *more)]
                return self._render(messages, chat.tools, prompt=not more)

            try:
                return self._turn(render, last)
            except BadRow as problem:
                problems.append(problem)
        raise problems[0]

    def _turn(self, render: Callable[..., str], message: Message) -> Turn:
        prompt = render()
        for answer in self._answers(render, prompt, message):
            calls = [call["function"]["name"] for call in message.get("tool_calls", ())]
            content = message["content"].strip()
            # Some templates leave out the words beside a tool call, or escape them.
            if not all(part in answer for part in calls or [content]):
                raise BadRow("template", "the template leaves out the answer or its tool calls")
            reasoning = message.get("reasoning_content", "").strip()
            answer = self._with_reasoning(render, prompt, answer, reasoning)
            if message.get("finish_reason") != "length":
                return Turn(prompt, answer)
            last_words = content or reasoning
            return Turn(prompt, answer[: answer.rfind(last_words) + len(last_words)])
        raise BadRow("template", "the template's answer does not continue its prompt")

    def _answers(self, render: Callable[..., str], prompt: str, message: Message) -> Iterator[str]:
        """Renderings of the answer, the most faithful first."""
        if (whole := render(message)).startswith(prompt):
            yield whole[len(prompt) :]
        bare = {key: value for key, value in message.items() if key != "reasoning_content"}
        if (whole := render(bare)).startswith(prompt):  # as when thinking is off
            yield whole[len(prompt) :]
        if bare == message and (whole := render(_reasoned(bare))).startswith(prompt):
            yield whole[len(prompt) :].replace(_OTHER_MARK, "")  # the prompt opens the reasoning
        # The two differ before the answer. Take what follows the place where its words begin.
        head, found, _ = render({"role": "assistant", "content": _MARK}).partition(_MARK)
        if found and prompt.strip():
            yield whole[len(head) if whole.startswith(head) else _tag_start(head, whole) :]

    def _with_reasoning(
        self, render: Callable[..., str], prompt: str, answer: str, reasoning: str
    ) -> str:
        """Close a block that the prompt opens, and put back reasoning that the template drops."""
        opener, closer = _THINK
        if prompt.rstrip().endswith(opener):
            if answer.lstrip().startswith(opener):
                answer = answer.lstrip().removeprefix(opener).lstrip("\n")
            if closer in answer and reasoning in answer:
                return answer
            return f"{reasoning}\n{closer}\n\n{answer.split(closer, 1)[-1].lstrip()}"
        thinks = self.options.get("enable_thinking", self._has_think_tags)
        if not thinks or reasoning in answer or prompt.rstrip().endswith(closer):
            return answer
        wrapper = _wrapper_beside_calls(render, prompt) or f"{opener}\n{_OTHER_MARK}\n{closer}\n\n"
        return wrapper.replace(_OTHER_MARK, reasoning) + answer.split(closer, 1)[-1].lstrip()

    def _with_reasoning_apart(self, message: Message) -> Message:
        """Data often holds the reasoning inside the content, in the template's own tags."""
        inline = message["role"] == "assistant" and "reasoning_content" not in message
        if not (inline and _THINK[1] in message["content"] and self._has_think_tags):
            return message
        reasoning, _, content = message["content"].partition(_THINK[1])
        reasoning = reasoning.lstrip().removeprefix(_THINK[0]).strip("\n")
        return message | {"content": content.lstrip("\n"), "reasoning_content": reasoning}

    def read_answer(self, chat: Chat, text: str) -> Message:
        """The message that a model means by `text`, which follows `chat` and has no stop token."""

        def shape(**fields: str) -> str:
            message = {"role": "assistant", "content": _MARK, **fields}
            return self.turn(Chat([*chat.messages, message], chat.tools)).answer.partition(_MARK)[0]

        opener, reasons, closer = shape(reasoning_content=_OTHER_MARK).partition(_OTHER_MARK)
        if not (reasons and closer.strip() and text.lstrip().startswith(opener.strip())):
            return {"role": "assistant", "content": text.removeprefix(shape())}
        reasoning, _, content = text.lstrip().removeprefix(opener.strip()).partition(closer.strip())
        return {
            "role": "assistant",
            "content": content.lstrip("\n"),
            "reasoning_content": reasoning.strip("\n"),
        }

    def _render(self, messages: list[Message], tools: list[Any] | None, prompt: bool) -> str:
        try:
            variables: dict[str, Any] = dict(self._variables)
            if any(message["content"] is None for message in messages):
                # transformers drops a message's nulls, but some templates show calls only by one.
                own = self._tokenizer.get_chat_template(tools=tools)
                variables["chat_template"] = "{% set messages = with_nulls %}\n" + own
                variables["with_nulls"] = messages
            return self._tokenizer.apply_chat_template(
                messages, tools, add_generation_prompt=prompt, tokenize=False, **variables
            )
        except Exception as error:  # a template is a program and may raise anything
            raise BadRow("template", f"the template rejects it: {first_line(error)}") from None


def _reasoned(message: Message) -> Message:
    return message | {"reasoning_content": _OTHER_MARK}


def _wrapper_beside_calls(render: Callable[..., str], prompt: str) -> str | None:
    """Some templates show how they wrap reasoning only in a turn that calls a tool."""
    call = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
    try:
        plain, reasoned = (render(m).removeprefix(prompt) for m in (call, _reasoned(call)))
    except BadRow:
        return None
    wraps = _OTHER_MARK in reasoned and reasoned.endswith(plain)
    return reasoned.removesuffix(plain) if wraps else None


def _aliased(message: Message) -> Message:
    reasoning = message.get("reasoning_content")
    return message | dict.fromkeys(_REASONING_KEYS, reasoning) if reasoning else message


def _tag_start(a: str, b: str) -> int:
    """Where two renderings part, moved back to the start of a tag that they part within."""
    shared = os.path.commonprefix([a, b])  # noqa: RUF071  (these are texts, not paths)
    return shared.rfind("<") if shared.rfind("<") > shared.rfind(">") else len(shared)
