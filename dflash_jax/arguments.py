"""The public functions' arguments: their types, their check, and the settings they stand for."""

import functools
import inspect
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ParamSpec, TypeVar

import pydantic
from pydantic import Field, PlainValidator, SkipValidation

from dflash_jax.config import keys
from dflash_jax.config.keys import Settings
from dflash_jax.config.sources import gather
from dflash_jax.data.records import Records
from dflash_jax.data.sources import is_prose
from dflash_jax.errors import UserError
from dflash_jax.run.recorded import recorded_serving, recorded_settings


def _path_or_name(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("it must be a path or a name")
    return value


Name = Annotated[str | os.PathLike[str], PlainValidator(_path_or_name)]
Data = SkipValidation[Name | Sequence[Any] | Any]  # the last is a datasets.Dataset
Numbers = SkipValidation[Sequence[int] | str]  # checked as the setting that they stand for
Whole = Annotated[int, Field(ge=0, le=2**53)]
Count = Annotated[int, Field(ge=1, le=2**53)]
AnswerLength = Annotated[int, Field(ge=2, le=2**53)]
Concurrency = Annotated[int, Field(ge=1, le=1024)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Temperature = Annotated[float, Field(ge=0, le=100)]

# Beside those of the target and of serving
_EVAL_KEYS = (
    *("data.thinking", "data.template_args", "train.gpus"),
    *("data.columns", "data.where", "data.image_root", "data.fetch_images"),
)

P = ParamSpec("P")
T = TypeVar("T")


def checked(function: Callable[P, T]) -> Callable[P, T]:
    """Raises `UserError` for an argument that is not of its type."""
    signature = inspect.signature(function)

    def collect(**given: Any) -> dict[str, Any]:
        return given

    # It stands in for `function`, whose result may be of a type that is not imported yet.
    collect.__signature__ = signature.replace(return_annotation=Any)  # type: ignore[attr-defined]
    collect.__annotations__ = function.__annotations__ | {"return": Any}
    validated = pydantic.validate_call(config={"defer_build": True})(collect)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            given = validated(**signature.bind(*args, **kwargs).arguments)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            value, problem = first["input"], first["msg"].removeprefix("Value error, ")
            plain = isinstance(value, str | int | float)
            shown = repr(value)[:80] if plain else f"a {type(value).__name__}"
            raise UserError(f"{first['loc'][0]} cannot be {shown}: {problem.lower()}.") from None
        return function(**given)  # type: ignore[call-arg]

    return call


def settings_and_rows(
    target: Name | None,
    data: Data | None,
    out: Name | None,
    config: Name | None,
    settings: Mapping[str, Any] | None,
) -> tuple[Settings, Records | None]:
    """The arguments over `settings` over `config`; and the data, if it is not in files."""
    rows = None if data is None or names_files(data) else Records(data)
    arguments = {
        "target.model": target and os.fspath(target),
        "data.path": None if rows else data,
        "out": out and os.fspath(out),
    }
    given = keys.flatten(settings or {}) | {
        key: value for key, value in arguments.items() if value is not None
    }
    return gather(None if config is None else os.fspath(config), given), rows


def evaluation_settings(
    drafters: Sequence[str],
    target: Name | None,
    tree_budgets: Numbers | None,
    settings: Mapping[str, Any] | None,
    command: str = "eval",
) -> Settings:
    given, _ = settings_and_rows(target, None, None, None, settings)
    refuse_unused(command, given)
    if tree_budgets:
        if isinstance(tree_budgets, str):
            tree_budgets = tree_budgets.replace("all", "16,32,64,128,256,512,1024")
        given |= keys.check({"train.tree_budgets": tree_budgets})
    recorded = next(filter(None, map(recorded_settings, drafters)), {})
    if given.get("target.model") not in (None, recorded.get("target.model")):
        recorded.pop("target.base", None)
    given = recorded | next(filter(None, map(recorded_serving, drafters)), {}) | given
    if not given.get("target.model"):
        raise UserError("Missing --target, which only a run or one of its exports implies.")
    return given


def refuse_unused(command: str, given: Settings, own_keys: Sequence[str] = ()) -> None:
    """For the commands that measure a drafter, which take few of the settings."""
    for key in given:
        if not (key.startswith(("target.", "serving.")) or key in (*_EVAL_KEYS, *own_keys)):
            raise UserError(
                f"{command} does not use {key}. `dflash-jax {command} --help` has its options."
            )


def as_list(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def names_files(data: Data) -> bool:
    """A list of strings holds prompts if most of them read like a sentence and name no file."""
    names = as_list(data)
    if not (names and all(isinstance(name, str | os.PathLike) for name in names)):
        return False
    return names is not data or 2 * sum(map(is_prose, names)) <= len(names)


def words_of(command: Name | Sequence[str], flag: str) -> list[str]:
    """A command's words, as a shell would split them."""
    try:
        words = shlex.split(command) if isinstance(command, str) else as_list(command)
    except ValueError as error:
        raise UserError(f"{flag} is no command: {str(error).lower()}.") from None
    return list(map(os.path.expanduser, words))
