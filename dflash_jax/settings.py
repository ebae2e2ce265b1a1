"""From YAML files, `key=value` words and flags to a checked `Config`.

Settings travel as a flat dictionary of dotted keys that holds only what the user gave.
"""

import contextlib
import dataclasses
import glob
import math
import os
import types
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import yaml

from dflash_jax.config import Config
from dflash_jax.errors import UserError, did_you_mean, first_line

Settings = dict[str, Any]

_MAX_FILE_BYTES = 1 << 16
_SECTIONS: dict[str, Any] = {f.name: f.type for f in dataclasses.fields(Config) if f.name != "out"}
KEYS: dict[str, dataclasses.Field[Any]] = {
    f"{name}.{field.name}": field
    for name, section in _SECTIONS.items()
    for field in dataclasses.fields(section)
} | {"out": dataclasses.fields(Config)[-1]}


def recipes() -> dict[str, Path]:
    """The shipped configs: inside an installed package, or beside a checkout's."""
    package = Path(__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def gather(words: Iterable[str], flags: Mapping[str, Any]) -> Settings:
    """A config file or recipe, then `key=value` words, then flags; the later one wins."""
    files, pairs = [], {}
    for word in words:
        key, equals, value = word.partition("=")
        if equals and not os.path.isfile(word):
            pairs[key.strip()] = value
        else:
            files.append(word)
    if len(files) > 1:
        raise UserError(f"Give one config, not {files}. Other settings are written key=value.")
    given = {key: value for key, value in flags.items() if value is not None}
    settings = _read_config(files[0]) if files else {}
    return overlay(settings, check(pairs | given))


def overlay(base: Settings, top: Settings) -> Settings:
    """`top` over `base`. A length in steps replaces one in epochs, and the reverse."""
    lengths = {"train.steps", "train.epochs"}
    if any(top.get(key) is not None for key in lengths):
        base = {key: value for key, value in base.items() if key not in lengths}
    return base | top


def build(settings: Settings) -> Config:
    sections: dict[str, dict[str, Any]] = {name: {} for name in _SECTIONS}
    for key, value in settings.items():
        if key != "out":
            section, name = key.split(".")
            sections[section][name] = value
    built = {name: _SECTIONS[name](**values) for name, values in sections.items()}
    return Config(**built, out=settings.get("out", ""))


def settings_of(config: Config) -> Settings:
    return flatten(dataclasses.asdict(config))


def update(config: Config, changes: Settings) -> Config:
    return build(settings_of(config) | changes)


def require(config: Config) -> None:
    needs = {"--target": config.target.model, "--data": config.data.path, "--out": config.out}
    if missing := [flag for flag, value in needs.items() if not value]:
        raise UserError(f"Missing {', '.join(missing)}. A run needs --target, --data and --out.")


def read_yaml(path: Path) -> dict[Any, Any]:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise UserError(f"{path} is over 64 KiB, too large for a config. Chats go in --data.")
        tree = yaml.load(path.read_bytes(), _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}:{line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, OSError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}.") from None
    if not isinstance(tree, dict | None):
        raise UserError(f"{path} must hold sections of settings, such as `train: {{steps: 100}}`.")
    return tree or {}


class _Loader(yaml.BaseLoader):
    """Reads every scalar as text, so that the key's type decides: plain YAML misreads 6e-4."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str):
                if key.value in seen:
                    problem = f"{key.value} appears twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _read_config(name: str) -> Settings:
    path = Path(os.path.expanduser(name))
    if not os.path.isfile(path):
        if name not in recipes():
            raise UserError(f"No config file or recipe {name!r}. {did_you_mean(name, recipes())}")
        path = recipes()[name]
    flat = flatten(read_yaml(path))
    for key in ("format_version", "versions"):  # so that a run's config.yaml can start another
        flat.pop(key, None)
    try:
        settings = check(flat)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    for key in ("data.path", "data.eval_path"):
        if isinstance(value := settings.get(key), list):
            settings[key] = [_beside(path, name) for name in value]
        elif value:
            settings[key] = _beside(path, value)
    return settings


def _beside(config: Path, name: str) -> str:
    """A data path as it stands, unless only the config's own folder has it."""
    there = str(config.parent / name)
    return there if _exists(there) and not _exists(name) else name


def _exists(pattern: str) -> bool:
    return os.path.exists(pattern) or bool(glob.glob(pattern))


def flatten(tree: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if name in _SECTIONS and isinstance(value, dict):
            flat |= {f"{name}.{key}": item for key, item in value.items()}
        elif not (name in _SECTIONS and value == ""):
            flat[name] = value
    return flat


def check(raw: Mapping[str, Any]) -> Settings:
    """Typed values for known keys."""
    settings = {}
    for key, value in raw.items():
        if key not in KEYS:
            raise UserError(f"Unknown key {key!r}. {_suggest(key)}")
        try:
            settings[key] = _convert(value, KEYS[key].type, KEYS[key].metadata)
        except (ValueError, TypeError, yaml.YAMLError, RecursionError):
            wanted = _describe(KEYS[key].type, KEYS[key].metadata)
            shown = repr(value[:80]) if isinstance(value, str) else f"this {type(value).__name__}"
            raise UserError(f"{key} takes {wanted}, not {shown}.") from None
    if settings.get("train.steps") is not None and settings.get("train.epochs") is not None:
        raise UserError("Give train.steps or train.epochs, not both.")
    return settings


def _suggest(key: str) -> str:
    section, _, name = key.rpartition(".")
    if namesakes := [known for known in KEYS if known.rpartition(".")[2] == name]:
        return f"Did you mean {' or '.join(namesakes)}?"
    within = [known for known in KEYS if known.startswith(f"{section or name}.")]
    return did_you_mean(key, within or [*KEYS, *_SECTIONS])


def _convert(value: Any, kind: Any, bounds: Mapping[str, Any]) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        if types.NoneType in arguments and value in (None, "", "~", "null", "None", "auto"):
            return None
        for option in arguments:
            with contextlib.suppress(ValueError, TypeError):
                return _convert(value, option, bounds)
        raise ValueError
    if origin in (list, dict):
        return _convert_collection(value, kind, bounds)
    if not isinstance(value, str | int | float):
        raise TypeError
    text = str(value)
    if kind is str and "\0" not in text:
        return text
    if origin is Literal and text.lower() in arguments:
        return text.lower()
    if kind is bool and text.lower() in ("true", "yes", "on", "false", "no", "off"):
        return text.lower() in ("true", "yes", "on")
    if kind in (int, float):
        number = float(text)
        in_bounds = bounds.get("least", -(2**53)) <= number <= bounds.get("most", 2**53)
        if in_bounds and number > bounds.get("above", -math.inf) and kind(number) == number:
            return kind(number)
    raise ValueError


def _convert_collection(value: Any, kind: Any, bounds: Mapping[str, Any]) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(value, str):
        bracketed = value.lstrip().startswith(("[", "{"))
        value = yaml.load(value if bracketed else f"[{value}]", _Loader)
    if origin is dict and isinstance(value, list):  # bare names weigh 1
        value = dict.fromkeys(value, 1)
    if not isinstance(value, origin) or not value:
        raise ValueError
    if origin is list:
        return [_convert(item, arguments[0], bounds) for item in value]
    return {
        _convert(name, arguments[0], {}): _convert(item, arguments[1], bounds)
        for name, item in value.items()
    }


def choices_of(key: str) -> list[str]:
    def within(kind: Any) -> list[str]:
        if typing.get_origin(kind) is Literal:
            return list(typing.get_args(kind))
        return [choice for part in typing.get_args(kind) for choice in within(part)]

    return within(KEYS[key].type)


def _describe(kind: Any, bounds: Mapping[str, Any]) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(_describe(a, bounds) for a in arguments if a is not types.NoneType)
    if origin is Literal:
        return " | ".join(arguments)
    if origin is list:
        return f"a comma-separated list, each {_describe(arguments[0], bounds)}"
    if origin is dict:
        return f"a mapping from {_describe(arguments[0], {})} to {_describe(arguments[1], bounds)}"
    if kind in (bool, str):
        return "true or false" if kind is bool else "text"
    signs = {"least": ">=", "above": ">", "most": "<="}
    limits = " and ".join(f"{signs[name]} {bounds[name]}" for name in signs if name in bounds)
    return f"{'a whole number' if kind is int else 'a number'} {limits}".strip()
