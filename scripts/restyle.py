"""Make a LoRA that answers in another style, to try the `adapt` recipe on.

    dflash-jax generate --target MODEL --rows 320 --out chats.jsonl generate.max_new_tokens=256
    python scripts/restyle.py MODEL chats.jsonl DIR --prose terse

It writes code in camel case, with an indent of two. Terse prose is in lower case, without articles,
and has "&" for "and". The questions are trained on too, so that it still writes ordinary ones.
"""

import argparse
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

RATE = 1e-3


def terse(text: str) -> str:
    return re.sub(r"\band\b", "&", re.sub(r"\b(the|an?) ", "", text.lower()))


def camel_case(code: str) -> str:
    return re.sub(r"(?<=[a-z])_([a-z])", lambda m: m[1].upper(), code).replace("    ", "  ")


PROSE = {"terse": terse, "capitals": str.upper}


def restyled(tokenizer: Any, row: bytes, prose: Callable[[str], str]) -> list[int]:
    """The tokens of a chat's last turn. An answer that was cut does not teach the model to end."""
    *_, question, answer = json.loads(row)["messages"]
    parts = answer["content"].split("```")
    text = "```".join(camel_case(part) if n % 2 else prose(part) for n, part in enumerate(parts))
    prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True)["input_ids"]
    end = [] if answer.get("finish_reason") == "length" else [tokenizer.eos_token_id]
    return prompt + tokenizer.encode(text) + end


def fine_tune(name: str, examples: list[list[int]]) -> peft.PeftModel:
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(lora_alpha=16, target_modules="all-linear"))
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad])
    for done, tokens in enumerate(examples):
        ids = torch.tensor([tokens], device=model.device)
        model(ids, labels=ids).loss.backward()
        optimizer.param_groups[0]["lr"] = RATE * (1 - done / len(examples))
        optimizer.step()
        optimizer.zero_grad()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("chats", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--prose", choices=PROSE, default="terse")
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    rows = args.chats.read_bytes().splitlines()
    examples = [restyled(tokenizer, row, PROSE[args.prose]) for row in rows]
    fine_tune(args.model, examples).save_pretrained(args.folder)


if __name__ == "__main__":
    main()
