"""Awkward data and starts, for which `fit` must be right or say that it is not."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import eqopt
from eqopt import Status, fit
from eqopt._solvers.driver.fitting.data import read_inputs

slow = pytest.mark.slow

T = np.linspace(0, 4, 12)
NOISE = np.random.default_rng(0).normal(size=12)
Y = 1 + 2 * T + 0.1 * NOISE
GAP = np.where(np.arange(12) == 3, np.nan, 0)
KEPT = ~np.isnan(GAP)


def line(p, t):
    return p[0] * t + p[1]


@slow
def test_integers_in_x_do_not_overflow():
    channels = 200 * np.arange(12)
    result = fit(lambda p, n: line(p, n**3), [0, 0], channels.tolist(), Y)
    expected, covariance = np.polyfit(channels**3.0, Y, 1, cov=True)
    np.testing.assert_allclose(result.params, expected, 1e-4)
    gradient = np.array([2000.0**3, 1])
    np.testing.assert_allclose(result.band([2000]), (gradient @ covariance @ gradient) ** 0.5, 1e-4)


@slow
def test_integers_in_x_may_index():
    x = {"group": np.arange(12) % 2, "nanoseconds": 10**9 * np.arange(12)}
    start = {"levels": np.zeros(2), "slope": 0}
    result = fit(lambda p, x: p["levels"][x["group"]] + p["slope"] * x["nanoseconds"], start, x, Y)
    design = np.column_stack([np.eye(2)[x["group"]], np.arange(12)])
    *levels, slope = np.linalg.lstsq(design, Y)[0]
    np.testing.assert_allclose(result.params["levels"], levels, 1e-4)
    np.testing.assert_allclose(result.params["slope"], slope / 1e9, 1e-4)


@pytest.mark.parametrize(
    ("t", "y", "sigma"),
    [
        (T, 1e-50 * Y, None),
        (T, 1e50 * Y, None),
        (T, 1e7 + Y / 10, None),
        (T, 1e6 * Y, 1e-3),
        (2459000 + T / 10, Y, None),
    ],
)
def test_data_that_float32_cannot_hold_is_refused(t, y, sigma):
    with pytest.raises(ValueError, match="jax_enable_x64"):
        fit(line, [1, 1], t, y, sigma=sigma)


@slow
def test_a_model_may_subtract_a_large_offset_itself():
    result = fit(lambda p, t: line(p, t - 2459000), [1, 1], 2459000 + T, Y)
    np.testing.assert_allclose(result.params, np.polyfit(T, Y, 1), 1e-4)


@slow
def test_a_missing_x_leaves_derivatives_right_in_any_layout():
    def slope(y):
        return fit(lambda p, x: line(p, x[0]), [1, 1], np.stack([T + GAP, T]), y).params[0]

    expected = np.zeros(12)
    expected[KEPT] = np.linalg.pinv(np.vander(T[KEPT], 2))[0]
    np.testing.assert_allclose(jax.grad(slope)(jnp.asarray(Y + GAP)), expected, atol=1e-5)


@slow
def test_a_missing_x_is_never_invented_for_other_points():
    result = fit(lambda p, t: line(p, t - jnp.nanmean(t)), [0, 0], T + GAP, Y + GAP)
    expected = np.polyfit(T[KEPT] - T[KEPT].mean(), Y[KEPT], 1)
    np.testing.assert_allclose(result.params, expected, 1e-4)
    with pytest.raises(ValueError, match="NaN in x"):
        fit(lambda p, t: line(p, t - t.mean()), [0, 0], T + GAP, Y + GAP)


@slow
def test_a_traced_sigma_must_be_finite():
    sigmas = jnp.array([0.1, jnp.inf, 0])
    results = jax.vmap(lambda t, sigma: fit(line, [1, 1], t + T, Y, sigma=sigma))(
        jnp.zeros(3), sigmas
    )
    assert results.converged[0] and np.all(results.status[1:] == Status.NONFINITE)
    assert np.isnan(results.stderr[0][1:]).all()


class Parabola(eqx.Module):
    slope: float
    level: float
    bend: float

    def __call__(self, t):
        return self.slope * t + self.level + self.bend * t**2


@slow
def test_names_follow_the_leaves_of_the_start():
    result = fit(Parabola.__call__, Parabola(1.0, 1.0, 2.0), T, Y, bounds={"bend": (1, None)})
    expected, covariance = np.polyfit(T, Y - T**2, 1, cov=True)
    assert result.names == ("slope", "level", "bend")
    np.testing.assert_allclose(jax.tree.leaves(result.params), [*expected, 1], 1e-4)
    np.testing.assert_allclose(result.covariance[:2, :2], covariance, 1e-4)
    np.testing.assert_allclose(result.band(0.0), covariance[1, 1] ** 0.5, 1e-4)


@slow
def test_a_start_on_a_saddle_has_not_converged():
    def model(p, t):
        return p[0] * p[1] * t + p[2] ** 2 * t**2 + p[3]

    def with_only(frozen, y):
        return fit(model, [0, 0, 0, 0], T, y, frozen=frozen)

    for y in (Y, -Y):
        result = with_only("2", y)
        assert result.status == Status.STALLED and np.isnan(result.stderr[0])
    assert with_only(["0", "1"], Y).status == Status.STALLED
    assert with_only(["0", "1"], -Y).converged  # no square can improve on 0


@pytest.mark.parametrize(
    ("x", "shapes"),
    [
        (range(3), [(3,)]),
        ((1, 2.0), [(2,)]),
        ([[1, 2], [3, np.array(4.0)]], [(2, 2)]),
        (([1, 2], [3, 4]), [(2,), (2,)]),
        ([[1, 2], [3]], [(2,), (1,)]),
        ([1, [2, 3]], [(), (2,)]),
    ],
)
def test_which_lists_in_x_become_one_array(x, shapes):
    assert [np.shape(leaf) for leaf in jax.tree.leaves(read_inputs(x))] == shapes


def test_a_pandas_start_is_refused():
    with pytest.raises(TypeError, match="to_dict"):
        fit(lambda p, t: line(p["line"], t) + p["c"], {"line": pd.Series([1, 1]), "c": 0}, T, Y)


def test_uncertainty_with_no_degree_of_freedom_is_infinite():
    found = eqopt.uncertainty(eqopt.LeastSquares(lambda p: p - 1), jnp.ones(2))
    assert np.all(found.stderr == np.inf)


def test_scipys_form_of_bounds_is_answered_with_ours():
    with pytest.raises(TypeError, match="every parameter the same bounds"):
        eqopt.fit(lambda p, x: p["a"] * x, {"a": 1}, [1, 2], [2, 4], bounds=(0, np.inf))
