"""A question as tokens for the target, and the tokens that it wrote as a message."""

from typing import NamedTuple

from dflash_jax.config.sampler import Sampler
from dflash_jax.config.schema import GenerateConfig
from dflash_jax.data.encoder import Encoder
from dflash_jax.data.messages import Message
from dflash_jax.data.templates import calls
from dflash_jax.data.written import with_tokens
from dflash_jax.generation.chats import Question
from dflash_jax.generation.user_turns import UserTurns


class Completion(NamedTuple):
    prompt: list[int]
    limit: int  # the longest reply
    stops: frozenset[int]
    sampler: Sampler


class Completions:
    def __init__(self, encoder: Encoder, asked: GenerateConfig, served: Sampler) -> None:
        self.encoder, self._asked = encoder, asked
        self.sampler = served.at(asked.temperature)  # of the answers
        self._user_turns, self._stops = UserTurns(encoder), frozenset(encoder.stop_tokens)

    def of(self, question: Question) -> Completion:
        if question.opening is not None:
            turns = self._user_turns
            prompt = turns.prompt(question.history, question.opening)
            return Completion(prompt, turns.limit, turns.stops, Sampler(turns.temperature))
        prompt = self.encoder.prompt(question.history)
        limit = min(self._asked.max_new_tokens, self.encoder.max_length - len(prompt))
        sampler = Sampler(question.temperature) if question.temperature else self.sampler
        return Completion(prompt, limit, self._stops, sampler)

    def from_tokens(self, question: Question, prompt: list[int], tokens: list[int]) -> Message:
        """`tokens` end with the stop token, if there was one."""
        is_answer = question.opening is None
        stopped = bool(tokens) and tokens[-1] in (
            self._stops if is_answer else self._user_turns.stops
        )
        text = self.encoder.continuation(prompt, tokens[:-1] if stopped else tokens)
        message = self.from_text(question, text, stopped)
        return with_tokens(message, prompt, tokens) if is_answer else message

    def from_text(self, question: Question, text: str, stopped: bool) -> Message:
        """The message as a server with parsers would return it."""
        template, history = self.encoder.template, question.history
        if question.opening is not None:
            return self._user_turns.read(question.opening + text, stopped)
        if not stopped:
            return template.read_answer(history, text) | {"finish_reason": "length"}
        message = calls.read_answer(template, history, text, question.logged_calls)
        return message | {"finish_reason": "stop"}
