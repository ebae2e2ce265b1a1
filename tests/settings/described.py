"""Targets and machines that exist only as descriptions."""

import functools

import transformers

from dflash_jax.config.keys import build
from dflash_jax.planning.gpus import GPUS, cpu_with
from dflash_jax.settings.estimator import Estimator, Machine
from dflash_jax.target.info import TargetInfo
from scripts.benchmarks.shapes import TARGETS
from tests.tiny_models import make_tokenizer

SHAPES = TARGETS | {
    "135m": {"model_type": "llama", "hidden_size": 576, "intermediate_size": 1536}
    | {"num_hidden_layers": 30, "num_attention_heads": 9, "vocab_size": 49152}
}
SMOLLM2 = {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192}
SMOLLM2 |= {"num_hidden_layers": 24, "vocab_size": 49152}  # of 1.7B
H100, TWO_CORES = Machine("h100", GPUS["h100"], 1, 1), Machine(*cpu_with(2), 1, 1)


@functools.cache
def target(shape):
    config = transformers.AutoConfig.for_model(**SHAPES[shape])
    return TargetInfo(shape, False, config, make_tokenizer(), frozenset({0}), None, {})


def resolved(shape, settings):
    """The run on much data, on one H100."""
    estimator = Estimator(build(settings), target(shape), H100, None)
    return estimator.assumed_run(estimator.chosen_split)[0]
