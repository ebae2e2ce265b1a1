import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from dflash_jax.drafter.weights import is_hidden_matrix
from dflash_jax.kernels import fp8
from dflash_jax.training import muon, sharding, state
from dflash_jax.training.optimizer import Optimizer, learning_rate, tap_scales
from dflash_jax.training.sharding import AXIS, SPLIT
from tests.numeric import SPEC, assert_close, assert_equal, random_weights, spec_with
from tests.steps import PLAN, Trainer, gradients, plan_with, random_pack

UNEVEN = [
    random_pack(PLAN, n, lengths) for n, lengths in enumerate([(20, 25), (7,), (48,), (6, 9)])
]
EMPTY = random_pack(PLAN, 9, lengths=())


def test_adamw_and_clipping_equal_torchs():
    import torch  # the other tests here also run where it is not installed

    plan, weights = plan_with(optimizer=Optimizer(weight_decay=0.1, clip=0.5)), random_weights(SPEC)
    tensors = {name: torch.tensor(w, requires_grad=True) for name, w in weights.items()}
    groups = [
        {"params": [w for w in tensors.values() if w.ndim == rank], "weight_decay": decay}
        for rank, decay in ((2, 0.1), (1, 0.0))
    ]
    trainer, optimizer = Trainer(plan), torch.optim.AdamW(groups, lr=1e-2)
    for pack in UNEVEN[:2]:
        _, found = gradients(plan, {n: w.detach().numpy() for n, w in tensors.items()}, [pack])
        for name, tensor in tensors.items():
            tensor.grad = torch.tensor(np.array(found[name]))
        norm = torch.nn.utils.clip_grad_norm_(tensors.values(), 0.5)
        optimizer.step()
        assert norm > 0.5 and trainer([pack]).grad_norm == pytest.approx(norm.item(), rel=1e-4)
    assert_close(trainer.arrays()["weights"], {n: w.detach() for n, w in tensors.items()}, 1e-4)


def test_the_rate_rises_then_follows_a_cosine():
    rates = [learning_rate(step, 104, 2.0, 4 / 104, "cosine") for step in range(104)]
    assert rates[:5] == [0.5, 1.0, 1.5, 2.0, 2.0]
    assert rates[54] == pytest.approx(1.0) and 0 < rates[-1] < 1e-3
    assert learning_rate(0, 1, 2.0, 0.0, "cosine") == learning_rate(0, 1, 2.0, 1.0, "wsd") == 2.0


@pytest.mark.parametrize("name", ["cosine", "linear", "wsd"])
def test_the_schedules_equal_optaxs(name):
    falling = {
        "cosine": optax.cosine_decay_schedule(2.0, 90),
        "linear": optax.linear_schedule(2.0, 0, 90),
        "wsd": optax.linear_schedule(2.0, 0, 18, transition_begin=72),
    }
    theirs = optax.join_schedules([optax.linear_schedule(0.2, 2.0, 9), falling[name]], [10])
    ours = [learning_rate(step, 100, 2.0, 0.1, name) for step in range(100)]
    np.testing.assert_allclose(ours, theirs(np.arange(100)), atol=1e-6)


def test_the_linear_and_the_stable_schedule():
    def rates(schedule):
        return [
            learning_rate(step, 104, 2.0, 4 / 104, schedule) for step in (1, 4, 29, 84, 94, 103)
        ]

    assert rates("linear") == pytest.approx([1, 2, 1.5, 0.4, 0.2, 0.02])
    assert rates("wsd") == pytest.approx([1, 2, 2, 2, 1, 0.1])


@pytest.fixture(scope="module")
def on_one_device():
    trainer = Trainer(plan_with(packs=4))
    return [trainer(UNEVEN) for _ in range(2)], trainer.arrays()


@pytest.mark.parametrize("devices", [2, 3, 4, 8])
def test_devices_accumulation_and_empty_packs_give_the_same_update(on_one_device, devices):
    empties = -4 % devices  # with 3 and 8 devices, some have no anchor at all
    trainer = Trainer(plan_with(packs=4 + empties), devices)
    metrics = [trainer(UNEVEN + [EMPTY] * empties) for _ in range(2)]
    assert_close(metrics, on_one_device[0], 1e-5)
    assert_close(trainer.arrays(), on_one_device[1], 1e-4)


def test_a_pack_without_anchors_adds_nothing():
    weights, prompt_only = random_weights(SPEC), random_pack(PLAN, 5, prompt=99)
    both = gradients(plan_with(packs=2), weights, [UNEVEN[0], prompt_only])
    assert_close(both, gradients(PLAN, weights, UNEVEN[:1]), 1e-5)


