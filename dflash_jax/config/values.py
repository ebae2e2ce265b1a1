"""The types of settings, as pydantic checks them.

A value may be a Python object or text, since words and YAML files are read as text and the key's
type decides what they mean.
"""

import dataclasses
import numbers
import os
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeVar

import annotated_types
import yaml
from pydantic import BeforeValidator, Field, Strict

_T = TypeVar("_T")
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
SwitchOrFolder = Annotated[
    Switch | Text,
    Field(union_mode="left_to_right"),
    BeforeValidator(lambda value: False if _null(value) is None else value),
]
