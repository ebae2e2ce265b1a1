"""The target's answers to evaluation prompts, generated once and kept in a file."""

import json
from collections.abc import Sequence
from pathlib import Path

from dflash_jax.files import check_version, digest, read_json, write_text
from dflash_jax.target.answers import answer
from dflash_jax.target.model import Target

FORMAT_VERSION = 1


def cached_answers(
    folder: Path, target: Target, prompts: Sequence[list[int]], max_new_tokens: int, max_length: int
) -> list[list[int]]:
    limits = max_new_tokens, max_length, sorted(target.info.stop_tokens)
    path = folder / f"{digest(target.fingerprint, str(target.dtype), prompts, limits)[:16]}.json"
    if path.exists():
        record = read_json(path)
        check_version(record.get("format_version"), FORMAT_VERSION, path)
        return record["answers"]
    answers = answer(target, prompts, max_new_tokens, max_length)
    folder.mkdir(parents=True, exist_ok=True)
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, "answers": answers}))
    return answers
