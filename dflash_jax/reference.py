"""The config's keys as `--help` and the docs' reference page list them."""

import json
import textwrap
from collections.abc import Iterator

from dflash_jax import settings


def described_keys() -> Iterator[tuple[str, str, bool, str]]:
    """Each key, its default, whether it is fixed on resume, and its meaning."""
    for key, field in settings.KEYS.items():
        meaning, _, derived = field.metadata["meaning"].partition(" Default: ")
        default = json.dumps(field.default).strip('"') or "required"
        if field.default is None:
            default = derived.removesuffix(".") or "none"
        if choices := settings.choices_of(key):
            meaning += f" From: {', '.join(choices)}."
        yield key, default, field.metadata["fixed"], meaning


def keys_help() -> str:
    lines = ["\b", "Settings, as KEY=VALUE or in the CONFIG file:"]  # \b stops click's reflowing
    for key, default, _, meaning in described_keys():
        text = f"{key:<25}{meaning} [default: {default}]".replace("default: required", "required")
        lines += textwrap.wrap(text, 98, subsequent_indent=" " * 25, break_on_hyphens=False)
    return "\n".join(lines)
