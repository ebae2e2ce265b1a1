"""Rendering a chat template, in whichever way it wants its messages."""

import datetime
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dflash_jax.data.images.parts import as_parts
from dflash_jax.data.messages import Message, quoted_arguments
from dflash_jax.data.rows import BadRow
from dflash_jax.data.written import WRITTEN
from dflash_jax.errors import UserError, first_line

DAY = "dflash_jax_day"  # a variable that sets the date which a template is told
_DATE_FIELDS = "%Y", "%y", "%m", "%B", "%b", "%d", "%-d", "%A", "%a"
# A template can be handed data, but no function.
_ON_THAT_DAY = """\
{% macro strftime_now(form) %}{% set date = namespace(text=form) %}
{% for field, value in dflash_jax_day.items() %}
{% set date.text = date.text.replace(field, value) %}
{% endfor %}
{{- date.text }}{% endmacro %}
"""

Dialect = Callable[[Message], Message]


def _as_given(message: Message) -> Message:
    return message


def _null_beside_calls(message: Message) -> Message:
    return message | {"content": message["content"] or None} if "tool_calls" in message else message


def _content_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


# The ways in which templates want a message. The first that renders all of it is used.
DIALECTS: tuple[Dialect, ...] = (
    _as_given,
    quoted_arguments,
    _null_beside_calls,
    lambda message: _null_beside_calls(quoted_arguments(message)),
    _content_parts,
)


def reserved_names(tokenizer: Any) -> set[str]:
    """Names that would steer transformers or replace the chat, rather than reach the template."""
    own = inspect.signature(tokenizer.apply_chat_template).parameters
    return {*own, "messages", "conversations", "with_nulls"} - {"documents"}


def with_switch(variables: Mapping[str, Any], thinking: bool | None) -> dict[str, Any]:
    """DeepSeek's templates have another name for the switch."""
    switch = {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}
    return {**variables, **switch}


def switch_of(variables: Mapping[str, Any]) -> bool | None:
    values = (variables.get(name) for name in ("enable_thinking", "thinking"))
    return next((value for value in values if isinstance(value, bool)), None)


def merged(run: Mapping[str, Any], row: Mapping[str, Any] | None) -> dict[str, Any]:
    """A row's own variables win, under either name of the switch."""
    return with_switch(run, switch_of(row or {})) | dict(row or {})


def run_variables(thinking: bool | None, arguments: Mapping[str, Any] | None) -> dict[str, Any]:
    """The template's variables that `data.thinking` and `data.template_args` stand for."""
    if thinking is not None and switch_of(arguments or {}) not in (None, thinking):
        raise UserError("data.thinking and data.template_args disagree. Set only data.thinking.")
    return merged(with_switch({}, thinking), arguments)


class Renderer:
    def __init__(
        self,
        tokenizer: Any,
        variables: Mapping[str, Any],
        tools: list[Any] | None = None,
        dialect: Dialect = _as_given,
    ) -> None:
        self._tokenizer, self._variables = tokenizer, variables
        self._tools, self._dialect = tools, dialect

    def prompt(self, messages: Sequence[Message]) -> str:
        """What serving would give the model after these messages."""
        return self._render(messages, generation_prompt=True)

    def history(self, messages: Sequence[Message]) -> str:
        return self._render(messages, generation_prompt=False)

    def _render(self, given: Sequence[Message], generation_prompt: bool) -> str:
        messages = [as_parts(self._dialect(_aliased(m)), for_template=True) for m in given]
        variables = dict(self._variables)
        try:
            own, prefix = self._tokenizer.get_chat_template(tools=self._tools), ""
            if (day := variables.pop(DAY, None)) and "strftime_now" in own:
                date, prefix = datetime.date.fromisoformat(day), _ON_THAT_DAY
                variables[DAY] = {form: date.strftime(form) for form in _DATE_FIELDS}
            if any(message["content"] is None for message in messages):
                # transformers drops a message's nulls, but some templates show calls only by one.
                prefix += "{% set messages = with_nulls %}\n"
                variables["with_nulls"] = messages
            variables["chat_template"] = prefix + own
            return self._tokenizer.apply_chat_template(
                messages,
                self._tools,
                add_generation_prompt=generation_prompt,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # a template is a program and may raise anything
            raise BadRow("template", f"the template rejects it: {first_line(error)}") from None


def _aliased(message: Message) -> Message:
    message = {key: value for key, value in message.items() if key != WRITTEN}  # slow to copy
    reasoning = message.get("reasoning_content")
    return message | {"reasoning": reasoning, "thinking": reasoning} if reasoning else message
