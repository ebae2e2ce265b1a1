"""What the first stage of a run settles, and all later ones read."""

import dataclasses
import math

from dflash_jax.config.schema import Config
from dflash_jax.data.survey import MUCH_DATA, assumed_survey
from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.formats.engine import Stored
from dflash_jax.planning.images import Images
from dflash_jax.run.decisions import Decisions
from dflash_jax.run.folder import RunFolder
from dflash_jax.run.request import RunRequest
from dflash_jax.settings.resolve import ResolvedRun, reach_of, resolve
from dflash_jax.target.info import TargetInfo
from dflash_jax.training.plan import Hardware


@dataclasses.dataclass(frozen=True)
class Job:
    request: RunRequest  # with the settings that suit the target, the data and the time
    info: TargetInfo
    existing: DrafterSpec | None  # the drafter of the run's checkpoints, or of `warm_start`
    warm_start: Stored | None  # drafter.init_from, until the run has a checkpoint
    earlier: Config | None  # as the run stored it, if it has a checkpoint
    decisions: Decisions  # those of earlier starts that still hold, and the fit
    likely_tokens: float = MUCH_DATA  # of its chats, before any is written
    images: Images | None = None  # as a sample of the data has them

    @property
    def config(self) -> Config:
        return self.request.config

    @property
    def reach(self) -> int | None:
        return reach_of(self.config, self.info, self.existing)

    @property
    def folder(self) -> RunFolder:
        return self.request.folder

    def likely_run(self, hardware: Hardware) -> ResolvedRun:
        data, vocabulary = self.config.data, self.info.config.vocab_size
        pack, tokens = self.info.lengths(data).pack_tokens, min(self.likely_tokens, MUCH_DATA)
        unevaluated = data.model_copy(update={"eval_prompts": 0})
        counts = assumed_survey(math.ceil(tokens), pack, unevaluated, pack, vocabulary).counts
        return resolve(self.config, self.info, hardware, self.existing, counts)
