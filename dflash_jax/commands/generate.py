"""`generate`, where it needs the target's files."""

from pathlib import Path

from dflash_jax.config.keys import build, settings_of
from dflash_jax.config.schema import Config
from dflash_jax.data.sources import Dataset, with_vision
from dflash_jax.generation.job import GeneratedChats, finish
from dflash_jax.run.writing import job_of, load_for_writing, writer_for
from dflash_jax.target.info import target_of
from dflash_jax.target.isolation import torch_defaults
from dflash_jax.target.weights import download


@torch_defaults()
def generate_with_target(config: Config, data: Dataset | None, path: Path) -> GeneratedChats:
    info = target_of(build(with_vision(settings_of(config), data)).target)
    if not config.answering_servers:
        download(*info.stored_as)
    writer = writer_for(config, info, info.longest_document, lambda: load_for_writing(config, info))
    return finish(job_of(config, info, data, path), writer)
