"""`plan`, from configs alone, and against the run that `train` then makes."""

import json
import shutil

import pytest
import yaml

import dflash_jax
from dflash_jax.data import survey
from dflash_jax.planning.gpus import FIGURES
from tests import tiny_models
from tests.command_line import SMALL, arguments, invoke, refusal, train


@pytest.fixture(scope="module")
def qwen3_8b(tmp_path_factory):
    """Its config with no weights."""
    import transformers

    from tests.tiny_models import make_tokenizer

    folder = tmp_path_factory.mktemp("qwen3-8b")
    shape = {"intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    transformers.Qwen3Config(**shape).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def plan(tiny, model, *words):
    """With a drafter of the paper's size, however few the chats are."""
    words = *words, "train.follow_budget=false"
    result = invoke("plan", "--target", model, "--data", tiny / "chats.jsonl", *words)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_plan_finds_the_best_split_from_configs_alone(tiny, qwen3_8b):
    result = json.loads(plan(tiny, qwen3_8b, "--gpus", 8, "--json", "train.steps=100"))
    assert result["drafter"]["weights"] == 1_048_626_432
    assert result["run"]["target_gib"] == pytest.approx(8.19e9 * 2 / 2**30, rel=0.1)
    assert result["run"]["seconds"] == pytest.approx(result["run"]["step_ms"] / 10, abs=1)
    assert result["best"]["tokens_per_s"] == max(s["tokens_per_s"] for s in result["splits"])
    assert "Fastest: --target-gpus 0," in plan(tiny, qwen3_8b, "--gpus", 8)
    assert "Nothing fits" in plan(tiny, qwen3_8b, "train.anchors=16384")


@pytest.mark.parametrize(
    ("words", "measured_gib"),
    [
        ([], 22.8),
        (["data.pack_tokens=32768", "train.anchors=512"], 25.1),
        (["train.precision=fp8"], 21.5),
    ],
)
def test_planned_memory_is_what_an_h100_showed(tiny, qwen3_8b, words, measured_gib):
    result = json.loads(plan(tiny, qwen3_8b, "--json", "optim.name=adamw", *words))
    assert result["run"]["step_gib"] == pytest.approx(measured_gib, rel=0.15)


def test_muon_gets_enough_packs_to_pay_for_it(tiny, qwen3_8b):
    def tokens_a_step(*words):
        run = json.loads(plan(tiny, qwen3_8b, "--json", *words))["run"]
        return round(run["tokens_per_s"] * run["step_ms"] / 1e3 / 4096)

    on_four = tokens_a_step("--gpus", 8, "--drafter-gpus", "4,5,6,7")
    assert [tokens_a_step(), on_four, tokens_a_step("paper")] == [6, 8, 1]


@pytest.mark.parametrize(
    "changes",
    [
        {"data.eval_prompts": 30},
        {"data.weights": "1,4", "data.max_rows": 70, "drafter.vocabulary": 64},
    ],
    ids=["half held out", "mixed and capped"],
)
def test_a_plan_has_the_steps_and_the_drafter_of_the_run(tiny, tmp_path, changes):
    other = tiny_models.write_chats(tmp_path / "other.jsonl", 20, seed=1)
    changes = changes | {
        "data.path": f"{tiny / 'chats.jsonl'},{other}",
        "train.steps": None,
        "train.epochs": 3,
    }
    planned = json.loads(invoke("plan", *arguments(tiny, None, changes), "--json").stdout)
    train(tiny, tmp_path / "run", changes)
    stored = yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())
    assert planned["run"]["steps"] == stored["train"]["steps"] > 1
    ours = {
        f"drafter.{key}": value for key, value in stored["drafter"].items() if key != "init_from"
    }
    assert planned["drafter"] == ours | {"weights": planned["drafter"]["weights"]}
    assert dflash_jax.plan_run(out=tmp_path / "run")["run"]["steps"] == stored["train"]["steps"]


@pytest.mark.parametrize("weights", [None, [1, 1]])
def test_counts_from_a_sample_are_close_to_the_exact_ones(tiny, tmp_path, monkeypatch, weights):
    paths = [tiny_models.write_chats(tmp_path / f"{n}.jsonl", n, seed=n) for n in (1500, 40)]
    settings = SMALL | {"train.steps": None, "data.weights": weights, "data.eval_prompts": 300}
    exact = dflash_jax.plan_run(tiny / "model", paths, settings=settings)
    monkeypatch.setattr(survey, "SAMPLE_ROWS", 400)
    scaled = dflash_jax.plan_run(tiny / "model", paths, settings=settings)
    # Lengths vary by a third, so the mean of 400 is within 3 × 0.33 / √400 = 5%.
    assert exact["tokens"] != scaled["tokens"] == pytest.approx(exact["tokens"], rel=0.05)
    assert scaled["run"]["steps"] == pytest.approx(exact["run"]["steps"], rel=0.05)


