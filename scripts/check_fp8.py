"""Check that fp8 trains as good a drafter as bf16, on the target that `small_target.py` makes.

    python scripts/small_target.py DIR && python scripts/check_fp8.py DIR

Trains three drafters through the real command, side by side: bf16 and fp8 with one seed, and bf16
with another. Then compares fp8's gradient with bf16's on real packs, before and after training.
"""

import argparse
import dataclasses
import functools
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

RUNS = {"bf16": ("bf16", 0), "fp8": ("fp8", 0), "bf16-other-seed": ("bf16", 1)}


def start_training(folder: Path, name: str, steps: int) -> subprocess.Popen[bytes]:
    precision, seed = RUNS[name]
    command = [sys.executable, "-m", "dflash_jax.train", "--out", str(folder / name)]
    command += ["--target", str(folder / "model"), "--data", str(folder / "chats.jsonl")]
    command += [f"train.precision={precision}", f"train.seed={seed}", f"train.steps={steps}"]
    command += [
        "drafter.layers=3",
        "data.eval_prompts=512",
        "data.eval_tokens=96",
        "loss.vocabulary=all",
    ]
    command += ["optim.schedule=wsd"]
    command += ["train.log_every=100", "train.eval_every=500", "train.save_every=100000"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def gradient_cosines(folder: Path, trained: Any) -> dict[str, float]:
    """The lowest cosine over four packs. `trained()` waits for the bf16 run's weights."""
    import jax
    import jax.numpy as jnp
    import numpy as np

    from dflash_jax.data.packs import PackStream
    from dflash_jax.data.store import TokenStore
    from dflash_jax.formats.load import read_drafter
    from dflash_jax.kernels.backends import Chip, choose_kernels
    from dflash_jax.kernels.compiler import compile_for
    from dflash_jax.target.features import Packed
    from dflash_jax.target.handoff import to_jax
    from dflash_jax.target.info import read_target
    from dflash_jax.target.load import Target
    from dflash_jax.training import sharding, state, step
    from dflash_jax.training.plan import StepPlan

    device, mesh = jax.devices()[0], sharding.make_mesh(jax.devices()[:1])
    gpus = [0] if device.platform == "gpu" else []
    target = Target.load(read_target(str(folder / "model"), False), gpus, "bf16")
    trained()
    spec, weights, _ = read_drafter(str(folder / "bf16"))
    store = TokenStore(folder / "bf16" / "tokens")
    stream = PackStream(store, np.arange(len(store.lengths)), 4096, seed=0)
    kernels, _ = choose_kernels("auto", Chip.of(device), spec.head_dim, jnp.bfloat16)
    plan = StepPlan(spec, 1, stream.size, 512, precision="bf16", kernels=kernels)

    @functools.cache
    def batch(n: int) -> Any:
        pack = stream[n]
        features = Packed(target, spec.target_layers)(pack.tokens, pack.positions)
        fields = to_jax(features, device), *pack[:3], np.array([0, n], np.uint32)
        return step.Batch(*(field[None] for field in fields))

    def gradient_in(precision: str) -> Any:
        own = dataclasses.replace(plan, precision=precision)
        matrices = to_jax(target.embedding, device), to_jax(target.head, device)
        frozen = step.prepare_frozen(own, mesh, *matrices)
        whole = {"in_specs": sharding.WHOLE, "out_specs": sharding.WHOLE, "check_vma": False}
        local = jax.shard_map(lambda *x: step.local_gradients(own, *x)[0], mesh=mesh, **whole)
        compiled = compile_for(jax.jit(local).lower(weights, frozen, batch(0)), device)
        return lambda w, b: np.concatenate(
            [np.float64(g).ravel() for g in compiled(w, frozen, b).values()]
        )

    programs = gradient_in("bf16"), gradient_in("fp8")

    def cosine(weights: Any, n: int) -> float:
        a, b = (program(weights, batch(n)) for program in programs)
        return float(a @ b / np.sqrt((a @ a) * (b @ b)))

    fresh = {
        name: w.astype(jnp.bfloat16) for name, w in state.random_masters(spec, 0, mesh).items()
    }
    stages = {"cosine_at_start": jax.device_get(fresh), "cosine_at_end": weights}
    return {name: round(min(cosine(w, n) for n in range(4)), 4) for name, w in stages.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=1200)
    args = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    runs = {name: start_training(args.folder, name, args.steps) for name in RUNS}

    def wait_for(name: str) -> None:
        if runs[name].wait():
            sys.exit(f"The {name} run failed; see {args.folder / name / 'train.log'}.")

    result: dict[str, Any] = gradient_cosines(args.folder, lambda: wait_for("bf16"))
    for name in RUNS:
        wait_for(name)
        rows = map(json.loads, (args.folder / name / "metrics.jsonl").read_text().splitlines())
        scores = [row["eval_accept_length"] for row in rows if "eval_accept_length" in row]
        result[f"tau_{name}"] = [round(score, 4) for score in scores]
    print(json.dumps(result))


if __name__ == "__main__":
    main()
