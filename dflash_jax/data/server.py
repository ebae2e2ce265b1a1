"""Answers from an OpenAI-compatible server, such as vLLM or SGLang."""

import os
import random
import time
from typing import Any

import httpx

from dflash_jax.config import GenerateConfig
from dflash_jax.console import log
from dflash_jax.data.chats import Chat, Message, example_of, quoted_arguments
from dflash_jax.data.rows import BadRow
from dflash_jax.errors import UserError, first_line

FIRST_WAIT, _LONGEST_WAIT = 1.0, 60.0
_ROW_AT_FAULT = 400, 413, 422
_PASSING = 408, 409, 425, 429
_OURS = "finish_reason", "weight"  # keys of our messages that the API does not have


class Server:
    def __init__(
        self, asked: GenerateConfig, model: str, options: dict[str, Any], seed: int
    ) -> None:
        """`options` go to the chat template."""
        try:
            url = httpx.URL(asked.server or "")
        except (httpx.InvalidURL, UnicodeError):
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.query:
            raise UserError(
                "generate.server must look like http://localhost:8000/v1. A key goes in the "
                f"variable {asked.key_variable}."
            )
        self._key = os.environ.get(asked.key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{asked.key_variable} holds characters that no key has.")
        base = url.path.removesuffix("/").removesuffix("/chat/completions") or "/v1"
        self._url, self._asked = url.copy_with(path=f"{base}/chat/completions"), asked
        self._request = {
            "model": model,
            "temperature": asked.temperature,
            "max_tokens": asked.max_new_tokens,
            "seed": seed,
        } | ({"chat_template_kwargs": options} if options else {})
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(asked.timeout, connect=min(asked.timeout, 10)),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
        )

    def close(self) -> None:
        self._client.close()

    def answer(self, chat: Chat) -> Message:
        """Raises `BadRow` if the server refuses this chat, and `UserError` if it serves none."""
        messages = [
            {key: value for key, value in quoted_arguments(message).items() if key not in _OURS}
            for message in chat.messages
        ]
        tools = {"tools": chat.tools} if chat.tools else {}
        response = self._post(self._request | tools | {"messages": messages})
        try:
            choice = response.json()["choices"][0]
            reply = {**choice["message"], "role": "assistant"}
            reply |= {
                "content": reply.get("content") or "",
                "finish_reason": choice["finish_reason"],
            }
        except (ValueError, LookupError, TypeError):
            raise UserError(
                f"{self._url} gave no chat completion: {self._said(response)}. Is it the API?"
            ) from None
        parsed = example_of([reply])
        assert isinstance(parsed, Chat)
        return parsed.messages[0]

    def _post(self, body: dict[str, Any]) -> httpx.Response:
        for attempt in range(self._asked.retries + 1):
            wait = FIRST_WAIT * 2.0**attempt * random.uniform(1, 1.25)
            try:
                response = self._client.post(self._url, json=body)
            except (UnicodeError, ValueError):
                raise BadRow("bad_encoding", "the row cannot be sent as JSON") from None
            except httpx.HTTPError as error:
                problem = self._without_key(first_line(error))
            else:
                if response.is_success:
                    return response
                problem = f"status {response.status_code}: {self._said(response)}"
                if response.status_code in _ROW_AT_FAULT:
                    raise BadRow("refused", f"the server answers {problem}")
                if not (response.is_server_error or response.status_code in _PASSING):
                    raise UserError(
                        f"{self._url} answers {problem}. Check generate.server, that --target is "
                        f"the served model's name, and the key in {self._asked.key_variable}."
                    )
                if (asked := response.headers.get("Retry-After", "")).isdecimal():
                    wait = max(wait, float(asked))
            if attempt < self._asked.retries:
                if attempt == 2:
                    log.warning("%s: %s; trying again", self._url, problem)
                time.sleep(min(wait, _LONGEST_WAIT))
        raise UserError(
            f"{self._url} failed {attempt + 1} times: {problem}. The same command resumes."
        )

    def _said(self, response: httpx.Response) -> str:
        return " ".join(self._without_key(response.text).split())[:300]

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text
