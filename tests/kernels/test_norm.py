"""The plain and fused norms against torch in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from dflash_jax.drafter.rope import frequencies
from dflash_jax.kernels.norm import Rotation, reference
from tests.numeric import assert_close, with_gradients

PRECISIONS = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.float32, 1e-5), (jnp.bfloat16, 1e-2)], ids=["fp32", "bf16"]
)


def in_float64(function, cotangents, *inputs):
    inputs = [torch.tensor(np.float64(x), requires_grad=True) for x in inputs]
    outputs = function(*inputs)
    gradients = torch.autograd.grad(
        outputs, inputs, [torch.tensor(np.float64(c)) for c in cotangents]
    )
    return [x.detach().numpy() for x in (*outputs, *gradients)]


def norm(x, weight):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, 1e-6)


@PRECISIONS
@pytest.mark.parametrize("shape", [(4, 8, 576), (13, 5120)])
def test_add_norm(kernels, shape, dtype, tolerance):
    rng = np.random.default_rng(0)
    x, update, *cotangents = rng.normal(size=(4, *shape)).astype(dtype)
    weight = rng.normal(size=shape[-1]).astype(dtype)

    def twice(x, update, weight):
        total, normed = kernels.add_norm(x, update, weight, 1e-6)
        return total, kernels.add_norm(normed, None, weight, 1e-6)[1]

    ours = with_gradients(twice, tuple(cotangents), x, update, weight)
    expected = in_float64(
        lambda x, u, w: (x + u, norm(norm(x + u, w), w)), cotangents, x, update, weight
    )
    assert_close(ours, expected, tolerance)


@PRECISIONS
@pytest.mark.parametrize("shape", [(6, 4, 8, 128), (11, 3, 64), (5, 2, 24)])
def test_norm_rotate(kernels, shape, dtype, tolerance):
    rng, dim = np.random.default_rng(0), shape[-1]
    x, cotangent = rng.normal(size=(2, *shape)).astype(dtype)
    weight, positions = rng.normal(size=dim).astype(dtype), rng.integers(50, size=shape[:-2])
    rotation = Rotation.at(jnp.array(positions), *frequencies(dim, 1e4, None))
    turn = np.exp(1j * positions[..., None, None] / 1e4 ** (np.arange(0, dim, 2) / dim))

    def as_complex_numbers(x, weight):
        turned = torch.complex(*norm(x, weight).chunk(2, -1)) * torch.tensor(turn)
        return (torch.cat([turned.real, turned.imag], -1),)

    ours = with_gradients(
        lambda x, w: kernels.norm_rotate(x, w, rotation, 1e-6), cotangent, x, weight
    )
    assert_close(ours, in_float64(as_complex_numbers, [cotangent], x, weight), tolerance)


def test_angles_at_position_30000_survive_bf16():
    angles = 30_000 / 1e6 ** (np.arange(0, 128, 2) / 128)
    x = jnp.concatenate([jnp.ones((1, 1, 64)), jnp.zeros((1, 1, 64))], -1).astype(jnp.bfloat16)
    rotation = jax.jit(lambda p: Rotation.at(p, *frequencies(128, 1e6, None)))(jnp.array([30_000]))
    out = np.float64(reference.norm_rotate(x, jnp.ones(128, jnp.bfloat16), rotation, 1e-6))[0, 0]
    assert np.abs(np.angle((out[:64] + 1j * out[64:]) / np.exp(1j * angles))).max() < 1e-2
