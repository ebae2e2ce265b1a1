"""The fused modules against transformers' own, and their kernels against float64."""

import numpy as np
import pytest
import torch

from dflash_jax.features.extractors import Packed
from dflash_jax.target import fused
from dflash_jax.target.fused.reference import Norm
from tests.features.test_extractors import FAMILIES, load, one_by_one, pack
from tests.numeric import assert_close
from tests.tiny_models import EXPERTS, HYBRID, SLIDING, save_target

devices = pytest.mark.parametrize("gpus", [[], pytest.param([0], marks=pytest.mark.gpu)], ids=str)
ALL, BOTH, NORMS = {"RMSNorm", "MLP", "Attention"}, {"RMSNorm", "MLP"}, {"RMSNorm"}
MIXTURE = {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
FUSED = {
    "llama": ({"attention_bias": True, "mlp_bias": True}, ALL),
    "granite": ({"attention_multiplier": 0.1, "residual_multiplier": 0.5}, ALL),
    "mistral": ({"sliding_window": 30}, ALL),
    "mixtral": ({"sliding_window": 30, "num_local_experts": 4, **EXPERTS}, ALL - {"MLP"}),
    "qwen2": (FAMILIES["qwen2"][0], ALL),
    "qwen2_moe": (MIXTURE | EXPERTS, ALL),
    "qwen3": ({"use_sliding_window": True, **SLIDING}, ALL),
    "qwen3_moe": (FAMILIES["qwen3_moe"][0] | {"mlp_only_layers": [1]}, ALL),
    "qwen3_5_moe_text": (HYBRID | MIXTURE | EXPERTS, BOTH),
    "smollm3": ({}, BOTH),
    "gemma3_text": (SLIDING, NORMS),
}


@devices
@pytest.mark.parametrize("kind", FUSED)
def test_fused_modules_give_the_models_own_states(tmp_path, gpus, kind):
    changes, parts = FUSED[kind]
    target = load(save_target(tmp_path, kind, **changes), gpus)
    names = {type(module).__name__ for module in target.fused_forwards}
    assert {part for part in ALL if any(name.endswith(part) for name in names)} == parts
    with fused.fusing(target.fused_forwards):
        ours = Packed(target, (0, 2))(*pack()).cpu()
    assert not any("forward" in vars(module) for module in target.model.modules())
    assert_close(ours, one_by_one(target, pack()[0]), 1e-4)


def test_an_mlp_with_another_activation_runs_its_own_code(tmp_path):
    target = load(save_target(tmp_path, "llama", hidden_act="gelu"))
    assert target.layers[0].mlp not in target.fused_forwards


@devices
@pytest.mark.parametrize(("heads", "size", "inner"), [(9, 96, 1536), (32, 128, 12288)])
def test_each_operation_in_bf16_at_real_shapes(gpus, heads, size, inner):
    torch.manual_seed(0)
    device = torch.device("cuda" if gpus else "cpu")
    run = fused.operations(device)

    def drawn(*shape):
        x = torch.randn(shape).bfloat16()
        return x.to(device, copy=True), x.double().numpy()

    def normed(x, weight):
        return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 0.1) * (1 + weight)

    for width in (size, heads * size):
        (x, x64), (weight, weight64) = drawn(37, width), drawn(width)
        ours = run.normed(x, Norm(weight, 0.1, 1.0))
        assert_close(ours.float().cpu(), normed(x64, weight64), 1e-2)

    (q, k), (q64, k64) = zip(drawn(5, heads, size), drawn(5, 3, size), strict=True)
    weights, weights64 = zip(drawn(size), drawn(size), strict=True)
    angles = torch.randn(5, size // 2)
    cos, sin = (f(angles).repeat(1, 2).to(device) for f in (torch.cos, torch.sin))
    run.rotate(q, k, cos, sin, tuple(Norm(weight, 0.1, 1.0) for weight in weights))
    for ours, x64, weight64 in zip((q, k), (q64, k64), weights64, strict=True):
        real, imaginary = np.split(normed(x64, weight64), 2, -1)
        turned = (real + 1j * imaginary) * np.exp(1j * angles.numpy())[:, None]
        assert_close(ours.float().cpu(), np.concatenate([turned.real, turned.imag], -1), 1e-2)

    (gate, gate64), (up, up64) = drawn(7, inner), drawn(7, inner)
    exact = gate64 / (1 + np.exp(-gate64)) * up64
    assert_close(run.gated(gate, up).float().cpu(), exact, 1e-2)
    values, scales = run.gated_in_fp8(gate, up)
    np.testing.assert_allclose((values.float() * scales).cpu(), exact, rtol=1 / 16, atol=1e-4)
