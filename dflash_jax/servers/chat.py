"""The body of a request to an OpenAI-compatible server for the next answer of a chat."""

from collections.abc import Mapping
from typing import Any

from dflash_jax.data.chats import Chat
from dflash_jax.data.images.parts import as_parts
from dflash_jax.data.messages import quoted_arguments
from dflash_jax.data.templates.rendering import merged
from dflash_jax.data.written import WRITTEN

_OURS = "finish_reason", "weight", WRITTEN  # keys of our messages that the API does not have


def chat_request(
    model: str, fields: Mapping[str, Any], of_run: dict[str, Any], chat: Chat
) -> dict[str, Any]:
    """`fields` say how the answer is sampled, and how long it may be."""
    messages = [
        {
            key: value
            for key, value in as_parts(quoted_arguments(message)).items()
            if key not in _OURS
        }
        for message in chat.messages
    ]
    body = {"model": model, "messages": messages, **fields}
    body |= {"tools": chat.tools} if chat.tools else {}
    if variables := merged(of_run, chat.variables):
        body["chat_template_kwargs"] = variables
    if (effort := variables.get("reasoning_effort")) in ("low", "medium", "high"):
        body["reasoning_effort"] = effort  # gpt-oss is served without a template
    return body
