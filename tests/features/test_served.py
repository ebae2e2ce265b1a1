"""Features from servers, against a mock whose states are transformers' own."""

import contextlib
import itertools
import json
import os
import shlex
import shutil
import socket
import subprocess
import threading

import numpy as np
import pytest
import torch
import transformers

import dflash_jax
from dflash_jax.config.keys import build
from dflash_jax.data.packs import make_pack
from dflash_jax.errors import UserError
from dflash_jax.features.extractors import Bucketed
from dflash_jax.features.served.target import served_target
from dflash_jax.formats.checkpoints import saved_steps
from dflash_jax.run.loop.trainer import Trainer
from dflash_jax.servers import endpoints, hedging
from dflash_jax.servers.files import request_id
from dflash_jax.target.info import read_target, target_of
from dflash_jax.target.load import Target
from tests import mock_vllm, tiny_models
from tests.command_line import PAPER, arguments, invoke, metrics, refusal, train

TAPS, LAYERS = [0, 2, 4], [1, 3, 4]
RUN = PAPER | {"drafter.target_layers": "0,2", "loss.terms": "ce,kl", "train.save_every": 2}


@pytest.fixture
def files(tmp_path):
    """The servers' folder, in which nothing may be left."""
    (folder := tmp_path / "states").mkdir()
    yield folder
    assert not list(folder.iterdir())


@pytest.fixture
def start(tiny, files, monkeypatch):
    monkeypatch.setattr(endpoints, "FIRST_WAIT", 0.001)
    with contextlib.ExitStack() as stack:
        yield (
            lambda model=tiny / "model", layers=LAYERS, folder=files, **options: (
                stack.enter_context(mock_vllm.serving(model, layers, folder, **options))
            )
        )


def connected(model, *servers, **settings):
    urls = [getattr(server, "url", server) for server in servers]
    config = build({"target.model": str(model), "target.servers": urls} | settings)
    return served_target(config, target_of(config.target), TAPS, "fp32")


def packs(count):
    random = np.random.default_rng(0)
    lengths = random.integers(1, 20, size=(count, 3))
    return [
        make_pack([(random.integers(3, 259, n), np.ones(n, bool)) for n in own], 64)
        for own in lengths
    ]


def assert_right(model, source, wanted):
    ours = Bucketed(Target.load(read_target(str(model), False), [], "fp32"), TAPS)
    source.expect(wanted)
    for pack in wanted:
        found = source.features(pack)
        assert found.shape == (64, 96)
        expected = ours.features(pack)[: pack.used]
        torch.testing.assert_close(found[: pack.used], expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen3", {}),
        ("gemma2", {"final_logit_softcapping": 3.0, "attn_logit_softcapping": None}),  # 1 + w
        ("cohere", {}),  # a norm that centres, and scaled logits
        ("phi", {"tie_word_embeddings": True}),
    ],
)
def test_features_equal_those_in_process(tmp_path, start, kind, changes):
    model = tiny_models.save_target(tmp_path / "model", kind, **changes)
    with connected(model, start(model, [1, 2, 3, 4])) as target:  # one more layer than is needed
        assert_right(model, target.source(TAPS), packs(3))


