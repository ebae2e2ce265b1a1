"""`train` for a target that has only a config: its weights are drawn, and nothing is saved."""

import atexit
import time
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch

from dflash_jax.cli import train_app
from dflash_jax.features.agreement import Agreement
from dflash_jax.run.checkpointer import Checkpointer
from dflash_jax.target.info import TargetInfo
from dflash_jax.target.load import DTYPES, Target
from dflash_jax.target.vision import Vision


def _drawn(info: TargetInfo, gpus: Sequence[int], dtype: str) -> Target:
    with torch.device(f"cuda:{gpus[0]}" if gpus else "cpu"):
        model = info.loader.from_config(info.wrapper or info.config, dtype=DTYPES[dtype])
    target = Target(model, info)
    if info.in_fp8:
        target.use_fp8()
    return target


def _timed(wait: Callable[..., Any]) -> Callable[..., Any]:
    """Says at the end how long the target waited for pixels, if it was given any."""
    waits: list[float] = []
    atexit.register(
        lambda: waits and print(f"pixels: {len(waits)} waits, {sum(waits):.2f} s in all")
    )

    def timed(*arguments: Any) -> Any:
        began, found = time.monotonic(), wait(*arguments)
        waits.append(time.monotonic() - began)
        return found

    return timed


if __name__ == "__main__":
    with (
        mock.patch.object(Target, "load", _drawn),
        mock.patch.object(Vision, "_awaited", _timed(Vision._awaited)),
        # Drawn weights give logits so flat that rounding decides the top token.
        mock.patch.object(Agreement, "rules_out_the_target", False),
        mock.patch.multiple(Checkpointer, save=mock.DEFAULT, export_if_best=mock.DEFAULT),
    ):
        train_app()
