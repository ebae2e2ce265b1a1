"""The version of the stored formats, and how a record of an earlier one is read as a current one.

Every reader passes its record through here once, and so knows only the current format. Version 1
was written by 0.2 and by 0.3, which added fields without raising it. `run/migration.py` has what
can be migrated only with the target at hand.
"""

import contextlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dflash_jax.errors import UserError
from dflash_jax.files import checksum_of, digest

FORMAT_VERSION = 2
UNCHANGED_VERSION = 1  # of the evaluation's answers

Record = dict[str, Any]


def check_version(record: Record, path: Path, known: int = FORMAT_VERSION) -> None:
    if str(found := record.get("format_version")) != str(known):
        raise UserError(
            f"{path} has format version {found}, and this release reads up to version {known}. "
            "Upgrade dflash_jax."
        )


def _is_version_1(record: Record, path: Path) -> bool:
    """Refuses a version that is neither 1 nor the current one."""
    if str(record.get("format_version")) == "1":
        return True
    check_version(record, path)
    return False


def run_config(flat: Record, path: Path) -> Record:
    """A run's config.yaml, with dotted keys and text for values."""
    if not _is_version_1(flat, path):
        return flat
    has_own_prompts = flat.get("data.eval_path") not in (None, "null")
    as_0_2_ran = {
        "loss.vocabulary": "all",
        "data.answers": "keep",
        "held_out": 0 if has_own_prompts else flat.get("data.eval_prompts", 0),
    }
    unfiltered = {"serving.top_p": 1, "serving.top_k": 0, "serving.min_p": 0}
    penalties = {"repetition": 1, "presence": 0, "frequency": 0}
    unpenalized = {f"serving.{kind}_penalty": value for kind, value in penalties.items()}
    as_0_3_sampled = {"serving.temperature": 0} | unfiltered | unpenalized
    as_0_3_ran = {"data.reuse": 1, "train.follow_budget": "false"} | as_0_3_sampled
    return as_0_2_ran | as_0_3_ran | without_secrets(flat, path)


def without_secrets(flat: Record, path: Path) -> Record:
    """Version 1 stored whatever was given for servers, and by default OpenAI's variable."""
    return _without_secrets(flat) if _is_version_1(flat, path) else flat


def _without_secrets(flat: Record) -> Record:
    unsafe = {
        "target.servers": "[@?#]",
        "generate.server": "[@?#]",
        "generate.key_variable": r"^OPENAI_API_KEY$|\W|[^_]{16}",
    }
    return {k: v for k, v in flat.items() if not (k in unsafe and re.search(unsafe[k], str(v)))}


def decisions(record: Record, path: Path) -> Record:
    """A run's clock.json."""
    if not _is_version_1(record, path):
        return record
    if isinstance(asked := record.get("asked", {}), dict):
        asked = _without_secrets(asked)
    return record | {
        "schedule_knots": record.get("course", []),
        "asked": asked,
        "writing_minutes": record.get("minutes"),
    }


def checkpoint_record(record: Record, path: Path) -> Record:
    if not _is_version_1(record, path):
        return record
    return record | {"data_rules": 2 if "target_config" in record else 1}


def token_store(record: Record, folder: Path) -> Record:
    if not _is_version_1(record, folder):
        return record
    lacking: Record = {"rules": 1, "unused_columns": []}
    with contextlib.suppress(OSError):  # the reader then finds the store damaged
        lacking["sources"] = [(folder / "documents.bin").stat().st_size // 16]
        if "checksums" not in record:
            names = "tokens.bin", "supervised.bin", "documents.bin"
            lacking["checksums"] = [checksum_of(folder / name) for name in names]
    return lacking | record


def check_export(notes: Record, folder: Path) -> None:
    """Version 1 has in `config.json` what version 2 keeps in a local file, and reads the same."""
    _is_version_1(notes, folder)


def feature_cache(record: Record, folder: Path) -> Record:
    """Version 2 differs only in the folder's name, and in always having checksums."""
    _is_version_1(record, folder)
    return record


def journal_state(
    record: Record, path: Path, wanted: Record, former: list[Any], hash_of_data: Callable[[], str]
) -> Record:
    """The state beside a file of `generate`. It becomes `wanted` if it has the `former` settings.

    Version 1 knew the model by its name alone. 0.2 kept one digest of the data and the settings.
    """
    if not _is_version_1(record, path):
        return record
    if "settings" in record:
        is_same = record["settings"] == digest(*former)
    else:
        is_same = record.get("fingerprint") == digest(hash_of_data(), *former)
    if not is_same:
        raise UserError(
            f"{path.with_suffix('')} was begun with other data or settings, or another spelling "
            "of --target. Name another --out."
        )
    return wanted | {"owns_stale": False, "begun": None}


def restore_set_aside(folder: Path) -> None:
    """0.2 moved a folder aside while it replaced it, and may have been killed at that moment."""
    old = folder.parent / f".{folder.name}.old"
    if old.is_dir() and not folder.exists():
        old.rename(folder)