def test_only_the_ends_are_read_so_any_quantisation_will_do(tiny, tmp_path, start):
    whole = transformers.AutoModelForCausalLM.from_pretrained(tiny / "model")
    whole.config.quantization_config = {"quant_method": "awq", "bits": 4}
    whole.save_pretrained(model := tmp_path / "awq", max_shard_size=30_000)
    tiny_models.make_tokenizer().save_pretrained(model)
    shards = json.loads((model / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {file for name, file in shards.items() if ".layers." not in name}
    for file in {*shards.values()} - needed:
        (model / file).unlink()
    assert len(needed) < len({*shards.values()})
    server = start()
    server.names = [name.replace(str(tiny / "model"), str(model)) for name in server.names]
    with connected(model, server) as target:
        assert_right(tiny / "model", target.source(TAPS), packs(1))
    assert "target.servers" in refusal("train", *arguments(tiny, "o", {"target.model": model}))


def test_requests_run_ahead_in_bounded_number(tiny, start):
    server, wanted, taken = start(), packs(9), itertools.count()
    with connected(tiny / "model", server, **{"target.packs_ahead": 2}) as target:
        source, fourth = target.source(TAPS), threading.Event()
        server.before = lambda body: len(server.prompts) > 3 and fourth.set()
        source.expect(pack for pack, _ in zip(wanted, taken, strict=False))
        source.features(wanted[0])
        assert fourth.wait(30)  # without being asked for
        assert next(taken) == 3
        assert_right(tiny / "model", source, wanted[7:])  # a change of plan


def blanked(tensors, value):
    tensors["hidden_states"][-1, 0] = value
    return tensors


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (lambda t: None, "its file cannot be read"),
        (lambda t: t | {"hidden_states": t["hidden_states"][1:]}, "other tokens"),
        (lambda t: t | {"token_ids": t["token_ids"] + 1}, "other tokens"),
        (lambda t: blanked(t, torch.nan), "not finite"),
        (lambda t: blanked(t, 0), "blank"),
    ],
)
def test_a_bad_reply_is_never_used(tiny, start, tamper, message):
    good, bad = start(), start()
    with connected(tiny / "model", bad, good, **{"generate.retries": 1}) as target:
        bad.tamper = tamper
        assert_right(tiny / "model", target.source(TAPS), packs(2))
        assert len(bad.prompts) > 1
        good.tamper = tamper
        with pytest.raises(UserError, match=message):
            target.source(TAPS).features(packs(1)[0])


def test_the_work_of_a_dead_or_hanging_server_goes_to_the_others(tiny, start, monkeypatch, caplog):
    monkeypatch.setattr(hedging, "LEAST_PATIENCE", 0.2)
    good, hanging, released, held = start(), start(), threading.Event(), []
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        dead = f"http://127.0.0.1:{unused.getsockname()[1]}"
        with connected(tiny / "model", dead, hanging, good) as target:
            hanging.before = lambda body: held.append(body) or not released.wait(60)
            assert_right(tiny / "model", target.source(TAPS), packs(6))
            assert held and len(hanging.prompts) == 1
            released.set()  # its late files are deleted too


def test_a_server_that_is_frozen_from_the_start_holds_nothing_up(tiny, start, monkeypatch):
    monkeypatch.setattr(hedging, "LEAST_PATIENCE", 0.2)
    good, frozen, thaw = start(), start(), threading.Event()
    frozen.before = lambda body: body and (thaw.wait(60) and 503)
    with connected(tiny / "model", frozen, good) as target:
        assert_right(tiny / "model", target.source(TAPS), packs(2))
        assert not frozen.prompts
        thaw.set()


def test_a_server_that_comes_back_is_checked_again(tiny, start):
    server, statuses = start(), iter([503])
    with connected(tiny / "model", server, **{"generate.concurrency": 1}) as target:
        server.layers, server.before = [0, 3, 4], lambda body: next(statuses, None)
        with pytest.raises(UserError, match="gives other states"):
            target.source(TAPS).features(packs(1)[0])


def test_files_that_a_killed_job_left_are_deleted_and_no_others(tiny, start, files):
    def left_by(process):
        monkeypatch.setattr(os, "getpid", lambda: process)
        (path := files / f"cmpl-{request_id()}-0.safetensors").touch()
        return path

    with subprocess.Popen(["true"]) as ended, pytest.MonkeyPatch.context() as monkeypatch:
        left_by(ended.pid)
        kept = {left_by(os.getppid()), files / "cmpl-2.safetensors"}
    (files / "cmpl-2.safetensors").touch()
    with connected(tiny / "model", start()):
        assert set(files.iterdir()) == kept
    for path in kept:
        path.unlink()


