"""The start-up check of a target that is given images."""

import io
from collections.abc import Sequence

import numpy as np
import PIL.Image
import torch

from dflash_jax.config.schema import DataConfig
from dflash_jax.data.chats import Chat
from dflash_jax.data.images.access import as_data_url
from dflash_jax.data.images.parts import IMAGES, MARK
from dflash_jax.data.rows import BadRow
from dflash_jax.errors import UserError
from dflash_jax.target.info import TargetInfo
from dflash_jax.target.load import Target
from dflash_jax.target.logits import scaled_and_capped
from dflash_jax.target.verify.rounding import relative_errors, rounding

_SKIP = "To skip the rows with images, set target.vision=false."


def image_prompt(info: TargetInfo, seed: int) -> list[int]:
    """A question about a picture of noise."""
    pixels = np.random.default_rng(seed).integers(256, size=(96, 128, 3), dtype=np.uint8)
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    message = {"role": "user", "content": f"{MARK}What is this?"}
    chat = Chat([message | {IMAGES: [as_data_url(file.getvalue())]}])
    try:
        return info.encoder(DataConfig(), info.max_positions, quietly=True).prompt(chat)
    except BadRow as bad:
        raise UserError(f"{info.name} cannot be given an image: {bad.detail}. {_SKIP}") from None


@torch.no_grad()
def check_sight(target: Target, taps: Sequence[int]) -> None:
    """Features behind an image depend on it, and the last give the model's own logits."""
    info, width = target.info, target.head.shape[1]
    assert info.vision
    prompts = [np.array(image_prompt(info, seed)) for seed in (0, 1)]
    one, other = (target.tap_document(sorted({*taps, info.depth}), x) for x in prompts)
    own = target.model(**info.vision.inputs(prompts[:1], target.device, target.dtype)).logits[0, -1]
    logits = scaled_and_capped(one[-1, -width:].to(target.head.device) @ target.head.T, info)
    bound = rounding(target, torch.tensor(info.depth - 1)).item()
    if (
        torch.equal(one[-1], other[-1])
        or not relative_errors(logits, own.to(logits.device)) < bound
    ):
        raise UserError(f"With an image, our features of {info.name} are not its own. {_SKIP}")
