"""Targets that see: tokens, features and answers against transformers' own, and whole runs."""

import io
import json
import threading

import numpy as np
import PIL.Image
import pytest
import torch

from dflash_jax.config.keys import build
from dflash_jax.config.sampler import Sampler
from dflash_jax.data.chats import Forms
from dflash_jax.data.packs import make_pack
from dflash_jax.data.sample import sample_documents
from dflash_jax.data.sources import find_data
from dflash_jax.decoding import Sampling
from dflash_jax.decoding.choice import choose_decoder
from dflash_jax.decoding.continuous import ContinuousDecoder
from dflash_jax.decoding.interface import Demand, Request
from dflash_jax.evaluation.replay import Replay
from dflash_jax.features.choice import choose_extractor
from dflash_jax.target.info import target_of
from dflash_jax.target.load import Target
from dflash_jax.target.verify.sight import image_prompt
from dflash_jax.target.vision import Vision
from tests import mock_vllm
from tests.command_line import PAPER, arguments, invoke, metrics, refusal, saved, train
from tests.decoding.test_decoding import answered, devices
from tests.mock_engines import Engine
from tests.mock_server import written
from tests.seeing import KINDS, asking, picture, save_seeing_target
from tests.tiny_models import chat, write_rows

PROMPTS = [(1, "What?"), ("Only text",), ("First ", 2, " then ", 3, "?"), (4, "What?")]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    return {kind: save_seeing_target(folder / kind, kind) for kind in KINDS}


def loaded(folder, gpus):
    config = build({"target.model": str(folder), "target.vision": True})
    info = target_of(config.target)
    return Target.load(info, gpus, "fp32"), info.encoder(config.data, 512)


def own_inputs(target, parts):
    """As transformers' processor makes them from the rendered chat."""
    content = [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image"} for x in parts
    ]
    text = target.info.tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
    )
    pictures = [PIL.Image.open(io.BytesIO(picture(x))) for x in parts if isinstance(x, int)]
    more = {"images": [pictures]} if pictures else {}
    processor = target.info.vision._processor
    return processor(text=[text], **more, add_special_tokens=False, return_tensors="pt").to(
        target.device
    )


def prompts_of(encoder):
    return [encoder.prompt(Forms().example_of([asking(*parts)])) for parts in PROMPTS]


