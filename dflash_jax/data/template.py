"""From a chat to tokens: each answer once, behind exactly the prompt that serving would build."""

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any

from dflash_jax.data.chats import Message
from dflash_jax.data.rows import BadRow
from dflash_jax.errors import first_line


@dataclasses.dataclass
class Document:
    tokens: list[int]
    supervised: list[bool]


class ChatEncoder:
    def __init__(self, tokenizer: Any, stop_tokens: Collection[int], thinking: bool | None) -> None:
        self._tokenizer = tokenizer
        self._stop_tokens = frozenset(stop_tokens)
        self._options = {} if thinking is None else {"enable_thinking": thinking}

    def identity(self) -> list[Any]:
        """All that decides the tokens."""
        tokenizer = self._tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        vocabulary = backend.to_str() if backend else tokenizer.get_vocab()
        special = tokenizer.special_tokens_map, sorted(self._stop_tokens)
        return [vocabulary, tokenizer.chat_template, special, self._options]

    def first_prompt(self, messages: list[Message]) -> list[int]:
        roles = [message["role"] for message in messages]
        end = roles.index("assistant", 1) if "assistant" in roles[1:] else len(roles)
        return self._encode(self._render(messages[:end], prompt=True))

    def documents(self, messages: list[Message]) -> list[Document]:
        """One document, or several where the template rewrites earlier turns."""
        documents: list[Document] = []
        for prompt_text, answer_text in self._turns(messages):
            prompt, answer = self._encode(prompt_text), self._encode(answer_text)
            stops = [i for i, token in enumerate(answer) if token in self._stop_tokens]
            answer = answer[: stops[-1] + 1] if stops else answer
            if not documents or prompt[: len(documents[-1].tokens)] != documents[-1].tokens:
                documents.append(Document([], []))
            document = documents[-1]
            document.supervised += [False] * (len(prompt) - len(document.tokens))
            document.supervised += [True] * len(answer)
            document.tokens = prompt + answer
        return documents

    def _turns(self, messages: list[Message]) -> Iterator[tuple[str, str]]:
        for i, message in enumerate(messages):
            if i == 0 or message["role"] != "assistant":
                continue
            prompt = self._render(messages[:i], prompt=True)
            whole = self._render(messages[: i + 1], prompt=False)
            if not whole.startswith(prompt):
                raise BadRow("template", "the template's answer does not continue its prompt")
            yield prompt, whole[len(prompt) :]

    def _render(self, messages: list[Message], prompt: bool) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=prompt, **self._options
            )
        except Exception as error:  # a template is a program and may raise anything
            raise BadRow("template", f"the template rejects it: {first_line(error)}") from None

    def _encode(self, text: str) -> list[int]:
        try:
            return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        except (TypeError, UnicodeError):
            raise BadRow("bad_encoding", "the text holds half of a surrogate pair") from None
