"""What a run is asked for, checked before jax or torch is imported."""

import collections
import dataclasses
import functools
from pathlib import Path

from dflash_jax.config.keys import Settings, build
from dflash_jax.config.schema import TO_BE_GIVEN, Config
from dflash_jax.data.chats import Chat
from dflash_jax.data.growing import Lines
from dflash_jax.data.messages import answer_places, has_words
from dflash_jax.data.records import Records
from dflash_jax.data.rows import BadRow
from dflash_jax.data.sources import Dataset, Files, eval_data_of, find_data, reading, with_vision
from dflash_jax.errors import UserError
from dflash_jax.run.decisions import Decisions
from dflash_jax.run.folder import RunFolder
from dflash_jax.run.recorded import recorded_settings

_SAMPLED_ROWS = 200  # of each source, to see whether it has answers


@dataclasses.dataclass(frozen=True)
class RunRequest:
    settings: Settings  # those that were given, with the data's paths as the run stores them
    folder: RunFolder
    given_data: Dataset | None
    eval_data: Dataset | None
    writes: bool  # whether the run trains on chats that its target writes
    head_bytes: int | None = None  # of those, if training began while the target still wrote

    @functools.cached_property
    def config(self) -> Config:
        return build(self.settings)

    @property
    def data(self) -> Dataset:
        """What the token store holds."""
        if self.head_bytes and self.folder.chats.exists():
            return Dataset((Lines(self.folder.chats, 0, self.head_bytes),), is_final=True)
        if self.writes or not self.given_data:
            return Dataset((Files(str(self.folder.chats), (self.folder.chats,)),), is_final=True)
        return self.given_data

    @property
    def prompts(self) -> Dataset | None:
        """What the target answers, unless it writes its own."""
        return self.given_data if self.writes else None

    def with_settings(self, more: Settings) -> "RunRequest":
        data, settings = self.given_data, self.settings | more
        data = data and dataclasses.replace(data, max_rows=settings.get("data.max_rows"))
        return dataclasses.replace(self, settings=settings, given_data=data)

    def keep_rows(self) -> None:
        """Write rows that came from Python into the folder, so that `--out` alone resumes."""
        for source in self.given_data.sources if self.given_data else ():
            if isinstance(source, Records):
                source.save(Path(str(self.config.data.path)))


def read_request(given: Settings, rows: Records | None, instead: str | None = None) -> RunRequest:
    """`rows` take the place of `data.path`. A command without `instead` has no chats written."""
    if not given.get("out"):
        require(build(given), rows, instead)
    folder = RunFolder(given["out"])
    folder.check_usable()
    if lacks_start := given.get("drafter.init_from") == TO_BE_GIVEN:
        given = {key: value for key, value in given.items() if key != "drafter.init_from"}
    settings = folder.settings_for(given)
    if (start := settings.get("drafter.init_from")) and not settings.get("target.model"):
        settings = recorded_settings(start) | settings
    if instead and lacks_start and not settings.get("drafter.init_from"):
        raise UserError(
            "This recipe needs the drafter to start from. Add drafter.init_from=DRAFTER."
        )
    asked, instead = build(settings), instead or ("--minutes" if folder.has_checkpoint() else None)
    head_bytes = Decisions.read(folder.clock).head_bytes if folder.has_checkpoint() else None
    if not head_bytes:  # such a run may have neither rows nor minutes
        require(asked, rows, instead)

    data = dataset_of(asked, rows)
    if data and asked.data.weights and len(asked.data.weights) != len(data.sources):
        raise UserError(f"data.weights needs one number for each of {len(data.sources)} sources.")
    eval_data = eval_data_of(asked.data)
    derived: Settings = {"data.eval_path": eval_data.setting if eval_data else None}
    if data:
        kept = rows and str(folder.path / f"rows-{rows.hashes[0][:12]}.jsonl")
        derived["data.path"] = kept or data.setting
    writes = bool(instead) and _wants_answers(asked, data)
    if writes and asked.data.weights:
        raise UserError(
            "data.weights cannot weigh chats that are yet to be written. Run `dflash-jax generate` "
            "on each source, and train on its files."
        )
    derived["data.answers"] = "target" if writes else "keep"
    if not folder.has_checkpoint():
        settings = with_vision(settings, data, eval_data)
    return RunRequest(settings | derived, folder, data, eval_data, writes, head_bytes)


def require(config: Config, rows: Records | None, instead: str | None) -> None:
    """`instead` is the flag that has the target write its own data, if the command has one."""
    has_data = rows or config.data.path
    amount = config.generate.rows or ("--minutes" in (instead or "") and config.train.minutes)
    needs = {
        "--target": config.target.model,
        "--data": has_data or (instead and amount),
        "--out": config.out,
    }
    if missing := [flag for flag, value in needs.items() if not value]:
        advice = "A run needs --target, --data and --out."
        if instead and "--data" in missing:
            advice = (
                f"Give chats or prompts with --data, or {instead} to have the target write them."
            )
        raise UserError(f"Missing {', '.join(missing)}. {advice}")
    for key in ("rows", "topics", "system") if has_data else ():
        if getattr(config.generate, key):
            limit = ", and data.max_rows limits those of --data" * (key == "rows")
            raise UserError(
                f"generate.{key} is for prompts that the target writes itself{limit}. Leave it "
                "out, or leave out --data."
            )


def dataset_of(config: Config, rows: Records | None) -> Dataset | None:
    asked = config.data
    options = {"max_rows": asked.max_rows, "seed": config.train.seed, **reading(asked)}
    if rows:
        return Dataset((rows,), **options)
    return find_data("data.path", asked.path, **options) if asked.path else None


def _wants_answers(config: Config, data: Dataset | None) -> bool:
    if not data or config.data.answers:
        return not data or config.data.answers == "target"
    forms, has_prompts = data.forms(), False
    seen = collections.Counter[int]()
    for source, row in dataclasses.replace(data, max_rows=None).rows():
        seen[source] += 1
        if seen[len(data.sources) - 1] > _SAMPLED_ROWS:
            break
        try:
            example = forms.example_of(row.parse()) if seen[source] <= _SAMPLED_ROWS else None
        except BadRow:
            continue
        if example and not (isinstance(example, Chat) and _awaits_answers(example)):
            return False
        has_prompts |= bool(example)
    return has_prompts


def _awaits_answers(chat: Chat) -> bool:
    return not any(has_words(chat.messages[place]) for place in answer_places(chat.messages))