@pytest.mark.parametrize(
    "pack", [EMPTY, (UNEVEN[0][0] * np.nan, *UNEVEN[0][1:])], ids=["empty", "NaN"]
)
def test_an_empty_or_broken_step_changes_nothing(pack):
    trainer = Trainer(plan_with(optimizer=Optimizer(weight_decay=0.1, clip=0.5)))
    assert trainer(UNEVEN[:1]).applied
    before = trainer.arrays()
    metrics = trainer([pack])
    assert not metrics.applied and np.isfinite(metrics.grad_norm) == (pack is EMPTY)
    assert_equal(trainer.arrays(), before)


def test_in_bf16_small_updates_reach_float32_masters():
    plan, start = plan_with(precision="bf16"), random_weights(SPEC)
    start = {name: w if w.ndim == 2 else np.ones_like(w) for name, w in start.items()}
    trainer = Trainer(plan, weights=start)
    for n in range(20):
        if n == 10:
            trainer = Trainer(plan, saved=trainer.arrays())
        trainer([random_pack(plan, n)], rate=1e-4)
    weights, masters, (count, *moments) = trainer.state
    assert count == 20
    assert {x.dtype for x in jax.tree.leaves((masters, moments))} == {np.dtype("float32")}
    assert_equal(weights, {name: w.astype(jnp.bfloat16) for name, w in masters.items()})
    assert all((masters[name] != 1).all() for name, w in start.items() if w.ndim == 1)


# A cast that keeps m bits of mantissa is off by 0.21·2⁻ᵐ in the mean square, and such errors add in
# squares. The first matrix's gradient passes ten casts to e5m2, which dominate: 0.052·√10. In bf16
# it meets about a hundred roundings, forward and backward: 0.0016·√100.
GRADIENT_ERRORS = {"fp8": 0.165, "bf16": 0.016}
WIDE = plan_with(spec=spec_with(hidden_size=128, intermediate_size=256), anchors=30)


def matrix_gradients(precision):
    """At the start of training, where no large weight magnifies an error."""
    weights = jax.device_get(
        state.random_masters(WIDE.spec, 1, sharding.make_mesh(jax.devices()[:1]))
    )
    found = gradients(
        dataclasses.replace(WIDE, precision=precision), weights, [random_pack(WIDE, 1)]
    )
    return {name: gradient for name, gradient in found[1].items() if gradient.ndim == 2}


@pytest.fixture(scope="module")
def exact_gradients():
    return matrix_gradients("fp32")


@pytest.mark.parametrize("precision", GRADIENT_ERRORS)
def test_lower_precisions_follow_float32_in_every_matrix(exact_gradients, precision):
    assert_close(matrix_gradients(precision), exact_gradients, GRADIENT_ERRORS[precision])


def test_that_bound_catches_a_gate_whose_gradient_is_a_quarter_too_large(
    exact_gradients, monkeypatch
):
    def too_large(*args, right=fp8.gate_gradients):
        d_gate, d_up = right(*args)
        return 1.25 * d_gate, d_up

    monkeypatch.setattr(fp8, "gate_gradients", too_large)
    with pytest.raises(AssertionError, match=r"gate_proj.* is off by"):
        assert_close(matrix_gradients("fp8"), exact_gradients, GRADIENT_ERRORS["fp8"])


def test_the_step_donates_its_state_and_refuses_other_shapes():
    trainer = Trainer(plan_with(packs=4))
    old = trainer.state
    trainer(UNEVEN)
    assert all(x.is_deleted() for x in jax.tree.leaves(old))
    with pytest.raises(TypeError):
        trainer(UNEVEN[:2])


@pytest.mark.parametrize("devices", [3, 5, 7])
def test_each_device_holds_its_share_of_masters_and_moments(devices):
    spec = spec_with(hidden_size=4096, intermediate_size=12288, heads=32, kv_heads=8, head_dim=128)
    weights, *split = state.abstract_state(
        plan_with(spec=spec), sharding.make_mesh(jax.devices()[:devices])
    )
    held = sum(np.prod(x.sharding.shard_shape(x.shape)) for x in jax.tree.leaves(split))
    assert held <= 1.01 / devices * 3 * sum(w.size for w in weights.values())


def test_fresh_weights_do_not_depend_on_the_devices():
    def fresh(devices, seed):
        mesh = sharding.make_mesh(jax.devices()[:devices])
        masters = state.random_masters(SPEC, seed, mesh)
        return state.state_to_host(state.new_state(PLAN, mesh, masters))["weights"]

    weights = fresh(1, 0)
    assert_equal(fresh(3, 0), weights)
    assert np.std(weights["fc.weight"]) == pytest.approx(0.02, rel=0.1)
    assert (fresh(1, 1)["fc.weight"] != weights["fc.weight"]).all()
    assert (weights["layers.0.mlp.up_proj.weight"] != weights["layers.1.mlp.up_proj.weight"]).all()


