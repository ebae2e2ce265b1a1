"""From a parsed row, in any of the usual forms, to a chat, a text or tokens.

No column is passed over in silence: each is read, known to be harmless, or reported.
"""

import functools
import itertools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from dflash_jax.data.images.access import ImageAccess
from dflash_jax.data.images.parts import mapped, with_column
from dflash_jax.data.logs.exchanges import (
    answer_in,
    as_chat_row,
    exchange_in,
    refuse_failure,
    response_in,
)
from dflash_jax.data.logs.paths import value_at
from dflash_jax.data.messages import (
    IMAGE_KEYS,
    MEDIA,
    Message,
    answer_places,
    as_history,
    fields_of,
    first,
    is_message,
    messages_of,
    refuse_media,
    text_of,
    tools_of,
    unquoted,
    with_last_turn,
)
from dflash_jax.data.rows import BadRow, Row
from dflash_jax.data.written import WRITTEN, are_records, attached
from dflash_jax.logs import log

_CHATS = "messages", "conversations", "conversation", "turns"
_PROMPTS = "instruction", "prompt", "question", "query", "problem"
_ANSWERS = "completion", "response", "output", "chosen", "solution", "answer"
_VARIABLES = "reasoning_effort", "enable_thinking"  # of the template
# A row needs one of these.
FORM_COLUMNS = {*_CHATS, *_PROMPTS, "input", "text", "input_ids", "proxy_server_request"}

GROUP = "held_out_group"  # a column of the chats that we write
ALL_COLUMNS = {*FORM_COLUMNS, *_ANSWERS, "system"}
# What describes a row, or a request, and would not be shown to the model.
_HARMLESS = re.compile(
    r"(.*[_ ])?(id|idx|index|uuid|hash|count|score|length|category|source|model|url)|_.*|"
    r"unnamed: \d+|source_row|split|subset|dataset|domain|topic|task|type|tags?|lang|language|"
    r"license|difficulty|level|meta|metadata|timestamp|created(_at)?|rejected|attention_mask|"
    r"method|stream|temperature|top_[pk]|seed|max_(completion_)?tokens"
)


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None
    variables: dict[str, Any] | None = None  # of the chat template, over those of the run
    group: int | None = None  # of the chats that are held out together, if not by its first prompt

    def opening(self) -> "Chat":
        """What precedes its first answer."""
        end = next(iter(answer_places(self.messages)), None)
        return self._replace(messages=self.messages[:end])

    def first_question(self) -> "Chat":
        """The same, even if that answer is only context."""
        counted = [{k: v for k, v in message.items() if k != "weight"} for message in self.messages]
        return self._replace(messages=counted).opening()

    @property
    def is_later_turn(self) -> bool:
        """Whether this prompt follows an answer."""
        return len(self.first_question().messages) < len(self.messages)

    def before(self, place: int) -> "Chat":
        """What the answer at `place` follows. Its earlier answers are only context."""
        history = as_history(self.messages[:place])
        return self._replace(
            messages=[m | {"weight": 0} if m["role"] == "assistant" else m for m in history]
        )


class Text(NamedTuple):
    text: str


class Tokens(NamedTuple):
    tokens: list[int]
    supervised: list[bool]


Example = Chat | Text | Tokens


_LOCAL = ImageAccess()


