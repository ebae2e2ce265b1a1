"""The schema as dotted keys: checking values for them, and describing them to users.

Settings travel as a flat dictionary of dotted keys that holds only what the user gave.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import yaml
from pydantic.fields import FieldInfo

from dflash_jax.config.schema import Config
from dflash_jax.errors import UserError, did_you_mean

Settings = dict[str, Any]

_SECTIONS: dict[str, Any] = {
    name: field.annotation for name, field in Config.model_fields.items() if name != "out"
}
KEYS: dict[str, FieldInfo] = {
    f"{section}.{name}": field
    for section, model in _SECTIONS.items()
    for name, field in model.model_fields.items()
} | {"out": Config.model_fields["out"]}
_MAPPINGS = {
    "data.template_args": "a mapping such as {reasoning_effort: low}",
    "data.columns": "a column for prompt, answer, system, messages or tools, and any for ignored",
    "data.where": "a mapping from columns to values, such as {model: support-v2}",
}


_ADDRESSES = (
    "URLs such as http://localhost:8000/v1, with no password or query. Put a key in DFLASH_API_KEY"
)
# Keys whose wrong value may be a secret, and is therefore never shown.
SENSITIVE = {
    "target.servers": _ADDRESSES,
    "generate.server": _ADDRESSES,
    "generate.key_variable": "the name of an environment variable that is set, and not the key",
}


def build(settings: Settings) -> Config:
    tree: dict[str, Any] = {section: {} for section in _SECTIONS}
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        (tree[section] if section else tree)[name] = value
    return Config.model_validate(tree)


def settings_of(config: Config) -> Settings:
    return flatten(config.model_dump())


def flatten(tree: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if name in _SECTIONS and isinstance(value, Mapping):
            flat |= {f"{name}.{key}": item for key, item in value.items()}
        elif not (name in _SECTIONS and value == ""):
            flat[name] = value
    return flat


def check(raw: Mapping[str, Any]) -> Settings:
    """Typed values for known keys."""
    settings = {}
    for key, value in _with_entries_joined(raw).items():
        if key not in KEYS:
            raise UserError(f"Unknown key {key!r}. {_suggest(str(key))}")
        section, _, name = key.rpartition(".")
        try:
            checked = _SECTIONS[section](**{name: value}) if section else build({key: value})
        except (ValueError, TypeError, yaml.YAMLError, RecursionError):
            if key in SENSITIVE:
                raise UserError(f"{key} takes {SENSITIVE[key]}.") from None
            plain = isinstance(value, str | int | float | None)
            shown = repr(str(value)[:80]) if plain else f"this {type(value).__name__}"
            wanted = _MAPPINGS.get(key) or _wanted(_schemas()[key])
            raise UserError(f"{key} takes {wanted}, not {shown}.") from None
        settings[key] = getattr(checked, name)
    if settings.get("train.steps") is not None and settings.get("train.epochs") is not None:
        raise UserError("Give train.steps or train.epochs, not both.")
    return settings


def _with_entries_joined(raw: Mapping[str, Any]) -> dict[str, Any]:
    """`data.columns.prompt=q` is one entry of `data.columns`."""
    joined: dict[str, Any] = {}
    for key, value in raw.items():
        parent = next((name for name in _MAPPINGS if str(key).startswith(f"{name}.")), None)
        if parent and parent not in raw:
            joined.setdefault(parent, {})[key.removeprefix(f"{parent}.")] = value
        else:
            joined[key] = value
    return joined


def _suggest(key: str) -> str:
    section, _, name = key.rpartition(".")
    if namesakes := [known for known in KEYS if known.rpartition(".")[2] == name]:
        return f"Did you mean {' or '.join(namesakes)}?"
    within = [known for known in KEYS if known.startswith(f"{section or name}.")]
    return did_you_mean(key, within or [*KEYS, *_SECTIONS])


def _schemas() -> dict[str, Any]:
    """Each key's JSON schema."""
    tree = {name: model.model_json_schema()["properties"] for name, model in _SECTIONS.items()}
    return flatten(tree) | {"out": {"type": "string"}}


def _wanted(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(_wanted(s) for s in schema["anyOf"] if s.get("type") != "null")
    if "enum" in schema:
        return " | ".join(schema["enum"])
    if schema["type"] == "array":
        return f"a comma-separated list, each {_wanted(schema['items'])}"
    if schema["type"] == "object":
        names, values = schema["propertyNames"], schema["additionalProperties"]
        return f"a mapping from {_wanted(names)} to {_wanted(values)}"
    kinds = {"boolean": "true or false", "string": "text", "integer": "a whole number"}
    signs = {"minimum": ">=", "exclusiveMinimum": ">", "maximum": "<="}
    limits = " and ".join(
        f"{sign} {schema[name]}" for name, sign in signs.items() if name in schema
    )
    return f"{kinds.get(schema['type'], 'a number')} {limits}".strip()


def _choices(schema: dict[str, Any]) -> list[str]:
    inner = [*schema.get("anyOf", ()), schema.get("items"), schema.get("propertyNames")]
    return schema.get("enum") or [name for part in inner if part for name in _choices(part)]


class KeyHelp(NamedTuple):
    key: str
    default: str
    fixed: bool  # on resume
    meaning: str


def described_keys() -> Iterator[KeyHelp]:
    """The keys, for `--help` and the docs' reference page."""
    for key, schema in _schemas().items():
        field = KEYS[key]
        meaning, _, derived = str(field.description).partition(" Default: ")
        default = json.dumps(field.default).strip('"') or "required"
        if field.default is None or derived:
            default = derived.removesuffix(".") or "none"
        if choices := _choices(schema):
            meaning += f" From: {', '.join(choices)}."
        yield KeyHelp(key, default, bool(field.frozen), meaning)
