"""Check that a run loses nothing to SIGKILL, and that its host memory stays flat.

    python scripts/check_survival.py kills DIR [trainer arguments]
    python scripts/check_survival.py memory DIR [trainer arguments]

`kills` trains once undisturbed and once with 20 kills, every other one while a checkpoint is being
written, and compares the final checkpoints bit for bit. `memory` samples resident memory over 5,000
steps. Give a small target and drafter; both run on the CPU, and on Linux only.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path


def start(out: Path, words: list[str]) -> subprocess.Popen[str]:
    cache = {"JAX_COMPILATION_CACHE_DIR": str(out.parent / "compiled"), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "dflash_jax.train", "--out", str(out), *words]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | cache)


def finish(run: subprocess.Popen[str]) -> None:
    run.communicate()
    if run.returncode:
        sys.exit(f"The trainer ended with status {run.returncode}.")


def check_kills(folder: Path, words: list[str], kills: int = 20, steps: int = 400) -> bool:
    import jax
    import numpy as np

    from dflash_jax.formats.checkpoints import read_checkpoint

    words = [*words, f"train.steps={steps}", "train.save_every=7", "train.log_every=1"]
    calm, killed = folder / "undisturbed", folder / "killed"
    finish(start(calm, words))

    rng, during_saves = random.Random(0), 0
    for number, step in enumerate(sorted(rng.sample(range(1, steps - 30), kills))):
        with start(killed, words) as run:
            reached = (line for line in run.stdout or () if line.startswith("step="))
            next(line for line in reached if int(line.split()[0][5:]) >= step)
            while number % 2 and run.poll() is None and not any(killed.glob("checkpoints/.*")):
                time.sleep(0.001)
            time.sleep(rng.uniform(0, 0.03))
            if run.poll() is not None:
                sys.exit("The run ended before it could be killed.")
            run.kill()
        during_saves += any(killed.glob("checkpoints/.*"))
    finish(start(killed, words))

    def arrays(out: Path) -> list[np.ndarray]:
        last = out / "checkpoints" / str(steps)
        return jax.tree.leaves(read_checkpoint(last, ["weights", "optimizer"])[1])

    def losses(out: Path) -> list[tuple[int, float]]:
        rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
        return [(row["step"], row.get("loss", row.get("eval_accept_length"))) for row in rows]

    pairs = zip(arrays(calm), arrays(killed), strict=True)
    exports = [(out / "export" / "model.safetensors").read_bytes() for out in (calm, killed)]
    same = {
        "same_checkpoint": all(a.tobytes() == b.tobytes() for a, b in pairs),
        "same_export": exports[0] == exports[1],
        "same_metrics": losses(calm) == losses(killed),
    }
    print(json.dumps({"kills": kills, "left_a_partial_checkpoint": during_saves, **same}))
    return all(same.values())


def check_memory(folder: Path, words: list[str], steps: int = 5000) -> bool:
    words = [*words, f"train.steps={steps + 50}", "train.save_every=200", "train.eval_every=200"]
    resident = {}
    with start(folder / "long", [*words, "train.log_every=100"]) as run:
        for line in run.stdout or ():
            if " loss=" in line and (step := int(line.split()[0][5:])) % 1000 == 0:
                pages = int(Path(f"/proc/{run.pid}/statm").read_text().split()[1])
                resident[step] = round(pages * os.sysconf("SC_PAGE_SIZE") / 2**20)
    print(json.dumps({"resident_mib": resident}))
    return run.returncode == 0 and resident[steps] <= 1.03 * resident[1000]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("check", choices=["kills", "memory"])
    parser.add_argument("folder", type=Path, help="must not exist yet")
    args, words = parser.parse_known_args()
    args.folder.mkdir(parents=True)
    check = check_kills if args.check == "kills" else check_memory
    sys.exit(0 if check(args.folder, words) else 1)


if __name__ == "__main__":
    main()
