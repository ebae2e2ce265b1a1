"""How large a target is, from its config alone."""

import torch
import transformers

from dflash_jax.target.info import TargetInfo, load_error
from dflash_jax.target.load import Target


def count_weights(info: TargetInfo, layers: int) -> tuple[int, int]:
    """All weights of the text model, and those that a token meets in its first `layers`."""
    try:
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                info.config, trust_remote_code=info.trust_remote_code
            )
    except Exception as error:  # transformers raises many kinds
        raise load_error(info.name, error) from None
    with info.handling():
        used = (getattr(info.config, "num_experts_per_tok", None) or 1) / (info.experts or 1)
        stack = Target(model, info).layers
    met = sum(
        weight.numel() * (used if ".experts." in name else 1)
        for name, weight in stack[:layers].named_parameters()
    )
    return sum(weight.numel() for weight in model.parameters()), round(met)
