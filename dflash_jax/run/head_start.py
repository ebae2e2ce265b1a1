"""What a run can do without its data, while other processes tokenize that."""

import concurrent.futures
import contextlib
import dataclasses
import threading
from collections.abc import Iterator

import numpy as np

from dflash_jax.run.devices import Placement
from dflash_jax.run.request import RunRequest
from dflash_jax.run.writing import Loaded
from dflash_jax.target.info import TargetInfo
from dflash_jax.target.load import Target, dtype_for
from dflash_jax.training.plan import StepPlan
from dflash_jax.training.sharding import make_mesh
from dflash_jax.training.step import trace_step

_NARROW = 1024  # hidden size


@contextlib.contextmanager
def head_start(
    request: RunRequest, info: TargetInfo, placement: Placement, outline: StepPlan, loaded: Loaded
) -> Iterator[None]:
    """Meanwhile it adds the replicas to `loaded`, and traces the kernels of the likely step.

    Only for a narrow target, since an error in the data has to wait for it.
    """

    def work() -> None:
        config, mesh = request.config, make_mesh(placement.drafter)
        for gpus in [] if loaded else placement.replicas:
            target = Target.load(info, gpus, dtype_for(config.target, placement.on_gpu))
            with info.handling():  # a first pass starts CUDA's libraries
                target.final_states(np.zeros(2, int))
            loaded[tuple(gpus)] = target
        if not has_data.is_set():  # or the real step can be traced at once
            trace_step(dataclasses.replace(outline, packs=mesh.size), mesh, outline.dtype)

    has_data = threading.Event()
    pays = placement.on_gpu and request.has_much_to_tokenize and info.config.hidden_size <= _NARROW
    with concurrent.futures.ThreadPoolExecutor(1, "ahead") as thread:
        done = thread.submit(work) if pays else None
        yield
        has_data.set()
        if done:
            done.result()
