"""Neither compression, nor a huge value, nor a tiny step, nor an accelerator ends training."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt import Storage
from tests.accelerators import with_bfloat16_products, without_cast_pairs
from tests.support import assert_close, assert_same_bits

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@functools.partial(jax.jit, static_argnums=2)
def run(template, grads, storage=Storage()):  # noqa: B008
    """The weights, from zero, and the optimizer after each of the stacked gradients in turn."""
    params = jnp.zeros(grads.shape[1:])
    axes = {"params": "out in"} if params.ndim == 2 else None
    start = params, template.init(params, storage=storage, axes=axes)
    return jax.lax.scan(lambda carry, grad: (carry[1].step(grad, carry[0]), None), start, grads)[0]


# Compression.


@pytest.mark.parametrize(
    ("shape", "small"),
    [
        ((128, 32), np.s_[1]),
        ((128, 32), np.s_[:, 1]),
        ((2048, 2), np.s_[1]),
        slow((4, 64, 16), np.s_[2, 1]),
        slow((32, 16, 3, 3), np.s_[:, 5]),
        slow((4099,), np.s_[7:9]),
    ],
    ids=["row", "column", "narrow row", "stacked row", "channel", "vector"],
)
@pytest.mark.parametrize("size", [1e-6, -1e-3])
def test_int8_keeps_small_entries_beside_large_ones(shape, small, size):
    grad = np.ones(shape, np.float32)
    grad[small] = size
    params, _ = run(eqopt.Adam(0.01), np.stack([grad] * 10), Storage("int8"))
    np.testing.assert_allclose(params, -0.1 * np.sign(grad), rtol=0.1)


@pytest.mark.parametrize(("axis", "limit"), [(0, 0.05), (1, 0.2)], ids=["rows", "columns"])
def test_int8_follows_noisy_gradients_that_span_six_orders_of_magnitude(axis, limit):
    sizes = 10 ** np.random.default_rng(1).uniform(-6, 0, (128, 32)[axis]).astype(np.float32)
    grads = (1 + normal(10, 128, 32)) * np.expand_dims(sizes, 1 - axis)
    found, exact = (run(eqopt.Adam(0.01), grads, Storage(x))[0] for x in ("int8", None))
    error, distance = (np.linalg.norm(x, axis=1 - axis) for x in (found - exact, exact))
    assert np.max(error / distance) < limit


@pytest.mark.parametrize(
    "template",
    [
        eqopt.Muon(0.01),
        eqopt.Chain(eqopt.Ema(0.9), eqopt.Muon(0.01)),
        slow(eqopt.NorMuon(0.01)),
        slow(eqopt.SOAP(0.01)),
        slow(eqopt.Shampoo(0.01)),
        slow(eqopt.Lion(0.01)),
    ],
    ids=lambda x: type(x).__name__,
)
def test_rounding_noise_is_not_made_into_directions(template):
    grads = np.stack([normal(64, 1) * normal(1, 64, seed=1)] * 21)
    exact, _ = run(template, grads)
    for state_dtype in ("int8", "bfloat16"):
        found, _ = run(template, grads, Storage(state_dtype))
        assert np.linalg.norm(found - exact) < 0.05 * np.linalg.norm(exact)


@pytest.mark.slow
def test_rounding_noise_does_not_slow_adabelief_on_a_steady_gradient():
    grads = np.broadcast_to(normal(32, 128), (2000, 32, 128))
    found, exact = (run(eqopt.AdaBelief(1e-3), grads, Storage(x))[0] for x in ("int8", None))
    assert np.linalg.norm(found) == pytest.approx(np.linalg.norm(exact), rel=0.1)


@pytest.mark.parametrize("exact", ["tokens", "tok*", {"tokens": True, "hidden": False}])
def test_exact_names_the_parameters_whose_state_is_not_compressed(exact):
    params = {"tokens": normal(64, 64), "hidden": normal(64, 64)}
    template = eqopt.Chain(eqopt.Trace(0.5), eqopt.Adam(0.1))
    opt = template.init(params, storage=Storage("int8", exact=exact))
    for held in (*opt.transforms[0].state.values(), *opt.inner.state.values()):
        assert (held["tokens"].dtype, held["hidden"].dtype) == (np.float32, np.int8)


# Huge values.


@pytest.mark.parametrize("state_dtype", [None, "int8", slow("bfloat16")])
@pytest.mark.parametrize("huge", [1e20, -3e38])
def test_one_huge_gradient_entry_spoils_neither_the_state_nor_its_neighbours(state_dtype, huge):
    grads = np.ones((10, 128, 32), np.float32)
    grads[0, 0, 0] = huge
    params, opt = run(eqopt.Adam(0.01), grads, Storage(state_dtype))
    assert all(np.isfinite(x).all() for x in (params, *opt.state_dict().values()))
    np.testing.assert_allclose(np.ravel(params)[1:], -0.1, rtol=0.1)


SQUARING = "Adadelta Adafactor Adagrad AdaBelief Adamax Adan AdEMAMix ADOPT AMSGrad FTRL LAMB"
SQUARING += " Muon NorMuon NovoGrad Prodigy RAdam RMSProp ScheduleFreeAdamW Shampoo SM3 SOAP Yogi"
SQUARING += " QHAdam WhitenedMuon"


@pytest.mark.slow
@pytest.mark.parametrize("name", SQUARING.split())
def test_every_rule_that_squares_stays_finite(name):
    grads = normal(12, 4, 3)
    grads[2, 0, 0] = 1e30
    params, opt = run(getattr(eqopt, name)(0.01), grads)
    assert all(np.isfinite(x).all() for x in (params, *opt.state_dict().values()))


@pytest.mark.parametrize("rounding", ["compensated", "stochastic", "nearest"])
def test_a_guard_keeps_float16_weights_in_range(rounding):
    params = jnp.ones(2, jnp.float16)
    opt = eqopt.SkipNonFinite(eqopt.SGD(1.0)).init(params, storage=Storage(rounding=rounding))
    kept, opt = opt.step(jnp.full(2, 1e6), params)
    assert_same_bits(kept, params)
    assert_same_bits(opt.step(jnp.full(2, 0.5), kept)[0], params / 2)


# Stalls.


def test_a_loss_scale_can_still_train_after_a_long_run_of_nans():
    step = jax.jit(lambda p, opt, slope: opt.descend(lambda p: slope * p, p)[:2])
    params = jnp.ones((), jnp.float16)
    opt = eqopt.LossScale(eqopt.SGD(0.1)).init(params)
    for slope in np.array([np.nan] * 40 + [0.25], np.float16):
        params, opt = step(params, opt, slope)
    assert_same_bits(params, np.array(0.975, np.float16))


@pytest.mark.parametrize(("start", "goal"), [(50.0, 52.0), (-3000.0, -2900.0), (1.0, 3.0)])
def test_prodigy_gets_going_where_its_first_step_changes_nothing(start, goal):
    def step(_, carry):
        return carry[1].descend(lambda p: (p - goal) ** 2, carry[0])[:2]

    params = jnp.float32(start)
    params, _ = jax.lax.fori_loop(0, 500, step, (params, eqopt.Prodigy().init(params)))
    assert params == pytest.approx(goal, abs=0.01 * abs(goal - start))


# Accelerators.


def test_the_simulated_accelerators_differ_from_the_cpu():
    x = jnp.full((1, 1), 1.001)
    assert without_cast_pairs(lambda x: x.astype(jnp.bfloat16).astype(jnp.float32))(x) == x
    squared = with_bfloat16_products(lambda x: jax.lax.fori_loop(0, 1, lambda _, x: x @ x, x))
    assert squared(x) == 1


@pytest.mark.parametrize("dtype", [jnp.bfloat16, slow(jnp.float16)])
def test_small_steps_add_up_without_pairs_of_casts(dtype):
    @without_cast_pairs
    def eight_steps(params, opt):
        for _ in range(8):
            params, opt = opt.step(jnp.ones(2), params)
        return params, opt

    params = jnp.ones(2, dtype)
    opt = eqopt.SGD(1e-4).init(params)
    for _ in range(50):
        params, opt = eight_steps(params, opt)
    assert_close(opt.master_params(params), np.full(2, 0.96), 2e-5)


def test_a_box_rounds_inward_without_pairs_of_casts():
    params = jnp.zeros(2, jnp.bfloat16)  # in which 0.1 rounds up
    opt = eqopt.Projected(eqopt.SGD(1.0), eqopt.projections.Box(-0.1, 0.1)).init(params)
    new, _ = without_cast_pairs(lambda p, opt: opt.step(jnp.array([1.0, -1.0]), p))(params, opt)
    assert_close(new, np.array([-1, 1]) * 204 / 2048, 0)


@pytest.mark.parametrize(
    ("coeffs", "count"),
    [("polar_express", 100), slow("polar_express", 1000), slow("standard", 300)],
)
def test_newton_schulz_stays_bounded_with_bfloat16_products(coeffs, count):
    powers = np.linspace(0.5, 2, count, dtype=np.float32)[:, None, None]
    spectra = np.arange(1, 65, dtype=np.float32) ** -powers
    grads = (np.linalg.qr(normal(count, 64, 64)).Q * spectra) @ normal(count, 64, 256, seed=1)
    params = jnp.zeros(grads.shape)
    opt = eqopt.Muon(1.0, ns_coeffs=coeffs, ns_steps=8).init(
        params, axes={"params": "stack out in"}
    )
    step = np.asarray(
        with_bfloat16_products(lambda g, p, opt: opt.step(g, p)[0])(grads, params, opt)
    )
    assert np.isfinite(step).all()
    largest = np.linalg.eigvalsh(step @ step.mT)[:, -1] ** 0.5
    assert largest.min() > 0.9 and largest.max() < 1.5
