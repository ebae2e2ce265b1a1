"""An export's model card, and the commands that serve it."""

import json
import re
import shlex
from typing import Any

import yaml

from dflash_jax.drafter.spec import DrafterSpec


def engines_for(spec: DrafterSpec) -> tuple[str, ...]:
    return ("vLLM",) if spec.vocabulary.tokens else spec.variant.engines


def serving_commands(spec: DrafterSpec, target: str | None, folder: str) -> dict[str, str]:
    """A shell command for each of vLLM and SGLang that can serve the drafter."""
    model, method = target or "TARGET", spec.variant.method
    options = {"method": method, "model": folder, "num_speculative_tokens": spec.drafted}
    words = {
        "vLLM": ["vllm", "serve", model, "--speculative-config", json.dumps(options)],
        "SGLang": [
            *("python", "-m", "sglang.launch_server", "--model-path", model),
            *("--speculative-algorithm", method.upper(), "--speculative-draft-model-path", folder),
            *("--speculative-num-draft-tokens", str(spec.drafted + 1)),
        ],
    }
    return {name: shlex.join(words[name]) for name in engines_for(spec) if name in words}


def model_card(spec: DrafterSpec, notes: dict[str, Any]) -> str:
    score = "Its acceptance length was not measured. `dflash-jax eval` does that."
    if isinstance(length := notes.get("accept_length"), float):
        score = (
            f"Acceptance length on held-out prompts: **{length:.3f}** tokens per verification "
            "round, the target's own included, by greedy replay."
        )
    commands = serving_commands(spec, notes.get("target"), "THIS_FOLDER")
    facts = {key: notes[key] for key in ("target", "step", "recipe") if key in notes}
    return (
        "\n\n".join(
            [
                "---\ntags: [dflash, speculative-decoding]\n---",
                f"# A {spec.variant.name} drafter",
                f"A {len(spec.windows)}-layer drafter for speculative decoding that proposes "
                f"{spec.drafted} tokens a round. It works with its target only. Engines that load "
                f"it: {', '.join(engines_for(spec))}.",
                score,
                "## Serving",
                _verbatim("\n".join(commands.values())),
                "## Training",
                _verbatim(yaml.safe_dump(facts, sort_keys=False).strip())
                if facts
                else "Not recorded.",
            ]
        )
        + "\n"
    )


def _verbatim(text: str) -> str:
    """A fence that nothing in the text can close."""
    fence = "`" * (1 + max(map(len, re.findall("`+", f"``\n{text}"))))
    return f"{fence}\n{text}\n{fence}"
