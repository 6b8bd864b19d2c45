"""`minimize` finds the same minimum in any units, or says that it has not converged."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt import BFGS, LBFGS, LeastSquares, LevenbergMarquardt, Status, minimize
from tests.support import assert_close

slow = pytest.mark.slow


def test_a_line_through_the_years():
    t = np.arange(1990, 2025, dtype="f4")
    y = (350 + 2 * (t - 1990) + np.random.default_rng(0).normal(size=35)).astype("f4")
    result = minimize(LBFGS(), lambda p: jnp.sum((p[0] * t + p[1] - y) ** 2), jnp.zeros(2))
    assert result.converged
    np.testing.assert_allclose(result.params, np.polyfit(t, y, 1), 1e-3)


@slow
@pytest.mark.parametrize("solver", [LBFGS(), BFGS()], ids=["LBFGS", "BFGS"])
def test_a_gaussian_in_si_units(solver, x64):
    def peak(p, xp=jnp):
        return p[0] * xp.exp(-(((np.linspace(4.9e-7, 5.1e-7, 60) - p[1]) / p[2]) ** 2) / 2)

    truth = np.array([1e6, 5e-7, 2e-9])
    loss = LeastSquares(lambda p: peak(p) - peak(truth, np))
    result = minimize(solver, loss, np.array([5e5, 4.99e-7, 3e-9]))
    assert result.converged
    np.testing.assert_allclose(result.params, truth, 1e-8)


@slow
def test_two_lines_on_a_slope_in_si_units(x64):
    wavelength = np.linspace(587.8e-9, 590.8e-9, 150)

    def spectrum(p):
        def line(centre, height, width):
            return height * jnp.exp(-(((wavelength - centre) / width) ** 2) / 2)

        return line(*p[:3]) + line(*p[3:6]) + p[6] + p[7] * (wavelength - 589.3e-9)

    truth = np.array([589.6e-9, 2000, 1.9e-10, 589e-9, 4000, 1.9e-10, 3000, 2e11])
    start = np.array([589.7e-9, 1000, 1e-10, 588.9e-9, 1000, 1e-10, 2000, 0])
    loss = LeastSquares(lambda p: spectrum(p) - spectrum(truth))
    result = minimize(LevenbergMarquardt(), loss, start)
    assert result.converged
    np.testing.assert_allclose(abs(result.params), truth, 1e-8)


@slow
def test_a_minimum_of_zero_at_zero_and_large_problems_in_uneven_units(x64):
    curvatures = np.linspace(1, 1000, 1000)

    def solve(units, centre):
        return minimize(LBFGS(), lambda x: curvatures @ (x / units - centre) ** 2, units)

    result = solve(np.ones(1000), np.zeros(1000))
    assert result.converged
    assert_close(result.params, np.zeros(1000), 1e-12)
    units = np.repeat([1e-9, 1e9], 500)
    result = solve(units, np.full(1000, 2.0))
    assert result.converged
    assert_close(result.params / units, np.full(1000, 2), 1e-9)
    assert_close(solve(np.ones(1000), np.full(1000, 1e-30)).params * 1e30, np.ones(1000), 1e-9)


T = np.linspace(0, 4, 20)
DECAY = np.array([3, 1.3, 0.5])
NOISE = np.random.default_rng(0).normal(0, 0.05, 20)
# Noise at right angles to the model's tangents leaves the minimum exactly at DECAY.
TANGENTS = np.stack([np.exp(-1.3 * T), T * np.exp(-1.3 * T), np.ones(20)], axis=1)
Y = 3 * np.exp(-1.3 * T) + 0.5 + NOISE - TANGENTS @ np.linalg.lstsq(TANGENTS, NOISE)[0]

OPTIMIZERS = {
    "LevenbergMarquardt": LevenbergMarquardt(),
    "LBFGS": LBFGS(),
    "BFGS": BFGS(),
    "ProximalGradient": eqopt.ProximalGradient(eqopt.projections.NonNegative()),
    "Backtracking": eqopt.Backtracking(eqopt.SGD(1.0)),
    "Adam": eqopt.Adam(0.01),
}
RESCALED = [("LevenbergMarquardt", "f4")]
RESCALED += [pytest.param(name, "f4", marks=slow) for name in list(OPTIMIZERS)[1:]]
RESCALED += [pytest.param(name, "f8", marks=slow) for name in list(OPTIMIZERS)[:2]]


@functools.partial(jax.jit, static_argnums=0)
def solve_in_units(name, units, factor):
    t, y, start = (np.asarray(x, units.dtype) for x in (T, Y, [1, 1, 0.1]))

    def residuals(x):
        height, rate, level = x / units
        return jnp.sqrt(factor) * (height * jnp.exp(-rate * t) + level - y)

    result = minimize(OPTIMIZERS[name], LeastSquares(residuals), start * units)
    return result.params / units, result.converged


@pytest.mark.parametrize(("name", "dtype"), RESCALED)
def test_rescaling_changes_no_answer(name, dtype):
    decades, tolerance = {"f4": (4, 5e-3), "f8": (9, 1e-6)}[dtype]
    powers = np.random.default_rng(0).uniform(-1, 1, (200, 4))
    powers[:81] = np.stack(np.meshgrid(*[[-1, 0, 1]] * 4), -1).reshape(81, 4)
    with jax.enable_x64(dtype == "f8"):
        runs = [solve_in_units(name, x[:3], x[3]) for x in (10 ** (decades * powers)).astype(dtype)]
    found, converged = map(np.array, zip(*runs, strict=True))
    print(f"{converged.sum()} of {len(runs)} converged")
    assert_close(found[converged], np.tile(DECAY, (converged.sum(), 1)), tolerance)
    assert converged.all() or name in ("Backtracking", "Adam")


@slow
def test_a_saddle_is_no_minimum():
    def loss(x):
        return (x[0] * x[1] - 1) ** 2

    result = minimize(LBFGS(), loss, jnp.zeros(2))
    assert result.converged
    assert_close(result.loss, 0, 1e-10)
    assert not minimize(eqopt.SGD(0.1), loss, jnp.zeros(2), max_steps=5).converged
    stuck = minimize(LevenbergMarquardt(), LeastSquares(lambda x: x[0] * x[1] - 1), jnp.zeros(2))
    assert stuck.status == Status.STALLED


def test_a_run_that_has_not_converged_has_no_derivative():
    def solve(centre, start, decay, max_steps):
        opt = eqopt.Chain(eqopt.AddDecayedWeights(decay), eqopt.SGD(0.25))
        return minimize(opt, lambda x: (x - centre) ** 2, start, max_steps=max_steps).params

    slopes = jax.jit(jax.grad(solve, (0, 1, 2)))
    assert_close(slopes(1.0, 3.0, 0.0, 100)[:2], (1, 0), 1e-6)
    assert np.isnan(slopes(1.0, 3.0, 0.0, 2)).all()
    assert np.isnan(slopes(1.0, 3.0, 2.0, 100)).all()


@slow
def test_the_derivative_of_an_ill_conditioned_fit():
    t = np.linspace(100, 110, 40, dtype="f4")
    design = np.vander(t, 3)

    def leading(y):
        loss = LeastSquares(lambda p: design @ p - y)
        return minimize(LevenbergMarquardt(), loss, jnp.zeros(3)).params[0]

    expected = np.linalg.pinv(design.astype(float))[0]
    assert_close(jax.grad(leading)(np.sin(t)), expected, 2e-3 * abs(expected).max())
