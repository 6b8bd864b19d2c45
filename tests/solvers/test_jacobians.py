"""Solvers take their derivatives in whichever mode the loss allows, at any size."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from eqopt import LBFGS, LeastSquares, LevenbergMarquardt, minimize
from tests.support import assert_close

slow = pytest.mark.slow


def cube(x):
    return jax.lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] * x), (0, 1.0))[1]


@slow
def test_lbfgs_falls_back_to_forward_mode():
    result = minimize(LBFGS(), lambda x: (cube(x) - 8) ** 2, 1.0)
    assert result.converged
    assert_close(result.params, 2, 1e-6)


@jax.custom_vjp
def exp(x):
    return jnp.exp(x)


exp.defvjp(lambda x: (exp(x), exp(x)), lambda y, dy: (y * dy,))


def test_levenberg_marquardt_falls_back_to_reverse_mode():
    def solve(y):
        return minimize(LevenbergMarquardt(), LeastSquares(lambda x: exp(x) - y), 0.0).params

    y = np.array([1, 3], "f4")
    assert_close(solve(y), np.log(2), 1e-6)
    with pytest.raises(TypeError, match="ForwardMode"):
        jax.grad(solve)(y)


@slow
def test_a_fit_through_the_default_adjoint_of_diffrax(lenient):
    def residual(rate):
        term = diffrax.ODETerm(lambda t, y, rate: -rate * y)
        return (
            diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.25, 1.0, rate, max_steps=4).ys - 0.5
        )

    result = minimize(LevenbergMarquardt(), LeastSquares(residual), 1.0)
    assert result.converged
    assert_close(result.params, 4 * (1 - 0.5**0.25), 1e-6)


def test_pointwise_residuals(x64):
    rng = np.random.default_rng(0)
    a, b, c = rng.normal(size=(6, 3)), rng.normal(size=6), rng.normal(size=(2, 3))
    loss = LeastSquares.pointwise(lambda x, row: row["a"] @ x - row["b"], lambda x, row: x - row)
    args = {"a": a, "b": b}, c
    expected, squares, *_ = np.linalg.lstsq(np.vstack([a, np.eye(3), np.eye(3)]), [*b, *c.ravel()])
    result = minimize(LevenbergMarquardt(), loss, np.zeros(3), args=args)
    assert_close((result.params, loss(expected, *args)), (expected, squares[0]), 1e-12)
    with pytest.raises(TypeError, match="2 functions, but the loss got 1"):
        loss(expected, c)


def test_a_pointwise_jacobian_takes_one_pass_over_the_points():
    def largest_array(jaxpr):
        sizes = [x.aval.size for equation in jaxpr.eqns for x in equation.outvars]
        inner = jax.extend.core.subjaxprs(jaxpr)
        return max([0, *sizes, *map(largest_array, inner)])

    def step(w, points):
        loss = LeastSquares.pointwise(lambda w, point: jnp.sum(jnp.tanh(w * point)))
        return LevenbergMarquardt().init(w).descend(loss, w, points)

    jaxpr = jax.make_jaxpr(step)(np.ones(50, "f4"), np.ones(40, "f4")).jaxpr
    assert largest_array(jaxpr) == 40 * 50


@slow
def test_a_jacobian_too_large_to_hold(x64):
    size = 20_000
    rng = np.random.default_rng(0)
    truth, units = rng.uniform(1, 2, size), 10 ** rng.uniform(-6, 6, size)

    def curve(x):
        return x[1:] * x[:-1], jnp.log(x)

    def residuals(x):
        return jax.tree.map(jnp.subtract, curve(x / units), curve(truth))

    bounds = {"params": (units / 2, None)}
    result = minimize(LevenbergMarquardt(), LeastSquares(residuals), units, bounds=bounds)
    assert result.converged
    assert_close(result.params / units, truth, 1e-12)
