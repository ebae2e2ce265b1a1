"""Speed at real shapes with random weights, beside the peers and vLLM where they are installed.

    python -m scripts.benchmarks.speed DIR [PART...] [KEY=VALUE...] [--shape NAME] [--vllm COMMAND]

    step          our optimizer step with the paper's recipe
    peers         the same step in SpecForge and speculators (scripts/references.txt)
    writing       `generate`
    vllm-writing  vLLM on the same workload
    training      `train`, with the target on the same GPU
    job           the same on chats that it writes as it trains, for six epochs
    agents        the same on logs with a long system prompt
    images        the same with an image in each chat; it needs --shape qwen3-vl-8b
    serving       the estimated speed-up beside vLLM's

It prints a line of JSON for each measurement, with "error" where one could not run, and then exits
with 1. Each has a process of its own. DIR takes the servers' logs. Settings are `train`'s.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import importlib.util
import json
import multiprocessing
import pkgutil
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import dflash_jax
from scripts.benchmarks import servers
from scripts.benchmarks.shapes import TARGETS

TRAINING = "training", "job", "agents", "images"
PARTS = "step", "peers", "writing", "vllm-writing", *TRAINING, "serving"
Row = dict[str, Any]


def apart(function: str, *arguments: Any) -> Any:
    """Calls "module:function" in a fresh process, which frees the GPU as it ends."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call, function, *arguments).result()


def _call(function: str, *arguments: Any) -> Any:
    with contextlib.redirect_stdout(sys.stderr):
        return pkgutil.resolve_name(function)(*arguments)


@functools.cache
def gpu_name() -> str | None:
    """The first GPU's name, read without holding any of its memory."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader", "--id=0"]
    return subprocess.check_output(query, text=True).strip()


def cases(part: str, args: argparse.Namespace) -> list[Row]:
    if part == "peers":
        return [{"trainer": name} for name in args.peers]
    return [{}] if part == "serving" else [{"precision": name} for name in args.precision]


def measure(part: str, case: Row, args: argparse.Namespace) -> Iterable[Row]:
    shape, folder, precision = args.shape, args.folder, case.get("precision", "")
    if part == "step":
        return [apart("scripts.benchmarks.step:measure", shape, precision)]
    if part == "writing":
        return [apart("scripts.benchmarks.writing:measure", shape, precision, args.chats)]
    if part == "peers":
        if not importlib.util.find_spec(case["trainer"]):
            return [{"skipped": "it is not installed"}]
        return [apart("scripts.benchmarks.peers:measure", case["trainer"], shape)]
    if part in TRAINING:
        given = part, shape, precision, folder, args.settings, args.chats
        return [apart("scripts.benchmarks.training:measure", *given)]

    if not shutil.which(args.vllm[0]):
        return [{"skipped": f"{args.vllm[0]} is not installed; --vllm names another command"}]
    from dflash_jax.planning.gpus import found_gpu
    from scripts.benchmarks import serving, writing

    if part == "serving":
        return serving.measure(args.vllm, shape, found_gpu(gpu_name())[1], folder)
    return writing.measure_vllm(args.vllm, shape, precision, args.concurrency, folder)


def or_its_error(part: str, case: Row, args: argparse.Namespace) -> Iterator[Row]:
    try:
        yield from measure(part, case, args)
    except Exception as error:  # whatever stops one measurement, the others still run
        yield {"error": f"{type(error).__name__}: {error}"[:600]}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", help="default: all but images")
    parser.add_argument("--shape", choices=TARGETS, default="qwen3-8b")
    parser.add_argument("--vllm", type=shlex.split, default="vllm", metavar="COMMAND")
    for flag, choices in {"--precision": "bf16 fp8", "--peers": "specforge speculators"}.items():
        parser.add_argument(flag, nargs="+", choices=choices.split(), default=choices.split())
    parser.add_argument(
        "--concurrency", type=int, nargs="+", default=[1024, 512, 256], help="of vllm-writing"
    )
    parser.add_argument("--chats", type=int, help="of writing, and of the parts that train")
    args = parser.parse_intermixed_args()
    args.settings = [word for word in args.parts if "=" in word]
    args.parts = [word for word in args.parts if "=" not in word]
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(PARTS)}")
    args.folder.mkdir(parents=True, exist_ok=True)
    servers.exit_on_termination()

    failed = False
    for part in args.parts or [part for part in PARTS if part != "images"]:
        for case in cases(part, args):
            for row in or_its_error(part, case, args):
                where = {"gpu": gpu_name(), "release": dflash_jax.__version__}
                print(
                    json.dumps({"part": part, "shape": args.shape} | case | row | where), flush=True
                )
                failed |= "error" in row
    sys.exit(failed)


if __name__ == "__main__":
    main()
