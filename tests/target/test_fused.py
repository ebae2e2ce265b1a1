import numpy as np
import pytest
import torch

from dflash_jax.target.checks import choose_extractor, relative_errors
from dflash_jax.target.features import Fused, Packed
from dflash_jax.target.fused import FusedLayers, can_fuse
from tests.interpreter import interpret_torch_launches
from tests.numeric import assert_close
from tests.target.test_features import load, one_by_one, pack
from tests.tiny_models import GEMMA4, save_target

SCALED = {"factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 1e4}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3, "hidden_size": 48, "num_attention_heads": 6},
    "mistral": {"sliding_window": None, "num_key_value_heads": 4, "head_dim": 64},
    "qwen2": {"rope_parameters": {"rope_type": "yarn", **SCALED}, "rms_norm_eps": 0.1},
    "qwen3": {"head_dim": 128, "num_key_value_heads": 1, "rms_norm_eps": 0.1},
}


def load_with_biases(folder, *where):
    """transformers starts them at zero."""
    target = load(folder, *where)
    for name, weight in target.model.named_parameters():
        if name.endswith("bias"):
            weight.copy_(torch.linspace(-1, 1, len(weight)))
    return target


@pytest.mark.parametrize("kind", FAMILIES)
def test_fused_layers_give_each_document_the_models_own_states(tmp_path, monkeypatch, kind):
    interpret_torch_launches(monkeypatch)
    save_target(tmp_path, kind, **FAMILIES[kind], num_hidden_layers=2)
    assert can_fuse(load(tmp_path, (), "bf16"), {None})
    target = load_with_biases(tmp_path)
    found = FusedLayers(target, (0, 2))(*map(torch.tensor, pack()))
    assert_close(found, one_by_one(target, pack()[0], (1, 2)), 1e-4)


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_the_first_launches_are_of_the_very_kernels_of_a_pass(tmp_path, monkeypatch, kind):
    def record(self, *arguments, grid, warmup, **named):
        values = [getattr(x, "dtype", x) for x in (*arguments, *named.values())]
        launched.append((self.fn.__name__, grid, *values))

    launched = []
    monkeypatch.setattr("triton.runtime.jit.JITFunction.run", record)
    layers = FusedLayers(load(save_target(tmp_path, kind, **FAMILIES[kind]), (), "bf16"), (0, 2))
    tokens, positions = (torch.tensor(x, dtype=torch.long) for x in pack())
    for launch in layers.first_launches(len(tokens)):
        launch()
    layers(tokens, positions)
    assert len(set(launched[:4])) == 4 and set(launched[:4]) == set(launched[4:])


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"attention_bias": True}),
        ("llama", {"mlp_bias": True}),
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"head_dim": 24}),
        ("llama", {"hidden_size": 1040}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
        ("mistral", {"sliding_window": 400}),
        ("granite", {}),
        ("gemma4_text", GEMMA4),
    ],
)
def test_what_the_kernels_do_not_compute_is_left_to_the_models_layers(tmp_path, kind, changes):
    target = load(save_target(tmp_path, kind, **changes), (), "bf16")
    (packed := Packed(target, (0, 2)))(*pack())
    assert not can_fuse(target, packed.windows)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", FAMILIES)
def test_on_a_gpu_they_are_as_close_to_float32_as_the_models_own(tmp_path, kind):
    save_target(tmp_path, kind, **FAMILIES[kind], initializer_range=0.1)
    target = load_with_biases(tmp_path, [0], "bf16")
    extractor = choose_extractor(target, (0, 2, 4), 300, None)
    assert type(extractor) is Fused
    packs = [pack(seed) for seed in range(3)]
    ours = torch.cat([extractor(*each).cpu() for each in packs])
    own = torch.cat([one_by_one(target, tokens, (1, 3, 4)) for tokens, _ in packs])
    target.model.float()
    exact = torch.cat([one_by_one(target, tokens, (1, 3, 4)) for tokens, _ in packs])
    errors = [relative_errors(found, exact).numpy() for found in (ours, own)]
    assert np.mean(errors[0]) < 1.2 * np.mean(errors[1]) and errors[0].max() < 2 * errors[1].max()
