"""Answers from OpenAI-compatible servers, such as vLLM or SGLang."""

import contextlib
import functools
import itertools
from collections.abc import Generator, Iterator, Mapping
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NamedTuple

from dflash_jax.config.sampler import Sampler, served_sampler, stated_in
from dflash_jax.config.schema import Config
from dflash_jax.data.chats import Chat
from dflash_jax.data.images.parts import images_of
from dflash_jax.data.messages import Message, messages_of
from dflash_jax.data.rows import BadRow
from dflash_jax.data.templates.rendering import run_variables
from dflash_jax.data.written import as_text_only, with_tokens
from dflash_jax.errors import UserError
from dflash_jax.files import folder_of, read_json
from dflash_jax.generation.chats import (
    ChatInProgress,
    Question,
    Result,
)
from dflash_jax.generation.deadline import Deadline
from dflash_jax.generation.tokens import Completions
from dflash_jax.generation.under_way import ChatsOnServers
from dflash_jax.logs import log
from dflash_jax.servers import files
from dflash_jax.servers.chat import chat_request
from dflash_jax.servers.endpoints import (
    CONCURRENCY,
    Endpoint,
    Endpoints,
    TransientError,
    UnusableServer,
    json_of,
)
from dflash_jax.servers.hedging import HedgedRequests

_CHAT, _TEXT, _ONE_TOKEN = "chat/completions", "completions", {"max_tokens": 1}
# vLLM and SGLang then give the tokens. Other servers may at least keep the text's markers.
_VERBATIM = {
    "return_token_ids": True,
    "skip_special_tokens": False,
    "spaces_between_special_tokens": False,
}
_ENDED = None, "stop", "length", "tool_calls", "function_call", "eos", "eos_token", "stop_sequence"
_FAILED_ROWS = 3  # with no answer at all, after which the server counts as down


class _Unanswered(BadRow):
    """Every try failed, and nothing shows whether the row or the server is at fault."""


class _Choice(NamedTuple):
    said: Any
    reason: str | None
    prompt: list[int] | None
    tokens: list[int] | None
    length: int | None  # in tokens, as the server counts them


def _sampler_without_tokenizer(config: Config) -> Sampler:
    """The target may be only a served name."""
    name, generation = config.target.model, {}
    if (folder := folder_of(name)) and (file := folder / "generation_config.json").is_file():
        generation = read_json(file)
    elif not stated_in(config.serving):
        log.info("answers: with no penalty or filter. If the model asks for any, set serving.*")
    return served_sampler(config.serving, generation, name).at(config.generate.temperature)


