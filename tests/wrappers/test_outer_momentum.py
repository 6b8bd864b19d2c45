import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt import SGD, OuterMomentum
from tests.support import assert_close, assert_same_bits, random_problem, trajectory


def from_the_papers(theta, grads, period, rate, momentum, nesterov):
    """Algorithm 1 of DiLoCo for one worker, around SGD(0.1, momentum=0.5)."""
    anchor, outer, inner, path = theta, 0, 0, []
    for t, grad in enumerate(grads, 1):
        inner = 0.5 * inner + grad
        theta = theta - 0.1 * inner
        if t % period == 0:
            outer = momentum * outer + (anchor - theta)
            step = momentum * outer + (anchor - theta) if nesterov else outer
            theta = anchor = anchor - rate * step
        path.append(theta)
    return np.stack(path)


@pytest.mark.parametrize(("period", "nesterov"), [(1, True), (7, True), (7, False)])
def test_it_follows_the_papers(period, nesterov):
    rng = np.random.default_rng(0)
    theta, grads = rng.normal(size=(3, 2)), rng.normal(size=(40, 3, 2))
    with jax.enable_x64(True):
        opt = OuterMomentum(SGD(0.1, momentum=0.5), period, 0.8, momentum=0.6, nesterov=nesterov)
        path, _ = trajectory(opt, jnp.asarray(theta), jnp.asarray(grads))
    assert_close(path, from_the_papers(theta, grads, period, 0.8, 0.6, nesterov), 1e-12)


def test_without_momentum_it_is_lookahead():
    params, grads = random_problem(np.float32)
    path, _ = trajectory(OuterMomentum(SGD(0.01), 5, 0.5, momentum=0), params, grads)
    assert_close(path, trajectory(eqopt.Lookahead(SGD(0.01), 5, 0.5), params, grads)[0], 1e-5)


def test_micro_steps_and_skipped_steps_do_not_count():
    inner = eqopt.SkipNonFinite(eqopt.MultiSteps(SGD(1), 2))
    grads = jnp.array([1, 1, 1, 1, jnp.nan, 1, 1, 1, 1])
    path, _ = trajectory(OuterMomentum(inner, 2, 1, momentum=0.5), jnp.zeros(()), grads)
    # Each round covers 2, so the outer steps are 2 + 2 / 2 and 2 + 3 / 2.
    assert path.tolist() == [0, -1, -1, -3, -3, -3, -4, -4, -6.5]


def test_the_outer_step_keeps_to_constraints_within():
    inner = eqopt.Projected(SGD(0.5), eqopt.projections.Box(-1, 1))
    path, opt = trajectory(OuterMomentum(inner, 2, 1), {"x": jnp.zeros(())}, {"x": jnp.ones(4)})
    assert path["x"].tolist() == [-0.5, -1, -1, -1]
    assert_same_bits(opt.state["slow"], {"x": path["x"][-1]})
