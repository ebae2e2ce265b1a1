"""Which options `tune` tries next, and which it prefers. A server's start is dear, so few are."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence

from dflash_jax.formats.tuning import NO_LOSS, Measured, Options

_ANY_LOAD = 1 << 16  # requests at once


@dataclasses.dataclass
class Search:
    """`printed` is tried first. `numbers` are those of tokens that the estimate favours."""

    printed: Options
    numbers: Sequence[int]
    is_sampled: bool
    may_adapt: bool
    # Each begins with the results at the serving settings. One that has failed has none.
    trials: dict[Options, list[Measured]] = dataclasses.field(default_factory=dict)

    def next_options(self, is_last: bool) -> Options | None:
        """`is_last` is whether the time allows only one more."""
        if not self.trials:
            return self.printed
        schedule = list(filter(None, [self._schedule()]))
        ideas = [*schedule, *self._variations()] if is_last else [*self._variations(), *schedule]
        return next((options for options in ideas if options not in self.trials), None)

    @property
    def best(self) -> Options:
        return self._best_of(self._measured)

    @property
    def _measured(self) -> list[Options]:
        return [options for options, results in self.trials.items() if results]

    def _best_of(self, candidates: Sequence[Options]) -> Options:
        """The fastest that loses nowhere: to no drafter, and then to the printed command."""

        def rank(options: Options) -> tuple[bool, bool, float]:
            results = self.trials[options]
            pairs = zip(results, self.trials[self.printed], strict=True)
            keeps_up = all(own.speedup >= NO_LOSS * other.speedup for own, other in pairs)
            return _loses_nowhere(results), keeps_up, _mean_as_served(results)

        return max(candidates, key=rank)

    def _variations(self) -> Iterator[Options]:
        """Each changes one thing, and keeps the best way to draft."""
        drafting = [self.printed]
        if self.is_sampled:  # block verification gains nothing with greedy drafts
            drafting.append(
                Options(tokens=self.printed.tokens, drafts="sampled", verifies_blocks=True)
            )
            yield drafting[-1]
        if self.printed.drafts == "sampled":  # greedy ones match less often, but cost less
            drafting.append(Options(tokens=self.printed.tokens))
            yield drafting[-1]
        base = self._best_of([options for options in drafting if self.trials.get(options)])
        fewest, most = min([base.tokens, *self.numbers]), max([base.tokens, *self.numbers])
        fewer = fewest if fewest < base.tokens else max(base.tokens // 2, 1)
        yield base.model_copy(update={"tokens": fewer})
        if self.may_adapt:
            yield base.model_copy(update={"tokens": most, "is_adaptive": True})
        yield base.model_copy(update={"tokens": most})

    def _schedule(self) -> Options | None:
        """At each load the number of tokens that was fastest there, or none if all lost."""
        fixed = [x for x in self._measured if not (x.is_adaptive or x.schedule)]
        base = self._best_of(fixed)
        alike = [x for x in fixed if x.model_copy(update={"tokens": base.tokens}) == base]
        loads = sorted({result.concurrency for result in self.trials[base]})

        def tokens_at(load: int) -> int:
            there = {x.tokens: [r for r in self.trials[x] if r.concurrency == load] for x in alike}
            gains = {
                n: _mean_as_served(found) for n, found in there.items() if _loses_nowhere(found)
            }
            fastest = max(gains, key=gains.__getitem__, default=0)
            is_as_good = fastest and gains.get(base.tokens, 0) >= NO_LOSS * gains[fastest]
            return base.tokens if is_as_good else fastest

        ends = [math.isqrt(low * high) for low, high in itertools.pairwise(loads)] + [_ANY_LOAD]
        every = [(end, tokens_at(load)) for load, end in zip(loads, ends, strict=True)]
        # The tokens up to each load at which they change.
        last = dict(list(same)[-1] for _, same in itertools.groupby(every, lambda x: x[1]))
        if len(last) == 1:
            return None
        steps = tuple(
            (before + 1, end, last[end]) for before, end in itertools.pairwise([0, *last])
        )
        return base.model_copy(update={"tokens": max(last.values()), "schedule": steps})


def _loses_nowhere(results: Sequence[Measured]) -> bool:
    return all(result.speedup >= NO_LOSS for result in results)


def _mean_as_served(results: Sequence[Measured]) -> float:
    return statistics.geometric_mean(
        x.speedup for x in results if x.sampling == results[0].sampling
    )
