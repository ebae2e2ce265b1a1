"""Answers from an OpenAI-compatible server, such as vLLM or SGLang."""

import contextlib
import itertools
import os
import queue
from collections.abc import Generator, Iterator
from multiprocessing.pool import ThreadPool
from typing import Any

import httpx
import tenacity

from dflash_jax.config.schema import Config
from dflash_jax.data.chats import Chat
from dflash_jax.data.messages import Message, messages_of, quoted_arguments
from dflash_jax.data.rendering import merged, run_variables
from dflash_jax.data.rows import BadRow
from dflash_jax.errors import UserError, first_line
from dflash_jax.files import digest
from dflash_jax.generation.rewrite import Question, Result, Task, rewrite
from dflash_jax.logs import log

FIRST_WAIT, _LONGEST_WAIT = 1.0, 60.0
_ROW_AT_FAULT = 400, 413, 422
_PASSING = 408, 409, 425, 429
_OURS = "finish_reason", "weight"  # keys of our messages that the API does not have
_ENDED = None, "stop", "length", "tool_calls", "function_call", "eos", "eos_token", "stop_sequence"
_FAILED_ROWS = 3  # with no answer at all, after which the server counts as down

# A server would otherwise apply the model's own defaults, which evaluation does not.
_NO_PENALTIES = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1.0}
_NO_FILTERS = {"top_p": 1.0, "top_k": -1, "min_p": 0.0}


class _PassingFault(Exception):
    """A request may succeed if it is sent again."""

    def __init__(self, problem: str, retry_after: str = "") -> None:
        super().__init__(problem)
        self.least_wait = float(retry_after) if retry_after.isdecimal() else 0.0


class _Unanswered(BadRow):
    """Every try failed, and nothing shows whether the row or the server is at fault."""


class Server:
    def __init__(self, config: Config) -> None:
        asked = config.generate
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
        self._seed = config.train.seed
        self._variables = run_variables(config.data.thinking, config.data.template_args)
        self._request = {
            "model": config.target.model,
            "temperature": asked.temperature,
            "max_tokens": asked.max_new_tokens,
            **_NO_PENALTIES,
            **(_NO_FILTERS if asked.temperature else {}),
        }
        self._known_good: Chat | None = None  # a history that this server has answered
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(asked.timeout, connect=min(asked.timeout, 10)),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
        )

    def rewrite(
        self, tasks: Iterator[Task], known_good: Chat | None
    ) -> Generator[Result, None, None]:
        """Results as they come, so that no row holds up another.

        If the server fails, the requests under way are waited for, and their answers kept.
        """
        self._known_good, concurrency = known_good, self._asked.concurrency
        finished: queue.SimpleQueue[list[Result] | BaseException] = queue.SimpleQueue()
        failure: BaseException | None = None
        in_doubt: list[Result] = []
        running = 0
        with self._client, ThreadPool(concurrency) as pool:  # its threads never delay an exit
            while True:
                is_down = failure or len(in_doubt) >= _FAILED_ROWS
                for task in itertools.islice(tasks, 0 if is_down else concurrency - running):
                    pool.apply_async(
                        rewrite, ([task], self._answer_each), {}, finished.put, finished.put
                    )
                    running += 1
                if not running:
                    break
                outcome, running = finished.get(), running - 1
                if isinstance(outcome, BaseException):
                    failure = failure or outcome
                    continue
                [result] = outcome
                if isinstance(result.problem, _Unanswered):
                    in_doubt.append(result)
                    continue
                yield result
                if result.chat and not result.problem:  # so the rows were at fault
                    yield from in_doubt
                    in_doubt = []
        yield from (result for result in in_doubt if result.chat)
        if failure:
            raise failure
        if in_doubt:
            task, _, problem = in_doubt[0]
            assert problem
            raise UserError(
                f"{self._url} {problem.detail}, for {task.place}, and answers no other row. "
                "The same command resumes."
            )

    def _answer_each(self, questions: list[Question]) -> list[Message | BadRow]:
        [question] = questions  # the pool's tasks have one chat each
        try:
            return [self._answer(question)]
        except BadRow as bad:
            return [bad]

    def _answer(self, question: Question) -> Message:
        """Raises `BadRow` if this chat gets no answer, and `UserError` if none can."""
        tries = self._asked.retries + 1
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_PassingFault),
            stop=tenacity.stop_after_attempt(tries),
            wait=_wait,
            before_sleep=self._warn_once,
            reraise=True,
        )
        turn = len(question.history.messages)
        seed = int(digest(self._seed, question.number, turn)[:7], 16)
        try:
            message = retrying(self._complete, self._body(question.history) | {"seed": seed})
        except _PassingFault as fault:
            kind = BadRow if self._answers_others() else _Unanswered
            raise kind("server_error", f"failed {tries} times: {fault}") from None
        self._known_good = question.history
        return message

    def _answers_others(self) -> bool:
        if self._known_good:
            with contextlib.suppress(_PassingFault, BadRow):
                return bool(self._post(self._body(self._known_good) | {"max_tokens": 1}))
        return False

    def _body(self, chat: Chat) -> dict[str, Any]:
        messages = [
            {key: value for key, value in quoted_arguments(message).items() if key not in _OURS}
            for message in chat.messages
        ]
        body = self._request | {"messages": messages}
        body |= {"tools": chat.tools} if chat.tools else {}
        if variables := merged(self._variables, chat.variables):
            body["chat_template_kwargs"] = variables
        if variables.get("reasoning_effort") in ("low", "medium", "high"):
            body["reasoning_effort"] = variables[
                "reasoning_effort"
            ]  # gpt-oss is served without a template
        return body

    def _complete(self, body: dict[str, Any]) -> Message:
        response = self._post(body)
        try:
            choice = response.json()["choices"][0]
            reason, reply = choice["finish_reason"], {**choice["message"], "role": "assistant"}
        except (ValueError, LookupError, TypeError):
            if self._known_good:
                raise _PassingFault(f"no chat completion: {self._said(response)}") from None
            raise UserError(
                f"{self._url} gave no chat completion: {self._said(response)}. Is it the API?"
            ) from None
        if reason in ("abort", "error"):
            raise _PassingFault(f"the answer ended with {reason}")
        if reason not in _ENDED:
            raise BadRow("broken_answer", f"the server ended it for {str(reason)[:40]}")
        reply |= {"content": reply.get("content") or "", "finish_reason": reason}
        message = messages_of([reply], unused=set())[-1]
        if reasoning := message.get("reasoning_content"):
            # Its parser may leave the line ends around the tags, which a template adds again.
            message["reasoning_content"] = reasoning.strip("\n")
            message["content"] = message["content"].lstrip("\n")
        return message

    def _post(self, body: dict[str, Any]) -> httpx.Response:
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
