"""Targets with random weights at real shapes. Their words are the numbers of their tokens."""

import random
from pathlib import Path

import tokenizers
import torch
import transformers

from dflash_jax.target.info import TargetInfo
from dflash_jax.target.load import Target
from scripts.benchmarks.shapes import TARGETS

SPECIALS = ["<|end|>", "<|user|>", "<|assistant|>"]
MASK = len(SPECIALS)  # no text has this token
IMAGE = "<|image_pad|>"  # the token behind that one
_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text or '" + IMAGE + "' }}{% endfor %}{% endif %}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def target_info(shape: str) -> TargetInfo:
    whole = transformers.AutoConfig.for_model(**TARGETS[shape], dtype="bfloat16")
    config = whole.get_text_config()
    names = [*SPECIALS, str(MASK), IMAGE, *map(str, range(MASK + 2, config.vocab_size))]
    vocabulary = {name: number for number, name in enumerate(names)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, str(MASK)))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens([*SPECIALS, IMAGE])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token=SPECIALS[0], chat_template=_TEMPLATE
    )
    wrapper = None if whole is config else whole
    return TargetInfo(shape, False, config, tokenizer, frozenset({0}), None, {}, wrapper)


def random_target(shape: str) -> Target:
    info, on_gpu = target_info(shape), torch.cuda.is_available()
    with torch.device("cuda" if on_gpu else "cpu"):
        dtype = torch.bfloat16 if on_gpu else torch.float32
        return Target(transformers.AutoModelForCausalLM.from_config(info.config, dtype=dtype), info)


def save_without_weights(info: TargetInfo, folder: Path) -> None:
    """The folder suits vLLM's `--load-format dummy`."""
    config, models = info.config, transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if info.wrapper:
        config, models = info.wrapper, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        size = {"shortest_edge": 256**2, "longest_edge": 4096**2}
        transformers.Qwen2VLImageProcessorPil(patch_size=16, size=size).save_pretrained(folder)
    config.architectures = [models[type(config)].__name__]
    config.save_pretrained(folder)
    info.tokenizer.save_pretrained(folder)


def random_text(info: TargetInfo, tokens: int, dice: random.Random) -> str:
    return " ".join(map(str, dice.choices(range(MASK + 2, info.config.vocab_size), k=tokens)))


def random_prompts(info: TargetInfo, count: int, tokens: int) -> list[dict[str, str]]:
    """Rows whose prompts have so many tokens with the template's."""
    dice = random.Random(0)
    return [{"prompt": random_text(info, tokens - len(SPECIALS), dice)} for _ in range(count)]