@devices
@pytest.mark.parametrize("kind", KINDS)
def test_packed_documents_get_the_inputs_of_the_models_own_layers(models, kind, gpus):
    target, encoder = loaded(models[kind], gpus)
    documents = [(np.array(x), np.ones(len(x), bool)) for x in prompts_of(encoder)]
    pack = make_pack(documents, 512)
    extractor, rows, seen = choose_extractor(target, [0, 2, 4], 512, compiled=False), [], {}
    target.layers[0].input_layernorm.register_forward_hook(lambda _, x, y: rows.append(len(y)))
    found = extractor.features(pack)
    assert rows == [1, 3] and len({len(tokens) for tokens, _ in documents}) == 4
    for n in (1, 3):
        target.layers[n].input_layernorm.register_forward_hook(
            lambda _, x, y, n=n: seen.update({n: x[0]})
        )
    for parts, (tokens, span) in zip(PROMPTS, pack.whole_documents(), strict=True):
        inputs = own_inputs(target, parts)
        assert target.info.plain(tokens).tolist() == inputs["input_ids"][0].tolist()
        final = target.model(**inputs, output_hidden_states=True).hidden_states[-1]
        own = torch.cat([seen[1], seen[3], final], -1)[0]
        torch.testing.assert_close(found[span], own, atol=3e-3 * own.std().item(), rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_has_the_same_inputs_when_the_tokenizer_names_no_padding(models, kind):
    target, encoder = loaded(models[kind], [])
    info, (first, _, second, _) = target.info, prompts_of(encoder)
    info.tokenizer.pad_token = None
    bare = Vision(str(models[kind]), {}, info.wrapper, info.tokenizer)
    bare.shelf = info.vision.shelf
    rows = [np.pad(first, (0, len(second) - len(first))), np.array(second)]
    given = rows, target.device, target.dtype
    torch.testing.assert_close(bare.inputs(*given), info.vision.inputs(*given), atol=0, rtol=0)
    assert info.tokenizer.pad_token is None


@devices
@pytest.mark.parametrize("kind", KINDS)
def test_answers_about_images_are_those_of_each_prompt_alone(models, kind, gpus):
    target, encoder = loaded(models[kind], gpus)
    decoder = choose_decoder(target, Demand(512, rows=3))
    assert (type(decoder) is ContinuousDecoder) == (kind != "gemma4"), decoder.description
    found = answered(decoder, [Request(x, 12, frozenset({0})) for x in prompts_of(encoder)])
    for parts, answer in zip(PROMPTS, found, strict=True):
        inputs = own_inputs(target, parts)
        whole = target.model.generate(**inputs, max_new_tokens=12, eos_token_id=0, pad_token_id=0)
        assert answer == whole[0, inputs["input_ids"].shape[1] :].tolist()
    assert found[0] != found[3]


def test_answers_about_images_end_while_later_images_still_wait(models, monkeypatch):
    monkeypatch.setattr("dflash_jax.decoding.continuous._MOST_PICTURED", 2)
    target, encoder = loaded(models["qwen3_vl"], [])
    decoder, (pictured, text, *_) = choose_decoder(target, Demand(512, rows=8)), prompts_of(encoder)
    for prompt in [text] * 3 + [pictured] * 5:
        decoder.add(Request(prompt, 1, frozenset()))
    ended = []
    while decoder.busy:
        decoder.launch()
        ended.append(len(decoder.collect()))
    assert ended == [5, 2, 1]


def threads_that_make_pixels(vision, monkeypatch):
    made = []

    def pixels(names, make=vision._pixels):
        made.append(threading.current_thread().name)
        return make(names)

    monkeypatch.setattr(vision, "_pixels", pixels)
    return made


def test_a_sampled_replay_has_its_pixels_made_ahead_and_once(models, monkeypatch):
    target, _ = loaded(models["qwen3_vl"], [])
    prompts = [image_prompt(target.info, seed) for seed in range(20)]
    made = threads_that_make_pixels(target.info.vision, monkeypatch)
    Replay.of(target, prompts, [[9, 10]] * 20, 512, Sampling(2, 512, Sampler(temperature=1)))
    assert len(made) == 20 and all(name.startswith("images") for name in made)


def test_the_decoder_never_makes_pixels_itself_and_has_later_ones_begun(models, monkeypatch):
    target, _ = loaded(models["qwen3_vl"], [])
    decoder, vision = choose_decoder(target, Demand(512, rows=2)), target.info.vision
    prompts = [image_prompt(target.info, seed) for seed in range(5)]
    made = threads_that_make_pixels(vision, monkeypatch)
    for prompt in prompts:
        decoder.add(Request(prompt, 2, frozenset()))
    decoder.launch()
    assert len(vision._begun) == 3
    decoder.collect()
    while decoder.busy:
        decoder.launch()
        decoder.collect()
    assert len(made) == 5 and all(name.startswith("images") for name in made)


@pytest.fixture
def asked(models, tmp_path):
    """Prompts with a picture in a file, and some without."""
    for n in range(12):
        (tmp_path / f"{n}.png").write_bytes(picture(n))
    (tmp_path / "11.png").write_bytes(picture(11)[:200])
    rows = [{"prompt": "What?", "image": f"{n}.png"} for n in range(12)] + [{"prompt": "Text?"}]
    changes = {
        "target.model": models["qwen3_vl"],
        "data.path": write_rows(tmp_path / "in.jsonl", rows),
    }
    return (
        PAPER
        | changes
        | {"generate.max_new_tokens": 12, "drafter.target_layers": "0,2", "data.pack_tokens": 256}
    )


def test_a_run_writes_trains_resumes_and_is_evaluated_on_images(tiny, asked, tmp_path):
    output = train(tiny, out := tmp_path / "run", asked | {"train.steps": 2}).stdout
    assert "data: 100% of" in output and "skipped (bad_image)" in output
    rows = written(out / "model-written.jsonl")
    assert len(rows) == 12 and rows[0]["messages"][0] == asking(0, "What?")
    assert invoke("train", "--out", out, "train.steps=3").exit_code == 0
    assert invoke("masks", out, "--attention", "--out", tmp_path / "masks").exit_code == 0

    kept = asked | {"data.path": out / "model-written.jsonl", "train.steps": 2}
    assert (
        "tokenizer, template"
        not in train(tiny, tmp_path / "cached", kept | {"data.feature_cache": True}).stdout
    )
    np.testing.assert_allclose(metrics(tmp_path / "cached"), metrics(out)[:2], rtol=1e-4)

    with Engine("vllm") as engine:
        given = (
            "--data",
            out / "model-written.jsonl",
            "--max-new-tokens",
            8,
            "--prompts",
            4,
            "--json",
        )
        result = json.loads(
            invoke("bench", "--server", engine.url, "--drafter", out, *given).stdout
        )
    assert engine.bodies[0]["messages"] == [asking(0, "What?")]
    assert result["results"][0]["replay_accept_length"] >= 1


def test_an_image_that_has_changed_is_other_data_and_a_text_drafter_adapts(tiny, asked, tmp_path):
    rows = [chat(f"<image>{n}?", "abcabc") | {"image": f"{n}.png"} for n in range(8)]
    chats = asked | {"data.path": write_rows(tmp_path / "chats.jsonl", rows), "train.steps": 1}
    train(tiny, tmp_path / "text", chats | {"data.path": tiny / "chats.jsonl"})
    train(tiny, tmp_path / "run", chats | {"drafter.init_from": tmp_path / "text"})
    (tmp_path / "3.png").write_bytes(picture(33))
    assert "trained on other data" in refusal("train", "--out", tmp_path / "run")
    blind = invoke(
        "train", *arguments(tiny, tmp_path / "blind", chats | {"target.model": tiny / "model"})
    )
    assert "8 not_text" in blind.stderr


def test_drills_and_refreshers_go_with_images_behind_a_lead(
    tiny, asked, tmp_path, catches_on, monkeypatch
):
    monkeypatch.setattr("dflash_jax.data.packs._LEAST_LEAD", 2)
    rows = [chat(f"<image>{n}?", "abcabc") | {"image": f"{n}.png"} for n in range(8)]
    chats = {"data.path": write_rows(tmp_path / "chats.jsonl", rows), "drafter.window": 18}
    output = train(tiny, tmp_path / "run", asked | chats | {"train.drills": True, "train.steps": 7})
    assert output.stdout.count("drills: lesson") == 2
    assert saved(tmp_path / "run", 7)["optimizer"]["count"] == 7 + 1


@pytest.mark.parametrize("answer", [None, 12])
@pytest.mark.parametrize("kind", KINDS)
def test_a_sample_counts_the_processors_rows_and_pixels(models, kind, answer, tmp_path):
    target, encoder = loaded(models[kind], [])
    rows = [{"messages": [asking(*x), {"role": "assistant", "content": "abc"}]} for x in PROMPTS]
    data = find_data("data.path", str(write_rows(tmp_path / "in.jsonl", rows)))
    for parts, found in zip(PROMPTS, sample_documents(data, encoder, answer), strict=True):
        own = own_inputs(target, parts)
        assert found.image_tokens == (own["input_ids"] == target.info.vision.token).sum()
        assert found.image_values == own.get("pixel_values", torch.zeros(0)).numel()


def test_a_plan_counts_the_images_of_its_data(asked, monkeypatch):
    def answering_seconds():
        given = "--target", asked["target.model"], "--data", asked["data.path"], "--json"
        return json.loads(invoke("plan", *given).stdout)["job"]["parts_seconds"]["answers"]

    assert answering_seconds() == 0
    monkeypatch.setattr("dflash_jax.planning.images._LAUNCHING", 1)
    assert answering_seconds() == pytest.approx(11 * 4, rel=0.1)  # pictures and layers


def test_a_chat_is_never_cut_inside_an_image(models):
    _, encoder = loaded(models["qwen3_vl"], [])
    answer = {"role": "assistant", "content": "Yes, it is."}
    row = Forms().example_of([asking(1, "?"), answer, asking(2, "?"), answer])
    [(whole, _)], _ = encoder.documents(row)
    encoder.max_length = np.flatnonzero(whole < 0)[-2]
    [(tokens, supervised)], is_cut = encoder.documents(row)
    assert is_cut and supervised[-1] and encoder.decode(tokens).endswith("is.<|im_end|>")


def test_servers_are_sent_the_images_and_give_the_same_run(tiny, asked, tmp_path):
    rows = [chat(f"<image>{n}?", "abcabc") | {"image": f"{n}.png"} for n in range(8)]
    chats = asked | {
        "data.path": write_rows(tmp_path / "chats.jsonl", rows),
        "serving.temperature": 0,
    }
    train(tiny, tmp_path / "here", chats)
    target, _ = loaded(chats["target.model"], [])
    with mock_vllm.serving(
        chats["target.model"],
        [1, 3, 4],
        tmp_path,
        positions=1024,
        processor=target.info.vision._processor,
    ) as server:
        train(
            tiny, tmp_path / "served", chats | {"target.servers": server.url, "generate.retries": 0}
        )
    for key in ("loss", "eval_accept_length"):
        np.testing.assert_allclose(
            *(metrics(tmp_path / x, key) for x in ("served", "here")), rtol=1e-4
        )
