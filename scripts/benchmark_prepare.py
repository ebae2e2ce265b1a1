"""Time `dflash-jax prepare` and its memory at two sizes, beside the tokenizer's own batch speed.

    python scripts/benchmark_prepare.py MODEL CHATS.jsonl [--rows 100000 1000000]

The chats are repeated with a number in each prompt. The tokenizer alone gets them already rendered,
in batches of 1,000 on all cores. Our time is the whole command's, start-up included, and our
memory is the peak proportional set size of all its processes together.
"""

import argparse
import contextlib
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import transformers


def numbered(path: Path, rows: int) -> Iterator[list[dict[str, str]]]:
    chats = [json.loads(line)["messages"] for line in path.read_text().splitlines()]
    for number, (first, *rest) in zip(range(rows), itertools.cycle(chats)):
        yield [first | {"content": f"{number}. {first['content']}"}, *rest]


def tokenizer_speed(model: str, path: Path) -> float:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    texts = tokenizer.apply_chat_template(list(numbered(path, 20_000)), tokenize=False)
    began, tokens = time.perf_counter(), 0
    for first in range(0, len(texts), 1000):
        batch = tokenizer(texts[first : first + 1000], add_special_tokens=False)
        tokens += sum(map(len, batch["input_ids"]))
    return tokens / (time.perf_counter() - began)


def measure(model: str, path: Path, rows: int, folder: Path) -> dict[str, Any]:
    with (data := folder / "chats.jsonl").open("w") as file:
        file.writelines(json.dumps({"messages": chat}) + "\n" for chat in numbered(path, rows))
    command = [sys.executable, "-m", "dflash_jax", "prepare", "--target", model, "--data", data]
    began, peak = time.perf_counter(), 0
    with psutil.Popen([*command, "--out", folder / "run", "--json"], stdout=subprocess.PIPE) as run:
        while run.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = run, *run.children(recursive=True)
                peak = max(peak, sum(process.memory_full_info().pss for process in family))
            time.sleep(0.5)
        seconds, tokens = time.perf_counter() - began, json.load(run.stdout)["tokens"]
    speed = round(tokens / seconds)
    return {"rows": rows, "seconds": round(seconds, 1), "tokens_per_s": speed, "mib": peak >> 20}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("chats", type=Path)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    args = parser.parse_args()
    print(json.dumps({"tokenizer_tokens_per_s": round(tokenizer_speed(args.model, args.chats))}))
    for rows in args.rows:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(measure(args.model, args.chats, rows, Path(folder))), flush=True)


if __name__ == "__main__":
    main()
