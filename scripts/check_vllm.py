"""Check short runs against a real vLLM, started with the commands that dflash_jax prints.

    python -m scripts.check_vllm DIR --target MODEL --chats CHATS --prompts PROMPTS [CHECK...]

    dflash, dflash2, dspark, lilicorr  served τ is within 3% of replayed τ: greedy, and at two
                                       samplers with greedy and with sampled drafts
    features                           `target.servers` gives the features and losses of a replica,
                                       and its answers are trained as the tokens that it wrote

For images, `small_seeing_target` makes a model and data.

It prints a line of JSON for each check, and exits with 1 if any fails.
"""

import argparse
import json
import shlex
import sys
from pathlib import Path
from typing import Any

import numpy as np

import dflash_jax
from dflash_jax.config.keys import build
from dflash_jax.config.sampler import GREEDY, Sampler
from dflash_jax.data.images.tokens import IMAGES_FILE
from dflash_jax.data.packs import pack_of
from dflash_jax.data.store import TokenStore
from dflash_jax.features.extractors import Packed
from dflash_jax.features.served.target import served_target
from dflash_jax.servers.vllm import running
from dflash_jax.target.gpus import gpu_count
from dflash_jax.target.info import target_of
from dflash_jax.target.load import Target, default_dtype
from dflash_jax.target.verify.rounding import relative_errors
from scripts.benchmarks import servers

KINDS = "dflash", "dflash2", "dspark", "lilicorr"
SHORT = {
    "drafter.layers": 3,
    "data.eval_prompts": 0,
    "loss.labels": "target",
    "target.compile": False,
    "train.packs_per_step": 1,
}
# For runs whose losses are compared. Muon and D-PACE turn bf16's rounding into 5% within 7 steps.
STEADY = {"optim.name": "adamw", "optim.lr": 1e-4, "loss.weighting": "decay"}
FLAGS = [*servers.beside_others(cache_gb=4, requests=32), "--max-model-len", "2048"]
AGREEMENT = 0.03
SAMPLERS = GREEDY, Sampler(1.0), Sampler(0.6, top_p=0.95, top_k=20)
# The median token's relative error, by dtype. A tap that is one layer off differs by over 0.1.
FEATURE_TOLERANCE = {"fp32": 1e-3, "bf16": 0.04}


def served_length(kind: str, args: argparse.Namespace) -> dict[str, Any]:
    settings = SHORT | {"drafter.kind": kind, "train.steps": args.steps}
    run = dflash_jax.train_drafter(args.target, args.chats, args.folder / kind, settings=settings)
    export = dflash_jax.export_drafter(run, args.folder / f"{kind}-export")
    _, *printed = shlex.split(export.commands["vLLM"])
    at = printed.index("--speculative-config") + 1
    sampling = json.dumps(json.loads(printed[at]) | {"draft_sample_method": "probabilistic"})
    commands = {
        f"{kind}-{drafts}": [*args.vllm, *words, *FLAGS]
        for drafts, words in {
            "greedy": printed,
            "sampled": [*printed[:at], sampling, *printed[at + 1 :]],
        }.items()
    }
    rows = []
    with running(commands, args.folder) as urls:
        for sampler in SAMPLERS:
            # Sampled answers are others in the server, so each prompt is asked several times.
            lines = Path(args.prompts).read_bytes().splitlines()[:64]
            prompts = list(map(json.loads, lines)) * (args.samples if sampler.temperature else 1)
            given = {"settings": sampler.settings(), "temperature": sampler.temperature}
            [replay] = dflash_jax.evaluate_drafter(export, prompts, **given)["results"]
            ways = (
                replay["sampled"]["by_drafts"]
                if replay["sampled"]
                else {"greedy": replay["by_tokens"]}
            )
            for drafts, by_tokens in ways.items():
                url, count = urls[f"{kind}-{drafts}"], len(prompts)
                [found] = dflash_jax.bench_server(
                    url, prompts, concurrency=32, prompts=count, **given
                )["results"]
                rows.append({"requests": sampler.requests, "drafts": drafts})
                rows[-1] |= {
                    "served": found["accept_length"],
                    "replayed": by_tokens[-1]["accept_length"],
                    "replay_interval": (replay["sampled"] or replay)["interval"],
                }
    has_learned = rows[0]["replayed"] > 1.2  # or a drafter that vLLM misreads would agree too
    agree = all(abs(row["served"] / row["replayed"] - 1) <= AGREEMENT for row in rows)
    return {"lengths": rows, "passed": has_learned and agree}


