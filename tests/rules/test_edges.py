"""Single rules where their plain formula would go wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from tests.support import assert_close, trajectory


def rprop_steps(opt, grads):
    path, _ = trajectory(opt, jnp.zeros(()), jnp.array(grads, float))
    return -np.diff(path, prepend=0)


def test_rprop_grows_rests_and_shrinks_within_its_bounds():
    opt = eqopt.Rprop(1.0, min_step_size=0.5, max_step_size=1.5)
    # The product of the first two gradients underflows.
    steps = rprop_steps(opt, [1e-30, 1e-30, 3, 1, -1, -1, 1, 1, 0, 1])
    assert_close(steps, np.array([1, 1.2, 1.44, 1.5, 0, -0.75, 0, 0.5, 0, 0.5]), 1e-6)


def test_rprop_obeys_a_schedule_through_zero_and_below_its_least_step():
    opt = eqopt.Rprop(lambda t: jnp.array([0, 0, 1e-8, 1, 0.1])[t])
    expected = np.array([0, 0, 1.2e-8, 1.44, 0.1728])
    np.testing.assert_allclose(rprop_steps(opt, [1] * 5), expected, rtol=1e-5)


def test_rprop_obeys_a_replaced_rate():
    zero, one = jnp.zeros(()), jnp.ones(())
    _, opt = eqopt.Rprop(1.0).init(zero).step(one, zero)
    assert_close(opt.replace(learning_rate=0.1).step(one, zero)[0], -0.12, 1e-7)


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_centered_rmsprop_survives_a_steady_gradient(state_dtype):
    grads = np.tile(np.linspace(1, 9, 4096, dtype=np.float32), (300, 1))
    opt, storage = eqopt.RMSProp(1e-3, centered=True), eqopt.Storage(state_dtype=state_dtype)
    path, opt = trajectory(opt, jnp.zeros(4096), grads, storage=storage)
    assert np.all(np.diff(path, axis=0) < 0)
    assert_close(opt.state["mu"]["params"], grads[0], 1e-5)


def test_adafactor_has_finite_derivatives_at_a_zero_row_and_column():
    def total(rate, params):
        opt = eqopt.Adafactor(rate, min_dim_size_to_factor=2).init(params)
        for _ in range(2):
            params, opt = opt.step(params, params)
        return params.sum()

    derivatives = jax.jit(jax.grad(total, (0, 1)))(0.1, jnp.array([[0.0, 0], [0, 1]]))
    assert all(np.isfinite(x).all() for x in derivatives)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: eqopt.RMSProp(0.1, nesterov=True), "needs a momentum"),
        (lambda: eqopt.Rprop(0.1, min_step_size=2, max_step_size=1), "above its max_step_size"),
        (lambda: eqopt.Rprop(0.1).replace(max_step_size=1e-9), "above its max_step_size"),
        (lambda: eqopt.RAdam(0.1, threshold=3), "threshold must be at least 4"),
        (lambda: eqopt.ScheduleFreeSGD(b1=0), "b1 must be above 0"),
        (lambda: eqopt.Adadelta(eps=0), "eps must be above 0"),
    ],
)
def test_settings_that_cannot_work_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
