"""Whether a run's chats suit its target."""

import numpy as np

from dflash_jax.config.sampler import GREEDY
from dflash_jax.data.corpus import Corpus
from dflash_jax.errors import UserError
from dflash_jax.features.agreement import agreement
from dflash_jax.features.any_target import AnyTarget
from dflash_jax.logs import log
from dflash_jax.settings.resolve import ResolvedRun

_FAR_SHORTER = 8  # times


def check_chats(run: ResolvedRun, corpus: Corpus, target: AnyTarget, resumed: bool) -> list[str]:
    """Refuses chats that were to be the target's and are not. Returns any caveats."""
    is_own, caveats = run.config.data.answers == "target", []
    sample = (n for index in range(4) for n in corpus.stream[index].documents)
    sampler = run.sampler.at(run.config.generate.temperature) if is_own else GREEDY
    found = agreement(target, map(corpus.store.document, sample), sampler)
    log.info(f"data: {found.share:.0%} of {found.tokens} answer tokens are the target's top choice")
    if is_own and found.rules_out_the_target and not resumed:
        raise UserError(
            f"Only {found.share:.0%} of the tokens in the run's model-written.jsonl are what "
            f"{run.target.name} would write, so another model or template wrote them. Check what "
            "the servers serve, and name another --out."
        )
    if found.is_low and not is_own:
        caveats.append(
            "The data's answers do not look like the target's own, which makes a much worse "
            "drafter. data.answers=target rewrites them. If the target did write them, check "
            "data.thinking."
        )
    long = int(np.quantile(corpus.store.lengths[corpus.documents], 0.95))
    if None in run.plan.spec.windows and _FAR_SHORTER * long <= run.target.max_positions:
        caveats.append(
            f"95% of the chats have at most {long:,} tokens, and the target takes "
            f"{run.target.max_positions:,}. Behind long prompts τ may fall: eval --context "
            "measures that, and drafter.window=256 guards against it."
        )
    return caveats
