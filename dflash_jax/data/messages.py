"""Messages and tools, from the spellings of the usual APIs and datasets to the one we use."""

import contextlib
import itertools
import json
from collections.abc import Sequence
from typing import Any

from dflash_jax.data.images.parts import IMAGES, MARK, is_image_part, name_in
from dflash_jax.data.rows import BadRow, parse_json

# role, content and perhaps reasoning_content, tool_calls, tool_call_id, name, finish_reason, weight
Message = dict[str, Any]

_ROLES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot", "chatgpt", "function_call"),
    "tool": ("tool", "function", "observation", "ipython", "function_response"),
}
_ROLE_OF = {alias: role for role, aliases in _ROLES.items() for alias in aliases}
LOGGED = "logged"  # in an answer that was written anew: the one that later turns follow
_SWITCHES = "loss", "train", "training", "calculate_loss", "step_loss_mask"  # false means weight 0
_KEPT = "name", "tool_call_id", "finish_reason", "weight"
_SAID = "role", "from", "content", "value", "text", "tool_calls", "function_call"
_READ = {LOGGED, *_SAID, *_SWITCHES, *_KEPT}
_REASONING = "reasoning_content", "reasoning", "thinking"
_HARMLESS = {"id", "type", "refusal", "annotations", "timestamp", "created_at", "language", "model"}
IMAGE_KEYS = "image", "images", "image_url"
MEDIA = *IMAGE_KEYS, "audio", "audios", "video", "videos"


def fields_of(value: Any) -> dict[str, Any]:
    items = value.items() if isinstance(value, dict) else ()
    return {key.strip().lower(): item for key, item in items if item is not None}


def first(fields: dict[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if key in fields), None)


def unquoted(value: Any) -> Any:
    """Tables and APIs often hold JSON as text."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return parse_json(value)
    return value


def is_message(value: Any) -> bool:
    fields = fields_of(value)
    known = str(first(fields, "role", "from")).strip().lower() in _ROLE_OF
    return known and bool(fields.keys() & {"content", "value", "text", "tool_calls"})


def refuse_media(fields: dict[str, Any]) -> None:
    for key in MEDIA[len(IMAGE_KEYS) :]:
        if unquoted(fields.get(key)):
            raise BadRow("not_text", f"it has {key}; audio and video are not read")


def messages_of(turns: Any, unused: set[str]) -> list[Message]:
    """`unused` gains the messages' keys that are not read."""
    if not isinstance(turns, list) or not turns:
        raise BadRow("unknown_form", "the messages must be a JSON list, and not an empty one")
    return [message for turn in turns for message in _messages(unquoted(turn), unused)]


def _messages(turn: Any, unused: set[str]) -> list[Message]:
    """One message, after any results of tools that its content holds."""
    fields = fields_of(turn)
    name = str(first(fields, "role", "from")).strip().lower()
    if name not in _ROLE_OF:
        raise BadRow("bad_message", f"the role {name[:40]!r} is none of {', '.join(_ROLES)}")
    refuse_media(fields)
    others = fields.keys() - _READ - _HARMLESS - {*_REASONING, *MEDIA}
    unused |= {f"a message's {key}" for key in others if fields[key] not in ("", [], {})}
    role, content = _ROLE_OF[name], first(fields, "content", "value", "text")
    calls, reasoning = unquoted(fields.get("tool_calls")), first(fields, *_REASONING)
    if name == "function_call":
        content, calls = None, unquoted(content)
    calls = calls or fields.get("function_call") or []
    calls = calls if isinstance(calls, list) else [calls]
    if content is None and not (calls or reasoning or role == "tool"):
        raise BadRow("bad_message", "a message has no content")
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)

    results: list[Message] = []
    if isinstance(content, list):
        typed = _by_type(content)
        content, calls = typed["text"], calls + typed["call"]
        reasoning = reasoning or [
            first(fields_of(p), *_REASONING, "text") for p in typed["reasoning"]
        ]
        results = [_result(fields_of(part)) for part in typed["result"]]
        if results and not (content or calls or reasoning):
            return results

    message: Message = {"role": role, **_with_images(content, unquoted(first(fields, *IMAGE_KEYS)))}
    if IMAGES in message and role not in ("user", "tool"):
        raise BadRow("not_text", "only a user's messages and tools' results may have images")
    if reasoning:
        message["reasoning_content"] = text_of(reasoning)
    if calls:
        message["tool_calls"] = [_call(unquoted(call)) for call in calls]
    message |= {key: fields[key] for key in _KEPT if key in fields}
    if any(str(fields.get(key)).lower() in ("false", "0", "0.0") for key in ("weight", *_SWITCHES)):
        message["weight"] = 0
    if is_message(fields.get(LOGGED)):
        message[LOGGED] = _messages(fields[LOGGED], unused)[-1]
    return [*results, message]


