"""`bench` against mocks of the engines. scripts/check_vllm.py runs it against a real vLLM."""

import functools
import json
import random
import shutil
import socket
import types

import pytest

import dflash_jax
from dflash_jax.commands import bench as bench_module
from dflash_jax.evaluation.diagnosis import Replayed, diagnose
from dflash_jax.servers.engines import Speculation, Timing
from tests.command_line import invoke, refusal, train
from tests.mock_engines import Engine
from tests.tiny_models import TEMPLATE, chat, write_rows

THINKING = "{% if enable_thinking %}Think. {% endif %}" + TEMPLATE


@pytest.fixture
def prompts(tmp_path):
    return write_rows(tmp_path / "p.jsonl", [chat("a", "old"), {"text": "b"}, {"prompt": "c"}])


def bench(engine, prompts, *more):
    result = invoke("bench", "--server", engine.url, "--data", prompts, *more, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def causes(result):
    return [note["cause"] for note in result["notes"]]


@pytest.mark.parametrize(
    ("name", "quirks"),
    [("vllm", {}), ("sglang", {}), ("llamacpp", {}), ("llamacpp", {"metrics": True})],
)
def test_each_engines_counts_give_its_acceptance_length(prompts, name, quirks):
    with Engine(name, **quirks) as engine, Engine(name, rounds=0, accepted=0) as plain:
        result = bench(engine, prompts, "--baseline", plain.url, "--concurrency", "1,4")
        table = invoke("bench", "--server", f"{engine.url}/v1/", "--data", prompts).stdout
    assert (result["tokens"], result["notes"]) == (3, []) and "2.500" in table
    for found, concurrency in zip(result["results"], (1, 4), strict=True):
        assert (found["concurrency"], found["accept_length"]) == (concurrency, 2.5)
        assert found["speedup"] == found["tokens_per_s"] / found["baseline_tokens_per_s"]
        assert found["replay_accept_length"] is None
    assert len(plain.bodies) == 1 + 3 + 9 and plain.bodies[0]["messages"] == chat("a")["messages"]
    assert (plain.bodies[0]["temperature"], plain.bodies[0]["model"]) == (0, "m")


def test_later_turns_are_sent_behind_their_logged_history(tmp_path):
    with Engine("vllm") as engine:
        result = bench(engine, write_rows(tmp_path / "p.jsonl", [chat("a", "old", "more")]))
    assert (result["prompts"], result["later_turns"]) == (2, 1)
    assert engine.bodies[2]["messages"] == chat("a", "old", "more")["messages"]


def test_the_gate_fails_below_its_speed_up_and_without_a_drafter(prompts):
    with Engine("vllm") as engine, Engine("vllm", rounds=0, accepted=0) as plain:
        given = "--data", prompts, "--baseline", plain.url, "--min-speedup"
        assert invoke("bench", "--server", engine.url, *given, 1e-4).exit_code == 0
        slow = invoke("bench", "--server", engine.url, *given, 1e4, "--json")
        assert slow.exit_code == 1 and len(json.loads(slow.stdout)["shortfalls"]) == 2
        assert "no sign of a drafter" in refusal("bench", "--server", plain.url, *given, 1e-4)
        assert "needs --baseline" in refusal(
            "bench", "--server", engine.url, *given[:2], given[-1], 1
        )


def test_the_speed_is_the_tokens_over_the_time(prompts, monkeypatch):
    times = iter([10.0, 12.0])
    monkeypatch.setattr(
        "dflash_jax.servers.engines.time",
        type("", (), {"perf_counter": times.__next__, "monotonic": float}),
    )
    with Engine("vllm") as engine:
        [found] = dflash_jax.bench_server(engine.url, prompts, concurrency=1)["results"]
    assert (found["tokens_per_s"], found["speedup"]) == (3 * 26 / 2, None)


@pytest.mark.parametrize(
    ("name", "quirks", "words"),
    [
        ("vllm", {}, "no drafter is loaded. `dflash"),
        ("llamacpp", {}, "no drafter is loaded. `dflash"),
        ("vllm", {"metrics": False}, "reports nothing"),
        ("sglang", {}, "reports nothing"),
    ],
)
def test_a_server_that_counts_no_round_has_no_acceptance_length(prompts, name, quirks, words):
    with Engine(name, rounds=0, accepted=0, **quirks) as engine:
        result = bench(engine, prompts, "--concurrency", 1)
    assert result["results"][0]["accept_length"] is None and words in result["notes"][0]["text"]


def test_a_baseline_that_is_none_is_pointed_out(prompts):
    with Engine("vllm") as engine, Engine("vllm", model="other") as baseline:
        result = bench(engine, prompts, "--baseline", baseline.url, "--concurrency", 1)
    assert causes(result) == ["baseline", "baseline"]


@pytest.mark.parametrize(
    ("quirks", "words"),
    [
        ({"models": []}, "names no model"),
        ({"reply": {"usage": None}}, "no answer with a count of its tokens"),
        ({"reply": {"timings": {"draft_n": "x"}}}, "no answer with a count of its tokens"),
        ({"status": 400}, "failed on"),
        ({"status": 503}, "p.jsonl:1: status 503"),
        ({"status": 401}, "Only a key in DFLASH_API_KEY"),
    ],
)
def test_a_server_that_misbehaves_gets_one_line(prompts, quirks, words):
    with Engine("vllm", **quirks) as engine:
        assert words in refusal("bench", "--server", engine.url, "--data", prompts)


def test_a_server_that_is_down_is_named(prompts):
    with socket.socket() as closed, Engine("vllm") as engine:
        closed.bind(("127.0.0.1", 0))
        given = "bench", "--server", engine.url, "--data", prompts
        line = refusal(*given, "--baseline", f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert "--baseline http" in line and "does not answer" in line and not engine.bodies
    assert "--server must look like" in refusal(*given, "--server", "localhost:8000")
    assert "--concurrency takes" in refusal(*given, "--concurrency", "1,many")


@pytest.fixture(scope="module")
def replayed(tiny, own, tmp_path_factory):
    """A drafter for a target that can think, trained with thinking off, and its τ by tokens."""
    folder = tmp_path_factory.mktemp("bench")
    model = shutil.copytree(tiny / "model", folder / "model")
    (model / "chat_template.jinja").write_text(THINKING)
    changes = own | {"target.model": model, "train.steps": 20, "data.thinking": False}
    train(tiny, folder / "run", changes)
    [result] = dflash_jax.evaluate_drafter(folder / "run", own["data.eval_path"], None, 16)[
        "results"
    ]
    lengths = [at["accept_length"] for at in result["by_tokens"]]
    assert lengths[0] < 0.95 * lengths[2]
    return folder / "run", lengths


@functools.cache
def once(replay):
    kept = {}
    return lambda *given: kept.get(key := str(given)) or kept.setdefault(key, replay(*given))


@pytest.mark.parametrize(
    ("tokens", "share", "quirks", "words", "expected"),
    [
        (3, 1.0, {}, [], []),
        (1, 1.0, {}, [], ["tokens"]),
        (4, 1.0, {}, [], ["tokens"]),
        (3, 0.8, {"variables": {"enable_thinking": True}}, [], ["thinking"]),
        (3, 0.8, {}, ["data.thinking=true"], ["thinking"]),
        (3, 0.8, {"template": "Be kind. " + THINKING}, [], ["template"]),
        (3, 0.8, {"samples": True}, [], ["temperature"]),
        (3, 0.8, {}, [], ["drafter"]),
    ],
)
def test_a_difference_from_replay_gets_its_likely_cause(
    replayed, own, monkeypatch, tokens, share, quirks, words, expected
):
    monkeypatch.setattr(bench_module, "_replay", once(bench_module._replay))
    run, lengths = replayed[0], [*replayed[1], replayed[1][-1]]
    accepted, quirks = 100 * (share * lengths[tokens - 1] - 1), {"template": THINKING} | quirks
    given = "--drafter", run, "--max-new-tokens", 16, "--concurrency", 1, *words
    with Engine("vllm", 100, accepted, tokens, **quirks) as engine:
        result = bench(engine, own["data.eval_path"], *given)
    assert result["results"][0]["replay_accept_length"] == lengths[tokens - 1]
    assert [cause for cause in causes(result) if cause != "replay"] == expected


@pytest.mark.parametrize(
    ("name", "adapters", "words", "expected"),
    [
        ("vllm", ["other", "tuned"], [], "tuned"),
        ("sglang", ["tuned"], [], "m:tuned"),
        ("sglang", ["a", "b"], ["--model", "m:b"], "m:b"),
        ("vllm", ["tuned"], ["--model", "m"], "m"),
        ("vllm", ["a"], [], None),
    ],
)
def test_an_adapter_is_asked_for_by_name(prompts, name, adapters, words, expected):
    listed = [{"id": "m", "owned_by": name}, *({"id": a, "parent": "m"} for a in adapters)]
    with Engine(name, models={"data": listed}) as engine:
        result = invoke("bench", "--server", engine.url, "--data", prompts, *words)
    assert {body["model"] for body in engine.bodies} == {expected} - {None}
    assert expected or "choose with --model: m, a" in result.stderr


@pytest.mark.parametrize("seed", range(20))
def test_llama_cpps_number_of_tokens_is_found_although_drafts_shrink_near_the_limit(seed):
    dice = random.Random(seed)
    tokens, limit, chance = dice.choice([3, 7, 15]), dice.choice([48, 256]), dice.uniform(0.2, 0.7)
    rounds = drafted = 0
    for _ in range(64):
        done = 1
        while (room := min(tokens, limit - done - 1)) > 0:
            rounds, drafted = rounds + 1, drafted + room
            done += 1 + next((n for n in range(room) if dice.random() > chance), room)
    replies = [types.SimpleNamespace(tokens=limit)] * 64
    assert Timing(1, replies, Speculation(rounds, 0, drafted), limit).tokens_a_round == tokens


def test_a_number_of_tokens_that_was_advised_gets_no_objection():
    summary = {
        "by_tokens": [{"tokens": n, "accept_length": 1 + n / 2} for n in (1, 2, 3)],
        "sampled": None,
    }
    timing = Timing(1, [types.SimpleNamespace(tokens=21)], Speculation(10, 10, 20))
    for advised, notes in ({2}, 0), ({3}, 1):
        assert len([*diagnose(timing, Replayed(summary, [], {}, advised), True)]) == notes
