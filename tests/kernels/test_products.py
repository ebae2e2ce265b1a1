import jax
import numpy as np
import pytest

from dflash_jax.kernels.products import project
from tests.numeric import assert_close


@pytest.mark.parametrize(("rows", "parts"), [(4096, 8), (3588, 4), (1025, 1), (64, 1)])
def test_a_weights_gradient_is_the_same_in_any_parts(rows, parts):
    random = np.random.default_rng(0)
    x, weight, dy = (random.normal(size=shape) for shape in [(rows, 24), (8, 24), (rows, 8)])
    y, backward = jax.vjp(project, np.float32(x), np.float32(weight))
    assert_close((y, backward(np.float32(dy))), (x @ weight.T, (dy @ weight, dy.T @ x)), 1e-5)
    assert (f"[{parts},8,24]" in str(jax.make_jaxpr(backward)(np.float32(dy)))) == (parts > 1)
