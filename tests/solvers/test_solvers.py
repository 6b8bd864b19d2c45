"""`LevenbergMarquardt` and `BFGS`, and the bounds of all three solvers."""

import os
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import eqopt
from benchmarks import nist
from eqopt import BFGS, LBFGS, LeastSquares, LevenbergMarquardt, Projected, minimize
from eqopt.projections import Box, L2Ball, NonNegative
from tests.solvers.test_line_search import descent
from tests.support import assert_close, assert_same_bits

slow = pytest.mark.slow
SOLVERS = [LevenbergMarquardt(), BFGS(scaling="broyden"), LBFGS()]
NAMES = ["LevenbergMarquardt", "BFGS", "LBFGS"]
each_solver = pytest.mark.parametrize("solver", SOLVERS, ids=NAMES)
valley = LeastSquares(lambda x: (10 * (x[1:] - x[:-1] ** 2), 1 - x[:-1]))
linear = LeastSquares(lambda x, a, b: a @ x - b)


@jax.jit
def fit(opt, a, b):
    return minimize(opt, linear, jnp.ones(a.shape[1]), args=(a, b))


def test_least_squares_adds_up_any_tree():
    loss = LeastSquares(lambda p, shift: {"a": [p - shift, np.ones((2, 2), "f2")], "b": 3j})
    assert loss(np.array([3.0, 4], "f4"), shift=1) == 4 + 9 + 4 + 9


@each_solver
def test_a_bound_is_part_of_the_search(solver):
    loss = LeastSquares(lambda p: (p[0] + p[1] - 1, 0.1**0.5 * (p[0] - p[1] - 5)))
    result = minimize(Projected(solver, NonNegative()), loss, jnp.array([1.0, 0.0]))
    assert result.converged
    assert result.params.tolist() == [pytest.approx(15 / 11, abs=1e-6), 0]


@slow
@each_solver
def test_non_negative_fits_equal_scipy(solver, x64):
    rng = np.random.default_rng(0)
    for _ in range(10):
        a, b = rng.normal(size=(20, 12)) @ (np.eye(12) + 0.3), rng.normal(size=20)
        result, expected = fit(Projected(solver, NonNegative()), a, b), scipy.optimize.nnls(a, b)[0]
        assert result.converged
        assert_close(result.params, expected, 1e-9)
        assert np.array_equal(result.params == 0, expected == 0)


@slow
@each_solver
def test_boxes_nest_and_bound_complex_parts_from_outside(solver, lenient):
    loss = LeastSquares(lambda p: (p["z"] - (3 + 0.5j), p["x"] - p["z"].real + 4, p["y"] - p["x"]))
    opt = Projected(Projected(solver, Box(-1, 1), "z"), Box(-2, 9), "[xz]")
    step = jax.jit(lambda p, opt: opt.descend(loss, p)[:2])
    p = {"z": jnp.array(-5 - 5j), "x": jnp.array(20.0), "y": jnp.array(-7.0)}
    p, opt = step(p, opt.init(p))
    assert p == {"z": -1 - 1j, "x": 9, "y": -7}
    for _ in range(30):
        p, opt = step(p, opt)
    assert_close(p, {"z": 1 + 0.5j, "x": -2, "y": -2}, 1e-5)


def test_other_sets_are_refused_for_a_solver_that_finds_their_minimum(x64):
    for solver in SOLVERS:
        with pytest.raises(TypeError, match=r"cannot search within L2Ball.*Backtracking"):
            Projected(eqopt.AverageWeights(solver, 0.9), L2Ball())

    opt = eqopt.Backtracking(Projected(eqopt.SGD(0.01), L2Ball(1)))
    result = eqopt.minimize(opt, lambda p: (p[0] - 2) ** 2 + 30 * (p[1] - 2) ** 2, jnp.zeros(2))
    assert_close(result.params, np.array([0.0643, 0.9979]), 1e-4)


def broyden_update(inverse, s, y, scaled):
    """Al-Baali's update of the Hessian itself, where the library updates its inverse."""
    hessian, n = np.linalg.inv(inverse), len(s)
    b, h = s @ hessian @ s / (s @ y), y @ inverse @ y / (s @ y)
    a, theta, tau = b * h - 1, 0, 1
    if scaled:
        rho = min(1, h * (1 - np.sqrt(a / (1 + a))))
        theta = max((rho - 1) / a, min(1 / rho, (1 - b) / b))
        sigma, most = 1 + theta * a, min(1, 1 / b)
        root = sigma ** (1 / (1 - n))
        tau = most * min(root, 1 / theta) if theta > 0 else min(most * root, sigma)
    bs = hessian @ s
    w = y / (s @ y) - bs / (s @ bs)
    kept = hessian - np.outer(bs, bs) / (s @ bs) + theta * (s @ bs) * np.outer(w, w)
    return np.linalg.inv(tau * kept + np.outer(y, y) / (s @ y))


