"""An export's model card. It is meant to be shared, so it names no path of this machine."""

import os
import re
from typing import Any

import yaml

from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.formats.serving import model_type_of, serving, serving_commands


def model_card(spec: DrafterSpec, notes: dict[str, Any]) -> str:
    score = "Its acceptance length was not measured. `dflash-jax eval` does that."
    if isinstance(length := notes.get("accept_length"), float):
        score = (
            f"Acceptance length on held-out prompts: **{length:.3f}** tokens per verification "
            "round, the target's own included, by greedy replay."
        )
    base_model = notes["target"] if _is_hub_id(notes.get("target")) else None
    header: dict[str, Any] = {"tags": ["dflash", "speculative-decoding"]}
    header |= {"base_model": base_model} if base_model else {}
    commands = serving_commands(spec, notes, base_model or "TARGET", "THIS_FOLDER")

    facts = {key: notes[key] for key in ("target", "step", "recipe") if key in notes}
    if facts.get("target"):
        facts["target"] = _shareable(facts["target"])
    if isinstance(recipe := facts.get("recipe"), dict) and "drafter.init_from" in recipe:
        facts["recipe"] = recipe | {"drafter.init_from": _shareable(recipe["drafter.init_from"])}
    paragraphs = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# A {spec.variant.name} drafter",
        f"A {len(spec.windows)}-layer drafter for speculative decoding that proposes "
        f"{spec.drafted} tokens a round. It works with its target only.",
        score,
        "## Serving",
        _verbatim("\n".join(commands.values())) if commands else "",
        " ".join(serving(spec, model_type_of(notes)).caveats),
        "## Training",
        _verbatim(yaml.safe_dump(facts, sort_keys=False).strip()) if facts else "Not recorded.",
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _is_hub_id(name: Any) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(name))) and not os.path.exists(name)


def _shareable(name: Any) -> str:
    return name if _is_hub_id(name) else "a local folder"


def _verbatim(text: str) -> str:
    """A fence that nothing in the text can close."""
    fence = "`" * (1 + max(map(len, re.findall("`+", f"``\n{text}"))))
    return f"{fence}\n{text}\n{fence}"