MUON = Optimizer("muon", weight_decay=0.1, clip=0.5)


def test_muon_equals_optaxs_on_the_hidden_matrices_and_adamw_on_the_rest():
    plan, weights = plan_with(optimizer=MUON), random_weights(SPEC)
    labels = {name: "muon" if is_hidden_matrix(name) else "adam" for name in weights}
    # optax's own momentum has a bias correction that Muon's authors and torch do not use.
    orthogonal = optax.contrib.muon(
        1e-2, beta=0, nesterov=False, weight_decay=0.1, consistent_rms=0.2
    )
    hidden = optax.chain(optax.trace(0.95, nesterov=True), orthogonal)
    both = optax.partition({"muon": hidden, "adam": optax.adam(1e-2)}, labels)
    reference, trainer = optax.chain(optax.clip_by_global_norm(0.5), both), Trainer(plan)
    moments, now, update = reference.init(weights), weights, jax.jit(reference.update)
    for pack in UNEVEN[:3]:
        updates, moments = update(gradients(plan, now, [pack])[1], moments, now)
        now = optax.apply_updates(now, updates)
        trainer([pack])
    moved = [jax.tree.map(np.subtract, w, weights) for w in (trainer.arrays()["weights"], now)]
    assert_close(*moved, 1e-3)


def test_muon_gives_the_same_update_on_1_and_3_devices_and_after_a_restore():
    plan = plan_with(packs=3, optimizer=MUON)
    one, three = Trainer(plan), Trainer(plan, 3)
    for _ in range(2):
        one(UNEVEN[:3]), three(UNEVEN[:3])
        three = Trainer(plan, 3, saved=three.arrays())
    assert_close(three.arrays(), one.arrays(), 1e-4)
    assert "fc.weight" not in one.arrays()["optimizer"]["nu"]


@pytest.mark.parametrize("devices", [2, 3, 5, 8])
def test_muon_trades_rows_as_all_to_all_would_but_without_it(devices):
    def on_each(trade):
        mesh = sharding.make_mesh(jax.devices()[:devices])
        return jax.jit(jax.shard_map(trade, mesh=mesh, in_specs=SPLIT, out_specs=SPLIT))

    x = np.arange(devices**3 * 12.0).reshape(2 * devices**2, 3 * devices, 2)
    for axes in (0, 1), (1, 0):
        ours = on_each(lambda x, axes=axes: muon._trade(x, *axes))
        own = on_each(lambda x, axes=axes: jax.lax.all_to_all(x, AXIS, *axes, tiled=True))
        assert_equal(ours(x), own(x))
        assert (
            "all_to_all" in own.lower(x).as_text() and "all_to_all" not in ours.lower(x).as_text()
        )


@pytest.mark.parametrize("name", ["muon", "adamw"])
def test_scaled_taps_learn_as_if_their_features_were_scaled_also_after_a_restore(name):
    weights, scales = random_weights(SPEC), np.ones(SPEC.feature_size, np.float32)
    scales[: SPEC.hidden_size] = 16
    weights["fc.weight"] *= 0.02 / weights["fc.weight"].std()
    plain = Optimizer(name, weight_decay=0.1, clip=0)
    reference = Trainer(plan_with(packs=3, optimizer=plain), weights=weights)
    plan = plan_with(packs=3, optimizer=dataclasses.replace(plain, scales_taps=True))
    ours = Trainer(plan, 3, weights | {"fc.weight": weights["fc.weight"] * scales})
    for _ in range(3):
        reference(UNEVEN[:3]), ours([(x / scales, *rest) for x, *rest in UNEVEN[:3]])
        ours = Trainer(plan, 3, saved=ours.arrays())
    found = ours.arrays()["weights"]
    found["fc.weight"] = found["fc.weight"] / scales
    assert_close(found, reference.arrays()["weights"], 1e-3)


@pytest.mark.parametrize(
    "sizes, scales",
    [
        ((0.6, 0.09, 0.02), (32, 4, 1)),
        ((0.005, 0.01, 0.02), (1, 1, 1)),
        ((0.1, 0.11, 0.09), (1, 1, 1)),
    ],
)
def test_only_taps_whose_weights_stand_out_count_as_scaled(sizes, scales):
    fc = np.random.default_rng(0).normal(size=(64, 3 * 64)) * np.repeat(sizes, 64)
    assert tuple(tap_scales(fc.astype(np.float32)).tolist()) == scales
