"""The kinds, the losses and the commands that load a target, on a real GPU."""

import json

import pytest

from tests.commands import arguments, invoke, metrics, train

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "changes",
    [
        {"drafter.kind": "dflash2", "train.precision": "fp8"},
        {"drafter.kind": "dspark", "drafter.vocabulary": 64},
        {"loss.terms": "ce,kl,js,lk", "loss.labels": "target", "train.tree_budgets": 16},
    ],
    ids=["dflash2", "dspark", "distilled"],
)
def test_it_learns_and_eval_agrees_with_the_run(tiny, own, tmp_path, changes):
    short = {"train.steps": 60, "train.packs_per_step": 2, "target.compile": False}
    train(tiny, tmp_path, own | short | changes)
    words = "--data", own["data.eval_path"], "--max-new-tokens", 16, "--json"
    [result] = json.loads(invoke("eval", tmp_path, *words).stdout)["results"]
    best = metrics(tmp_path, "eval_accept_length")[-1][1]
    assert best > 1.1 and result["accept_length"] == pytest.approx(best, rel=0.1)


def test_generate(tiny, tmp_path):
    words = arguments(tiny, tmp_path, {"generate.max_new_tokens": 4, "generate.temperature": 1})
    output = invoke("generate", *words).stdout
    assert "on GPUs [0]" in output and "wrote 60 of 60 rows" in output
