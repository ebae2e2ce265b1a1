import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dflash_jax.kernels import fp8
from tests.numeric import assert_close, with_gradients


@pytest.mark.parametrize("shape", [(256, 384), (5, 48)])
@pytest.mark.parametrize("size", [1e-12, 1.0, 448.0, 3e7])
def test_quantizing_equals_rounding_by_ml_dtypes(kernels, shape, size):
    x = (np.random.default_rng(0).uniform(-1, 1, shape) * size).astype(jnp.bfloat16)
    q = kernels.quantize(jnp.array(x), fp8.E4M3)
    scale = 2.0 ** np.ceil(np.log2(np.abs(np.float64(x)).max() / 448))
    expected = np.float32((np.float32(x) / np.float32(scale)).astype(fp8.E4M3))
    assert q.scale == scale
    np.testing.assert_array_equal(np.float32(q.values), expected)
    np.testing.assert_array_equal(np.float32(q.transposed), expected.T)


def linear_and_gradients(x, weight, d_out, kernels):
    quantized = kernels.quantize(jnp.array(weight), fp8.E4M3)
    return with_gradients(lambda x, w: fp8.linear(kernels, x, w, quantized), d_out, x, weight)


@pytest.mark.parametrize("rows", [256, 17])
def test_linear_is_close_to_float64(kernels, rows):
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(rows, 128)), rng.normal(size=(384, 128)) * 0.02
    d_out = rng.normal(size=(rows, 384)) * 1e-7
    ours = linear_and_gradients(*(a.astype(jnp.bfloat16) for a in (x, weight, d_out)), kernels)
    assert_close(ours, (x @ weight.T, d_out @ weight, d_out.T @ x), 7e-2)


def test_zeros_stay_zeros_and_overflow_stays_visible(kernels):
    zeros, ones = jnp.zeros((128, 128), jnp.bfloat16), jnp.ones((128, 128), jnp.bfloat16)
    out, (dx, dw) = linear_and_gradients(zeros, ones, zeros, kernels)
    assert not (out.any() or dx.any() or dw.any())
    for bad in (jnp.inf, jnp.nan):
        out, _ = linear_and_gradients(ones.at[3, 5].set(bad), ones, ones, kernels)
        assert not jnp.isfinite(out).all()


@pytest.mark.parametrize("outlier", [1, 40], ids=["guess holds", "an unsampled row is huge"])
def test_swiglu_is_close_to_float32(kernels, outlier):
    rng = np.random.default_rng(0)
    x, d_out = rng.normal(size=(2, 256, 128))
    x[7] *= outlier
    weights = [rng.normal(size=shape) * 0.1 for shape in [(384, 128), (384, 128), (128, 384)]]
    x, d_out, *weights = (jnp.array(a, jnp.bfloat16) for a in (x, d_out, *weights))
    quantized = [kernels.quantize(w, fp8.E4M3) for w in weights]
    ours = with_gradients(lambda x, w: fp8.swiglu(kernels, x, w, quantized), d_out, x, weights)

    def plain(x, w):
        return (jax.nn.silu(x @ w[0].T) * (x @ w[1].T)) @ w[2].T

    wide = jax.tree.map(np.float32, (d_out, x, weights))
    assert_close(ours, with_gradients(plain, *wide), 0.14)