class Forms:
    """Reads rows, and remembers the columns that it has had no use for.

    Args:
        columns: the setting `data.columns`.
        images: where images may be read.
    """

    def __init__(
        self, columns: Mapping[str, Any] | None = None, images: ImageAccess = _LOCAL
    ) -> None:
        self._images = images
        self.columns = dict(columns or {})
        self.unused: set[str] = set()

    def read(self, row: Row) -> Example:
        """With its images, and without the answers that other rows have."""
        example = self.example_of(row.parse())
        if not isinstance(example, Chat):
            return example
        messages = list(example.messages)
        if row.trained:
            places = answer_places(with_last_turn(messages))
            last = max(itertools.compress(places, row.trained))
            for place in itertools.compress(places, [not own for own in row.trained]):
                messages[place : place + 1] = [
                    m | {"weight": 0} for m in messages[place : place + 1]
                ]
            del messages[last + 1 :]
        load = functools.partial(self._images.data_url, place=row.place)
        messages = [mapped(message, load) for message in messages]
        return example._replace(messages=messages, group=row.group or example.group)

    def example_of(self, row: Any) -> Example:
        if isinstance(row, str | list):
            row = {"prompt" if isinstance(row, str) else "messages": row}
        fields, named = fields_of(row), {}
        for role, path in self.columns.items():
            if role != "ignored" and (value := value_at(row, path)) is not None:
                named[role] = value
        for name in [*self.columns.get("ignored", ()), *(self.columns[role] for role in named)]:
            name = name.strip().lower()
            fields.pop(name if name in fields else re.split(r"[.\[]", name)[0], None)
        if answered := response_in(fields_of(unquoted(named.get("answer")))):
            named["answer"] = [answer_in(answered)]
        if named.keys() & {"prompt", "messages"}:
            if any(re.search(r"[.\[]", self.columns[role]) for role in named):  # as in a log
                refuse_failure(fields_of(row))
            if "answer" not in named and (answered := response_in(fields)):
                named["answer"] = [answer_in(answered)]
        elif exchange := exchange_in(fields):
            fields = as_chat_row(exchange, self.unused)
        refuse_media(fields)
        example, images = self._take_example(named, fields), unquoted(first(fields, *IMAGE_KEYS))
        if isinstance(example, Chat):
            example = example._replace(messages=with_column(example.messages, images))
        elif images:
            raise BadRow("not_text", "images need a chat, and not plain text or tokens")
        self.unused.update(key for key, value in fields.items() if _matters(key, value, example))
        self.unused -= {f"a message's {name}" for name in self.columns.get("ignored", ())}
        return example

    def _take_example(self, named: dict[str, Any], fields: dict[str, Any]) -> Example:
        """Removes from `fields` what it reads. `named` is what `data.columns` points to."""

        def take(role: str, *keys: str) -> Any:
            key = next((key for key in keys if key in fields), "")
            return named[role] if role in named else fields.pop(key, None)

        answer_key = next((key for key in _ANSWERS if _is_answer(fields.get(key))), "")
        answered = bool(answer_key) or "answer" in named
        if "prompt" not in named and (turns := take("messages", *_CHATS)) is not None:
            messages = self._said("user", unquoted(turns), listed=True)
            if are_records(unquoted(fields.get(WRITTEN))):
                messages = attached(messages, unquoted(fields.pop(WRITTEN)))
        elif "input_ids" in fields and not named:
            return _take_tokens(fields)
        elif (prompt := take("prompt", *_PROMPTS)) is not None or (
            answered and (prompt := take("prompt", "text", "input")) is not None
        ):
            messages = self._take_exchange(prompt, fields)
        elif isinstance(fields.get("text"), str):
            return Text(fields.pop("text"))
        elif isinstance(unquoted(fields.get("chosen")), list):
            messages = messages_of(unquoted(fields.pop("chosen")), self.unused)
        else:
            found = ", ".join(list(fields)[:8])[:200] or "no keys"
            raise BadRow(
                "unknown_form",
                "expected messages, conversations, instruction, prompt, text or input_ids; "
                f"found {found}. data.columns can name others",
            )

        if (answer_key in fields or "answer" in named) and messages[-1]["role"] != "assistant":
            reply = self._said("assistant", take("answer", answer_key))
            repeats_prompt = reply[0]["role"] != "assistant" and messages[-1] in reply
            messages = reply if repeats_prompt else messages + reply
        elif "answer" in named:
            fields[self.columns["answer"]] = named["answer"]
        if messages[-1]["role"] == "assistant" and "reasoning_content" not in messages[-1]:
            key = "reasoning_content" if "reasoning_content" in fields else "reasoning"
            if fields.get(key) and isinstance(fields[key], str):
                messages[-1]["reasoning_content"] = fields.pop(key)
        system = messages[0]["role"] != "system" and take("system", "system", "system_prompt")
        if system:
            messages.insert(0, {"role": "system", "content": text_of(system)})
        tools = tools_of(take("tools", "tools")) or tools_of(fields.pop("functions", None))
        group = str(fields.pop(GROUP, ""))
        is_group = re.fullmatch("[0-9a-f]{16}", group)
        return Chat(messages, tools, _take_variables(fields), int(group, 16) if is_group else None)

    def _take_exchange(self, prompt: Any, fields: dict[str, Any]) -> list[Message]:
        """Alpaca, or a prompt as text or as messages, with what precedes it."""
        for key in ("input", "context") if isinstance(prompt, str) else ():
            if fields.get(key) and isinstance(fields[key], str | int | float):
                prompt = f"{prompt}\n\n{fields.pop(key)}"
        history = unquoted(fields.pop("history", None)) or []
        if type(history) is not list or any(type(p) is not list or len(p) != 2 for p in history):
            raise BadRow("bad_message", "history must be a list of [question, answer] pairs")
        messages = []
        for question, answer in history:
            messages += self._said("user", question) + self._said("assistant", answer)
        return messages + self._said("user", prompt)

    def _said(self, role: str, value: Any, listed: bool = False) -> list[Message]:
        """Text of `role`, a list of messages, or a list of a user's turns that await answers."""
        if isinstance(value, str) and value.startswith(("[{", "[\n")):
            listed |= value.startswith(("[{'role'", "[{'from'"))  # Python's notation, refused below
            inner = unquoted(value)
            if isinstance(inner, list) and inner and is_message(inner[0]):
                value = inner
        if is_message(value):
            value = [value]
        if isinstance(value, list) and value and all(_is_plain_text(turn) for turn in value):
            awaited = {"role": "assistant", "content": ""}
            turns = [m for text in value for m in ({"role": "user", "content": text}, {**awaited})]
            return turns[:-1]
        if listed or isinstance(value, list):
            return messages_of(value, self.unused)
        return [{"role": role, "content": text_of(value)}]


