"""The step that compiles before the chats are written."""

import dataclasses

import pytest

from dflash_jax.run.stages import programs
from dflash_jax.runtime.devices import Placement
from tests.command_line import PAPER, train
from tests.tiny_models import write_rows


@pytest.mark.parametrize("is_likely", [True, False])
def test_the_likely_step_is_used_only_if_the_chats_bear_it_out(
    tiny, talker, tmp_path, monkeypatch, is_likely
):
    def lower_step(plan, *arguments, own=programs.lower_step):
        lowered.append(plan)
        return own(plan, *arguments)

    def likely_run(self, hardware, own=programs.Job.likely_run):
        run = own(self, hardware)
        anchors = run.plan.anchors + (not is_likely)
        return dataclasses.replace(run, plan=dataclasses.replace(run.plan, anchors=anchors))

    def compiling(job, placement):
        as_on_a_gpu = type(
            "AsOnAGpu", (Placement,), {"on_gpu": True, "hardware": placement.hardware}
        )
        return programs.compiling(job, as_on_a_gpu(placement.replicas, placement.drafter))

    lowered = []
    monkeypatch.setattr(programs, "lower_step", lower_step)
    monkeypatch.setattr(programs.Job, "likely_run", likely_run)
    monkeypatch.setattr("dflash_jax.commands.train.compiling", compiling)
    prompts = write_rows(tmp_path / "in.jsonl", [{"prompt": f"{n}?"} for n in range(12)])
    asked = {"target.model": talker, "data.path": prompts, "generate.max_new_tokens": 8}
    train(tiny, tmp_path / "run", PAPER | asked | {"train.anchors": 8, "train.steps": 1})
    assert [plan.anchors for plan in lowered] == [9] * (not is_likely) + [8]
