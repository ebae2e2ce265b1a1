"""Having the target write a user's message: it goes on behind the template's header for one.

A chat model has seen so many messages there that it writes plausible ones (arXiv 2406.08464).
"""

import functools
import re

from dflash_jax.data.chats import Chat
from dflash_jax.data.encoder import Encoder
from dflash_jax.data.messages import Message
from dflash_jax.data.rows import BadRow
from dflash_jax.data.templates.reasoning import TAG

_HERE = "\ue004"  # stands for the message in a rendering
_WHOLE_SENTENCES = re.compile(r".*(?:[.?!](?=\s)|[。？！\n])", re.DOTALL)


class UserTurns:
    temperature = 1.0

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self.limit = max(1, min(192, encoder.max_length // 4))  # tokens
        added = encoder.tokenizer.added_tokens_decoder
        markup = str(encoder.tokenizer.chat_template)
        # A role's marker need not be a special token.
        markers = {
            n for n, t in added.items() if re.fullmatch(TAG, t.content) and t.content in markup
        }
        special = {number for number, token in added.items() if token.special}
        self.stops = frozenset({*encoder.stop_tokens, *special, *markers})

    def prompt(self, history: Chat, opening: str) -> list[int]:
        if history.tools or any(message["role"] != "system" for message in history.messages):
            header, _ = self._around(history)
        else:
            header, _ = self._around_first(*(message["content"] for message in history.messages))
        tokens = self._encoder.encode((header + opening).rstrip(" "))  # a space opens a token
        tokens = tokens or self._encoder.stop_tokens[:1]  # a base model's texts follow one
        if len(tokens) + 2 * self.limit > self._encoder.max_length:
            raise BadRow("prompt_too_long", "the chat leaves no room for another turn")
        return tokens

    def read(self, text: str, ended: bool) -> Message:
        """A message that was cut loses its last, broken sentence."""
        # Some templates end a turn with words or tags that are no single token.
        before, after = self._around_first()
        for ending in (after.strip().partition("\n")[0], *re.findall(TAG, before + after)):
            if ending and ending in text:
                ended, text = True, text.partition(ending)[0]
        if not ended and (whole := _WHOLE_SENTENCES.match(text)):
            text = whole[0]
        return {"role": "user", "content": text.strip()}

    @functools.lru_cache(maxsize=256)  # noqa: B019
    def _around_first(self, *system: str) -> tuple[str, str]:
        return self._around(Chat([{"role": "system", "content": text} for text in system]))

    def _around(self, history: Chat) -> tuple[str, str]:
        """What the template puts before and after the next message of the user."""
        chat = history._replace(messages=[*history.messages, {"role": "user", "content": _HERE}])
        before, _, after = self._encoder.template.prompt(chat).partition(_HERE)
        return before, after