@pytest.mark.parametrize("scaling", [pytest.param(None, marks=slow), "broyden"])
def test_bfgs_moves_along_the_direction_of_its_update(scaling, x64):
    x = np.tile([-1.2, 1.0], 3)
    path, metrics = descent(BFGS(scaling=scaling), valley, x, 25)
    path = np.concatenate([x[None], path])
    grads = np.array([scipy.optimize.rosen_der(x) for x in path])
    moves, changes = np.diff(path, axis=0), np.diff(grads, axis=0)
    inverse = np.eye(6) * (moves[0] @ changes[0]) / (changes[0] @ changes[0])
    for k in range(1, 25):
        inverse = broyden_update(inverse, moves[k - 1], changes[k - 1], scaling and k > 1)
        assert_close(moves[k], -float(metrics["step_size"][k]) * inverse @ grads[k], 1e-9)


@slow
def test_bfgs_carries_its_matrix_for_the_same_parameters_only():
    def loss(p):
        return valley(p["a"]) + jnp.sum(p["b"] ** 2)

    p = {"a": jnp.zeros(2), "b": jnp.ones(1)}
    p, opt, _ = BFGS().init(p).descend(loss, p)
    assert_same_bits(BFGS().init(p, carry=opt), opt)
    assert BFGS().init(p, carry=opt, frozen="b").state_dict()["pairs"] == 0


def test_a_step_is_gauss_newton_with_geodesic_acceleration(x64):
    x, loss = jnp.array([2.0]), LeastSquares(lambda x: x**2 - 4.4)
    new, opt = jax.jit(lambda x, opt: opt.descend(loss, x)[:2])(x, LevenbergMarquardt().init(x))
    v = 0.4 / 4
    assert_close(new, np.array([2 + v - (2 * v**2 / 4) / 2]), 1e-14)
    assert opt.metrics()["search_trials"] == 1


@slow
def test_ill_conditioned_badly_scaled_and_singular_fits(x64):
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(n, 4)))[0] for n in (12, 4))
    truth, units = rng.normal(size=4), np.array([1e-9, 1e-3, 1, 1e9])

    a = left * np.logspace(0, -10, 4) @ right
    assert_close(fit(LevenbergMarquardt(), a, a @ truth).params, truth, 1e-5)
    a, b = rng.normal(size=(12, 4)), rng.normal(size=12)
    result = fit(LevenbergMarquardt(), a * units, b)
    assert_close(result.params * units, np.linalg.lstsq(a, b)[0], 1e-10)
    a[:, 3], a[:, 2] = 0, a[:, 1]
    result = fit(LevenbergMarquardt(), a, b)
    assert result.converged
    assert_close(result.params, 1 + np.linalg.lstsq(a, b - a.sum(1))[0], 1e-10)


@slow
def test_an_unfiltered_network_with_more_weights_than_residuals_in_float32():
    model = eqx.nn.MLP("scalar", "scalar", 24, 1, jnp.tanh, key=jax.random.key(0))
    x, loss = np.linspace(-1, 1, 6, dtype="f4"), LeastSquares(lambda f, x: jax.vmap(f)(x) - x**2)
    opt = LevenbergMarquardt().init(model, frozen="layers.0.bias")
    result = minimize(opt, loss, model, args=(x,))
    assert result.converged
    assert_close(jax.vmap(result.params)(x), x**2, 1e-5)
    assert_same_bits(result.params.layers[0].bias, model.layers[0].bias)


@slow
def test_the_residuals_may_change_between_steps():
    step = jax.jit(lambda x, opt, y: opt.descend(LeastSquares(lambda x: jnp.exp(x) - y), x)[:2])
    x, opt = jnp.zeros(()), LevenbergMarquardt().init(jnp.zeros(()))
    for y in (np.array([1, 3], "f4"), np.full(2, np.nan, "f4"), np.array([5, 6, 10], "f4")):
        before = x
        for _ in range(15):
            x, opt = step(x, opt, y)
        assert x == (before if np.isnan(y).any() else pytest.approx(np.log(y.mean()), rel=1e-6))


def test_bad_input():
    x = jnp.ones(2)
    opt = LevenbergMarquardt().init(x)
    with pytest.raises(TypeError, match="LeastSquares"):
        opt.descend(jnp.sum, x)
    with pytest.raises(TypeError, match=r"Differentiate eqopt\.minimize"):
        jax.eval_shape(jax.grad(lambda x: opt.descend(valley, x)[0][0]), x)
    with pytest.raises(TypeError, match="floating-point arrays"):
        LeastSquares(lambda x: None)(x)
    with pytest.raises(TypeError, match="scaling"):
        BFGS(scaling="self")
    large = jax.ShapeDtypeStruct((10_001,), "f4")
    with pytest.raises(ValueError, match="Use LBFGS"):
        jax.eval_shape(BFGS().init, large)


@slow
@pytest.mark.skipif("EQOPT_NIST" not in os.environ, reason="EQOPT_NIST names no data folder")
@pytest.mark.parametrize("name", ["Bennett5", "BoxBOD", "Hahn1", "MGH09", "MGH10", "MGH17"])
def test_solves_the_hardest_of_nist(name, x64):
    problem = nist.read_problem(Path(os.environ["EQOPT_NIST"]), name)
    assert max(nist.errors(problem, nist.fit_with_eqopt(problem.residuals))) < 1e-7
