"""Answers from an OpenAI-compatible server, such as vLLM or SGLang."""

import collections
import os
from collections.abc import Iterator
from multiprocessing.pool import ThreadPool
from typing import Any

import httpx
import tenacity

from dflash_jax.config.schema import Config
from dflash_jax.data.chats import Chat, Message, example_of, quoted_arguments
from dflash_jax.data.rows import BadRow
from dflash_jax.errors import UserError, first_line
from dflash_jax.generation.rewrite import Numbered, Result, rewrite_rows
from dflash_jax.logs import log

FIRST_WAIT, _LONGEST_WAIT = 1.0, 60.0
_ROW_AT_FAULT = 400, 413, 422
_PASSING = 408, 409, 425, 429
_OURS = "finish_reason", "weight"  # keys of our messages that the API does not have


class _PassingFault(Exception):
    """A request may succeed if it is sent again."""

    def __init__(self, problem: str, retry_after: str = "") -> None:
        super().__init__(problem)
        self.least_wait = float(retry_after) if retry_after.isdecimal() else 0.0


class Server:
    def __init__(self, config: Config) -> None:
        asked, thinking = config.generate, config.data.thinking
        options = {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}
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
            "model": config.target.model,
            "temperature": asked.temperature,
            "max_tokens": asked.max_new_tokens,
            "seed": config.train.seed,
        } | ({"chat_template_kwargs": options} if options else {})
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(asked.timeout, connect=min(asked.timeout, 10)),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
        )

    def rewrite(self, rows: Iterator[Numbered]) -> Iterator[Result]:
        """In the rows' order. Those behind a long answer wait here, and keep the server busy."""
        concurrency = self._asked.concurrency
        waiting: collections.deque[Any] = collections.deque()
        with self._client, ThreadPool(concurrency) as pool:  # its threads never delay an exit
            for row in rows:
                waiting.append(pool.apply_async(rewrite_rows, ([row], self._answer_each)))
                while waiting and (waiting[0].ready() or len(waiting) > 16 * concurrency):
                    yield from waiting.popleft().get()
            for task in waiting:
                yield from task.get()

    def _answer_each(self, chats: list[Chat]) -> list[Message | BadRow]:
        try:
            return [self._answer(chat) for chat in chats]
        except BadRow as bad:
            return [bad]  # the pool's tasks have one chat each

    def _answer(self, chat: Chat) -> Message:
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
        tries = self._asked.retries + 1
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_PassingFault),
            stop=tenacity.stop_after_attempt(tries),
            wait=_wait,
            before_sleep=self._warn_once,
            reraise=True,
        )
        try:
            return retrying(self._post_once, body)
        except _PassingFault as fault:
            raise UserError(
                f"{self._url} failed {tries} times: {fault}. The same command resumes."
            ) from None

    def _post_once(self, body: dict[str, Any]) -> httpx.Response:
        try:
            response = self._client.post(self._url, json=body)
        except (UnicodeError, ValueError):
            raise BadRow("bad_encoding", "the row cannot be sent as JSON") from None
        except httpx.HTTPError as error:
            raise _PassingFault(self._without_key(first_line(error))) from None
        if response.is_success:
            return response
        problem = f"status {response.status_code}: {self._said(response)}"
        if response.status_code in _ROW_AT_FAULT:
            raise BadRow("refused", f"the server answers {problem}")
        if response.is_server_error or response.status_code in _PASSING:
            raise _PassingFault(problem, response.headers.get("Retry-After", ""))
        raise UserError(
            f"{self._url} answers {problem}. Check generate.server, that --target is the served "
            f"model's name, and the key in {self._asked.key_variable}."
        )

    def _warn_once(self, state: Any) -> None:
        if state.attempt_number == 3:
            log.warning("%s: %s; trying again", self._url, state.outcome.exception())

    def _said(self, response: httpx.Response) -> str:
        return " ".join(self._without_key(response.text).split())[:300]

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


def _wait(state: Any) -> float:
    doubling = tenacity.wait_exponential(FIRST_WAIT) + tenacity.wait_random(0, FIRST_WAIT)
    return min(max(doubling(state), state.outcome.exception().least_wait), _LONGEST_WAIT)