def _by_type(parts: list[Any]) -> dict[str, list[Any]]:
    kinds = {
        "thinking": "reasoning",
        "reasoning": "reasoning",
        "redacted_thinking": "opaque",
        "tool_use": "call",
        "tool_call": "call",
        "tool_result": "result",
    }
    found: dict[str, list[Any]] = {kind: [] for kind in ("text", *kinds.values())}
    for part in parts:
        found[kinds.get(str(fields_of(part).get("type")), "text")].append(part)
    return found


def _result(part: dict[str, Any]) -> Message:
    named = {"tool_call_id": part["tool_use_id"]} if "tool_use_id" in part else {}
    return {"role": "tool", **_with_images(part.get("content"), None), **named}


def _with_images(content: Any, beside: Any) -> Message:
    """The `content`, and any `images`. Those `beside` the text come before it, as in Ollama."""
    parts: list[Any] = [
        {"type": "image", "image": x} for x in (beside if type(beside) is list else [beside]) if x
    ]
    parts += content if isinstance(content, list) else [text_of(content)]
    if not (images := [name_in(part) for part in parts if is_image_part(part)]):
        return {"content": text_of(content)}
    groups = itertools.groupby(parts, is_image_part)
    texts = (MARK * len(list(own)) if is_image else text_of(list(own)) for is_image, own in groups)
    return {"content": "".join(texts), IMAGES: images}


def text_of(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if type(content) in (int, float):
        return str(content)
    if not isinstance(content, list):
        raise BadRow("bad_message", "a message's content must be text, or a list of parts")
    texts = [part if isinstance(part, str) else fields_of(part).get("text") for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise BadRow("not_text", "a part of the content is neither text nor a user's image")
    return "\n".join(texts)  # type: ignore[arg-type]  # as vLLM joins them


def _call(call: Any) -> dict[str, Any]:
    """A tool call with its arguments parsed, as templates take them."""
    outer = fields_of(call)
    function = fields_of(outer.get("function", call))
    if not isinstance(function.get("name"), str):
        raise BadRow("bad_message", "a tool call has no name")
    arguments = unquoted(first(function, "arguments", "input", "parameters") or {})
    named = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": outer["id"], **named} if "id" in outer else named


def tools_of(tools: Any) -> list[Any] | None:
    """The tools as OpenAI's API wraps them, which is what engines hand to the template."""
    if not isinstance(tools := unquoted(tools) or None, list | None):
        raise BadRow("bad_message", "tools must be a JSON list")
    return tools and [_wrapped(unquoted(tool)) for tool in tools]


def _wrapped(tool: Any) -> Any:
    if not isinstance(tool, dict) or "function" in tool or "name" not in tool:
        return tool
    renamed = {"input_schema": "parameters", "inputSchema": "parameters"}
    function = {
        renamed.get(key, key): value
        for key, value in tool.items()
        if key not in ("type", "cache_control")
    }
    return {"type": "function", "function": function}


def quoted_arguments(message: Message) -> Message:
    """Tool calls with their arguments as JSON text, as OpenAI's API has them."""

    def quoted(call: dict[str, Any]) -> dict[str, Any]:
        value = call["function"]["arguments"]
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": text}}

    calls = message.get("tool_calls")
    return message | {"tool_calls": [quoted(call) for call in calls]} if calls else message


def has_words(answer: Message) -> bool:
    parts = "tool_calls", "reasoning_content"
    return bool(answer["content"].strip()) or any(map(answer.get, parts))


def with_last_turn(messages: Sequence[Message]) -> list[Message]:
    """The messages with a place for the answer, if the chat ends without one."""
    is_open = messages[-1]["role"] in ("user", "tool")
    return [*messages, *[{"role": "assistant", "content": ""}] * is_open]


def as_history(messages: Sequence[Message]) -> list[Message]:
    """The messages as later turns saw them."""
    return [message.get(LOGGED, message) for message in messages]


def answer_places(messages: Sequence[Message]) -> list[int]:
    """The assistant's messages that are learnt. A greeting before any question is a fixed text."""
    first = next((n for n, message in enumerate(messages) if message["role"] == "user"), 0)
    return [
        n
        for n, message in enumerate(messages)
        if n > first and message["role"] == "assistant" and message.get("weight") != 0
    ]
