"""The target's answers to evaluation prompts, generated once and kept in a file."""

import json
from collections.abc import Sequence
from pathlib import Path

from dflash_jax.console import progress
from dflash_jax.errors import UserError
from dflash_jax.files import check_version, digest, read_json, write_text
from dflash_jax.target.answers import answer
from dflash_jax.target.model import Target

FORMAT_VERSION = 1


def cached_answers(
    folder: Path,
    target: Target,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    max_length: int,
    temperature: float = 0.0,
    seed: int = 0,
) -> list[list[int]]:
    sampling = (temperature, seed) if temperature else ()
    limits = max_new_tokens, max_length, sorted(target.info.stop_tokens), *sampling
    path = folder / f"{digest(target.fingerprint, str(target.dtype), prompts, limits)[:16]}.json"
    if path.exists():
        record = read_json(path)
        check_version(record.get("format_version"), FORMAT_VERSION, path)
        if not isinstance(record.get("answers"), list) or len(record["answers"]) != len(prompts):
            raise UserError(f"{path} is damaged. Delete it to have the answers written again.")
        return record["answers"]
    with progress("Answering prompts", len(prompts)) as advance:
        answers = answer(target, prompts, max_new_tokens, max_length, temperature, seed, advance)
    folder.mkdir(parents=True, exist_ok=True)
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, "answers": answers}))
    return answers
