"""Having the target write chats, for `generate` and for a run alike."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from dflash_jax.config.schema import Config
from dflash_jax.data.sources import Dataset
from dflash_jax.generation.capture import Capture
from dflash_jax.generation.chats import Writer
from dflash_jax.generation.in_process import InProcess
from dflash_jax.generation.job import Job, answering
from dflash_jax.generation.prompts import prompting
from dflash_jax.generation.server import Servers
from dflash_jax.generation.tokens import Completions
from dflash_jax.logs import log
from dflash_jax.run.placement import gpus_for_writing
from dflash_jax.target.info import TargetInfo
from dflash_jax.target.load import Target, dtype_for
from dflash_jax.target.vision import takes_images

Replicas = dict[tuple[int, ...], Target]  # by their GPUs


def load_for_writing(config: Config, info: TargetInfo) -> Replicas:
    replicas = gpus_for_writing(config.target, info)
    log.info("target: on %s", f"GPUs {replicas}" if replicas[0] else "the CPU")
    dtype = dtype_for(config.target, bool(replicas[0]))
    return {tuple(gpus): Target.load(info, gpus, dtype) for gpus in replicas}


def job_of(
    config: Config, info: TargetInfo, prompts: Dataset | None, path: Path, shuffled: bool = False
) -> contextlib.AbstractContextManager[Job]:
    """Without `prompts` the target writes its own."""
    if prompts:
        return answering(config, prompts, path, shuffled)
    if takes_images(info.wrapper):
        log.info(
            "the target takes images, but writes only text. For images, give prompts with --data"
        )
    return prompting(config, info.encoder(config.data, info.longest_document, True).template, path)


def writer_for(
    config: Config,
    info: TargetInfo,
    max_length: int,
    load: Callable[[], Replicas],
    capture: Capture | None = None,
) -> Writer:
    """`load` is called only if the target must run here."""
    encoder = info.encoder(config.data, max_length)
    completions = Completions(encoder, config.generate, info.sampler(config.serving))
    if config.answering_servers:
        return Servers(config, completions)
    return InProcess(config, completions, lambda: list(load().values()), capture)
