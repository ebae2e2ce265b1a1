"""From a row to tokens: each answer once, behind exactly the prompt that serving would build."""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from dflash_jax.data.chats import Chat, Example, Text
from dflash_jax.data.images.access import bytes_of
from dflash_jax.data.images.parts import images_of
from dflash_jax.data.images.tokens import plain
from dflash_jax.data.messages import LOGGED, answer_places, as_history
from dflash_jax.data.packs import cut_at
from dflash_jax.data.rows import BadRow
from dflash_jax.data.store import group_of, group_of_prompt, prompt_length
from dflash_jax.data.templates import calls
from dflash_jax.data.templates.rendering import DAY
from dflash_jax.data.templates.turns import CUT, Template
from dflash_jax.data.written import Written, record_of

_MARGIN = 256  # tokens before the end of a text that cutting it there could change

Document = tuple[Int[np.ndarray, " length"], Bool[np.ndarray, " length"]]  # tokens, supervised


@dataclasses.dataclass
class _Growing:
    tokens: list[int]
    supervised: list[bool]
    text: str = ""


class _Turn(NamedTuple):
    prompt: list[int]
    answer: list[int]
    text: str = ""  # of both, if it gives these tokens


class Encoder:
    def __init__(
        self,
        tokenizer: Any,
        stop_tokens: Collection[int],
        thinking: bool | None,
        max_length: int,
        vocab_size: int,
        template_args: Mapping[str, Any] | None = None,
        is_plain: bool = False,
        vision: Any = None,
    ) -> None:
        """`is_plain` says that the template is the one of `target.chat_template=none`.

        `vision` is the target's `Vision`. Without it a chat with images is refused.
        """
        self.vision = vision
        self._is_plain = is_plain
        self.retokenized = 0  # answers whose own tokens followed another prompt than ours
        self.tokenizer, self._thinking, self._template_args = tokenizer, thinking, template_args
        self.max_length, self.vocab_size = max_length, vocab_size
        self._stops = {token: tokenizer.convert_ids_to_tokens(token) for token in stop_tokens}
        stop_texts = sorted(text for text in self._stops.values() if text)
        self.template = Template(tokenizer, thinking, template_args, stop_texts)
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self._identity = self._backend.to_str() if self._backend else tokenizer.get_vocab()
        if self._backend:
            self._backend.no_truncation()
            self._backend.no_padding()
        # SentencePiece puts a space before any text that it is given alone.
        self._adds_space = self.encode("\na") != self.encode("\n") + self.encode("a")

    @property
    def stop_tokens(self) -> list[int]:
        return sorted(self._stops)

    def identity(self, stop_tokens: Collection[int]) -> list[Any]:
        """All that decides the tokens, apart from `max_length`, had it these stop tokens."""
        special = self.tokenizer.special_tokens_map, sorted(stop_tokens)
        switch = {} if self._thinking is None else {"enable_thinking": self._thinking}
        variables = switch | dict(self._template_args or {})
        images = self.vision.identity if self.vision else []
        return [self._identity, self.tokenizer.chat_template, special, variables, *images]

    def encode(self, text: str, with_specials: bool = False) -> list[int]:
        """A text's tokens. One far longer than `max_length` gives only an opening that is too."""
        enough, characters = self.max_length + _MARGIN, 8 * (self.max_length + _MARGIN)
        while True:
            tokens = self._encode(text[:characters], with_specials)
            if len(tokens) >= enough or characters >= len(text):
                return tokens
            characters *= 4

    def _encode(self, text: str, with_specials: bool) -> list[int]:
        if self._is_plain and (first := self.tokenizer.bos_token) and text.startswith(first):
            # /v1/completions adds that token, so the text begins like any other.
            return [self.tokenizer.bos_token_id, *self._encode(text.removeprefix(first), False)]
        try:
            if self._backend:  # spares the offsets and the wrapper's own work
                [found] = self._backend.encode_batch_fast([text], add_special_tokens=with_specials)
                return found.ids
            return self.tokenizer.encode(text, add_special_tokens=with_specials, verbose=False)
        except (TypeError, UnicodeError):
            raise BadRow("bad_encoding", "the text holds half of a surrogate pair") from None

    def as_prompt(self, example: Example) -> Example:
        """Plain text is a user's message, unless it is in the template's markup already."""
        markup = self.tokenizer.all_special_tokens
        if isinstance(example, Text) and not any(token in example.text for token in markup):
            return Chat([{"role": "user", "content": example.text}])
        return example

    def first_prompt(self, example: Example) -> list[int]:
        example = self.as_prompt(example)
        if not isinstance(example, Chat):
            tokens, supervised = self.documents(example)[0][0]
            return tokens[: min(prompt_length(supervised), self.max_length - 2)].tolist()
        return self.prompt(example.opening())

    def prompt(self, chat: Chat) -> list[int]:
        """What serving gives the model after these messages."""
        if not (tokens := self._prompt_of(chat)):
            raise BadRow("empty_prompt", "the prompt has no token")
        if self.vision:
            self.vision.shelf.settle()
        return self.with_room(tokens)

    def _prompt_of(self, chat: Chat, text: str | None = None) -> list[int]:
        """`text` is the chat's prompt, if that has been rendered."""
        images = images_of(chat.messages)
        if images and not self.vision:
            raise BadRow("not_text", "it has an image, and the target is not loaded to take any")
        text = self.template.prompt(chat) if text is None else text
        if not images:
            return self.encode(text)
        text, rows = self.vision.expand(text, list(map(bytes_of, images)))
        tokens, rest = self.encode(text), iter(rows)
        return [next(rest, token) if token == self.vision.token else token for token in tokens]

    def plain(self, tokens: Sequence[int]) -> Sequence[int]:
        """With the target's own token in the rows of images."""
        return plain(tokens, self.vision.token).tolist() if self.vision else tokens

    def with_room(self, tokens: list[int]) -> list[int]:
        if len(tokens) > self.max_length - 2:
            raise BadRow("prompt_too_long", f"it leaves no room within {self.max_length} tokens")
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(self.plain(tokens), clean_up_tokenization_spaces=False)

    def continuation(self, prompt: Sequence[int], tokens: Sequence[int]) -> str:
        """The text of `tokens` behind `prompt`. Alone, SentencePiece would drop its first space."""
        last = list(prompt[-1:])
        whole, before = self.decode([*last, *tokens]), self.decode(last)
        return whole[len(before) :] if whole.startswith(before) else self.decode(tokens)

    def pieces(self, tokens: Sequence[int], ends: Iterable[int]) -> list[str]:
        """The text up to each end. A character of several tokens goes where its last one is."""
        texts = ["", *(self.decode(tokens[:end]).rstrip("\ufffd") for end in ends)]
        return [text[len(before) :] for before, text in itertools.pairwise(texts)]

    def documents(self, example: Example) -> tuple[list[Document], bool]:
        """One document, or several where the template rewrites turns; and whether any was cut."""
        if isinstance(example, Chat):
            whole = self._chat(example)
        elif isinstance(example, Text):
            tokens = self._text_tokens(example.text)
            whole = [_Growing(tokens, [True] * len(tokens))]
        else:
            whole = [_Growing(*example)]
        least = -np.inf if isinstance(example, Chat) else 0
        if not all(
            least <= min(d.tokens) <= max(d.tokens) < self.vocab_size for d in whole if d.tokens
        ):
            raise BadRow("bad_tokens", f"a token lies outside the target's {self.vocab_size:,}")

        limit = self.max_length
        truncated = any(len(document.tokens) > limit for document in whole)
        cut = [
            cut_at(np.array(d.tokens, "<i4"), np.array(d.supervised, bool), limit) for d in whole
        ]
        usable = [(tokens, mask) for tokens, mask in cut if (mask[1:] & mask[:-1]).any()]
        if not usable and truncated:
            raise BadRow("prompt_too_long", f"no answer starts within data.max_length={limit}")
        if not usable:
            raise BadRow("no_answer", "no answer with text, so no supervised token")
        return usable, truncated

    def group(self, example: Example, first: Document) -> int:
        """Chats of one group are held out together. `first` is the example's first document."""
        if not isinstance(example, Chat):
            return group_of(*first)
        if not example.opening().is_later_turn:
            return example.group or group_of(*first)
        return example.group or group_of_prompt(np.array(self._prompt_of(example.first_question())))

    def _text_tokens(self, text: str) -> list[int]:
        """A text's tokens, with the tokenizer's first and last token, unless the text has them."""
        tokens, tokenizer = self.encode(text, with_specials=True), self.tokenizer
        if tokenizer.bos_token and tokens[:2] == [tokenizer.bos_token_id] * 2:
            del tokens[0]
        if tokenizer.eos_token and tokens[-2:] == [tokenizer.eos_token_id] * 2:
            del tokens[-1]
        return tokens

    def _chat(self, chat: Chat) -> list[_Growing]:
        documents = [_Growing([], [])]
        if images_of(chat.messages) and not self.vision:
            self._prompt_of(chat)  # which says why not, where the template would only fail
        for place in answer_places(chat.messages):
            answer = {key: value for key, value in chat.messages[place].items() if key != LOGGED}
            document = documents[-1]
            so_far = chat._replace(messages=[*as_history(chat.messages[:place]), answer])
            record = record_of(chat.messages[place])
            turn = record and self._as_written(so_far, record)
            if not (turn := turn or self._from_text(so_far, document, record)):
                continue
            if turn.prompt[: len(document.tokens)] != document.tokens:
                documents.append(document := _Growing([], []))
            document.supervised += [False] * (len(turn.prompt) - len(document.tokens))
            document.supervised += [True] * len(turn.answer)
            document.tokens, document.text = turn.prompt + turn.answer, turn.text
            if len(turn.prompt) >= self.max_length:
                break
        return documents

    def _as_written(self, chat: Chat, record: Written) -> _Turn | None:
        """The tokens that the target wrote, if they follow the very prompt that we build."""
        if not record.ids:
            return None
        day = {DAY: record.day.isoformat()} if record.day else {}
        history = Chat(chat.messages[:-1], chat.tools, (chat.variables or {}) | day)
        prompt = self._prompt_of(history)
        if record.follows(prompt) or record.follows(self.plain(prompt)):  # as a server echoes it
            return _Turn(prompt, self._until_stop(record.ids))
        self.retokenized += 1
        return None

    def _from_text(self, chat: Chat, earlier: _Growing, record: Written | None) -> _Turn | None:
        message, is_text_only = chat.messages[-1], record and not record.ids
        turn = self.template.turn(self._parsed(chat) if is_text_only else chat)
        if not turn.answer:
            return None
        answer, text = self._until_stop(self._answer_tokens(turn.prompt, turn.answer)), turn.answer
        if stop := self._stops.get(answer[-1]) if answer else None:
            said = message.get("reasoning_content", "") + message["content"]
            if said.partition(stop)[2].replace(stop, "").strip():
                raise BadRow(
                    "stop_in_answer", f"an answer goes on after {stop}, where serving stops"
                )
            text = text.partition(stop)[0] + stop
        if record and is_text_only:
            lost = (record.count or 0) - len(answer) if len(answer) < self.max_length else 0
            self.template.check_round_trip(message, turn.answer, lost)
        if images_of(chat.messages):
            return _Turn(self._prompt_of(chat, turn.prompt), answer)
        return _Turn(self._prompt_tokens(turn.prompt, earlier), answer, turn.prompt + text)

    def _parsed(self, chat: Chat) -> Chat:
        """A server without parsers leaves all markup in the content."""
        *history, last = chat.messages
        if last.keys() & {"reasoning_content", "tool_calls"}:
            return chat
        before = chat._replace(messages=history)
        if last.get("finish_reason") in CUT:
            read = self.template.read_answer(before, last["content"])
        else:
            read = calls.read_answer(self.template, before, last["content"], ())
        return chat._replace(messages=[*history, last | read])

    def _until_stop(self, answer: list[int]) -> list[int]:
        """Serving stops there, whatever a template adds."""
        return answer[
            : 1 + min(map(answer.index, self._stops.keys() & answer), default=len(answer))
        ]

    def _prompt_tokens(self, prompt: str, earlier: _Growing) -> list[int]:
        """Tokens never reach across a stop token, so the text before it is not encoded again."""
        stop = self._stops.get(earlier.tokens[-1]) if earlier.tokens else None
        if stop and earlier.text.endswith(stop) and prompt.startswith(earlier.text):
            rest = self.encode(prompt[len(earlier.text) - len(stop) :])
            if rest[0] == earlier.tokens[-1]:
                return earlier.tokens + rest[1:]
        return self.encode(prompt)

    def _answer_tokens(self, prompt: str, answer: str) -> list[int]:
        if self._adds_space:
            before, joined = self.encode(prompt[-64:]), self.encode(prompt[-64:] + answer)
            if joined[: len(before)] == before:
                return joined[len(before) :]
        return self.encode(answer)
