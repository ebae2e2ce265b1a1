"""The stage that compiles the step and the evaluator. It needs only shapes, so it begins early."""

import concurrent.futures
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from dflash_jax.evaluation.evaluator import LEAST_ANCHORS, Evaluator
from dflash_jax.kernels.compiler import compile_for
from dflash_jax.run.job import Job
from dflash_jax.run.loop.programs import Programs, Step
from dflash_jax.run.loop.validation import Validation
from dflash_jax.run.session import Session
from dflash_jax.run.stages.features import Features
from dflash_jax.runtime.background import Compilers
from dflash_jax.runtime.devices import Placement
from dflash_jax.settings.resolve import ResolvedRun
from dflash_jax.training.plan import StepPlan
from dflash_jax.training.step import lower_step, prepare_frozen


class _Begun(NamedTuple):
    plan: StepPlan
    step: concurrent.futures.Future[jax.stages.Compiled]
    evaluator: concurrent.futures.Future[Evaluator]


class Compiling:
    def __init__(self, threads: Compilers, mesh: Mesh) -> None:
        self._threads, self._mesh = threads, mesh
        self._begun: _Begun | None = None

    def begin(self, run: ResolvedRun) -> _Begun:
        """Does nothing if it has begun with the same plan."""
        if not (self._begun and self._begun.plan == run.plan):
            start, mesh = self._threads.start, self._mesh
            lowered = start(lower_step, run.plan, mesh, run.feature_dtype)
            step = start(lambda: compile_for(lowered.result(), mesh.devices.flat[0]))
            # Mosaic numbers kernels as it lowers them, so JAX's cache needs one order in all runs.
            evaluator = start(_compile_evaluator, run, mesh.local_devices[0], after=lowered)
            self._begun = _Begun(run.plan, step, evaluator)
        return self._begun

    def finish(self, run: ResolvedRun, features: Features, session: Session) -> Programs:
        session.clock.begin("compiling the step")
        _, step, evaluator = self.begin(run)
        frozen = prepare_frozen(run.plan, self._mesh, *features.matrices)
        validation = None
        if held_out := features.held_out:
            parts = evaluator.result(), features.matrices, held_out, session.clock.now
            validation = Validation(run.plan.spec, *parts)
        return Programs(Step(step.result(), frozen), validation)


@contextlib.contextmanager
def compiling(job: Job, placement: Placement) -> Iterator[Compiling]:
    """While the target writes on a GPU, the host compiles the run's likely step."""
    with Compilers() as threads:
        compilation = Compiling(threads, placement.mesh)
        needs_data = job.config.loss.vocabulary == "seen" or job.config.drafter.vocabulary
        if job.request.writes and placement.on_gpu and not (needs_data or job.earlier):
            compilation.begin(job.likely_run(placement.hardware))
        yield compilation


def _compile_evaluator(run: ResolvedRun, device: Any) -> Evaluator:
    plan = run.plan
    return Evaluator(
        plan.spec,
        plan.kernels,
        device,
        tokens=plan.tokens,
        anchors=max(plan.anchors, LEAST_ANCHORS),
        dtype=plan.dtype,
        target_dtype=run.feature_dtype,
        budgets=run.tree_budgets,
    )
