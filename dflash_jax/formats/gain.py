"""What serving a drafter is estimated to gain, as an export stores it and as it is put in words."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic

from dflash_jax.config.sampler import GREEDY, Sampler

_WORTHWHILE = 1.05  # a smaller gain is within the noise of any server
GAIN_KEYS = "gain", "sampled_gain"
Drafts = Literal["greedy", "sampled"]
GpuName = Annotated[str, pydantic.Field(pattern=r"^[\w .,=+-]{1,200}$")]


class AtTokens(pydantic.BaseModel, defer_build=True, allow_inf_nan=False):
    tokens: pydantic.PositiveInt  # speculative, in a round
    accept_length: float


class AtConcurrency(pydantic.BaseModel, defer_build=True, allow_inf_nan=False):
    concurrency: pydantic.PositiveInt
    tokens: pydantic.PositiveInt  # the best number
    speedup: float


class Noted(pydantic.BaseModel, defer_build=True, allow_inf_nan=False):
    """A record in an export's notes."""

    @classmethod
    def read(cls, record: Any) -> Self | None:
        """None for a record that is missing or damaged."""
        try:
            return cls.model_validate(record)
        except pydantic.ValidationError:
            return None


class Sampled(Noted):
    """τ on held-out prompts at the serving settings, with the better kind of drafts."""

    sampling: Sampler
    drafts: Drafts
    accept_length: float

    @classmethod
    def in_metrics(cls, row: Mapping[str, Any], sampler: Sampler) -> Self | None:
        drafts = "sampled" if row.get("eval_samples_drafts") else "greedy"
        length = row.get("eval_sampled_accept_length")
        return cls.read({"sampling": sampler, "drafts": drafts, "accept_length": length})

    @property
    def condition(self) -> str:
        return f"for {self.sampling.requests}, with {self.drafts} drafts"


class Gain(Noted):
    card: GpuName
    sampling: Sampler = GREEDY
    context: pydantic.PositiveInt  # tokens in a request's cache, on average
    by_tokens: list[AtTokens]
    speedup: Annotated[list[AtConcurrency], pydantic.Field(min_length=1)]
    gain_ends: pydantic.PositiveInt | None  # the least concurrency without a gain; None: over 1,024

    @classmethod
    def noted(cls, notes: Mapping[str, Any]) -> list["Gain"]:
        """An export's estimates: for greedy requests, and then for any other serving settings."""
        return [gain for key in GAIN_KEYS if (gain := cls.read(notes.get(key)))]

    @property
    def best_tokens(self) -> int:
        """The best number of tokens for one request at a time, unless only more requests gain."""
        paying = (at for at in self.speedup if at.speedup >= _WORTHWHILE)
        return next(paying, self.speedup[0]).tokens

    @property
    def heading(self) -> str:
        where = f"on {self.card} and at a context of {self.context:,} tokens, without prefill"
        return f"Estimated speed-up for {self.sampling.requests}, {where}"

    @property
    def figures(self) -> str:
        return ", ".join(
            f"{at.speedup:.2f}x at {at.concurrency} ({at.tokens} token{'s' * (at.tokens > 1)})"
            for at in self.speedup
        )

    @property
    def verdict(self) -> str:
        best = max(at.speedup for at in self.speedup)
        subject = f"For {'sampled' if self.sampling.temperature else 'greedy'} requests"
        if best < _WORTHWHILE:
            effect = "make serving slower" if best < 1 else "gain next to nothing"
            return f"{subject} this drafter would not pay on {self.card}: it would {effect}."
        if self.gain_ends is None:
            ending = "the gain lasts beyond 1,024 requests at once."
        else:
            ending = f"the gain ends at about {self.gain_ends} requests at once."
        if self.speedup[0].speedup < _WORTHWHILE:
            return f"{subject} this drafter would not pay for one request at a time, and {ending}"
        return f"{subject} {ending}"
