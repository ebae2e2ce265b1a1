"""From logs to a drafter: agents' turns, long system prompts, τ by column, and refreshing."""

import json
import random

import numpy as np
import pytest
import torch

import dflash_jax
from dflash_jax.data.chats import Chat, Forms
from dflash_jax.data.packs import make_pack
from dflash_jax.evaluation.kinds import by_kind
from dflash_jax.features.extractors import Packed
from dflash_jax.target.load import Target
from tests.command_line import PAPER, invoke, metrics, refusal, train
from tests.commands.test_train_by_the_clock import stored
from tests.data.test_logs import HISTORY, call, completion, said
from tests.features.test_extractors import load
from tests.mock_server import words, written
from tests.real_templates import encoder_of
from tests.tiny_models import HYBRID, SLIDING, chat, save_target, write_rows

devices = pytest.mark.parametrize("gpus", [[], pytest.param([0], marks=pytest.mark.gpu)], ids=str)
AGENT = {"messages": [*HISTORY, said("assistant", "A"), said("user", "P"), said("assistant", "B")]}


def test_behind_tool_results_every_turn_is_answered_after_the_logged_ones(server, tmp_path):
    server.fault = lambda body: 400 if len(body["messages"]) > 4 else None
    command = words(server, tmp_path, [AGENT, chat("Q", "A", "P", "B")])
    invoke(*command)
    server.fault, server.bodies = lambda body: None, []
    invoke(*command)  # which asks for the turn that failed
    [last] = [body["messages"] for body in server.bodies]
    assert [m["content"] for m in last] == ["S", "Q", "", "T", "A", "P"] and last[2]["tool_calls"]
    agent, plain = written(tmp_path / "out.jsonl")
    assert plain["messages"][3]["content"] == "<Q/<Q>/P>"

    encoder = encoder_of("qwen3")
    documents, _ = encoder.documents(Forms().example_of(agent))
    prompts, answers = ([encoder.decode(t[m == own]) for t, m in documents] for own in (0, 1))
    assert [answer.split()[-1] for answer in answers] == [
        f"<{history}><|im_end|>" for history in ("S/Q", "S/Q//T", "S/Q//T/A/P")
    ]
    assert "<S/Q" not in "".join(prompts) and "Oslo" in prompts[2]


@pytest.mark.parametrize(("history", "turns"), [("own", 1), ("logged", 3)])
def test_behind_its_own_answers_a_chat_ends_at_another_call(server, tmp_path, history, turns):
    invoke(*words(server, tmp_path, [AGENT]), f"generate.history={history}")
    assert len(server.bodies) == turns


@devices
@pytest.mark.parametrize(
    ("kind", "changes"), [("qwen3", {}), ("gemma3_text", SLIDING), ("qwen3_5_text", HYBRID)]
)
def test_documents_behind_one_lead_get_their_own_features_and_it_is_read_twice_at_most(
    tmp_path, monkeypatch, gpus, kind, changes
):
    def tap(self, taps, tokens, own=Target.tap, **inputs):
        read.append(tokens.numel())
        return own(self, taps, tokens, **inputs)

    target = load(save_target(tmp_path, kind, **changes, max_position_embeddings=2048), gpus)
    dice, read = np.random.default_rng(0), []
    system = dice.integers(3, 259, 1200)
    documents = [np.append(system, dice.integers(3, 259, n)) for n in (30, 20, 40, 25, 35)]
    documents.insert(2, dice.integers(3, 259, 30))
    pack = make_pack([(x, np.arange(len(x)) >= len(x) - 10) for x in documents], 512, reach=48)
    monkeypatch.setattr(Target, "tap", tap)
    found = Packed(target, [0, 2]).features(pack)
    assert pack.used == 5 * 58 + 30 and sum(read) < 3 * 1200
    for tokens, (_, span) in zip(documents, pack.whole_documents(), strict=True):
        own = target.tap([0, 2], torch.tensor(tokens[None], device=target.device))[0]
        own = own[span.start - span.stop :]
        torch.testing.assert_close(found[span], own, atol=5e-3 * own.std().item(), rtol=0)


@pytest.fixture(scope="module")
def service(tiny, tmp_path_factory):
    """A target of 8,192 positions, and a log with a system prompt of 4,300 tokens."""
    folder, dice = tmp_path_factory.mktemp("service"), random.Random(0)
    system = said("system", "".join(dice.choices("abcdefgh ", k=4300)))
    rows = [
        {
            "request": {"messages": [system, said("user", f"{n}?")]},
            "response": completion(said("assistant", "abc" * 5)),
        }
        for n in range(8)
    ]
    model = save_target(folder / "model", max_position_embeddings=8192, num_hidden_layers=2)
    changes = {"target.model": model, "data.path": write_rows(folder / "log.jsonl", rows)}
    changes |= {"data.pack_tokens": None, "train.anchors": None, "data.eval_prompts": 1}
    return PAPER | changes | {"drafter.window": 32, "drafter.target_layers": 0, "train.steps": 2}


