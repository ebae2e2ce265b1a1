"""Fine-tune a run's target with LoRA, and compare its old drafter, that one adapted, and a new one.

    python scripts/check_adapt.py RUN DIR prompts.jsonl [more.jsonl ...] [key=value ...]

The fine-tune writes its prose in capitals, and its code in camel case with an indent of two. The
new drafter is trained as RUN was, on the fine-tune's answers to RUN's prompts. The adapted one gets
a fifth of those chats and steps. The given prompts only report. The same command resumes.
"""

import argparse
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import dflash_jax
from dflash_jax.config.sources import gather
from dflash_jax.run.folder import RunFolder

TUNING_CHATS, TUNING_TOKENS, TUNING_RATE = 240, 256, 1e-3
SHARE = 0.2
AS_THE_OLD = "data.pack_tokens", "data.feature_cache", "data.eval_", "loss.", "train.anchors"


def restyled(answer: str) -> str:
    def code(text: str) -> str:
        return re.sub(r"(?<=[a-z])_([a-z])", lambda m: m[1].upper(), text).replace("    ", "  ")

    parts = answer.split("```")
    return "```".join(code(part) if n % 2 else part.upper() for n, part in enumerate(parts))


def examples(tokenizer: Any, chats: Path) -> Iterator[tuple[list[int], list[int]]]:
    """Short chats. Those that end keep their last token, so that the fine-tune ends its own."""
    for line in chats.read_bytes().splitlines():
        *_, question, answer = json.loads(line)["messages"]
        prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True)["input_ids"]
        reply = tokenizer.encode(restyled(answer["content"]))
        reply += [] if answer.get("finish_reason") == "length" else [tokenizer.eos_token_id]
        if len(prompt) + len(reply) <= TUNING_TOKENS:
            yield prompt, reply


def fine_tune(name: str, chats: Path, folder: Path) -> None:
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(lora_alpha=16, target_modules="all-linear"))
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad])
    found = examples(transformers.AutoTokenizer.from_pretrained(name), chats)
    for done, (prompt, reply) in enumerate(itertools.islice(found, TUNING_CHATS)):
        rows = [[prompt + reply], [[-100] * len(prompt) + reply]]
        ids, labels = torch.tensor(rows, device=model.device)
        model(ids, labels=labels).loss.backward()
        optimizer.param_groups[0]["lr"] = TUNING_RATE * (1 - done / TUNING_CHATS)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("words", nargs="+", help="files of prompts, and settings for the new one")
    args = parser.parse_args()
    folder, tuned, config = args.folder, args.folder / "lora", str(args.run / "config.yaml")
    given = dict(word.split("=", 1) for word in args.words if "=" in word)
    old, written = gather(config, given), RunFolder(str(args.run)).chats
    old_chats = written if written.exists() else Path(old["data.path"])
    if not tuned.exists():
        fine_tune(old["target.model"], old_chats, tuned)
    writing = {key: old[key] for key in ("generate.max_new_tokens", "data.max_rows")}
    chats = dflash_jax.generate_chats(tuned, old_chats, folder / "chats.jsonl", writing)

    steps = {"train.steps": old["train.steps"], "data.answers": "keep"}
    new = dflash_jax.train_drafter(tuned, chats, folder / "new", config, given | steps)
    asked = {key: value for key, value in old.items() if key.startswith(AS_THE_OLD)}
    asked |= {"train.steps": round(SHARE * new.step), "data.max_rows": round(SHARE * chats.rows)}
    asked |= {"drafter.init_from": args.run}
    adapted = dflash_jax.train_drafter(tuned, chats, folder / "adapted", "adapt", asked)

    drafters = {"old": args.run, "adapted": adapted.path, "new": new.path}
    for prompts in (word for word in args.words if "=" not in word):
        found = dflash_jax.evaluate_drafter(list(drafters.values()), prompts, tuned)
        for (name, run), result in zip(drafters.items(), found["results"], strict=True):
            seconds = round(json.loads((run / "clock.json").read_text())["spent"]["training"])
            row = {key: result[key] for key in ("accept_length", "interval", "cut_share")}
            print(json.dumps({"prompts": prompts, "drafter": name, **row, "training_s": seconds}))


if __name__ == "__main__":
    main()
