"""`fit` gives the values and errors of lmfit."""

import jax.numpy as jnp
import lmfit
import numpy as np
import pytest

import eqopt

T = np.linspace(0, 4, 40)
SIGMA = np.linspace(0.05, 0.2, 40)
REAL, IMAGINARY = SIGMA * np.random.default_rng(0).normal(size=(2, 40))


def decay(p, t, xp=jnp):
    return p["height"] * xp.exp(-p["rate"] * t)


def relaxation(p, t, xp=jnp):
    return p["height"] / (1 + 1j * p["rate"] * t)


@pytest.mark.parametrize(
    ("model", "noise", "sigma", "bounds"),
    [
        (decay, REAL, SIGMA, {}),
        (decay, REAL, None, {"height": (0, 10), "rate": (0.1, np.inf)}),
        (relaxation, REAL + 1j * IMAGINARY, SIGMA, {}),
    ],
    ids=["weighted", "bounded", "complex"],
)
def test_values_and_errors(model, noise, sigma, bounds, x64, lenient):
    y = model({"height": 3, "rate": 1.3}, T, np) + noise
    start = {"height": 1.0, "rate": 1.0}
    ours = eqopt.fit(model, start, T, y, sigma=sigma, bounds=bounds)

    def residuals(p):
        return ((model(p.valuesdict(), T, np) - y) / (1 if sigma is None else sigma)).view(float)

    parameters = lmfit.Parameters()
    for name, value in start.items():
        parameters.add(name, value, True, *bounds.get(name, ()))
    theirs = lmfit.minimize(
        residuals, parameters, scale_covar=sigma is None, ftol=1e-14, xtol=1e-14
    )
    for name, parameter in theirs.params.items():
        np.testing.assert_allclose(ours.params[name], parameter.value, 1e-5)
        np.testing.assert_allclose(ours.stderr[name], parameter.stderr, 1e-4)
    np.testing.assert_allclose(ours.reduced_chi2, theirs.redchi, 1e-8)
