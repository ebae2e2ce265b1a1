"""A PEFT adapter as a target: the model that it was made for, with the adapter merged in."""

import contextlib
import dataclasses
import re
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import torch
import transformers

from dflash_jax.errors import UserError, first_line, lacks_memory
from dflash_jax.files import read_json

CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_MATRICES = re.compile(r"\b(lm_head|embed_tokens|embed_out|embed_in|wte)\b")


@dataclasses.dataclass(frozen=True)
class Adapter:
    folder: Path
    base: str  # a folder or hub id
    revision: str | None  # of the base
    rank: int | None  # None unless it is a plain LoRA of the layers, which engines serve unmerged
    changes_matrices: bool  # the embedding or the head


def folder_with_adapter(name: str) -> Path | None:
    """`name` on this machine, if it has an adapter's config."""
    if Path(name).is_dir():
        return Path(name) if (Path(name) / CONFIG).is_file() else None
    try:
        transformers.utils.cached_file(name, CONFIG)
    except (OSError, ValueError):
        return None
    wanted = ["*.json", "*.jinja", "*.txt", "*.model", "*.safetensors"]
    return Path(
        huggingface_hub.snapshot_download(name, allow_patterns=wanted, ignore_patterns="*/*")
    )


def has_whole_weights(folder: Path) -> bool:
    return any(folder.glob("model*.safetensors"))


@contextlib.contextmanager
def without_adapter(name: str) -> Iterator[str]:
    """Engines ignore an adapter that lies beside whole weights. transformers would add it again."""
    if not (folder := folder_with_adapter(name)):
        yield name
        return
    with tempfile.TemporaryDirectory() as view:
        for path in folder.iterdir():
            if path.name != CONFIG:
                Path(view, path.name).symlink_to(path)
        yield view


def read_adapter(folder: Path) -> Adapter:
    stated = read_json(folder / CONFIG)
    if not (isinstance(base := stated.get("base_model_name_or_path"), str) and base):
        raise UserError(f"{folder / CONFIG}: set base_model_name_or_path to the adapter's model.")
    if stated.get("num_virtual_tokens") or stated.get("alora_invocation_tokens"):
        raise UserError(
            f"{folder / CONFIG}: this adapter acts on some tokens only, so it cannot be merged. "
            "Give a LoRA or a whole model."
        )
    try:
        with safetensors.safe_open(folder / _WEIGHTS, "np") as file:
            names = list(file.keys())
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(
            f"Cannot read {folder / _WEIGHTS}: {first_line(error).rstrip('.')}. Save the adapter "
            "as safetensors; pickles are never read."
        ) from None
    matrices = any(map(_MATRICES.search, names))
    is_plain = (
        all(re.search(r"\.lora_[AB]\.weight$", name) for name in names)
        and not (matrices or stated.get("rank_pattern") or stated.get("alpha_pattern"))
        and stated.get("init_lora_weights", True) in (True, False, "gaussian")  # or the base moves
    )
    rank, revision = stated.get("r"), stated.get("revision")
    return Adapter(
        folder,
        base,
        revision if isinstance(revision, str) else None,
        rank if type(rank) is int and is_plain else None,
        matrices,
    )


def merged(model: Any, adapter: Adapter) -> Any:
    import peft  # slow, and needed only here

    head = model.get_output_embeddings()
    if adapter.changes_matrices and head.weight is model.get_input_embeddings().weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())  # or both would change
    try:
        with warnings.catch_warnings(action="ignore"):  # all that matters is checked here
            config = peft.PeftConfig.from_pretrained(str(adapter.folder))
            tuned = peft.PeftModel(model, config)
            report = tuned.load_adapter(str(adapter.folder), "default", torch_device="cpu")
            if strays := [*report.unexpected_keys, *report.missing_keys]:
                raise ValueError(f"{len(strays)} tensors do not match, such as {strays[0]}")
            return tuned.merge_and_unload(safe_merge=True)
    except Exception as error:  # peft raises many kinds
        if lacks_memory(error):
            raise
        detail = " ".join(str(error).split())[:240].rstrip(".")
        raise UserError(
            f"Cannot merge the adapter {adapter.folder} into {adapter.base}: {detail}. Merge it "
            "as it was trained, and give that model."
        ) from None
