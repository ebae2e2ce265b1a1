"""Tiny random targets with a byte-level tokenizer, and chats for them."""

import json
import random

import tokenizers
import torch
import transformers

TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
    "<|start|>{{ m.role[0] }}\n{{ m.content }}<|end|>{{ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|start|>a{{ '\\n' }}{% endif %}"
)
END, SPARE = 0, 259
SHAPE = {
    "vocab_size": 264,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "eos_token_id": END,
    "bos_token_id": None,
    "pad_token_id": None,
}


def make_tokenizer(template=TEMPLATE, specials=("<|end|>", "<|start|>", "<|unused|>")):
    symbols = [*specials, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({s: n for n, s in enumerate(symbols)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(list(specials))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=specials[0], chat_template=template
    )


def save_target(folder, kind="qwen3", seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **SHAPE | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, turns, strict=False)]}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    return path


def write_chats(path, count, seed=0):
    rng = random.Random(seed)
    rows = [chat(f"{n}?", "abcdefgh"[rng.randrange(8) :] * rng.randint(2, 5)) for n in range(count)]
    return write_rows(path, rows)