def report_unused(columns: set[str] | list[str]) -> None:
    if columns:
        shown = ", ".join(name[:60] for name in sorted(columns)[:30])
        log.warning(
            "these columns of the data are not used: %s. data.columns can say which is the prompt, "
            "answer, system or messages, or is to be ignored",
            shown + ", …" * (len(columns) > 30),
        )


def _is_plain_text(value: Any) -> bool:
    return isinstance(value, str) and not is_message(unquoted(value))


def _is_answer(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and is_message(unquoted(value[0]))
    return is_message(value) or (type(value) in (str, int, float) and value != "")


def _matters(key: str, value: Any, example: Example) -> bool:
    """Whether leaving a column out could change what the row means."""
    if value in ("", [], {}) or key in MEDIA or _HARMLESS.fullmatch(key):
        return False
    if not (isinstance(example, Chat) and isinstance(value, str)):
        return True
    said = [message["content"].strip() for message in example.messages]
    is_whole_chat = key == "text" and said[-1] in value
    return not (is_whole_chat or value.strip() in said)


def _take_variables(fields: dict[str, Any]) -> dict[str, Any] | None:
    variables = unquoted(fields.pop("chat_template_kwargs", None)) or {}
    if not isinstance(variables, dict):
        raise BadRow("bad_message", "chat_template_kwargs must be a JSON object")
    columns = {key: fields.pop(key) for key in _VARIABLES if key in fields}
    if isinstance(switch := columns.get("enable_thinking"), str):  # as a spreadsheet writes it
        columns["enable_thinking"] = unquoted(switch.lower())
    return columns | variables or None


def _take_tokens(fields: dict[str, Any]) -> Tokens:
    keys = "input_ids", "loss_mask", "assistant_masks", "labels"
    tokens, mask, other_mask, labels = (unquoted(fields.pop(key, None)) for key in keys)
    mask = other_mask if mask is None else mask
    if mask is None and isinstance(labels, list):
        mask = [label != -100 for label in labels]
    if not isinstance(tokens, list) or any(type(token) is not int for token in tokens):
        raise BadRow("bad_tokens", "input_ids must be a list of whole numbers")
    if not isinstance(mask, list) or len(mask) != len(tokens) or any(m not in (0, 1) for m in mask):
        raise BadRow("bad_tokens", "loss_mask must hold a 0 or a 1 for each of input_ids")
    return Tokens(tokens, [bool(m) for m in mask])