def test_a_file_without_a_lock_is_neither_read_nor_deleted(tiny, start, tmp_path, monkeypatch):
    mine = shutil.copy(tiny / "model" / "model.safetensors", tmp_path)
    monkeypatch.setattr("dflash_jax.servers.files.named_in", lambda _: tmp_path / mine)
    problem = "shared_storage_path must be a folder that this machine has too"
    with pytest.raises(UserError, match=problem), connected(tiny / "model", start(folder=tiny)):
        pass
    assert (tmp_path / mine).exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": [1, 2, 4]}, "hands out layers [1, 2, 4], not [1, 3, 4]"),
        ({"says": ()}, "does not say which layers"),
        ({"layers": [0, 2, 3], "says": LAYERS}, "another model or other layers"),  # all off by one
        ({"layers": [1, 3], "says": LAYERS}, "gives states of [16, 2, 32]"),
        ({"folder": None}, "hands out no hidden states"),
        ({"model": 1}, "other, not "),
    ],
)
def test_a_server_that_does_not_match_is_refused_with_the_right_command(
    tiny, tmp_path, start, options, message
):
    if "model" in options:
        options = {"model": tiny_models.save_target(tmp_path / "other", seed=1)}
    words = arguments(tiny, tmp_path / "run", RUN | {"target.servers": start(**options).url})
    result = invoke("train", *words)
    assert result.exit_code == 1 and message in result.stderr
    command = result.stderr.partition("Start each server with: ")[2].strip()
    assert json.loads(invoke("plan", *words, "--json").stdout)["feature_server"] == command
    flags = dict(itertools.pairwise(shlex.split(command)))
    stated = json.loads(flags["--speculative-config"])["draft_model_config"]["hf_config"]
    assert stated == {"eagle_aux_hidden_state_layer_ids": LAYERS}
    assert not (tmp_path / "run").exists()


def test_documents_that_a_server_has_no_room_for_are_refused(tiny, tmp_path, start):
    words = arguments(tiny, tmp_path / "run", RUN | {"target.servers": start(positions=30).url})
    assert "documents of at most 28 tokens" in invoke("train", *words).stderr


def test_it_is_the_same_run_and_resumes_either_way(tiny, tmp_path, start):
    served = {"target.servers": f"{start().url},{start().url}"}
    train(tiny, here := tmp_path / "here", RUN)
    train(tiny, there := tmp_path / "there", RUN | served)
    assert "127.0.0.1" not in (there / "report.html").read_text()

    def assert_same(run):
        for key in "loss", "eval_accept_length":
            np.testing.assert_allclose(metrics(run, key), metrics(here, key), rtol=1e-4)

    assert_same(there)
    answers, expected = (
        {x.read_text() for x in (run / "answers").iterdir()} for run in (there, here)
    )
    assert len(answers & expected) == 1  # the greedy ones
    shutil.copytree(here, moved := tmp_path / "moved")
    for run, changes in (moved, served), (there, {"target.servers": "null"}):
        shutil.rmtree(run / "checkpoints" / "4")
        assert "resuming at step 2" in train(tiny, run, RUN | changes).output
        assert_same(run)

    other = tiny_models.save_target(tmp_path / "other", seed=1)
    changes = RUN | {"target.model": other, "target.servers": start(other).url, "train.steps": 5}
    assert "has other weights" in invoke("train", *arguments(tiny, moved, changes)).stderr

    def evaluated(settings):
        found = dflash_jax.evaluate_drafter(here, tiny / "chats.jsonl", None, 9, **settings)
        return found["results"]

    greedy = {"serving.temperature": 0}  # a server draws with other random numbers
    assert evaluated({"prompts": 4, "settings": served | greedy}) == evaluated(
        {"prompts": 4, "settings": greedy}
    )


