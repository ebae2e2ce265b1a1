"""A config in speculators' own format, put into the layout that the other engines read."""

from typing import Any

from dflash_jax.drafter.variants import VARIANTS
from dflash_jax.errors import UserError, did_you_mean


def from_speculators(config: dict[str, Any], source: str) -> dict[str, Any]:
    kind, layer = str(config["speculators_model_type"]), config.get("transformer_layer_config")
    if kind not in VARIANTS:
        raise UserError(
            f"{source} is a speculator of type {kind!r}. {did_you_mean(kind, VARIANTS)}"
        )
    states = config.get("aux_hidden_state_layer_ids")
    if not isinstance(layer, dict):
        raise UserError(f"{source}: transformer_layer_config must be an object.")
    if not isinstance(states, list) or not states or any(type(n) is not int for n in states):
        raise UserError(f"{source}: aux_hidden_state_layer_ids must be a list of whole numbers.")
    own = {key: value for key, value in config.items() if value is not None}
    return {
        "sample_from_anchor": False,
        **own,
        **layer,
        "architectures": [VARIANTS[kind].architectures[0]],
        # It counts hidden states, of which the embedding is the first.
        "target_layer_ids": [n - 1 for n in states],
        "is_causal": False if own.get("sliding_window_non_causal", kind == "dflash2") else None,
    }
