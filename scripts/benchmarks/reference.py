"""The reference task: five minutes of `train best`, then τ, then the speed-up that vLLM gives.

    python -m scripts.benchmarks.reference DIR --target MODEL --data A.jsonl B.jsonl \\
        [--vllm COMMAND] [--minutes 5] [--parts train eval tune serve] [KEY=VALUE...]

    train  `train best`, without data unless a setting names some
    eval   `eval` on each file, greedy and at temperature 1
    tune   `tune` at temperature 1, on the run's own held-out prompts
    serve  `bench` of vLLM with the drafter, by the command that `export` prints, and without it

Each part leaves its result in DIR, and all that are there are printed as one JSON object. Training
anew needs a new DIR, since the same command would resume the run.
"""

import argparse
import json
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import dflash_jax
from dflash_jax.servers.vllm import running
from scripts.benchmarks import commands, servers

# The prompts of each file, by requests at once. One at a time takes longest and varies least.
PROMPTS = {1: 16, 8: 64, 32: 64}
TEMPERATURES = 0.0, 1.0
_REPLAYED = {"method", "num_speculative_tokens", "draft_sample_method"}  # of vLLM's options
Row = dict[str, Any]


def train(args: argparse.Namespace) -> Row:
    run, began = args.folder / "run", time.monotonic()
    words = ["train", "best", "--target", args.target, "--out", run, "--minutes", args.minutes]
    commands.run(*words, *args.settings)
    notes = json.loads((run / "export" / "config.json").read_text())["dflash_jax"]
    return {
        "release": dflash_jax.__version__,
        "seconds": round(time.monotonic() - began),
        "phases": json.loads((run / "clock.json").read_text())["spent"],
        "steps": notes["recipe"]["train.steps"],
        "tokens": notes["data"]["tokens"],
        "held_out_accept_length": notes.get("accept_length"),
        "held_out_sampled": notes.get("sampled"),
        "estimate": notes.get("gain"),
        "sampled_estimate": notes.get("sampled_gain"),
    }


def evaluate(args: argparse.Namespace) -> list[Row]:
    rows, files = [], [word for path in args.data for word in ("--data", path)]
    asked = "serving.temperature=1", "--prompts", max(PROMPTS.values())
    results = commands.evaluated(args.folder / "run", *files, *asked)
    keys = "accept_length", "interval", "cut_share", "by_tokens", "speedup", "drafts", "by_drafts"
    for path, result in zip(args.data, results, strict=True):
        for temperature, found in zip(TEMPERATURES, (result, result["sampled"]), strict=True):
            rows.append({"data": path.name, "temperature": temperature})
            rows[-1] |= {key: found[key] for key in keys if key in found}
    return rows


def _flags(args: argparse.Namespace) -> list[str]:
    return [*servers.beside_others(args.cache_gb, max(PROMPTS)), "--max-model-len", "2048"]


def tune(args: argparse.Namespace) -> Any:
    return dflash_jax.tune_serving(
        args.folder / "run",
        vllm=[*args.vllm, "serve", *_flags(args)],
        concurrency=list(PROMPTS),
        minutes=args.tune_minutes,
        settings={"serving.temperature": 1},
    )


def serve(args: argparse.Namespace) -> list[Row]:
    export = dflash_jax.export_drafter(args.folder / "run", args.folder / "drafter")
    _, *drafted = shlex.split(export.commands["vLLM"])
    at = drafted.index("--speculative-config")
    plain = drafted[:at] + drafted[at + 2 :]
    flags, options = _flags(args), json.loads(drafted[at + 1])
    del options["model"]
    both = {"drafted": [*args.vllm, *drafted, *flags], "plain": [*args.vllm, *plain, *flags]}
    with running(both, args.folder) as urls:

        def bench(data: Path, temperature: float, requests: int, answer: int = 256) -> Row:
            most = max(PROMPTS.values())
            rows = data.read_bytes().splitlines()[: most : most // PROMPTS[requests]]
            found = dflash_jax.bench_server(
                urls["drafted"],
                list(map(json.loads, rows)),  # spread over the file, which may be sorted by kind
                urls["plain"],
                concurrency=requests,
                prompts=PROMPTS[requests],
                max_new_tokens=answer,
                temperature=temperature,
            )
            case = {"data": data.name, "temperature": temperature, "options": options}
            row = case | {key: found[key] for key in ("prompts", "tokens")} | found["results"][0]
            print(json.dumps(row), file=sys.stderr, flush=True)  # all of them take five minutes
            return row

        for temperature in TEMPERATURES:  # vLLM compiles some kernels at their first use
            bench(args.data[0], temperature, max(PROMPTS), answer=16)
        return [bench(data, t, n) for t in TEMPERATURES for data in args.data for n in PROMPTS]


PARTS = {"train": train, "eval": evaluate, "tune": tune, "serve": serve}


def collected(folder: Path) -> Row:
    """The stored results. Where the same prompts were served and replayed, a row has both τ."""
    paths = {part: folder / f"{part}.json" for part in PARTS}
    found = {part: json.loads(path.read_text()) for part, path in paths.items() if path.exists()}
    replays = {(row["data"], row["temperature"]): row for row in found.get("eval", ())}
    for row in found.get("serve", ()):
        replay = replays.get((row["data"], row["temperature"]), {})
        drafts = "sampled" if "draft_sample_method" in row["options"] else "greedy"
        by_tokens = (
            replay["by_drafts"][drafts] if "by_drafts" in replay else replay.get("by_tokens")
        )
        has_all = PROMPTS[row["concurrency"]] == max(PROMPTS.values())
        if by_tokens and row["tokens"] and has_all and row["options"].keys() <= _REPLAYED:
            row["replay_accept_length"] = by_tokens[row["tokens"] - 1]["accept_length"]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("settings", nargs="*", help="of train; give them before any flag")
    parser.add_argument("--target", metavar="MODEL")
    parser.add_argument("--data", type=Path, nargs="+", help="prompts, which only report")
    parser.add_argument("--vllm", type=shlex.split, default="vllm", metavar="COMMAND")
    parser.add_argument("--minutes", default="5")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--tune-minutes", type=float, default=15)
    parser.add_argument("--cache-gb", type=float, default=14, help="of each server")
    args = parser.parse_intermixed_args()
    if "train" in args.parts and not args.target:
        parser.error("train needs --target")
    if "train" in args.parts and (args.folder / "train.json").exists():
        parser.error(f"{args.folder} has a finished run. Name a new folder, or --parts eval serve")
    if {"eval", "serve"} & set(args.parts) and not (
        args.data and all(map(Path.is_file, args.data))
    ):
        parser.error("eval and serve need --data, with files that exist")
    servers.exit_on_termination()

    try:
        for part, run in PARTS.items():
            if part in args.parts:
                result = run(args)
                (args.folder / f"{part}.json").write_text(json.dumps(result))
    except (
        dflash_jax.UserError,
        subprocess.SubprocessError,
        OSError,
    ) as error:
        sys.exit(f"error: {error}")
    print(json.dumps(collected(args.folder)))


if __name__ == "__main__":
    main()