def test_drills_take_their_features_from_the_servers(tiny, tmp_path, start, catches_on):
    drilled = RUN | {"train.drills": True, "train.steps": 1, "data.eval_prompts": 0}
    train(tiny, tmp_path / "here", drilled)
    assert (
        "lesson 2"
        in train(tiny, tmp_path / "there", drilled | {"target.servers": start().url}).output
    )
    np.testing.assert_allclose(metrics(tmp_path / "there"), metrics(tmp_path / "here"), rtol=1e-3)


def test_a_cache_spares_the_servers_and_notices_other_weights(tiny, tmp_path, start):
    server = start()
    settings = RUN | {"target.servers": server.url, "data.feature_cache": tmp_path / "cache"}
    train(tiny, tmp_path / "first", settings)
    filling, server.prompts = len(server.prompts), []
    train(tiny, tmp_path / "second", settings)
    assert filling - len(server.prompts) == 60 - 8  # all documents, against a spot check
    assert metrics(tmp_path / "first") == metrics(tmp_path / "second")

    server.model.model.layers[0].mlp.up_proj.weight.data *= 1.1
    result = invoke("train", *arguments(tiny, tmp_path / "third", settings))
    assert "give other features than" in result.stderr


def test_the_same_servers_answer_prompts_and_other_answers_end_the_run(tiny, tmp_path, start):
    prompts = tiny_models.write_rows(tmp_path / "p.jsonl", [{"prompt": f"{n}?"} for n in range(12)])
    server = start()
    changes = RUN | {"target.servers": server.url, "data.path": prompts}
    changes |= {"generate.max_new_tokens": 6}
    assert "data: 100% of" in train(tiny, tmp_path / "run", changes).stdout
    server.babbles = True
    result = invoke("train", *arguments(tiny, tmp_path / "other", changes))
    assert result.exit_code == 1 and "another model or template wrote them" in result.stderr


@pytest.mark.parametrize("freezes", [False, True])
def test_a_run_saves_when_its_only_server_fails_or_it_is_stopped_meanwhile(
    tiny, tmp_path, start, monkeypatch, freezes
):
    server, thaw, launch = start(), threading.Event(), Trainer._launch

    def failing_from_the_second(self, step):
        launch(self, step)
        if step == 1:
            server.before = lambda body: (freezes and thaw.wait(60) and None) or 503
            threading.Timer(0.5, self._session.stop.set if freezes else int).start()

    monkeypatch.setattr(Trainer, "_launch", failing_from_the_second)
    monkeypatch.setattr(Trainer, "_should_stop", lambda *_: False)  # so that it waits for features
    monkeypatch.setattr("dflash_jax.features.served.client._LAST_REPLIES", 0.1)
    changes = RUN | {"target.servers": server.url, "train.steps": 99, "train.save_every": 99}
    result = invoke("train", *arguments(tiny, tmp_path / "run", changes | {"generate.retries": 0}))
    thaw.set()
    assert result.exit_code == (143 if freezes else 1)
    assert saved_steps(tmp_path / "run" / "checkpoints") == [metrics(tmp_path / "run")[-1][0]]


def test_a_model_that_transformers_cannot_build_ends_without_an_estimate(
    tiny, tmp_path, start, monkeypatch
):
    def unknown(config, **options):
        raise ValueError("Unrecognized configuration class")

    served = {"target.servers": start().url}
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_config", unknown)
    log = train(tiny, run := tmp_path / "run", RUN | served).output
    assert "no speed-up is estimated" in log and "held-out acceptance length" in log
    assert (run / "report.html").is_file()
    assert invoke("export", run, tmp_path / "drafter").exit_code == 0
    given = "--data", tiny / "chats.jsonl", "--prompts", 2, "--max-new-tokens", 8
    table = invoke("eval", run, *given, f"target.servers={served['target.servers']}").stdout
    assert "acceptance length" in table and "speed-up" not in table