def test_a_long_system_prompt_just_works_and_takes_neither_room_nor_anchors(
    tiny, service, tmp_path
):
    settings = service | {"train.packs_per_step": 1}
    output = train(tiny, tmp_path / "run", settings).stdout
    config = stored(tmp_path / "run")
    assert "data: 8 of 8 rows" in output and "packs: 1 of 4096" in output
    assert (config["data"]["max_length"], config["train"]["anchors"]) == (5120, 128)
    assert invoke("masks", tmp_path / "run", "--out", tmp_path / "masks").exit_code == 0


def test_leaving_the_lead_out_of_the_pack_changes_no_loss(tiny, service, tmp_path, monkeypatch):
    """All chats lie in each step, and each of their tokens is an anchor."""
    monkeypatch.setattr("dflash_jax.data.packs._LEAST_LEAD", 64)
    system = said("system", "abcdefgh " * 12)
    rows = [
        {"messages": [system, *chat(f"{n}?", "abc" * 3, "and?", f"x{n}")["messages"]]}
        for n in range(4)
    ]
    settings = service | {
        "data.path": write_rows(tmp_path / "log.jsonl", rows),
        "data.pack_tokens": 512,
    }
    settings |= {"train.packs_per_step": 1, "drafter.window": 12}
    outputs = [
        train(tiny, tmp_path / name, settings | {"data.feature_cache": name == "whole"}).stdout
        for name in ("short", "whole")
    ]
    short, whole = (float(output.split("% full")[0].split()[-1]) for output in outputs)
    assert short < whole / 2
    for key in ("loss", "eval_accept_length"):
        found, expected = (metrics(tmp_path / name, key) for name in ("short", "whole"))
        np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_refreshing_is_one_command_and_eval_gives_each_tenant(tiny, own, tmp_path):
    train(tiny, old := tmp_path / "old", {"train.steps": 1})
    settings = own | {"drafter.init_from": str(old), "train.steps": 15, "data.pack_tokens": 128}
    run = dflash_jax.train_drafter(out=tmp_path / "new", config="adapt", settings=settings)
    assert (
        run.accept_length > run.start_accept_length == metrics(run.path, "eval_accept_length")[0][1]
    )
    side_by_side = (
        f"the starting drafter {run.start_accept_length:.3f}, this one {run.accept_length:.3f}"
    )
    assert side_by_side in (run.path / "train.log").read_text()
    assert f"<td>{run.start_accept_length:.3f}</td>" in (run.path / "report.html").read_text()

    rows = [chat(f"{n}?", "a", "b") | {"meta": {"tenant": "xy"[n > 0]}} for n in range(3)]
    given = (
        "eval",
        run.path,
        "--data",
        write_rows(tmp_path / "log.jsonl", rows),
        "--max-new-tokens",
        9,
    )

    def evaluated(*more):
        return json.loads(invoke(*given, *more, "serving.temperature=0", "--json").stdout)[
            "results"
        ][0]

    found, of_x = evaluated("--by", "meta.tenant"), evaluated("data.where={meta.tenant: x}")
    assert (found["prompts"], found["later_turns"], evaluated("--first-turns")["prompts"]) == (
        6,
        3,
        3,
    )
    assert [(x["value"], x["prompts"]) for x in found["groups"]] == [("y", 4), ("x", 2)]
    assert found["groups"][1]["accept_length"] == of_x["accept_length"]
    assert "Did you mean" in refusal(*given, "--by", "mta")


@pytest.mark.parametrize("template", ["qwen3", "gptoss"])
def test_rounds_are_told_apart_by_reasoning_prose_and_calls(template):
    encoder, thinking = encoder_of(template, thinking=True), {"reasoning_content": "r" * 300}
    answers = [
        said("assistant", "p" * 300, **thinking),
        said("assistant", "", tool_calls=[call({"city": "c" * 300})], **thinking),
    ]
    pairs = [encoder.documents(Chat([said("user", "Q"), x]))[0][0] for x in answers]
    prompts, tokens = ([t[mask == own].tolist() for t, mask in pairs] for own in (0, 1))
    gains = {encoder.encode(letter)[0]: gain for letter, gain in {"r": 2, "p": 5, "c": 10}.items()}
    rounds = [[], []]
    for own, answer in zip(rounds, tokens, strict=True):
        while (at := 1 + sum(own)) < len(answer):
            is_inside = len(set(answer[at : at + 10])) == 1
            own.append(gains.get(answer[at], 1) if is_inside else 1)
    found = {x["kind"]: x for x in by_kind(encoder, prompts, tokens, rounds)}
    assert list(found) == ["reasoning", "prose", "tool calls"]
    assert found["reasoning"]["share"] == pytest.approx(0.5, abs=0.03)
    assert 1.5 < found["reasoning"]["accept_length"] < 2 < found["prose"]["accept_length"] < 5
