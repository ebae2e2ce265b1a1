"""`dflash-jax eval`: drafters on the same answers of their target."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dflash_jax.commands.request import Request
from dflash_jax.console import progress
from dflash_jax.data.packs import Pack
from dflash_jax.data.prepare import read_prompts
from dflash_jax.errors import UserError
from dflash_jax.evaluation.acceptance import Acceptance
from dflash_jax.evaluation.answers import cached_answers
from dflash_jax.evaluation.replay import Replay, check_trees, jit_draft, tree_budgets
from dflash_jax.evaluation.summary import Summary, summarize
from dflash_jax.files import cache_home
from dflash_jax.formats.engine import Stored
from dflash_jax.formats.load import read_drafter
from dflash_jax.kernels.attention import choose_backend
from dflash_jax.kernels.compiler import compile_for
from dflash_jax.target.checks import choose_extractor
from dflash_jax.target.handoff import to_jax
from dflash_jax.target.info import read_target
from dflash_jax.target.model import Target
from dflash_jax.training import derive
from dflash_jax.training.cluster import Cluster
from dflash_jax.training.corpus import encoder_for
from dflash_jax.training.devices import place

_ANCHORS = 128  # drafted in one call; the pack's length is a multiple of it


def evaluate(request: Request) -> list[Summary]:
    config = request.config
    budgets = tree_budgets(config.train.tree_budgets)
    info = read_target(config.target.model, config.target.trust_remote_code)
    placement = place(config.target, config.train.gpus, info, Cluster())
    drafters = [derive.fitted(read_drafter(name), name, info) for name in request.drafters]
    for drafter in drafters:
        check_trees(drafter.spec, budgets)
    encoder = encoder_for(info, config.data.thinking)
    prompts = [read_prompts(data, encoder, request.prompts) for data in request.datasets]
    dtype = config.target.dtype or ("bf16" if placement.on_gpu else "fp32")
    target, device = Target.load(info, placement.replicas[0], dtype), placement.drafter[0]
    for name, drafter in zip(request.drafters, drafters, strict=True):
        derive.check_shipped(drafter, name, target)

    results = []
    for data, asked in zip(request.datasets, prompts, strict=True):
        limits = request.max_new_tokens, encoder.max_length, request.temperature, request.seed
        answers = cached_answers(request.cache or cache_home() / "answers", target, asked, *limits)
        if max(map(len, answers)) < 2:
            raise UserError(
                f"The target ends every answer to {data} at once, so nothing is drafted."
            )
        longest = max(len(prompt + answer) for prompt, answer in zip(asked, answers, strict=True))
        replay = Replay(asked, answers, -(-longest // (4 * _ANCHORS)) * 4 * _ANCHORS)
        cut = float(np.mean([answer[-1] not in info.stop_tokens for answer in answers]))
        found = [measure(d, target, replay, device, budgets) for d in drafters]
        for n, (name, drafter) in enumerate(zip(request.drafters, drafters, strict=True)):
            summary = summarize(found[n], drafter.spec.drafted, found[0] if n else None)
            about = {"drafter": name, "data": str(data), "prompts": len(asked), "cut_share": cut}
            results.append(about | summary)
    if request.plot:
        from dflash_jax.plots.acceptance import plot_evaluation

        plot_evaluation(results).savefig(request.plot)
    return results


def measure(
    drafter: Stored, target: Target, replay: Replay, device: Any, budgets: Sequence[int]
) -> Acceptance:
    spec, size = drafter.spec, len(replay.packs[0].tokens)
    matrices = to_jax(target.embedding, device), to_jax(target.head, device)
    dtype = matrices[0].dtype
    weights = jax.device_put({name: w.astype(dtype) for name, w in drafter.weights.items()}, device)
    extractor = choose_extractor(target, spec.target_layers, size, False)
    draft = jit_draft(spec, choose_backend("auto", device, spec.head_dim, dtype), budgets)
    shapes = [
        ((size, spec.feature_size), dtype),
        *[((n,), jnp.int32) for n in (size, size, _ANCHORS)],
    ]
    lowered = draft.lower(weights, *matrices, *(jax.ShapeDtypeStruct(*shape) for shape in shapes))
    program = functools.partial(compile_for(lowered, device), weights, *matrices)
    with progress("Replaying", len(replay.packs)) as advance:

        def features(_: int, pack: Pack) -> jax.Array:
            advance(1)
            return to_jax(extractor(pack.tokens, pack.positions), device)

        return replay.measure(program, features, _ANCHORS, device, budgets)
