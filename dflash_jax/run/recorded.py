"""What a finished drafter records of its training, for `eval` and `bench`."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dflash_jax.config import keys
from dflash_jax.config.keys import Settings
from dflash_jax.config.stored import read_held_out, read_stored
from dflash_jax.data.growing import later_groups
from dflash_jax.data.store import DOCUMENT, TokenStore
from dflash_jax.errors import UserError
from dflash_jax.formats.notes import read_notes
from dflash_jax.run.folder import RunFolder, run_around

RECORDED = (
    "target.model",
    "target.base",
    "target.chat_template",
    "data.thinking",
    "data.template_args",
)


def recorded_settings(drafter: str) -> Settings:
    """How a drafter's target was prompted, as its run or its own config records it."""
    folder, stored = Path(drafter).expanduser(), {}
    if run := run_around(folder):
        stored = read_stored(run.config)
    elif (folder / "config.json").is_file():
        notes = read_notes(folder)
        if notes.get("target"):
            recipe = notes.get("recipe")
            stored = (recipe if isinstance(recipe, dict) else {}) | {
                "target.model": notes["target"],
                "target.base": notes.get("base"),
                "target.chat_template": notes.get("chat_template"),
            }
    return keys.check({key: stored[key] for key in RECORDED if key in stored})


def recorded_serving(drafter: str) -> Settings:
    """The sampling that a drafter was chosen for, if its export says."""
    folder = Path(drafter).expanduser()
    folder = run.export if (run := run_around(folder)) else folder
    with contextlib.suppress(UserError):  # a checkpoint is measured even if the export is damaged
        if isinstance(recipe := read_notes(folder).get("recipe"), dict):
            return keys.check({k: v for k, v in recipe.items() if k.startswith("serving.")})
    return {}


def held_out_prompts(run: RunFolder) -> list[list[int]]:
    """Those of its own data that the run has not trained on."""
    return TokenStore(run.tokens).split(read_held_out(run.config))[1]


def kept_out_of(run: RunFolder) -> list[int]:
    """The groups of chats that the run has left out for being in `data.eval_path`."""
    from dflash_jax.formats.checkpoints import read_record, saved_steps  # it loads jax

    newest = saved_steps(run.checkpoints)[-1:]
    return read_record(run.checkpoints / str(newest[0]))[1].kept_out if newest else []


def count_trained_on(run: RunFolder, prompts: Sequence[set[int]]) -> int:
    """How many prompts, each given by its groups, are of a chat that the run has trained on."""
    groups = np.unique(np.fromfile(run.tokens / "documents.bin", DOCUMENT)["group"])
    kept_out = np.array(kept_out_of(run), np.uint64)
    trained = np.setdiff1d(groups[read_held_out(run.config) :], kept_out)
    known = {*trained.tolist(), *later_groups(run.tokens)}
    return sum(bool(own & known) for own in prompts)