def served_features(args: argparse.Namespace) -> dict[str, Any]:
    on_gpu = bool(gpu_count())
    short = SHORT | STEADY | {"train.steps": 12, "train.log_every": 1}
    short |= {"train.gpus": [0]} if on_gpu else {}
    plan = dflash_jax.plan_run(
        args.target, args.chats, settings=short | {"target.servers": "http://127.0.0.1:1"}
    )
    _, *printed = shlex.split(str(plan["feature_server"]))
    with running({"features": [*args.vllm, *printed, *FLAGS]}, args.folder) as urls:
        served, own = (
            dflash_jax.train_drafter(
                args.target, args.chats, args.folder / name, None, short | more
            )
            for name, more in {"served": {"target.servers": urls["features"]}, "own": {}}.items()
        )
        taps = plan["drafter"]["drafter.target_layers"]
        errors = feature_errors(args.target, urls["features"], taps, own.path / "tokens", on_gpu)
        exact = share_as_written(args, urls["features"])
    losses = [[row["loss"] for row in run.metrics() if "loss" in row] for run in (served, own)]
    drift = max(abs(a / b - 1) for a, b in zip(*losses, strict=True))
    passed = max(errors) < FEATURE_TOLERANCE[default_dtype(on_gpu)] and drift < 0.01
    found = {"feature_errors": errors, "loss_difference": drift, "as_written": exact}
    return found | {"passed": passed and exact == 1}


def share_as_written(args: argparse.Namespace, url: str) -> float:
    """The share of some sampled answers that are trained as the server's tokens."""
    asked = {"generate.server": url, "generate.temperature": 1, "generate.max_new_tokens": 128}
    asked |= {"data.max_rows": 32}
    chats = dflash_jax.generate_chats(args.target, args.prompts, args.folder / "written", asked)
    dflash_jax.prepare_data(args.target, chats, run := args.folder / "written-run")
    store, rows = TokenStore(run / "tokens"), map(json.loads, chats.path.read_bytes().splitlines())
    written = [record.get("ids") for row in rows for record in row["written"]]
    trained = store.tokens[store.supervised].tobytes()
    return sum(bool(ids) and np.array(ids, "<i4").tobytes() in trained for ids in written) / len(
        written
    )


def feature_errors(model: str, url: str, taps: list[int], store: Path, on_gpu: bool) -> list[float]:
    """The median relative error of each tap and the final state; at images' rows, if any."""
    asked = {"target.model": model, "target.servers": url}
    asked |= {"target.vision": (store / IMAGES_FILE).exists()}
    config, dtype = build(asked), default_dtype(on_gpu)
    info, pack = target_of(config.target), pack_of(TokenStore(store), range(4), 4096)
    if info.vision:
        info.vision.shelf.mount(store)
    taps = [*taps, info.depth]
    with served_target(config, info, taps, dtype) as served:
        theirs = served.source(taps).features(pack)
    ours = Packed(Target.load(info, [0] * on_gpu, dtype), taps).features(pack)
    by_tap = (x[: pack.used].cpu().unflatten(1, (len(taps), -1)) for x in (theirs, ours))
    rows = pack.tokens[: pack.used] < 0 if info.vision else slice(None)
    return relative_errors(*by_tap)[rows].median(0).values.tolist()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("checks", nargs="*", help="default: all")
    for flag in ("--target", "--chats", "--prompts"):
        parser.add_argument(flag, required=True)
    parser.add_argument("--vllm", type=shlex.split, default="vllm", metavar="COMMAND")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--samples", type=int, default=4, help="sampled answers to each prompt")
    args = parser.parse_intermixed_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    servers.exit_on_termination()
    passed = True
    for check in args.checks or (*KINDS, "features"):
        result = served_features(args) if check == "features" else served_length(check, args)
        print(json.dumps({"check": check} | result), flush=True)
        passed &= result["passed"]
    sys.exit(not passed)


if __name__ == "__main__":
    main()
