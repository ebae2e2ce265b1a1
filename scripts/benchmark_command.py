"""Time the real command, torch target included, with a target of random weights at a real shape.

    python scripts/benchmark_command.py DIR [RECIPE] [key=value ...] [--steps 24] [--to-the-end]

The first call writes a Qwen3-8B-shaped model (16 GB) to DIR, with chats that each fill a pack of
4,096 tokens and together use the whole vocabulary. No features are kept, as on data of a real size.
`--to-the-end` lets the run save and exit, and sets its time beside that of `plan`.
"""

import argparse
import json
import random
import re
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from workloads import TARGETS

CHATS, PROMPT, ANSWER = 400, 8, 4096 - 8 - 4
MASK = 3  # the first token that is not the template's
SETTLED = 12  # a logged speed is that of the last ten steps
COMMAND = [sys.executable, "-m", "dflash_jax"]


def write_inputs(folder: Path, shape: str) -> None:
    from benchmark_generate import random_target

    target, dice = random_target(shape), random.Random(0)
    for part in (target.model, target.info.tokenizer):
        part.save_pretrained(folder / "model")
    words = [str(token) for token in range(MASK + 1, len(target.embedding))]
    with (folder / "chats.jsonl").open("w") as file:
        for _ in range(CHATS):
            messages = [
                {"role": role, "content": " ".join(dice.choices(words, k=length))}
                for role, length in {"user": PROMPT, "assistant": ANSWER}.items()
            ]
            file.write(json.dumps({"messages": messages}) + "\n")


def train(words: list[Any], last_step: int | None) -> None:
    """With a `last_step` the run is killed there, since a checkpoint is no part of that timing."""
    with subprocess.Popen([*COMMAND, "train", *words], stdout=subprocess.PIPE, text=True) as run:
        for line in run.stdout or ():
            print(line, end="", file=sys.stderr)
            if line.startswith(f"step={last_step} "):
                return run.kill()
    if run.returncode:
        sys.exit("The run failed.")


def speeds(out: Path) -> dict[str, float]:
    """From the steps whose speed no longer averages over the slow first ones."""
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    steady = [row for row in rows if "step_ms" in row and row["step"] >= SETTLED]
    names = "step_ms", "tokens_per_s", "target_wait"
    [first] = re.findall(r"(\S+) s after the start", (out / "train.log").read_text())
    found = {name: round(statistics.median(row[name] for row in steady), 2) for name in names}
    return found | {"first_step_s": float(first)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("words", nargs="*", help="a recipe and settings, as train takes them")
    parser.add_argument("--shape", choices=TARGETS, default="qwen3-8b")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--to-the-end", action="store_true")
    parser.add_argument("--inputs-only", action="store_true", help="write the model and stop")
    args = parser.parse_intermixed_args()
    if args.steps < SETTLED:
        parser.error(f"--steps must be at least {SETTLED}")
    folder, out = args.folder, args.folder / "run"
    if args.inputs_only:
        return write_inputs(folder, args.shape)
    if not (folder / "chats.jsonl").exists():  # in a process that then frees the GPU
        inputs_only = [__file__, folder, "--shape", args.shape, "--inputs-only"]
        subprocess.run([sys.executable, *inputs_only], check=True)
    shutil.rmtree(out, ignore_errors=True)

    words = ["--target", folder / "model", "--data", folder / "chats.jsonl", *args.words]
    words += ["data.features_in_memory=false", "train.log_every=2", f"drafter.mask_token_id={MASK}"]
    words += [f"train.steps={args.steps if args.to_the_end else 100_000}"]
    began = time.monotonic()
    next_line = args.steps // 2 * 2 + 2  # a line is printed before its metrics are written
    train([*words, "--out", out], None if args.to_the_end else next_line)
    result: dict[str, Any] = speeds(out)
    if args.to_the_end:
        result["seconds"] = round(time.monotonic() - began)
        result["phases"] = json.loads((out / "clock.json").read_text())["spent"]
        job = json.loads(subprocess.check_output([*COMMAND, "plan", *words, "--json"]))["job"]
        result |= {"planned_seconds": job["seconds"], "planned_phases": job["parts_seconds"]}
    print(json.dumps(result))


if __name__ == "__main__":
    main()
