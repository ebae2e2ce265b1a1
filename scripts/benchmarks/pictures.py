"""τ on pictures, for a drafter trained on text alone and for one trained with pictures.

    python -m scripts.benchmarks.pictures DIR --target HuggingFaceTB/SmolVLM-256M-Instruct

It draws pages, tables and charts, trains `best` twice for the same time, and evaluates both on
other pictures. It prints one JSON object.
"""

import argparse
import json
import random
from pathlib import Path

import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont

from dflash_jax.config.sources import recipes
from scripts.benchmarks import commands

_SIZE, _HELD_OUT = 512, 96
_SETTINGS = "generate.max_new_tokens=256", "train.drills=false"  # or only one run might be drilled
_NAMES = "North", "South", "Apples", "Pears", "Oslo", "Lima", "Rent", "Food", "Trains", "Ships"
_ASKS = {
    "page": ["Read out all the text of this page.", "Explain in detail what this page is about."],
    "table": ["Describe every row of this table.", "Write a long report on this table."],
    "chart": ["Describe this chart in detail.", "Compare all the bars of this chart, at length."],
}


def draw(kind: str, dice: random.Random, texts: list[str]) -> PIL.Image.Image:
    picture = PIL.Image.new("RGB", (_SIZE, _SIZE), "white")
    pen, font = PIL.ImageDraw.Draw(picture), PIL.ImageFont.load_default(dice.randint(17, 22))
    names = dice.sample(_NAMES, dice.randint(3, 6))
    if kind == "page":
        words = " ".join(dice.sample(texts, 4)).split()
        lines = (" ".join(words[n : n + 7]) for n in range(0, len(words), 7))
        pen.multiline_text((20, 20), "\n".join(lines), "black", font, spacing=10)
    for n, name in enumerate(names if kind == "table" else ()):
        for column, cell in enumerate([name, dice.randint(1, 999), dice.randint(1990, 2026)]):
            corner = 20 + 150 * column, 30 + 60 * n
            pen.rectangle([corner, (corner[0] + 150, corner[1] + 60)], outline="black")
            pen.text((corner[0] + 15, corner[1] + 18), str(cell), "black", font)
    for n, name in enumerate(names if kind == "chart" else ()):
        value, left = dice.randint(5, 99), 25 + 80 * n
        pen.rectangle(
            [(left, 450 - 4 * value), (left + 55, 450)], dice.choice(["red", "blue", "green"])
        )
        pen.text((left, 460), name, "black", font)
        pen.text((left + 12, 424 - 4 * value), str(value), "black", font)
    return picture


def write_prompts(folder: Path, name: str, numbers: range, texts: list[str]) -> Path:
    with (path := folder / f"{name}.jsonl").open("w") as file:
        for number in numbers:
            dice, kind = random.Random(number), list(_ASKS)[number % len(_ASKS)]
            draw(kind, dice, texts).save(folder / f"{number}.png")
            row = {"prompt": dice.choice(_ASKS[kind]), "image": f"{number}.png", "category": kind}
            print(json.dumps(row), file=file)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--target", required=True, metavar="MODEL")
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--pictures", type=int, default=2000)
    args = parser.parse_args()
    (folder := args.folder / "pictures").mkdir(parents=True, exist_ok=True)

    rows = recipes()["quickstart"].with_suffix(".jsonl").read_bytes().splitlines()
    texts = [json.loads(row)["messages"][0]["content"] for row in rows]
    held_out = write_prompts(folder, "held-out", range(_HELD_OUT), texts[::5])
    others = [text for n, text in enumerate(texts) if n % 5]
    prompts = write_prompts(folder, "prompts", range(_HELD_OUT, _HELD_OUT + args.pictures), others)
    common = "--target", args.target, "--minutes", args.minutes, *_SETTINGS
    runs = {"with-pictures": ("--data", prompts), "text": ()}
    for name, data in runs.items():
        commands.run("train", "best", "--out", args.folder / name, *common, *data)
    asked = "--data", held_out, "--by", "category", "serving.temperature=0"
    results = commands.evaluated(*(args.folder / name for name in runs), *asked)
    keys = "accept_length", "interval", "groups", "warnings"
    print(
        json.dumps({name: {k: x[k] for k in keys} for name, x in zip(runs, results, strict=True)})
    )


if __name__ == "__main__":
    main()
