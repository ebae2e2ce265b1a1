"""Evaluating finished drafters: placing and loading what `evaluation/comparison.py` needs."""

from collections.abc import Sequence
from pathlib import Path

from dflash_jax.config.schema import Config
from dflash_jax.data.prepare import read_prompts
from dflash_jax.data.sources import Dataset
from dflash_jax.evaluation.comparison import compare
from dflash_jax.evaluation.fit import read_drafter_for
from dflash_jax.evaluation.summary import Summary
from dflash_jax.evaluation.trees import check_trees, tree_budgets
from dflash_jax.run.cluster import Cluster
from dflash_jax.run.devices import place
from dflash_jax.run.isolation import library_defaults
from dflash_jax.target.decoding import Sampling
from dflash_jax.target.info import read_target
from dflash_jax.target.load import Target, default_dtype


@library_defaults()
def evaluate(
    config: Config,
    names: Sequence[str],
    datasets: Sequence[Dataset],
    *,
    prompts: int | None,
    max_new_tokens: int,
    temperature: float,
    seed: int,
    cache: Path,
) -> list[Summary]:
    """`config` gives the target, the GPUs, the template's settings and the tree budgets."""
    budgets = tree_budgets(config.train.tree_budgets)
    info = read_target(config.target.model, config.target.trust_remote_code)
    placement = place(config.target, config.train.gpus, info, Cluster())
    drafters = [(name, read_drafter_for(name, info)) for name in names]
    for _, drafter in drafters:
        check_trees(drafter.spec, budgets)
    encoder = info.encoder(config.data, info.longest_document)
    prompt_sets = [(str(data), read_prompts(data, encoder, prompts)) for data in datasets]
    dtype = config.target.dtype or default_dtype(placement.on_gpu)
    target = Target.load(info, placement.replicas[0], dtype)
    sampling = Sampling(max_new_tokens, encoder.max_length, temperature, seed)
    return compare(drafters, prompt_sets, target, placement.drafter[0], sampling, cache, budgets)
