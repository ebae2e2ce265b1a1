"""`train` for a target that has only a config: its weights are drawn, and nothing is saved."""

from collections.abc import Sequence
from unittest import mock

import torch

from dflash_jax.cli import train_app
from dflash_jax.features.agreement import Agreement
from dflash_jax.run.checkpointer import Checkpointer
from dflash_jax.target.info import TargetInfo
from dflash_jax.target.load import DTYPES, Target


def _drawn(info: TargetInfo, gpus: Sequence[int], dtype: str) -> Target:
    with torch.device(f"cuda:{gpus[0]}" if gpus else "cpu"):
        model = info.loader.from_config(info.wrapper or info.config, dtype=DTYPES[dtype])
    target = Target(model, info)
    if info.in_fp8:
        target.use_fp8()
    return target


if __name__ == "__main__":
    with (
        mock.patch.object(Target, "load", _drawn),
        # Drawn weights give logits so flat that rounding decides the top token.
        mock.patch.object(Agreement, "rules_out_the_target", False),
        mock.patch.multiple(Checkpointer, save=mock.DEFAULT, export_if_best=mock.DEFAULT),
    ):
        train_app()
