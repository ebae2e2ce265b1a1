"""What the first stage of a run settles, and all later ones read."""

import dataclasses

from dflash_jax.config.schema import Config
from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.formats.engine import Stored
from dflash_jax.run.decisions import Decisions
from dflash_jax.run.folder import RunFolder
from dflash_jax.run.request import RunRequest
from dflash_jax.settings.resolve import reach_of
from dflash_jax.target.info import TargetInfo


@dataclasses.dataclass(frozen=True)
class Job:
    request: RunRequest  # with the settings that suit the target, the data and the time
    info: TargetInfo
    existing: DrafterSpec | None  # the drafter of the run's checkpoints, or of `warm_start`
    warm_start: Stored | None  # drafter.init_from, until the run has a checkpoint
    earlier: Config | None  # as the run stored it, if it has a checkpoint
    decisions: Decisions  # those of earlier starts that still hold, and the fit

    @property
    def config(self) -> Config:
        return self.request.config

    @property
    def reach(self) -> int | None:
        return reach_of(self.config, self.info, self.existing)

    @property
    def folder(self) -> RunFolder:
        return self.request.folder
