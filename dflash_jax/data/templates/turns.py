"""What a chat template says about one turn: the prompt that serving builds, and the answer to it.

Templates are written to render history, which may differ from what the model generates: many drop
the reasoning, or open a reasoning block only in the generation prompt.
"""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from dflash_jax.data.chats import Chat
from dflash_jax.data.messages import Message
from dflash_jax.data.rows import BadRow
from dflash_jax.data.templates.reasoning import (
    CALL,
    QUESTION,
    TAG,
    THINK,
    THOUGHTS,
    UNTHINK,
    WORDS,
    learn_markup,
    with_reasoning_apart,
)
from dflash_jax.data.templates.rendering import (
    DIALECTS,
    Renderer,
    merged,
    reserved_names,
    run_variables,
    switch_of,
    with_switch,
)
from dflash_jax.errors import UserError

# Finish reasons of an answer that the model did not end itself.
CUT = "length", "max_tokens", "abort", "repetition", "content_filter", "error"
_HERE = "\ue002"  # marks a place in a rendering
_QUOTED = "\ue003"  # breaks up a tag that a row only quotes, so that no template acts on it


class Turn(NamedTuple):
    prompt: str
    answer: str  # with its end of turn, unless it was cut; empty if there is nothing to learn


class Template:
    """A tokenizer's chat template, with a run's variables.

    Args:
        thinking: the setting `data.thinking`.
        arguments: the setting `data.template_args`.
        stops: the texts of the tokens at which serving ends an answer.
    """

    def __init__(
        self,
        tokenizer: Any,
        thinking: bool | None,
        arguments: Mapping[str, Any] | None = None,
        stops: Collection[str] = (),
    ) -> None:
        self._tokenizer, self._stops, self._reserved = tokenizer, stops, reserved_names(tokenizer)
        self.variables = run_variables(thinking, arguments)
        if taken := sorted(self._reserved & self.variables.keys()):
            raise UserError(f"data.template_args: {taken[0]} is not a variable of a template.")
        self._markup = learn_markup(tokenizer, self.variables)
        self._tags = sorted(
            {THINK, UNTHINK, *re.findall(TAG, "".join(self._markup[:2] if self._markup else ()))}
        )
        self._source = (
            f"{tokenizer.chat_template} {tokenizer.special_tokens_map} {self._tags} {stops}".lower()
        )

    def idle_settings(self) -> list[str]:
        """The run's settings that change no prompt of this template."""
        names = self.variables.keys() - {"enable_thinking", "thinking"}
        idle = [
            f"data.template_args.{name}"
            for name in sorted(names)
            if name.lower() not in self._source
        ]
        thinking = switch_of(self.variables)
        if thinking is not None and self._prompt_with(True) == self._prompt_with(False):
            idle += ["data.thinking"] * (thinking != bool(self._markup))
        return idle

    def prompt(self, chat: Chat) -> str:
        """What serving would give the model after these messages."""
        return self.turn(
            chat._replace(messages=[*chat.messages, {"role": "assistant", "content": WORDS}])
        ).prompt

    def turn(self, chat: Chat) -> Turn:
        """The last message, which is the assistant's."""
        if taken := sorted(self._reserved & (chat.variables or {}).keys()):
            raise BadRow("template", f"chat_template_kwargs may not set {taken[0]}")
        variables = merged(self.variables, chat.variables)
        *history, last = (
            with_reasoning_apart(m, self._markup, m.get("finish_reason") in CUT)
            for m in chat.messages
        )
        problems = []
        for dialect in DIALECTS:
            try:
                render = Renderer(self._tokenizer, variables, chat.tools, dialect)
                return self._turn(render, history, last, variables)
            except BadRow as problem:
                problems.append(problem)
        raise problems[0]

    def read_answer(self, chat: Chat, text: str) -> Message:
        """The message that a model means by `text`, which follows `chat` and has no stop token."""

        def opening(**fields: str) -> str:
            message = {"role": "assistant", "content": WORDS, **fields}
            answer = self.turn(chat._replace(messages=[*chat.messages, message])).answer
            return answer.partition(WORDS)[0]

        opener, reasons, closer = opening(reasoning_content=THOUGHTS).partition(THOUGHTS)
        if not (reasons and closer.strip() and text.lstrip().startswith(opener.strip())):
            return {"role": "assistant", "content": text.removeprefix(opening())}
        reasoning, _, content = text.lstrip().removeprefix(opener.strip()).partition(closer.strip())
        return {
            "role": "assistant",
            "content": content.lstrip("\n"),
            "reasoning_content": reasoning.strip("\n"),
        }

    def ends_of_parts(self, prompt: str, answer: str) -> tuple[int, int]:
        """Where in an answer's text the reasoning ends, and where its tool calls begin."""
        reasoned, markup = 0, self._markup
        if markup and (
            markup.opened_by(prompt) or answer.lstrip().startswith(markup.opener.strip())
        ):
            before, closer, _ = answer.partition(markup.closer.strip())
            reasoned = len(before + closer)
        called = answer.find(self._call_opener, reasoned)
        return reasoned, called if called >= 0 else len(answer)

    @functools.cached_property
    def _call_opener(self) -> str:
        """A template without calls may still be told of tools, in the commonest markup."""
        call = CALL | {"function": {"name": "STANDIN", "arguments": {}}}
        message = {"role": "assistant", "content": "", "tool_calls": [call]}
        with contextlib.suppress(BadRow):
            before = self.turn(Chat([QUESTION, message])).answer.partition("STANDIN")[0]
            before = (self._markup.after(before) if self._markup else before).strip()
            if before:
                return tag[0] if (tag := re.match(TAG, before)) else before
        return "<tool_call>"

    def check_round_trip(self, written: Message, answer: str, more_tokens: int) -> None:
        """Refuses an `answer` that is not what a server wrote, of which only text came back.

        `more_tokens` is by how many the server's count exceeds the answer's tokens.
        """
        said, reasoning = written["content"], written.get("reasoning_content", "")
        kept = "".join(answer.split())
        parts = [reasoning] if "tool_calls" in written else [reasoning, said]
        if not all("".join(part.split()) in kept for part in parts):
            raise BadRow(
                "round_trip",
                "the template would not give the text that the server wrote; check data.thinking, "
                "or use a server that returns token ids",
            )
        if self._markup and not (reasoning or self._markup.closer.strip() in said):
            bare = re.sub(TAG, "", self._markup.opener).lstrip()
            if more_tokens > 1 or (bare.strip() and said.lstrip().startswith(bare)):
                raise BadRow(
                    "round_trip",
                    "the server left out special tokens; start it with a reasoning parser",
                )

    def _turn(
        self, render: Renderer, history: list[Message], message: Message, variables: dict[str, Any]
    ) -> Turn:
        prompt, markup = render.prompt(history), self._markup
        _require_results(render, history, prompt)
        is_cut, is_open = message.get("finish_reason") in CUT, markup and markup.opened_by(prompt)
        content, reasoning = message["content"], message.get("reasoning_content", "")
        if is_cut and is_open and "reasoning_content" not in message:
            content, reasoning = "", content  # it never got to the end of its reasoning
        if not (is_open or (markup and not markup.closed_by(prompt) and self._thinks(variables))):
            reasoning = ""
        calls = [] if is_cut else message.get("tool_calls", [])
        if not (content.strip() or calls or reasoning.strip()):
            return Turn(prompt, "")

        shown = {k: v for k, v in message.items() if k not in ("reasoning_content", "tool_calls")}
        shown |= {"content": self._quoted(content.rstrip() + _HERE if is_cut else content)}
        shown |= {"tool_calls": calls} if calls else {}
        answer = self._answer(render, history, prompt, shown, bool(reasoning.strip()))
        if is_cut:
            end = answer.find(_HERE) if content.strip() else answer.find(THOUGHTS) + len(THOUGHTS)
            answer = answer[: max(end, 0)]
        answer = self._without_header(answer, content).replace(_QUOTED, "")
        self._check(answer, content, calls, variables)
        if not is_cut and not any(stop in answer for stop in self._stops):
            answer += self._endings[bool(calls)]
        return Turn(prompt, answer.replace(THOUGHTS, reasoning.strip()))

    def _answer(
        self, render: Renderer, history: list[Message], prompt: str, message: Message, reasons: bool
    ) -> str:
        """What follows the prompt, with THOUGHTS in the place of any reasoning."""
        if reasons:
            with contextlib.suppress(BadRow):
                reasoned = message | {"reasoning_content": THOUGHTS}
                opening, whole = _aligned(render, history, prompt, reasoned)
                if whole.startswith(opening) and THOUGHTS in whole[len(opening) :]:
                    return whole[len(opening) :]
        opening, whole = _aligned(render, history, prompt, message)
        markup = self._markup
        is_open = markup and markup.opened_by(prompt)
        if whole.startswith(opening) and not reasons:
            answer = whole[len(opening) :]
            if not (markup and is_open) or markup.after(answer) != answer:
                return answer
        # The template's history has no reasoning block, or another one than its prompt starts.
        header = markup.before(opening) if markup else opening
        if not whole.startswith(header.rstrip()):  # or it joins the answer to an earlier one
            opening, whole = render.prompt([QUESTION]), render.history([QUESTION, message])
            header = markup.before(opening) if markup else opening
        if not whole.startswith(header.rstrip()):
            raise BadRow("template", "the template's answer does not continue its prompt")
        words = whole[len(header) :] if whole.startswith(header) else whole[len(header.rstrip()) :]
        if markup is None:
            return words
        if not (reasons or is_open):
            return markup.after(words)
        block = markup.rest_of_opener(prompt) + THOUGHTS * reasons + markup.closer
        return block + markup.after(words)

    def _check(
        self, answer: str, content: str, calls: list[Any], variables: dict[str, Any]
    ) -> None:
        """An answer holds the message's own words and the template's own markup, and no more."""
        # Some templates leave out the words beside a tool call, or escape them.
        needed = [call["function"]["name"] for call in calls] or [content.strip()]
        if not all(part in answer for part in needed):
            raise BadRow("template", "the template leaves out the answer or its tool calls")
        rest = answer.replace(THOUGHTS, " ").replace(content.strip() or " ", " ", 1).lower()
        own = [calls, variables, content if calls else ""]
        known = f"{own} {json.dumps(own)} {json.dumps(own, ensure_ascii=False)}".lower()
        for word in re.findall(r"[^\W\d_]+|[\ue000-\ue003]", rest):
            if word not in self._source and word not in known:
                raise BadRow(
                    "template", f"the template puts other text into the answer: {word[:40]!r}"
                )

    def _without_header(self, answer: str, content: str) -> str:
        """Behind a tool's result, one template opens a new turn between reasoning and words."""
        before, thoughts, after = answer.partition(THOUGHTS)
        if not (thoughts and self._header) or self._header in content:
            return answer
        return before + thoughts + after.replace(self._header, "", 1)

    @functools.cached_property
    def _header(self) -> str:
        """The end of an answer's header, unless answers hold it, as those with channels do."""
        with contextlib.suppress(BadRow):
            render = Renderer(self._tokenizer, with_switch(self.variables, True))
            prompt = render.prompt([QUESTION])
            opening = self._markup.before(prompt) if self._markup else prompt
            reasoned = {"role": "assistant", "content": WORDS, "reasoning_content": THOUGHTS}
            usual = self._answer(render, [QUESTION], prompt, reasoned, reasons=True)
            if (header := re.search(rf"(?:{TAG})\w+\n\Z", opening)) and header[0] not in usual:
                return header[0]
        return ""

    def _quoted(self, text: str) -> str:
        for tag in self._tags:
            text = text.replace(tag, tag[0] + _QUOTED + tag[1:])
        return text

    def _thinks(self, variables: dict[str, Any]) -> bool:
        thinking = switch_of(variables)
        return self._thinks_by_default if thinking is None else thinking

    @functools.cached_property
    def _thinks_by_default(self) -> bool:
        return self._prompt_with(None) == self._prompt_with(True)

    def _prompt_with(self, thinking: bool | None) -> str | None:
        for dialect in DIALECTS:
            with contextlib.suppress(BadRow):
                variables = with_switch(self.variables, thinking)
                return Renderer(self._tokenizer, variables, None, dialect).prompt([QUESTION])
        return None

    @functools.cached_property
    def _endings(self) -> tuple[str, str]:
        """The stop tokens that open the turn after an answer and after a call, as GLM's do."""
        answer = {"role": "assistant", "content": "!"}
        call = {"role": "assistant", "content": "", "tool_calls": [CALL]}
        result = {"role": "tool", "content": "!", "tool_call_id": CALL["id"], "name": "f"}
        return self._stop_between(answer, QUESTION), self._stop_between(call, result)

    def _stop_between(self, message: Message, following: Message) -> str:
        for dialect in DIALECTS:
            with contextlib.suppress(BadRow):
                render = Renderer(self._tokenizer, self.variables, None, dialect)
                end = render.history([QUESTION, message])[-1:]
                longer = render.history([QUESTION, message, following | {"content": _HERE}])
                between = longer.partition(_HERE)[0]
                at, stop = max(((between.rfind(s), s) for s in self._stops), default=(-1, ""))
                return stop if at > 0 and between[:at].endswith(end) else ""
        return ""


def _aligned(
    render: Renderer, history: Sequence[Message], prompt: str, message: Message
) -> tuple[str, str]:
    """The prompt and the chat with its answer, from a place where they still agree.

    A template may write earlier turns in another way once an answer follows them. Then both are
    taken from the end of the last of those turns.
    """
    whole = render.history([*history, message])
    if whole.startswith(prompt):
        return prompt, whole
    marked = [*history[:-1], history[-1] | {"content": history[-1]["content"] + _HERE}]
    (_, found, opening), (_, again, rest) = (
        text.partition(_HERE)
        for text in (render.prompt(marked), render.history([*marked, message]))
    )
    return (opening, rest) if found and again else (prompt, whole)


def _require_results(render: Renderer, history: Sequence[Message], prompt: str) -> None:
    """Some templates show a result only behind a call in `tool_calls`, and not one in the text."""
    for n, (before, message) in enumerate(itertools.pairwise(history), 1):
        is_unparsed = before["role"] == "assistant" and "tool_calls" not in before
        if is_unparsed and message["role"] == "tool":
            other = [*history[:n], message | {"content": _HERE}, *history[n + 1 :]]
            if render.prompt(other) == prompt:
                raise BadRow("template", "it leaves out a tool's result that follows no tool_calls")
