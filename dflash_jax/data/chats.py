"""From a parsed row to the messages that a chat template takes."""

from typing import Any

from dflash_jax.data.rows import BadRow

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")


def messages_of(row: Any) -> list[Message]:
    messages = row.get("messages") if isinstance(row, dict) else None
    if not isinstance(messages, list) or not messages:
        raise BadRow("unknown_form", 'expected {"messages": [{"role": ..., "content": ...}, ...]}')
    return [_message(message) for message in messages]


def _message(message: Any) -> Message:
    role = str(message.get("role")).strip().lower() if isinstance(message, dict) else None
    if role not in _ROLES:
        raise BadRow("bad_message", f"a message's role must be one of {', '.join(_ROLES)}")
    if not isinstance(message.get("content"), str):
        raise BadRow("bad_message", "a message's content must be text")
    return {**message, "role": role}
