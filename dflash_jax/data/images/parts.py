"""Where a chat's images stand. In memory a message has a mark in its text for each of `images`."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from dflash_jax.data.rows import BadRow

MARK, IMAGES = "\ue005", "images"
_TAG = re.compile(r"\n<image>\Z|<image>\n?")  # LLaVA's, with the line end that sets it apart
_KINDS = "image", "image_url", "input_image"
_BARE_BASE64 = re.compile(r"(iVBORw0KGgo|/9j/|UklGR|R0lGOD)[\w+/=\s]{40,}")

Message = dict[str, Any]


def is_image_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _KINDS


def name_in(value: Any) -> str | None:
    """The URL or path in any of the usual spellings. None where a column is to supply it."""
    if isinstance(value, str):
        return f"data:;base64,{value}" if _BARE_BASE64.fullmatch(value) else value or None
    if not isinstance(value, dict):
        return None
    if isinstance(value.get("data"), str):  # Anthropic's
        return f"data:;base64,{value['data']}"
    inner = (value.get(key) for key in ("url", "image_url", "image", "source", "bytes", "path"))
    found = next(filter(None, map(name_in, inner)), None)
    if not found and ("unreadable" in value or "bytes" in value):
        raise BadRow("bad_image", "its bytes are no image")
    return found


def with_column(messages: list[Message], column: Any) -> list[Message]:
    """Gives a row's own images to the parts and tags that lack one, or else to its first prompt."""
    given = [
        name_in(value) for value in (column if isinstance(column, list) else [column]) if value
    ]
    places = [n for n, message in enumerate(messages) if message["role"] == "user"]
    lacking = sum(message.get(IMAGES, []).count(None) for message in messages)
    if given and not lacking and places:
        if not any(_TAG.search(messages[n]["content"]) for n in places):
            messages[places[0]]["content"] = "<image>" * len(given) + messages[places[0]]["content"]
        for message in (messages[n] for n in places if IMAGES not in messages[n]):
            message["content"], count = _TAG.subn(MARK, message["content"])
            message |= {IMAGES: [None] * count} if count else {}
            lacking += count
    if lacking != len(given) or None in given:
        raise BadRow("bad_image", f"it has {len(given)} images for {lacking} places")
    rest = iter(given)
    return [mapped(message, lambda name: name or next(rest)) for message in messages]


def mapped(message: Message, change: Callable[[Any], Any]) -> Message:
    return message | {IMAGES: list(map(change, message[IMAGES]))} if IMAGES in message else message


def images_of(messages: Sequence[Message]) -> list[str]:
    return [name for message in messages for name in message.get(IMAGES, ())]


def as_parts(message: Message, for_template: bool = False) -> Message:
    """The message in OpenAI's form, or as engines hand it to a template."""
    if IMAGES not in message:
        return message
    content = message["content"]
    first, *rest = (content if isinstance(content, str) else content[0]["text"]).split(MARK)
    if len(rest) != len(message[IMAGES]):
        raise BadRow("bad_message", "its text has the character U+E005")
    parts: list[dict[str, Any]] = [{"type": "text", "text": first}]
    for url, text in zip(message[IMAGES], rest, strict=True):
        image = (
            {"type": "image"} if for_template else {"type": "image_url", "image_url": {"url": url}}
        )
        parts += [image, {"type": "text", "text": text}]
    own = {key: value for key, value in message.items() if key != IMAGES}
    return own | {"content": [part for part in parts if part.get("text") != ""]}
