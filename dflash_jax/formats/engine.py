"""The folder that inference engines load: `config.json` and safetensors weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.drafter.weights import weight_shapes
from dflash_jax.errors import UserError, first_line
from dflash_jax.files import check_version, read_json, replacing_folder, write_json
from dflash_jax.formats.engine_config import config_of, spec_of

FORMAT_VERSION = 1
EMBEDDING = "embed_tokens.weight"

HostWeights = dict[str, np.ndarray]


def check_weights(spec: DrafterSpec, weights: Mapping[str, Any], source: Path) -> None:
    shapes = weight_shapes(spec)
    if missing := sorted(shapes.keys() - weights.keys()):
        raise UserError(f"{source} lacks the tensor {missing[0]} ({len(missing)} in all).")
    if extra := sorted(weights.keys() - shapes.keys()):
        raise UserError(f"{source} has a tensor {extra[0]} that a DFlash drafter does not.")
    for name, shape in shapes.items():
        if weights[name].shape != shape:
            raise UserError(
                f"{source}: {name} has shape {weights[name].shape}; its config implies {shape}."
            )


def write_export(
    folder: Path,
    spec: DrafterSpec,
    weights: HostWeights,
    notes: dict[str, Any],
    embedding: np.ndarray | None = None,
) -> None:
    """Replace `folder` in one step. `notes` are ours; engines ignore them.

    Pass the target's `embedding` if the target scales it. vLLM takes the target's rows unscaled
    unless the drafter ships its own.
    """
    check_weights(spec, weights, folder)
    dtype = weights["fc.weight"].dtype
    tensors = {name: np.ascontiguousarray(weight) for name, weight in weights.items()}
    if embedding is not None:
        tensors[EMBEDDING] = (embedding.astype(np.float32) * spec.embedding_scale).astype(dtype)
    config = config_of(spec, dtype.name)
    config["dflash_jax"] = {"format_version": FORMAT_VERSION, **notes}
    with replacing_folder(folder) as partial:
        try:
            safetensors.numpy.save_file(tensors, partial / "model.safetensors", {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write {folder}: {first_line(error)}") from None
        write_json(partial / "config.json", config)
        (partial / "model.safetensors").chmod((partial / "config.json").stat().st_mode)


def read_notes(folder: Path) -> dict[str, Any]:
    """What `write_export` noted, or nothing for another trainer's drafter."""
    notes = read_json(folder / "config.json").get("dflash_jax")
    if not isinstance(notes, dict):
        return {}
    check_version(notes.get("format_version"), FORMAT_VERSION, folder)
    return notes


def read_export(folder: Path) -> tuple[DrafterSpec, HostWeights]:
    read_notes(folder)
    spec = spec_of(read_json(folder / "config.json"), str(folder / "config.json"))
    weights: HostWeights = {}
    for path in sorted(folder.glob("model*.safetensors")):
        try:
            with safetensors.safe_open(path, "numpy") as file:
                weights |= {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (safetensors.SafetensorError, TypeError, AttributeError) as error:
            raise UserError(f"Cannot read {path}: {first_line(error)}.") from None
    if not weights:
        raise UserError(f"{folder} has no model.safetensors. Pickled weights are never read.")
    if spec.embedding_scale != 1:
        weights.pop(EMBEDDING, None)
    check_weights(spec, weights, folder)
    for name, weight in weights.items():
        if not jnp.issubdtype(weight.dtype, jnp.floating):
            raise UserError(f"{folder}: {name} holds {weight.dtype}, not floating-point numbers.")
    return spec, weights
