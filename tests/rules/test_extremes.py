"""Every optimizer outlives a dead layer, and returns from a gradient that is not finite."""

import faulthandler

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt._protocol.nesting import having
from tests.catalogue import OPTIMIZERS, build
from tests.support import quick_first

DECLARED = {"axes": {"w": "out in"}, "roles": {"w": eqopt.Role.OTHER}}
RNG = np.random.default_rng(0)
START = {"w": RNG.normal(size=(8, 64)).astype(np.float32) / 8}
# The inputs of a layer after a ReLU are positive, so their statistic has no small entry.
GRADS = np.einsum(
    "tbo,tbi->toi", RNG.normal(size=(100, 4, 8)), RNG.normal(size=(100, 4, 64)).clip(0)
)
GRADS = (GRADS / 20).astype(np.float32)


def advance(params, opt, grad):
    """A step on a loss whose gradient is `grad`, whatever the optimizer needs of that loss."""
    if having(opt, "residuals"):
        loss = eqopt.LeastSquares(lambda p: jnp.sum(p["w"] * grad, 1) + 1)
        return opt.descend(loss, params)[:2]
    here = jax.lax.stop_gradient(params["w"])
    if having(opt, "searches"):  # a search needs a loss that has a minimum
        return opt.descend(lambda p: jnp.sum(abs(grad) * (p["w"] - 1) ** 2), params)[:2]
    return opt.descend(lambda p: 1 + jnp.vdot(p["w"] - here, grad), params)[:2]


@jax.jit
def after_zeros(params, opt, zeros):
    grads = jnp.asarray(GRADS[..., : params["w"].shape[1]])

    def step(t, carry):
        return advance(*carry, jnp.where(t < 100, grads[t % 100], 0))

    return jax.lax.fori_loop(0, 100 + zeros, step, (params, opt))


def is_finite(tree):
    return all(np.isfinite(x).all() for x in jax.tree.leaves(tree))


@pytest.mark.parametrize("name", quick_first(OPTIMIZERS, {"WhitenedMuon"}))
def test_ten_thousand_zero_gradients_and_then_training_again(name):
    # LAMB's step has the same length however far its momentum has faded, so by its formula the
    # weights grow for some 900 steps, by the learning rate in each.
    template = eqopt.LAMB(0.01) if name == "LAMB" else build(name)
    start = {"w": START["w"][:, :4]} if having(template, "searches") else START  # these are dense
    params, opt = after_zeros(start, template.init(start, **DECLARED), 10_000)
    assert is_finite((params, opt.eval_params(params)))
    assert is_finite(after_zeros(params, opt, 0)[0])


def test_the_preset_outlives_a_dead_expert():
    opt = eqopt.presets.transformer(2500, head=None).init(START, axes={"w": "out in"})
    assert is_finite(after_zeros(START, opt, 2400)[0])


@pytest.mark.parametrize("name", quick_first(OPTIMIZERS, {"GaLore"}))
def test_no_gradient_makes_a_step_hang(name):
    params = {"w": START["w"][:, :8]}
    step, fresh = jax.jit(advance), build(name).init(params, **DECLARED)
    faulthandler.dump_traceback_later(120, exit=True)  # nothing else can interrupt LAPACK
    try:
        for value in (np.inf, -np.inf, np.nan, 3e38):
            bad = GRADS[0, :, :8].copy()
            bad[0, 1] = value
            for first in (bad, GRADS[0, :, :8]):
                carry = step(params, fresh, first)
                for _ in range(11):  # past a refresh of each preconditioner
                    carry = step(*carry, bad)
                assert jax.block_until_ready(carry)[0]["w"].shape == (8, 8)
    finally:
        faulthandler.cancel_dump_traceback_later()


def test_galore_passes_an_infinite_gradient_on_as_nan():
    params, grad = jnp.ones((8, 8)), jnp.ones((8, 8)).at[0, 1].set(jnp.inf)
    new, _ = eqopt.GaLore(0.01, rank=2, outputs_last=False).init(params).step(grad, params)
    assert np.isnan(new).all()


def test_a_loss_scale_backs_off_when_only_the_curvature_overflows():
    @jax.jit
    def train(p, opt):
        def step(_, carry):
            return carry[1].descend(lambda p: 2 * p**2, carry[0])[:2]

        return jax.lax.fori_loop(0, 40, step, (p, opt))

    start = jnp.float16(0.05)
    p, opt = train(start, eqopt.LossScale(eqopt.Sophia(1e-3)).init(start))
    # The curvature is 4, which float16 holds at a scale of 2**13. Each other step is clipped.
    assert opt.skipped == 2 and is_finite(opt.inner.state)
    assert float(p) == pytest.approx(0.05 - 38 * 1e-3, abs=1e-4)


@pytest.mark.parametrize("fuse", [True, False])
def test_an_average_takes_in_changes_below_its_last_bit(fuse, optimized):
    @jax.jit
    def hold(params, opt, steps):
        def step(_, opt):
            return opt.step(jnp.zeros_like(params), params)[1]

        return jax.lax.fori_loop(0, steps, step, opt)

    before, after = jnp.ones(4096), jnp.full(4096, 1.0005)
    opt = eqopt.AverageWeights(eqopt.SGD(0.0), 0.9999).init(
        before, storage=eqopt.Storage(fuse=fuse)
    )
    opt = hold(after, hold(before, opt, 100_000), 50_000)
    expected = 1.0005 - 0.0005 * 0.9999**50_000
    np.testing.assert_allclose(opt.eval_params(after), expected, atol=3e-7, rtol=0)