def test_a_plan_splits_and_refuses_as_train_does(tiny):
    words = arguments(tiny, None, {"target.gpus_per_replica": 2, "data.features_in_memory": False})
    result = json.loads(invoke("plan", *words, "--gpus", 6, "--json").stdout)
    assert result["run"] == result["best"] and "spread" in result["run"]["eager_target"]
    assert [split["target_gpus"] for split in result["splits"] if split["fits"]] == [2, 4, 6]
    assert "needs a GPU of sm89" in refusal("plan", *words, "--card", "a100", "train.precision=fp8")


@pytest.fixture(scope="module")
def config_alone(qwen3_8b, tmp_path_factory):
    folder = tmp_path_factory.mktemp("config")
    shutil.copy(qwen3_8b / "config.json", folder)
    return folder


def planned(model, *words):
    result = invoke("plan", "--target", model, *words, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_tokens_give_the_whole_job_and_its_cost(config_alone):
    result = planned(config_alone, "--tokens", "500e6", "--gpus", 8, "--price", 2.5)
    job, parts = result["job"], result["job"]["parts_seconds"]
    assert result["tokens"] == job["written_tokens"] == 500e6 and job["epochs"] == 6
    assert job["seconds"] == sum(parts.values()) and parts["training"] == result["run"]["seconds"]
    assert parts["answers"] == pytest.approx(500e6 / job["written_tokens_per_s"], rel=0.01)
    assert job["cost"] == pytest.approx(8 * 2.5 * job["seconds"] / 3600, abs=0.01)
    assert all(1 < at["accept_length"] < at["tokens"] + 1 for at in result["break_even"])

    given = "--tokens", "500e6", "--gpus", 8, "data.answers=keep", "data.feature_cache=true"
    cached = planned(config_alone, *given)["job"]
    assert cached["parts_seconds"]["answers"] == 0 < cached["parts_seconds"]["features"]
    assert cached["disk_parts_gib"]["features"] == pytest.approx(
        500e6 * 5 * 4096 * 2 / 2**30, abs=1
    )
    same_steps = "--tokens", "500e6", "--gpus", 8, "train.packs_per_step=16"
    one, two = (planned(config_alone, *same_steps, "--hosts", n)["job"] for n in (1, 2))
    assert 0.5 <= two["parts_seconds"]["training"] / one["parts_seconds"]["training"] < 0.75
    assert two["gpu_hours"] > one["gpu_hours"]


def test_minutes_are_filled_and_too_few_are_refused(config_alone):
    job = planned(config_alone, "--minutes", 30)["job"]
    assert job["seconds"] == pytest.approx(1800, rel=0.01)
    assert job["parts_seconds"]["answers"] == pytest.approx(0.45 * 1800, rel=0.05)
    assert "Give at least --minutes" in refusal("plan", "--target", config_alone, "--minutes", 1)
    assert "--data, or --tokens or --minutes" in refusal("plan", "--target", config_alone)


def test_prompts_are_planned_with_their_answers(qwen3_8b, tmp_path):
    data = tiny_models.write_rows(tmp_path / "p.jsonl", [{"prompt": f"{n:04}"} for n in range(50)])
    result = planned(qwen3_8b, "--data", data, "generate.max_new_tokens=100")
    assert result["job"]["written_tokens"] == 50 * (12 + 100)


@pytest.mark.parametrize(
    "words",
    [
        ["train.anchors=16384"],
        ["--card", "rtx-4090"],
        ["--card", "a100-40gb", "paper", "data.pack_tokens=131072"],
    ],
)
def test_advice_fits_when_it_is_followed(config_alone, words):
    given = "--tokens", "1e8", *words
    advice = (result := planned(config_alone, *given))["advice"]
    assert result["best"] is None
    line = invoke("plan", "--target", config_alone, *given).stdout.partition("Nothing fits.")[2]
    followed = line.splitlines()[0].partition(": ")[2].split()
    assert planned(config_alone, *given, *followed, "--gpus", advice["gpus"])["run"]["fits"]


@pytest.mark.parametrize("words", [[], ["paper"], ["--card", "a100"], ["--hosts", 2]])
def test_a_run_takes_the_best_split(config_alone, words):
    result = planned(config_alone, "--tokens", "1e8", "--gpus", 8, *words)
    halves = result["splits"][3]
    assert result["run"] == result["best"] and halves["target_gpus"] == halves["drafter_gpus"]
    assert result["run"]["tokens_per_s"] > halves["tokens_per_s"]


def test_jax_leaves_torch_room_for_long_packs_and_both_must_fit(config_alone):
    def run(tokens, card):
        given = "--tokens", "1e8", "--target-gpus", 0, "--drafter-gpus", 1, "--card", card
        return planned(
            config_alone,
            *given,
            "drafter.layers=5",
            "train.anchors=512",
            f"data.pack_tokens={tokens}",
            "train.packs_per_step=4",
        )

    short, long = (run(tokens, "h100")["run"] for tokens in (4096, 32768))
    features_gib = 4 * 4 * 32768 * 5 * 4096 * 2 / 2**30  # four steps of four packs
    assert short["jax_share"] > 0.85 and long["fits"]
    assert 79 * (1 - long["jax_share"]) > features_gib + 2.3 > 79 * 0.2
    # The sum is within 95% of this card, but leaves the driver nothing.
    figures = f"memory={short['drafter_gib'] / 0.94 * 2**30 / 1e9},tflops=989,bandwidth=3350"
    assert not run(4096, figures)["run"]["fits"]


def test_experts_are_planned_as_eager_on_cards_that_cannot_graph_them(tmp_path):
    import transformers

    transformers.Qwen3MoeConfig().save_pretrained(tmp_path)
    given = "plan", "--target", tmp_path, "--tokens", "1e8", "data.answers=keep", "--card"
    assert "runs eagerly, at about 60%" in invoke(*given, "a100").stdout
    assert "eagerly" not in invoke(*given, "h100").stdout


def test_the_card_is_the_one_found_or_any_by_its_figures(config_alone, monkeypatch):
    monkeypatch.setattr("dflash_jax.commands.plan.gpu_name", lambda: "NVIDIA L40S")
    found = planned(config_alone, "--tokens", "1e8")
    figures = "memory=47.24464,tflops=362,bandwidth=864"
    assert found["card"] == "l40s"
    assert planned(config_alone, "--tokens", "1e8", "--card", figures)["job"] == found["job"]
    for card in ("memory=48", "memory=nan,tflops=1,bandwidth=1", "voodoo"):
        assert FIGURES in refusal("plan", "--target", config_alone, "--card", card)


def test_the_speed_ups_follow_the_break_even_the_load_and_the_context(tiny, qwen3_8b):
    def speedups(*words):
        result = json.loads(plan(tiny, qwen3_8b, "--json", "--concurrency", "1,200", *words))
        return result, {(x["accept_length"], x["concurrency"]): x for x in result["speedups"]}

    result, short = speedups("--context", 200)
    assert list(short) == [(length, n) for length in (2, 3, 4, 6) for n in (1, 200)]
    [whole] = (x for x in result["break_even"] if (x["concurrency"], x["tokens"]) == (1, 15))
    assert short[6, 1]["speedup"] == pytest.approx(6 / whole["accept_length"], rel=0.01)
    assert short[2, 200]["speedup"] < 1 < short[2, 1]["speedup"]
    assert short[3, 200]["tokens"] < short[3, 1]["tokens"]
    assert speedups("--context", 8000)[1][3, 200]["speedup"] > short[3, 200]["speedup"]
    text = plan(tiny, qwen3_8b, "--context", 200)
    assert "context of 200 tokens" in text and "speed-up at τ = 6" in text and "arXiv" in text


def test_servers_are_paid_for_and_their_command_fits_the_gpus(qwen3_8b):
    def planned(servers, card="h100", **more):
        settings = {"target.servers": [f"http://127.0.0.1:{n + 1}" for n in range(servers)]}
        return dflash_jax.plan_run(qwen3_8b, card=card, tokens=1e8, settings=settings, **more)

    one, three = planned(1, price=2), planned(3, gpus=8)
    assert (one["gpus"], three["run"]["target_gpus"], three["run"]["drafter_gpus"]) == (2, 3, 5)
    assert one["job"]["cost"] == pytest.approx(2 * 2 * one["job"]["seconds"] / 3600, abs=0.01)
    rates = [result["job"]["written_tokens_per_s"] for result in (one, three)]
    assert rates[1] == pytest.approx(3 * rates[0], abs=2) and one["run"]["reuse"] > 5
    small = planned(1, "memory=6,tflops=100,bandwidth=500")  # for 16.4 GB of weights
    assert "--tensor-parallel-size 4" in small["feature_server"] and small["gpus"] == 5
    assert "--tensor-parallel-size" not in one["feature_server"]
