"""Held-out prompts are held out, figures keep their warnings, and the user's text stays home."""

import itertools
import json
import shlex
import shutil

import pytest

import dflash_jax
from dflash_jax.config.keys import build
from dflash_jax.config.sources import recipes
from dflash_jax.formats.notes import read_notes
from dflash_jax.planning.gpus import found_gpu
from dflash_jax.settings.estimator import Estimator, Machine
from dflash_jax.target.info import target_of
from tests.command_line import SMALL, arguments, invoke, metrics, refusal, train
from tests.tiny_models import TEMPLATE, chat, write_rows

SYSTEM = {"role": "system", "content": "SECRET"}
GREETING = {"role": "assistant", "content": "Hello"}
ROWS = [
    {"messages": [SYSTEM, GREETING, *chat(f"PRIVATE {n}?", "abcabc")["messages"]]}
    for n in range(30)
]


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    """Of rows from Python, with local files and words of the user's among its settings. Moved."""
    folder = tmp_path_factory.mktemp("honest")
    (folder / "t.jinja").write_text("{{ persona }}" + TEMPLATE)
    train(tiny, folder / "start", {"train.steps": 0})
    settings = SMALL | {"target.chat_template": folder / "t.jinja", "data.pack_tokens": 128}
    settings |= {"data.template_args": {"persona": "SECRET"}, "drafter.init_from": folder / "start"}
    dflash_jax.train_drafter(tiny / "model", ROWS, folder / "run", settings=settings)
    return (folder / "run").rename(folder / "moved")


def test_the_report_has_a_sample_and_its_warnings_but_none_of_the_users_text(run):
    page = (run / "report.html").read_text()
    assert "SECRET" not in page and "PRIVATE" not in page and "number is prime" in page
    assert "95% interval" in page and "100% were cut" in page
    for text in (page, (run / "export" / "README.md").read_text()):
        assert "do not look like the target" in text


def test_the_upload_is_private_and_has_no_path_or_text(run, tiny, tmp_path):
    (tmp_path / ".env").write_text("KEY=1")
    words = shlex.split(dflash_jax.export_drafter(run, tmp_path).upload)
    names = [name for flag, name in itertools.pairwise(words) if flag == "--include"]
    assert "--private" in words and sorted(names) == [
        "README.md",
        "config.json",
        "model.safetensors",
    ]
    for content in ((tmp_path / name).read_bytes() for name in names):
        assert b"SECRET" not in content and str(tiny.parent).encode() not in content
    assert read_notes(tmp_path) == read_notes(run / "export")
    assert read_notes(tmp_path)["recipe"]["data.template_args"] == {"persona": "SECRET"}


def test_behind_a_greeting_the_users_questions_are_held_out_and_eval_knows_which(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / "clock.json").write_text("")  # which does not concern `eval`
    [result] = dflash_jax.evaluate_drafter(copy / "export", ROWS, None, 4)["results"]
    assert result["warnings"] == [
        "The drafter was trained on 27 of these 30 prompts, which flatters the acceptance length."
    ]


def test_a_moved_run_finds_its_rows(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    assert dflash_jax.train_drafter(out=copy, settings={"train.steps": 5}).step == 5


def test_prompts_to_evaluate_on_are_never_trained_on(tiny, tmp_path):
    rows = [json.loads(line) for line in (tiny / "chats.jsonl").read_text().splitlines()]
    first = {"data.eval_path": write_rows(tmp_path / "eval.jsonl", rows[:3])}
    train(tiny, tmp_path / "all", first)
    train(
        tiny, tmp_path / "rest", first | {"data.path": write_rows(tmp_path / "r.jsonl", rows[3:])}
    )
    assert metrics(tmp_path / "all") == metrics(tmp_path / "rest")
    later = {"data.eval_path": write_rows(tmp_path / "later.jsonl", rows[2:5]), "train.steps": 5}
    assert "evaluating on 1 prompts" in train(tiny, tmp_path / "all", later).stdout


def test_anchors_follow_the_pack(tiny, tmp_path):
    def anchors(tokens):
        config = build({"target.model": str(tiny / "model"), "data.pack_tokens": tokens})
        machine = Machine(*found_gpu("h100"), 1, 1)
        return Estimator(config, target_of(config.target, False), machine, None).outline.anchors

    assert [anchors(tokens) for tokens in (1024, 4096, 32768)] == [512, 512, 4096]


def test_adapt_needs_its_drafter_under_any_name(tiny, tmp_path):
    mine = shutil.copy(recipes()["adapt"], tmp_path / "mine.yaml")
    assert "drafter.init_from=DRAFTER" in refusal("train", mine, *arguments(tiny, tmp_path / "run"))
    assert invoke("prepare", mine, *arguments(tiny, tmp_path / "run")).exit_code == 0


def test_a_list_of_strings_holds_prompts_unless_they_look_like_files(tiny, server, tmp_path):
    settings = {"generate.server": server.url}
    prompts = ["What is 2 + 2?", "docs", "你好"]
    assert dflash_jax.generate_chats("m", prompts, tmp_path, settings).rows == 3
    with pytest.raises(dflash_jax.UserError, match="no file my chats"):
        dflash_jax.prepare_data(tiny / "model", ["my chats.jsonl", "more chats.jsonl"])
