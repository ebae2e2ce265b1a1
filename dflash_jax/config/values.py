"""The types of settings, as pydantic checks them.

A value may be a Python object or text, since words and YAML files are read as text and the key's
type decides what they mean.
"""

import collections
import dataclasses
import json
import numbers
import os
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar, get_args

import annotated_types
import yaml
from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, Strict

_T = TypeVar("_T")
ColumnRole = Literal["prompt", "answer", "system", "messages", "tools", "ignored"]
_NULLS = "", "~", "null", "None", "auto"
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class TextLoader(yaml.BaseLoader):
    """Reads every scalar as text, since plain YAML misreads 6e-4, and refuses a repeated key."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str):
                if key.value in seen:
                    problem = f"{key.value} appears twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _text(value: Any) -> str:
    if not isinstance(value, str | numbers.Real | os.PathLike) or "\0" in str(value):
        raise ValueError
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _number(value: Any) -> float:
    if not abs(number := float(_text(value))) <= 2**53:
        raise ValueError
    return number


def _null(value: Any) -> Any:
    return None if isinstance(value, str) and value in _NULLS else value


def _collection(value: Any) -> Any:
    if not isinstance(value, str):
        return [value] if isinstance(value, numbers.Real) else value
    return yaml.load(value if value.lstrip().startswith(("[", "{")) else f"[{value}]", TextLoader)


def _weighted(value: Any) -> Any:
    """Bare names weigh 1."""
    value = _collection(value)
    return value if isinstance(value, Mapping) else dict.fromkeys(value, 1)


def _typed(value: Any) -> Any:
    """A template's variable. Where no key's type can decide, text means what it does in JSON."""
    if isinstance(value, Mapping):
        return {name: _typed(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_typed(item) for item in value]
    if isinstance(value, str) and re.fullmatch(
        r"true|false|null|-?(0|[1-9]\d{0,14})(\.\d+)?", value, re.I | re.A
    ):
        return json.loads(value.lower())
    return value


def _by_role(value: Any) -> Any:
    """`{prompt: q}`. The other way round, `{q: prompt}`, is taken too where it is plain."""
    if not isinstance(value := _collection(value), Mapping):
        raise ValueError
    roles = get_args(ColumnRole)
    found: dict[str, list[Any]] = collections.defaultdict(list)
    for key, item in value.items():
        if item == "ignored" or (key not in roles and item in roles):
            key, item = item, key
        found[key] += item if isinstance(item, list | tuple) else [item]
    if any(len(columns) > 1 for role, columns in found.items() if role != "ignored"):
        raise ValueError
    return {
        role: columns if role == "ignored" else columns[0]
        for role, columns in found.items()
        if columns
    }


def _without_secrets(servers: str | list[str]) -> str | list[str]:
    """Settings are stored and shown, so a URL may have no user, password or query."""
    if re.search("[@?#]", str(servers)):
        raise ValueError
    return servers


def addresses_in(servers: str | list[str] | None) -> list[str]:
    return servers.split(",") if isinstance(servers, str) else servers or []


def _variable_name(name: str) -> str:
    """Keys have dashes, or long runs of letters and digits."""
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or re.search(r"[^_]{16}", name):
        raise ValueError
    return name


@dataclasses.dataclass(frozen=True)
class Number(annotated_types.GroupedMetadata):
    """Bounds on an int or a float, either of which may be written like 1e3."""

    least: float | None = None
    most: float | None = None
    above: float | None = None

    def __iter__(self) -> Iterator[Any]:
        yield from annotated_types.Interval(ge=self.least, le=self.most, gt=self.above)
        yield BeforeValidator(_number)


Text = Annotated[str, BeforeValidator(_text)]
Switch = Annotated[bool, Strict(), BeforeValidator(lambda v: _SWITCHES.get(_text(v).lower()))]
Index = Annotated[int, Number(0)]
Count = Annotated[int, Number(1)]
Positive = Annotated[float, Number(above=0)]
Share = Annotated[float, Number(0, 1)]

Choice = Annotated[_T, BeforeValidator(lambda value: _text(value).lower())]
Items = Annotated[list[_T], Field(min_length=1), BeforeValidator(_collection)]
Weighted = Annotated[dict[_T, Positive], Field(min_length=1), BeforeValidator(_weighted)]
Unset = Annotated[_T | None, BeforeValidator(_null)]
Paths = Annotated[Text | Items[Text], Field(union_mode="left_to_right")]
Addresses = Annotated[Paths, AfterValidator(_without_secrets)]
VariableName = Annotated[Text, AfterValidator(_variable_name)]
SwitchOrFolder = Annotated[
    Switch | Text,
    Field(union_mode="left_to_right"),
    BeforeValidator(lambda value: False if _null(value) is None else value),
]
Variables = Annotated[dict[Text, JsonValue], BeforeValidator(lambda v: _typed(_collection(v)))]
Where = Annotated[dict[Text, Paths], BeforeValidator(_collection)]
Columns = Annotated[dict[ColumnRole, Paths], BeforeValidator(_by_role)]
