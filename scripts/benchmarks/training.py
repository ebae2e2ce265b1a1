"""The real `train` command, with a random target on the same GPU and the paper's drafter.

training  one pass over chats that each fill a pack of 4,096 tokens
job       answers of 544 tokens to prompts of 128, written and then trained on six times
agents    conversations of three turns behind one system prompt of 20,000 tokens, six times
images    chats with an image of 1,024 tokens and an answer of 544, six times

The last three keep a window of only 64 packs, as if their data were of a real size.
"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from dflash_jax.data.store import TokenStore
from scripts.benchmarks import targets

SETTLED, LAST = 12, 18  # steps; a logged speed is that of the last ten
_ALWAYS = [
    *("train.follow_budget=false", "loss.vocabulary=sampled", "data.eval_prompts=0"),
    *("train.log_every=2", f"drafter.mask_token_id={targets.MASK}"),
]
_SETTINGS = {
    "training": ["data.features_in_memory=false", f"train.steps={LAST + 4}", "target.compile=true"],
    "job": ["generate.max_new_tokens=544", "data.reuse_window=64"],
    "agents": ["drafter.window=2048", "drafter.causal=false", "data.reuse_window=64"],
    "images": ["data.reuse_window=64"],
}
CHATS = {"training": 400, "job": 1200, "agents": 100, "images": 200}

Text = Callable[[int], str]


def _row(part: str, number: int, text: Text, system: str, folder: Path) -> dict[str, Any]:
    def exchange(prompt: int, answer: int) -> list[dict[str, str]]:
        said = {"user": prompt, "assistant": answer}
        return [{"role": role, "content": text(length)} for role, length in said.items()]

    if part == "training":
        return {"messages": exchange(8, 4096 - 8 - 4)}
    if part == "job":
        return {"prompt": text(125)}
    if part == "agents":
        turns = [message for _ in range(3) for message in exchange(300, 200)]
        return {"messages": [{"role": "system", "content": system}, *turns]}
    coarse = np.random.default_rng(number).integers(256, size=(128, 128, 3), dtype=np.uint8)
    PIL.Image.fromarray(coarse).resize((1024, 1024)).save(folder / f"{number}.jpg")
    return {"messages": exchange(30, 544), "image": f"{number}.jpg"}


def measure(
    part: str, shape: str, precision: str, folder: Path, settings: Sequence[str], chats: int | None
) -> dict[str, Any]:
    info, dice, model = targets.target_info(shape), random.Random(0), folder / f"{shape}-config"
    targets.save_without_weights(info, model)

    def text(tokens: int) -> str:
        return targets.random_text(info, tokens, dice)

    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        data, out, system = Path(scratch, "data.jsonl"), Path(scratch, "run"), text(20_000)
        rows = (_row(part, n, text, system, data.parent) for n in range(chats or CHATS[part]))
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        command = [sys.executable, "-m", "scripts.benchmarks.random_train", "--out", str(out)]
        command += ["--target", str(model), "--data", str(data), *_ALWAYS, *_SETTINGS[part]]
        command += ["train.precision=fp8", "target.precision=fp8"] * (precision == "fp8")
        subprocess.run([*command, *settings], stdout=sys.stderr, check=True)
        return _steady_rate(out) if part == "training" else _whole_rate(part, out)


def _steady_rate(out: Path) -> dict[str, Any]:
    rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    steady = [row for row in rows if "step_ms" in row and SETTLED <= row["step"] <= LAST]
    names = "tokens_per_s", "step_ms", "target_wait"
    found = {name: round(statistics.median(row[name] for row in steady), 2) for name in names}
    return found | {"hours_per_billion": round(1e9 / found["tokens_per_s"] / 3600, 1)}


def _whole_rate(part: str, out: Path) -> dict[str, Any]:
    """Each token counts once, and the time is that of writing and of all six epochs."""
    spent = json.loads((out / "clock.json").read_text())["spent"]
    seconds = sum(spent.get(phase, 0) for phase in ("writing chats", "computing features"))
    seconds += spent["training"]
    counts = TokenStore(out / "tokens").summary
    tokens, answers = counts["tokens"], counts["supervised_tokens"]
    if part == "job":
        rows = map(json.loads, (out / "model-written.jsonl").read_bytes().splitlines())
        lengths = [len(row["written"][0]["ids"]) for row in rows]
        tokens, answers = sum(lengths) + 128 * len(lengths), sum(lengths)
    return {
        "tokens": tokens,
        "answer_tokens": answers,
        "seconds": round(seconds, 1),
        "trained_tokens_per_s": round(6 * tokens / seconds),
        "hours_per_billion": round(1e9 / tokens * seconds / 3600, 1),
    }
