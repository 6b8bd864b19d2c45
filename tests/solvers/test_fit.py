"""`fit` and `uncertainty`, against SciPy's `curve_fit` and against formulas."""

import os
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import curve_fit, least_squares

import eqopt
from benchmarks import nist
from eqopt import fit
from tests.support import assert_close

slow = pytest.mark.slow
pytestmark = pytest.mark.usefixtures("x64")

T = np.linspace(0, 4, 30)
SIGMA = np.linspace(0.05, 0.2, 30)
Y = 3 * np.exp(-1.3 * T) + SIGMA * np.random.default_rng(0).normal(size=30)
START = {"height": 1, "rate": 1}


def decay(p, t):
    return p["height"] * jnp.exp(-p["rate"] * t)


def by_scipy(t, y, **options):
    def jacobian(t, height, rate):
        return np.stack([np.exp(-rate * t), -height * t * np.exp(-rate * t)], axis=1)

    options |= {"jac": jacobian, "method": "trf", "ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}
    return curve_fit(lambda t, height, rate: height * np.exp(-rate * t), t, y, **options)


def assert_agrees(result, values, covariance):
    assert result.converged
    errors = np.sqrt(np.diag(covariance))
    np.testing.assert_allclose(jax.tree.leaves(result.params), values, 1e-6)
    np.testing.assert_allclose(jax.tree.leaves(result.stderr), errors, 1e-5)
    np.testing.assert_allclose(result.covariance, covariance, 1e-5)
    np.testing.assert_allclose(result.correlation, covariance / np.outer(errors, errors), 1e-5)


def test_a_weighted_fit_its_band_and_its_report():
    result = fit(decay, START, T, Y, sigma=SIGMA)
    values, covariance = by_scipy(T, Y, sigma=SIGMA, absolute_sigma=True)
    assert_agrees(result, values, covariance)
    chi2 = np.sum(((values[0] * np.exp(-values[1] * T) - Y) / SIGMA) ** 2)
    assert_close((result.chi2, result.reduced_chi2, result.dof), (chi2, chi2 / 28, 28), 1e-9)
    slopes = np.exp(-values[1]) * np.array([1, -values[0]])
    expected = np.sqrt([covariance[0, 0], slopes @ covariance @ slopes])
    assert_close(result.band([0.0, 1.0]), expected, 1e-7)

    assert result.names == ("height", "rate")
    report = str(result)
    assert f"height  {values[0]:.3f} ± {covariance[0, 0] ** 0.5:.3f}" in report
    assert "Converged" in report and f"Reduced chi-square: {chi2 / 28:.4g}" in report


def test_lists_and_columns_with_missing_points():
    table = pd.DataFrame({"t": T, "y": Y, "sigma": SIGMA}, index=np.arange(30)[::-1])
    table.iloc[3] = np.nan
    kept = table.dropna()
    expected = by_scipy(kept.t.values, kept.y.values, sigma=kept.sigma.values, absolute_sigma=True)
    for convert in (list, lambda column: column):
        result = fit(decay, START, convert(table.t), convert(table.y), sigma=convert(table.sigma))
        assert_agrees(result, *expected)
        assert (result.omitted, result.dof) == (1, 27)
        assert "29 points (1 omitted" in str(result)


@slow
def test_the_plot_shows_the_data_the_curve_and_the_residuals():
    matplotlib.use("agg")
    result = fit(decay, START, T, Y, sigma=SIGMA)
    top, bottom = result.plot().axes
    t, curve = top.lines[-1].get_data()
    assert len(t) > len(T)
    assert_close((top.lines[0].get_ydata(), curve), (Y, decay(result.params, t)), 1e-12)
    assert_close(bottom.lines[0].get_ydata(), (Y - decay(result.params, T)) / SIGMA, 1e-12)
    matplotlib.pyplot.close()


@slow
@pytest.mark.parametrize("robust", ["huber", "soft_l1", "cauchy"])
def test_robust_fits(robust):
    y = Y + 2.0 * (np.arange(30) == 7)
    expected = by_scipy(T, y, p0=[3, 1], sigma=SIGMA, absolute_sigma=True, loss=robust)
    assert_agrees(fit(decay, START, T, y, sigma=SIGMA, robust=robust), *expected)


@slow
def test_a_cauchy_fit_does_not_take_good_points_for_outliers():
    # From this start alone, the Cauchy loss leads to a local minimum with half the height.
    rng = np.random.default_rng(17)
    t = np.linspace(0, 4, 40)
    y = 3 * np.exp(-1.3 * t) + 0.5 + 0.01 * rng.normal(size=40)
    outliers = rng.choice(40, rng.integers(2, 11), replace=False)
    y[outliers] += 2 * rng.normal(size=outliers.size)
    start = np.array([1, 1, 0]) * np.exp(0.3 * rng.normal(size=3))

    def model(p, t):
        return p[0] * jnp.exp(-p[1] * t) + p[2]

    def by_us(y):
        return fit(model, start, t, y, sigma=0.01, robust="cauchy").params

    def expected(y):
        def residuals(p):
            return (p[0] * np.exp(-p[1] * t) + p[2] - y) / 0.01

        options = {"loss": "cauchy", "ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}
        return least_squares(residuals, [3, 1.3, 0.5], "cs", **options).x

    along = np.cos(t)
    found, slopes = jax.jvp(by_us, (y,), (along,))
    assert_close(found, expected(y), 1e-7)
    assert_close(slopes, (expected(y + 1e-4 * along) - expected(y - 1e-4 * along)) / 2e-4, 1e-3)


class Line(eqx.Module):
    slope: float
    left: float
    right: float
    bend: float
    known: float
    power: int = 2

    def __call__(self, t):
        return self.slope * t + self.left + self.right + self.bend * t**self.power + self.known


def test_frozen_bounded_and_undetermined_parameters_leave_the_others_right():
    start = Line(1.0, 1.0, 1.0, -1.0, 5.0)
    result = fit(Line.__call__, start, T, Y, frozen="known", bounds={"bend": (None, 0)})
    (slope, level), covariance = np.polyfit(T, Y - 5, 1, cov=True)
    found, errors = result.params, result.stderr
    assert result.converged and (found.bend, found.known, found.power) == (0, 5, 2)
    assert_close((found.slope, found.left + found.right), (slope, level), 1e-10)
    assert_close((errors.slope, result.band(0.0)), list(np.diag(covariance) ** 0.5), 1e-10)
    assert np.isnan(errors.bend) and (errors.left, errors.right, errors.known) == (
        np.inf,
        np.inf,
        0,
    )
    lines = {line.split()[0]: line for line in str(result).splitlines() if line}
    assert "at a bound" in lines["bend"] and "frozen" in lines["known"]
    assert "not determined" in lines["left"]


@slow
def test_a_complex_fit(lenient):
    basis = np.exp(1j * T)
    y = (2 - 1j) * basis + Y * (1 + 1j)
    result = fit(lambda p, basis: p["z"] * basis, {"z": 1j}, basis, y)
    z = np.vdot(basis, y) / 30
    error = np.sqrt(np.sum(abs(y - z * basis) ** 2) / 58 / 30)
    assert result.names == ("z.real", "z.imag") and result.dof == 58
    assert_close((result.params, result.stderr), (z, error * (1 + 1j)), 1e-10)


@slow
def test_one_sigma_covers_the_truth_in_two_fits_of_three():
    data = 3 * np.exp(-1.3 * T) + SIGMA * np.random.default_rng(1).normal(size=(2000, 30))
    results = jax.jit(jax.vmap(lambda y: fit(decay, START, T, y, sigma=SIGMA)))(data)
    assert "2000 converged" in str(results)
    for name, truth in {"height": 3, "rate": 1.3}.items():
        coverage = np.mean(abs(results.params[name] - truth) < results.stderr[name])
        print(name, coverage)
        assert 0.66 <= coverage <= 0.70


@slow
def test_values_and_errors_have_derivatives():
    def outputs(y):
        result = fit(decay, START, T, y)
        return jnp.stack([result.params["rate"], result.stderr["rate"]])

    def expected(y):
        values, covariance = by_scipy(T, y)
        return np.array([values[1], covariance[1, 1] ** 0.5])

    along = np.cos(T)
    slopes = (expected(Y + 1e-3 * along) - expected(Y - 1e-3 * along)) / 2e-3
    assert_close(jax.jacrev(outputs)(Y) @ along, slopes, 1e-5)


def test_uncertainty_of_least_squares():
    values, covariance = by_scipy(T, Y)
    loss = eqopt.LeastSquares(lambda p, y: decay(p, T) + p["level"] - y)
    params = {"height": values[0], "rate": values[1], "level": 0}
    found = eqopt.uncertainty(loss, params, args=(Y,), frozen="level")
    assert found.names == ("height", "rate") and found.stderr["level"] == 0
    assert_close(found.covariance, covariance, 1e-12)


def test_uncertainty_of_a_likelihood():
    def loss(p):
        mean, width = 1e9 * (p["a"] + p["b"]), p["width"]
        return jnp.sum(((Y - mean) / width) ** 2 / 2 + jnp.log(width))

    best = {"a": Y.mean() / 1e9, "b": 0.0, "unused": 1.0, "width": Y.std()}
    errors = eqopt.uncertainty(loss, best).stderr
    assert errors["a"] == errors["b"] == errors["unused"] == np.inf
    assert_close(errors["width"], Y.std() / 60**0.5, 1e-12)
    with pytest.raises(ValueError, match="not a minimum"):
        eqopt.uncertainty(loss, best | {"width": 100.0})


@slow
def test_a_likelihood_does_not_determine_the_factors_of_a_product():
    def loss(p):
        return jnp.sum((p[0] * p[1] - Y) ** 2) / 2

    for offset in (-1e-9, 0, 1e-9):  # the valley seems convex on one side, and concave on the other
        params = np.array([2, Y.mean() / 2 + offset])
        assert np.all(eqopt.uncertainty(loss, params).stderr == np.inf)


def test_uncertainty_takes_rounded_values_and_refuses_distant_ones():
    # The noise is so small that rounding the values multiplies the sum of squares many times.
    y = 3.14159 * np.exp(-1.23456 * T) + 1e-5 * (Y - Y.mean())
    values, covariance = by_scipy(T, y)
    loss = eqopt.LeastSquares(lambda p, y: decay(p, T) - y)
    rounded = {"height": 3.14, "rate": 1.23}
    np.testing.assert_allclose(
        eqopt.uncertainty(loss, rounded, args=y).covariance, covariance, 1e-4
    )
    for rate in (1.25, 30.0, -3.0):
        with pytest.raises(ValueError, match="not a minimum"):
            eqopt.uncertainty(loss, {"height": values[0], "rate": rate}, args=y)

    exact = eqopt.uncertainty(loss, {"height": 3, "rate": 1e-9}, args=np.full(30, 3.0))
    assert exact.stderr["rate"] < 1e-14


@slow
def test_uncertainty_is_nan_away_from_a_minimum_and_has_derivatives_at_one():
    def stderr(rate, total):  # of a Poisson rate, from 100 counts
        return eqopt.uncertainty(lambda rate: 100 * rate - total * jnp.log(rate), rate).stderr

    errors = jax.vmap(stderr, (0, None))(np.array([4.0, 4.1, 4.5, 1.0]), 400.0)
    np.testing.assert_allclose(errors, [0.2, 0.2, np.nan, np.nan], 1e-3)
    assert_close(jax.grad(lambda total: stderr(total / 100, total))(400.0), 1 / 4000, 1e-12)


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        (r"shape \(30,\), but y has the shape \(30, 1\)", {"y": Y[:, None], "sigma": None}),
        (r"returns the shape \(\)", {"f": lambda p, t: p["height"]}),
        ("sigma must be positive", {"sigma": SIGMA - 0.05}),
        ("sigma must be positive", {"sigma": -1}),
        ("sigma has the shape", {"sigma": np.eye(30)}),
        ("fewer points than parameters", {"y": np.where(T > 0, np.nan, Y)}),
        ("rate starts at 1.0, outside its bounds", {"bounds": {"rate": (2, None)}}),
        ("not finite at the start", {"start": {"height": 1, "rate": -1000}}),
        ("infinite", {"y": Y + np.inf}),
        ("robust must be", {"robust": "tukey"}),
        ("nothing to fit", {"frozen": "*"}),
    ],
)
def test_bad_input(message, changes):
    with pytest.raises(ValueError, match=message):
        fit(**{"f": decay, "start": START, "x": T, "y": Y, "sigma": SIGMA} | changes)


@slow
@pytest.mark.skipif("EQOPT_NIST" not in os.environ, reason="EQOPT_NIST names no data folder")
@pytest.mark.parametrize("name", ["Bennett5", "Hahn1"])
def test_the_certified_deviations_of_nist(name):
    for digits in nist.certified_digits(nist.read_problem(Path(os.environ["EQOPT_NIST"]), name)):
        assert digits.values >= 4 and digits.deviations >= 3
