"""Time the real command, torch target included, with a target of random weights at a real shape.

    python scripts/benchmark_command.py DIR [--precision fp8] [key=value ...]

The first call writes a Qwen3-8B-shaped model (16 GB) and chats that each fill a 4,096-token pack to
DIR. A second call finds the compiled programs and evaluation's answers cached, as a restart does.
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import sys
from pathlib import Path

from small_target import TEMPLATE

WORDS = 5000


def write_inputs(folder: Path) -> None:
    import tokenizers
    import torch
    import transformers

    specials = ["<|end|>", "<|user|>", "<|assistant|>"]
    vocabulary = {word: n for n, word in enumerate([*specials, *map(str, range(WORDS))])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(specials)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token=specials[0], chat_template=TEMPLATE
    ).save_pretrained(folder / "model")
    config = transformers.Qwen3Config(
        intermediate_size=12288, num_hidden_layers=36, num_key_value_heads=8, eos_token_id=0
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / "model")

    rng = random.Random(0)
    with (folder / "chats.jsonl").open("w") as file:
        for _ in range(100):
            lengths = {"user": 8, "assistant": 4096 - 8 - 4}
            texts = {
                r: " ".join(map(str, rng.choices(range(WORDS), k=n))) for r, n in lengths.items()
            }
            messages = [{"role": role, "content": text} for role, text in texts.items()]
            file.write(json.dumps({"messages": messages}) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--precision", choices=["bf16", "fp8"], default="bf16")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--inputs-only", action="store_true", help="write the model and stop")
    args = parser.parse_intermixed_args()
    if args.inputs_only:
        return write_inputs(args.folder)
    if not (args.folder / "chats.jsonl").exists():  # in a process that then frees the GPU
        subprocess.run([sys.executable, __file__, args.folder, "--inputs-only"], check=True)

    out = args.folder / "run"
    command = [
        sys.executable,
        "-m",
        "dflash_jax.train",
        "paper",
        "--out",
        out,
        "train.steps=100000",
    ]
    command += ["--target", args.folder / "model", "--data", args.folder / "chats.jsonl"]
    command += [f"train.precision={args.precision}", "train.log_every=5", *args.settings]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as run:
        for line in run.stdout or ():
            print(line, end="", file=sys.stderr)
            if line.startswith(f"step={args.steps + 5} "):
                run.kill()  # a checkpoint is no part of the timing
                break
        else:
            sys.exit("The run ended early.")

    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    steady = [row for row in rows if "step_ms" in row][1:]
    names = "step_ms", "tokens_per_s", "target_wait"
    result = {name: round(statistics.median(row[name] for row in steady), 2) for name in names}
    start = re.findall(
        r"first step done (\S+) s .* (\S+) s after", (out / "train.log").read_text()
    )[-1]
    result |= {"first_step_after_load_s": float(start[0]), "first_step_s": float(start[1])}
    print(json.dumps({"precision": args.precision, **result}))


if __name__ == "__main__":
    main()
