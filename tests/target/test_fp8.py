"""target.precision=fp8. torch multiplies in fp8 on a CPU too, where only the refusal is lifted."""

import dataclasses

import numpy as np
import pytest
import torch
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import dflash_jax
from dflash_jax.target import fp8
from dflash_jax.target.checks import choose_extractor
from dflash_jax.target.decoding.choice import choose_decoder
from dflash_jax.target.decoding.interface import Demand
from dflash_jax.target.features import Graphed, Packed
from dflash_jax.target.info import read_target
from dflash_jax.target.load import Target
from tests.commands import SMALL, arguments, refusal
from tests.numeric import assert_close
from tests.target.test_families import quantize
from tests.tiny_models import HYBRID, save_target

# e4m3 keeps 3 bits of mantissa, so a cast is off by 0.21·2⁻³ in the mean square.
CAST = 0.0265
FP8 = {"target.precision": "fp8"}


@pytest.fixture(params=[[], pytest.param([0], marks=pytest.mark.gpu)], ids=str)
def gpus(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(fp8, "require_cards", lambda gpus: None)
        monkeypatch.setattr(
            FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None
        )
    elif torch.cuda.get_device_capability(0) < (8, 9):
        pytest.skip("needs sm89")
    return request.param


def load(folder, gpus, in_fp8):
    info = dataclasses.replace(read_target(str(folder), False), in_fp8=in_fp8)
    return Target.load(info, gpus, "bf16")


def test_a_product_follows_float64_whatever_the_size_of_each_row(gpus):
    torch.manual_seed(0)
    sizes = torch.logspace(-6, 4, 48)[:, None]
    x, weight = (torch.randn(48, 176) * sizes).bfloat16(), (torch.randn(48, 176) * sizes).bfloat16()
    x[5], device = 0, "cuda" if gpus else "cpu"
    ours = fp8.Fp8Linear(weight.to(device), None)(x.to(device)[None])[0].cpu().double()
    scales = sizes * sizes.T
    assert_close(ours / scales, x.double() @ weight.double().T / scales, 1.1 * CAST * 2**0.5)
    assert not ours[5].any()


@pytest.mark.parametrize(("kind", "options"), [("qwen2", {}), ("qwen3_5_text", HYBRID)])
def test_features_and_answers_take_the_fast_ways_and_stay_near_bf16s(tmp_path, gpus, kind, options):
    folder = save_target(tmp_path, kind, **options, initializer_range=0.05)
    plain, target = load(folder, gpus, False), load(folder, gpus, True)
    assert target.layers[0].mlp.up_proj.weight.element_size() == 1 < target.head.element_size()
    assert (target.fingerprint, target.checksum) == (plain.fingerprint, plain.checksum)
    assert target.identity != plain.identity  # so caches of features and answers are kept apart

    extractor = choose_extractor(target, (0, 2), 128, None)
    assert type(extractor) is (Graphed if gpus else Packed)
    pack = np.arange(3, 131), np.arange(128) % 50
    ours, own = (x(*pack).float().cpu() for x in (extractor, Packed(plain, (0, 2))))
    assert CAST / 4 < (ours - own).norm() / own.norm() < 4 * CAST
    assert choose_decoder(target, Demand(64, 4)).description.startswith("continuous batching")


def test_an_fp8_checkpoint_is_never_expanded_and_is_known_as_the_same_model(
    tmp_path, gpus, monkeypatch
):
    def as_fp8(name, weight):
        scales = torch.rand([size // 16 for size in weight.shape]) / 64
        values = (weight * 64).to(torch.float8_e4m3fn)
        return "_proj" in name and {name: values, f"{name}_scale_inv": scales}

    def watched(model, *rest, convert=fp8.convert):
        loaded.append(model.model.layers[0].mlp.up_proj.weight.element_size())
        return convert(model, *rest)

    options = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    quantize(folder := save_target(tmp_path), options, as_fp8)
    loaded = []
    monkeypatch.setattr(fp8, "convert", watched)
    expanded, kept = load(folder, gpus, False), load(folder, gpus, True)
    assert loaded == [1]
    assert (kept.fingerprint, kept.checksum) == (expanded.fingerprint, expanded.checksum)
    ours, own = (x.layers[3].mlp.down_proj for x in (kept, expanded))
    assert_close((ours.weight.float() * ours.scales.T).cpu(), own.weight.float().cpu(), 1.1 * CAST)
    assert kept.final_states(np.arange(3, 30)).isfinite().all()


@pytest.mark.gpu
def test_a_run_in_fp8_resumes_in_bf16(tiny, tmp_path):
    given = tiny / "model", tiny / "chats.jsonl", tmp_path
    dflash_jax.train_drafter(*given, settings=SMALL | FP8)
    assert "in fp8" in (tmp_path / "train.log").read_text()
    longer = SMALL | {"target.precision": None, "train.steps": 6}
    assert dflash_jax.train_drafter(*given, settings=longer).step == 6


@pytest.mark.parametrize(
    ("command", "more", "message"),
    [
        ("train", [], "needs a GPU of sm89 or later"),
        ("generate", [], "needs a GPU of sm89 or later"),
        ("plan", ["--card", "a100"], "not a100"),
        ("plan", ["target.dtype=fp32"], "goes with target.dtype=bf16"),
        ("plan", ["target.servers=http://127.0.0.1:9"], "--quantization fp8"),
    ],
)
def test_it_is_refused_where_it_cannot_run(tiny, tmp_path, command, more, message):
    assert message in refusal(command, *arguments(tiny, tmp_path / "run", FP8), *more)
    assert not (tmp_path / "run" / "config.yaml").exists()


def test_a_mixture_of_experts_is_pointed_to_servers(tiny, tmp_path):
    folder = save_target(tmp_path / "model", "qwen3_moe", num_experts=4, num_experts_per_tok=2)
    words = arguments(tiny, tmp_path / "run", FP8 | {"target.model": folder})
    assert "does not cover experts" in refusal("plan", *words)
