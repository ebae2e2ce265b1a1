"""From a parsed row, in any of the usual forms, to a chat, a text or tokens."""

import contextlib
import json
from typing import Any, NamedTuple

from dflash_jax.data.rows import BadRow, parse_json

# role, content and perhaps reasoning_content, tool_calls, tool_call_id, name, finish_reason, weight
Message = dict[str, Any]


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None


class Text(NamedTuple):
    text: str


class Tokens(NamedTuple):
    tokens: list[int]
    supervised: list[bool]


_ROLES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot", "chatgpt", "function_call"),
    "tool": ("tool", "function", "observation", "ipython", "function_response"),
}
_ROLE_OF = {alias: role for role, aliases in _ROLES.items() for alias in aliases}
_ANSWER_KEYS = "completion", "response", "output", "answer"


def example_of(row: Any) -> Chat | Text | Tokens:
    fields = _fields({"messages": row} if isinstance(row, list) else row)
    if (turns := _first(fields, "messages", "conversations", "conversation")) is not None:
        messages = _messages(_unquoted(turns))
    elif "input_ids" in fields:
        return _tokens(fields)
    elif (prompt := _first(fields, "instruction", "prompt", "question")) is not None:
        messages = _exchange(prompt, fields)
    elif isinstance(fields.get("text"), str):
        return Text(fields["text"])
    else:
        found = ", ".join(list(fields)[:8])[:200] or "no keys"
        raise BadRow(
            "unknown_form",
            f"expected messages, conversations, instruction, prompt, text or input_ids; "
            f"found {found}",
        )
    if (system := _first(fields, "system", "system_prompt")) and messages[0]["role"] != "system":
        messages.insert(0, _message({"role": "system", "content": system}))
    tools = _unquoted(fields.get("tools")) or None
    if not isinstance(tools, list | None):
        raise BadRow("bad_message", "tools must be a list")
    return Chat(messages, tools)


def _fields(value: Any) -> dict[str, Any]:
    items = value.items() if isinstance(value, dict) else ()
    return {key.strip().lower(): item for key, item in items if item is not None}


def _first(fields: dict[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if key in fields), None)


def _unquoted(value: Any) -> Any:
    """Tables and APIs often hold JSON as text."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return parse_json(value)
    return value


def _tokens(fields: dict[str, Any]) -> Tokens:
    tokens, mask = fields["input_ids"], _first(fields, "loss_mask", "assistant_masks")
    if mask is None and isinstance(fields.get("labels"), list):
        mask = [label != -100 for label in fields["labels"]]
    if not isinstance(tokens, list) or any(type(token) is not int for token in tokens):
        raise BadRow("bad_tokens", "input_ids must be a list of whole numbers")
    if not isinstance(mask, list) or len(mask) != len(tokens) or any(m not in (0, 1) for m in mask):
        raise BadRow("bad_tokens", "loss_mask must hold a 0 or a 1 for each of input_ids")
    return Tokens(tokens, [bool(m) for m in mask])


def _exchange(prompt: Any, fields: dict[str, Any]) -> list[Message]:
    """Alpaca, or a prompt and its completion, each as text or as messages."""

    def said(role: str, value: Any) -> list[Message]:
        listed = isinstance(value, list)
        return _messages(value if listed else [{"role": role, "content": value}])

    if (extra := fields.get("input")) and isinstance(prompt, str):
        prompt = f"{prompt}\n\n{_text(extra)}"
    history = fields.get("history") or []
    if not isinstance(history, list) or any(type(p) is not list or len(p) != 2 for p in history):
        raise BadRow("bad_message", "history must be a list of [question, answer] pairs")
    messages = [m for ask, reply in history for m in said("user", ask) + said("assistant", reply)]
    answer = _first(fields, *_ANSWER_KEYS)
    return (
        messages
        + said("user", prompt)
        + ([] if answer in (None, "") else said("assistant", answer))
    )


def _messages(turns: Any) -> list[Message]:
    if not isinstance(turns, list) or not turns:
        raise BadRow("unknown_form", "the messages must be a list, and not an empty one")
    return [_message(turn) for turn in turns]


def _message(turn: Any) -> Message:
    fields = _fields(turn)
    name = str(_first(fields, "role", "from")).strip().lower()
    if name not in _ROLE_OF:
        raise BadRow("bad_message", f"the role {name[:40]!r} is none of {', '.join(_ROLES)}")
    content, calls = _first(fields, "content", "value", "text"), _unquoted(fields.get("tool_calls"))
    if name == "function_call":
        content, calls = None, _unquoted(content)
    calls = calls or fields.get("function_call")
    reasoning = _first(fields, "reasoning_content", "reasoning", "thinking")
    if content is None and not (calls or reasoning or _ROLE_OF[name] == "tool"):
        raise BadRow("bad_message", "a message has no content")
    if _ROLE_OF[name] == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)

    message: Message = {"role": _ROLE_OF[name], "content": _text(content)}
    if reasoning:
        message["reasoning_content"] = _text(reasoning)
    if calls:
        message["tool_calls"] = [_call(c) for c in (calls if isinstance(calls, list) else [calls])]
    kept = "name", "tool_call_id", "finish_reason", "weight"
    return message | {key: fields[key] for key in kept if key in fields}


def _text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if type(content) in (int, float):
        return str(content)
    if not isinstance(content, list):
        raise BadRow("bad_message", "a message's content must be text, or a list of parts")
    texts = [part if isinstance(part, str) else _fields(part).get("text") for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise BadRow("not_text", "a part of the content is not text; images and audio are not read")
    return "\n".join(texts)  # type: ignore[arg-type]  # as vLLM joins them


def _call(call: Any) -> dict[str, Any]:
    outer = _fields(call)
    function = _fields(outer.get("function", call))
    if not isinstance(function.get("name"), str):
        raise BadRow("bad_message", "a tool call has no name")
    arguments = _unquoted(function.get("arguments") or {})  # templates take them parsed
    named = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": outer["id"], **named} if "id" in outer else named


def quoted_arguments(message: Message) -> Message:
    """Tool calls with their arguments as JSON text, as OpenAI's API has them."""

    def quoted(call: dict[str, Any]) -> dict[str, Any]:
        value = call["function"]["arguments"]
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": text}}

    calls = message.get("tool_calls")
    return message | {"tool_calls": [quoted(call) for call in calls]} if calls else message
