"""A target that asks for its own sampling, through a run, `eval`, `bench` and `tune`."""

import json
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pytest

import dflash_jax
from dflash_jax.config.sampler import Sampler
from dflash_jax.config.schema import ServingConfig
from dflash_jax.formats.notes import read_notes
from dflash_jax.run.loop.validation import Validation
from dflash_jax.servers.load import Workload
from dflash_jax.target.info import read_target
from tests.command_line import invoke, metrics, refusal, train
from tests.fake_vllm import COMMAND, is_gone
from tests.generation.test_generate import words
from tests.mock_engines import Engine
from tests.tiny_models import chat

OWN = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.05}
WORDS = "requests at temperature 0.6, top-p 0.95, top-k 20, repetition penalty 1.05"


def with_defaults(tiny, folder, **defaults):
    model = shutil.copytree(tiny / "model", folder / "model")
    file = model / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | defaults))
    return model


@pytest.fixture(scope="module")
def trained(tiny, own, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sampled")
    changes = own | {"target.model": with_defaults(tiny, folder, **OWN), "train.steps": 20}
    return folder / "run", train(tiny, folder / "run", changes).stdout


@pytest.mark.parametrize(
    ("stated", "asked", "expected"),
    [
        ({}, {}, Sampler(1.0)),
        ({"do_sample": False, "top_k": -1}, {}, Sampler(1.0)),  # vLLM does not read do_sample
        (OWN, {"temperature": 0, "top_k": 0}, Sampler(0, 0.95, repetition_penalty=1.05)),
        ({"top_p": "high"}, {"top_p": 0.5}, Sampler(1.0, 0.5)),
    ],
)
def test_what_is_not_set_is_as_vllm_has_it(tiny, tmp_path, stated, asked, expected):
    info = read_target(str(with_defaults(tiny, tmp_path, **stated)), False, False)
    assert info.sampler(ServingConfig(**asked)) == expected


def test_a_wrong_default_names_its_file(tiny, tmp_path):
    words = "--target", with_defaults(tiny, tmp_path, top_p=7), "--data", tiny / "chats.jsonl"
    line = refusal("train", *words, "--out", tmp_path / "run")
    assert "serving.top_p takes" in line and "generation_config.json" in line


def test_every_figure_is_given_for_both_kinds_of_request_and_eval_repeats_it(trained, own):
    run, said = trained
    (_, greedy), (_, sampled) = (
        metrics(run, f"eval{x}_accept_length")[-1] for x in ("", "_sampled")
    )
    for text in said, (run / "report.html").read_text(), (run / "export/README.md").read_text():
        assert f"{greedy:.3f}" in text and f"{sampled:.3f}" in text and f"up for {WORDS}" in text
        assert "For greedy requests" in text and "For sampled requests" in text
    [found] = dflash_jax.evaluate_drafter(run, own["data.eval_path"], None, 16)["results"]
    assert (found["accept_length"], found["sampled"]["accept_length"]) == (greedy, sampled)
    assert OWN.items() <= found["sampled"].items() and 1 < greedy != sampled > 1
    assert found["sampled"]["speedup"] == read_notes(run / "export")["sampled_gain"]["speedup"]
    words = "eval", run, "--data", own["data.eval_path"], "--max-new-tokens", 16
    assert f"For {WORDS}, with" in invoke(*words).stdout
    [found] = json.loads(invoke(*words, "serving.temperature=0", "--json").stdout)["results"]
    assert found["sampled"] is None


def test_the_checkpoint_is_chosen_for_the_serving_settings(tiny, own, tmp_path, monkeypatch):
    lengths = iter([1.0, 1.9, 1.2])
    row = {"eval_samples_drafts": 1}
    monkeypatch.setattr(
        Validation,
        "_sampled_metrics",
        lambda *_: row | {"eval_sampled_accept_length": next(lengths)},
    )
    train(tiny, run := tmp_path / "run", own | {"train.steps": 20, "train.eval_every": 10})
    greedy = dict(metrics(run, "eval_accept_length"))
    again = dflash_jax.train_drafter(out=run)
    assert greedy[20] > greedy[10] == again.accept_length and again.sampled_accept_length == 1.9
    command = dflash_jax.export_drafter(run, tmp_path / "export").commands["vLLM"]
    assert json.loads(shlex.split(command)[-1])["draft_sample_method"] == "probabilistic"


def test_written_answers_have_the_models_penalty(tiny, tmp_path):
    model = with_defaults(tiny, tmp_path, repetition_penalty=50)

    def written(name, **settings):
        settings["generate.max_new_tokens"] = 40
        chats = dflash_jax.generate_chats(model, ["Say hello."], tmp_path / name, settings)
        return json.loads(chats.path.read_text())["written"][0]["ids"]

    own, plain = written("own"), written("plain", **{"serving.repetition_penalty": 1})
    assert len(set(own)) == len(own) and len(set(plain)) < len(plain)


def test_a_server_is_told_the_models_penalty_if_its_files_are_here(tiny, tmp_path, server):
    model = with_defaults(tiny, tmp_path, repetition_penalty=1.2)
    invoke(*words(server, tmp_path, [chat("a")]), "--target", model)
    assert server.bodies[0]["repetition_penalty"] == server.bodies[0]["repeat_penalty"] == 1.2


def test_bench_sends_and_replays_the_same_sampling(trained, own):
    given = {"data": own["data.eval_path"], "max_new_tokens": 16}
    [replay] = dflash_jax.evaluate_drafter(trained[0], **given)["results"]
    length = replay["sampled"]["accept_length"]
    with Engine("vllm", 100, 100 * (length - 1), 3) as engine:
        given |= {"concurrency": 1, "temperature": 0.6}
        found = dflash_jax.bench_server(engine.url, drafter=trained[0], **given)
        assert OWN.items() <= engine.bodies[-1].items()
        dflash_jax.bench_server(engine.url, **given)
        assert engine.bodies[-1].keys() & OWN.keys() == {"temperature"}  # the server's defaults
    assert found["results"][0]["replay_accept_length"] == length
    assert {note["cause"] for note in found["notes"]} <= {"replay", "tokens"}


def journal(path):
    rows = list(map(json.loads, path.read_text().splitlines())) if path.exists() else []
    return [row for row in rows if "process" in row], [row for row in rows if "model" in row]


def test_tune_measures_records_and_stops(trained, tmp_path, monkeypatch):
    run, rates = shutil.copytree(trained[0], tmp_path / "run"), Workload.rates
    speeds = iter([100, 120, 150, 110, 130])  # in place of the mock's, which are this machine's

    def given(*arguments):
        speed = next(speeds)
        return [rate._replace(tokens_per_s=speed) for rate in rates(*arguments)]

    monkeypatch.setattr(Workload, "rates", given)
    monkeypatch.setattr("dflash_jax.formats.gain.Gain.best_tokens", 3)
    flags = "serve", "--journal", str(tmp_path / "journal"), "--break-on", "adaptive"
    result = invoke("tune", run, "--vllm", shlex.join([*COMMAND, *flags]), "--concurrency", "1,4")
    assert result.exit_code == 0, result.output
    servers, bodies = journal(tmp_path / "journal")
    assert len(servers) == 6 and all(is_gone(server["process"]) for server in servers)
    assert all("127.0.0.1" in server["words"] for server in servers)
    assert {(body["temperature"], body["top_k"]) for body in bodies} == {(0.6, 20), (0, -1)}

    *table, command = result.stdout.splitlines()
    assert any("block verification *   1.50x   1.50x   2.50" in line for line in table)
    assert "adaptive verification. vLLM did not start" in result.stdout
    assert shlex.split(command)[3:] == servers[2]["words"][:-5]
    export = dflash_jax.export_drafter(run, tmp_path / "export")
    assert (
        json.loads(shlex.split(export.commands["vLLM"])[-1])["rejection_sample_method"] == "block"
    )
    card = (export.path / "README.md").read_text()
    assert "measured in vLLM" in card and "| 1.50x | 1.50x |" in card and "Estimated" not in card
    assert str(tmp_path) not in card + (export.path / "config.json").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--vllm", "no-such-vllm"], "There is no command 'no-such-vllm'"),
        (["--vllm", shlex.join([*COMMAND, "serve", "--break"])], "ValueError: no such flag"),
        (["--vllm", shlex.join([*COMMAND, "serve", "--api-key=secret"])], "needs no --api-key."),
        (["--vllm", shlex.join(COMMAND), "--minutes", 0.0001], "is too short"),
        (["--vllm", "'vllm"], "no closing quotation"),
        (["optim.lr=1"], "tune does not use optim.lr"),
    ],
)
def test_tune_says_why_it_cannot(trained, words, message):
    result = invoke("tune", trained[0], *words)
    assert result.exit_code == 1 and message in result.stderr and result.stderr.count("\n") < 5
    assert "tuning" not in read_notes(trained[0] / "export")


def test_an_interrupted_tune_leaves_no_server(trained, tmp_path):
    vllm = shlex.join([*COMMAND, "serve", "--journal", str(tmp_path / "journal")])
    with subprocess.Popen(
        [sys.executable, "-m", "dflash_jax", "tune", trained[0], "--vllm", vllm]
    ) as tune:
        while tune.poll() is None and not journal(tmp_path / "journal")[0]:
            time.sleep(0.05)
        tune.send_signal(signal.SIGINT)
    assert tune.returncode == 130
    assert all(is_gone(server["process"]) for server in journal(tmp_path / "journal")[0])