class Servers:
    """`completions` is needed for all that the chat API cannot do.

    That is to write a user's turn, and to apply another template than the server's.
    """

    def __init__(self, config: Config, completions: Completions | None = None) -> None:
        self._asked = asked = config.generate
        self._endpoints = Endpoints(asked.model_copy(update={"server": config.answering_servers}))
        self._seed, self._completions = config.train.seed, completions
        sampler = completions.sampler if completions else _sampler_without_tokenizer(config)
        self._fields = sampler.fields() | {"max_tokens": asked.max_new_tokens}
        self._has_own_template = bool(config.target.chat_template)
        self._variables = run_variables(config.data.thinking, config.data.template_args)
        self._model = config.target.model
        self._known_good: Chat | None = None  # a history that these servers have answered
        self._folders: set[Path] = set()  # of the files of servers that supply features

    def run(
        self, chats: Iterator[ChatInProgress], known_good: Chat | None, deadline: Deadline
    ) -> Generator[Result, None, None]:
        """Results as they come, so that no row holds up another.

        If the servers fail, the requests under way are waited for, and their answers kept.
        """
        self._known_good = known_good
        concurrency = (self._asked.concurrency or CONCURRENCY) * len(self._endpoints)
        failure: UserError | None = None
        in_doubt: list[Result] = []
        # Twice the threads, as requests to a frozen server keep theirs. They never delay an exit.
        with self._endpoints, ThreadPool(2 * concurrency) as pool:
            asking = ChatsOnServers(
                HedgedRequests(self._endpoints, pool, by_silence=True), self._reply, deadline
            )
            while True:
                if not (failure or len(in_doubt) >= _FAILED_ROWS or deadline.has_passed):
                    asking.begin(itertools.islice(chats, concurrency - len(asking)))
                if not asking:
                    break
                if isinstance(result := asking.next_result(), UserError):
                    failure = failure or result
                elif isinstance(result.problem, _Unanswered):
                    in_doubt.append(result)
                else:
                    yield result
                    if result.chat and not result.problem:  # so the rows were at fault
                        yield from in_doubt
                        in_doubt = []
        for folder in self._folders:
            files.sweep(folder, own_too=False)
        yield from (result for result in in_doubt if result.chat)
        if failure:
            raise failure
        if in_doubt:
            task, _, problem = in_doubt[0]
            assert problem
            raise UserError(
                f"{self._endpoints} {problem.detail}, for {task.place}, and answers no other row. "
                "The same command resumes."
            )

    def _reply(self, question: Question, tried: list[Endpoint]) -> Message:
        """Raises `BadRow` if this chat gets no reply, and `UserError` if none can."""
        try:
            return self._endpoints.retrying(functools.partial(self._ask, question), tried)
        except TransientError as fault:
            kind = BadRow if self._answers_others() else _Unanswered
            raise kind("server_error", f"failed {self._endpoints.tries} times: {fault}") from None

    def _answers_others(self) -> bool:
        for endpoint in self._endpoints.usable if self._known_good else ():
            with contextlib.suppress(TransientError, BadRow, UnusableServer):
                assert self._known_good
                return bool(self._ask(Question(0, self._known_good), endpoint, _ONE_TOKEN))
        return False

    def _ask(self, question: Question, endpoint: Endpoint, over: Mapping[str, Any] = {}) -> Message:
        asked = _VERBATIM | {"seed": question.seed(self._seed), **over}
        if question.opening is not None:
            return self._by_text(question, endpoint, asked)
        if question.temperature:
            asked |= Sampler(question.temperature).fields()
        ask = self._by_text if self._has_own_template else self._by_chat
        message, self._known_good = ask(question, endpoint, asked), question.history
        return message

    def _by_chat(self, question: Question, endpoint: Endpoint, asked: dict[str, Any]) -> Message:
        body = chat_request(self._model, self._fields, self._variables, question.history) | asked
        choice = self._complete(endpoint, _CHAT, body, "message", dict)
        reply = {"role": "assistant", "content": choice.said.get("content") or ""}
        message = messages_of([choice.said | reply | {"finish_reason": choice.reason}], set())[-1]
        if reasoning := message.get("reasoning_content"):
            # Its parser may leave the line ends around the tags, which a template adds again.
            message["reasoning_content"] = reasoning.strip("\n")
            message["content"] = message["content"].lstrip("\n")
        if choice.prompt and choice.tokens:
            return with_tokens(message, choice.prompt, choice.tokens)
        return as_text_only(message, choice.length)

    def _by_text(self, question: Question, endpoint: Endpoint, asked: dict[str, Any]) -> Message:
        assert self._completions
        if images_of(question.history.messages):
            raise BadRow("not_text", "a server is sent images only without target.chat_template")
        prompt, limit, stops, sampler = self._completions.of(question)
        body = {"model": self._model, "prompt": prompt, "max_tokens": limit}
        body |= sampler.fields() | {"stop_token_ids": sorted(stops)}
        choice = self._complete(endpoint, _TEXT, body | asked, "text", str)
        if choice.tokens:
            return self._completions.from_tokens(question, prompt, choice.tokens)
        message = self._completions.from_text(question, choice.said, choice.reason != "length")
        return message if question.opening is not None else as_text_only(message, choice.length)

    def _complete(
        self, endpoint: Endpoint, route: str, body: dict[str, Any], field: str, kind: type
    ) -> _Choice:
        """`field` of the reply's first choice is what the target said."""
        response = endpoint.post(route, body | {"request_id": files.request_id()})
        try:
            self._discard_features(reply := json_of(response))
            choice = _first_choice(reply, field, kind)
        except (ValueError, LookupError, TypeError, AttributeError):
            problem = f"no {route.replace('/', ' ').removesuffix('s')}: {endpoint.said(response)}"
            if self._known_good:
                raise TransientError(problem) from None
            raise UnusableServer(f"{response.url} gave {problem}. Is it the API?") from None
        if (name := reply.get("model")) and not endpoint.are_aliases(str(name), self._model):
            raise UnusableServer(
                f"{endpoint.url} answers as {str(name)[:200]}, not as {self._model}. Serve the "
                "target there under that name."
            )
        if choice.reason in ("abort", "error"):
            raise TransientError(f"the answer ended with {choice.reason}")
        if choice.reason not in _ENDED:
            raise BadRow("broken_answer", f"the server ended it for {str(choice.reason)[:40]}")
        return choice

    def _discard_features(self, reply: Any) -> None:
        """A server that supplies features writes a file for every request."""
        if path := files.named_in(reply):
            self._folders.add(path.parent)
            files.discard(reply, self._asked.timeout)


def _first_choice(reply: Any, field: str, kind: type) -> _Choice:
    """vLLM and SGLang put the tokens in different places."""
    choice, usage = reply["choices"][0], reply.get("usage") or {}
    if not isinstance(choice[field], kind):
        raise TypeError
    prompt = choice.get("prompt_token_ids") or reply.get("prompt_token_ids")
    tokens = choice.get("token_ids") or choice.get("response_token_ids")
    if not all(type(token) is int and token >= 0 for token in [*(prompt or ()), *(tokens or ())]):
        raise TypeError
    count = int(usage["completion_tokens"]) if usage.get("completion_tokens") else None
    return _Choice(choice[field], choice["finish_reason"], prompt, tokens, count)
