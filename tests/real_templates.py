"""The chat templates that trl ships. It is looked for only when one is read."""

import functools
import importlib.util
from pathlib import Path

from dflash_jax.data.encoder import Encoder
from tests.tiny_models import make_tokenizer

STOPS = (
    *("<|end|>", "<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<turn|>", "<|return|>", "<|call|>"),
    *("<｜end▁of▁sentence｜>", "<|tool_response>"),
)
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "its name"}}}
TOOLS = [
    {"type": "function", "function": {"name": "lookup", "description": "finds", "parameters": CITY}}
]
CALL = {
    "id": "abcdefghi",
    "type": "function",
    "function": {"name": "lookup", "arguments": '{"city": "Oslo"}'},
}
WITH_TOOLS = {
    "tools": TOOLS,
    "messages": [
        {"role": "user", "content": "Q1"},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "abcdefghi", "name": "lookup", "content": "T1"},
        {"role": "assistant", "content": "A2"},
    ],
}


def folder():
    found = importlib.util.find_spec("trl")
    if found is None:
        raise ModuleNotFoundError(
            "This test reads trl's chat templates: pip install --no-deps -r scripts/references.txt"
        )
    return Path(found.origin).parent / "chat_templates"


def source_of(name):
    return (folder() / f"{name}.jinja").read_text()


@functools.cache
def shared_tokenizer():
    tokenizer = make_tokenizer(specials=(*STOPS, "<|start|>"))
    tokenizer.bos_token = "<|start|>"
    return tokenizer


def encoder_of(name, thinking=None):
    tokenizer = shared_tokenizer()
    tokenizer.chat_template = source_of(name)
    stops = range(name == "gptoss", len(STOPS))  # its <|end|> only ends a channel
    return Encoder(tokenizer, stops, thinking, 100_000, len(tokenizer))
