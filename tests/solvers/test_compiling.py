"""`minimize` compiles each computation once, is never stale, and asks for exact products."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import eqopt
from eqopt import LBFGS, SGD, LeastSquares, LevenbergMarquardt, minimize
from eqopt._math.program import Program
from tests.accelerators import _bind, _evaluate, _interpreted
from tests.support import assert_close

slow = pytest.mark.slow
SETTINGS = {}


def reads_a_global(x):
    return jnp.sum((SETTINGS["function"](x) - SETTINGS["target"]) ** 2)


def test_an_equal_computation_is_compiled_once_and_is_never_stale(caplog):
    def solve():
        caplog.clear()
        with jax.log_compiles():
            result = minimize(SGD(0.25), lambda x: reads_a_global(x), np.ones(2, "f4"), gtol=0)
        return result.params, "Compiling jit(_minimize)" in caplog.text

    SETTINGS.update(function=jnp.positive, target=np.array([1, 2], "f4"))
    assert_close(solve(), ([np.array([1, 2])], True), 1e-5)
    SETTINGS["target"][0] = 5
    assert_close(solve(), ([np.array([5, 2])], False), 1e-5)
    SETTINGS["function"] = jnp.negative
    assert_close(solve(), ([np.array([-5, -2])], True), 1e-5)


def test_programs_are_equal_only_if_all_that_they_compute_is():
    def code(number=2.0, slope=1.0, table=(1.0, 2.0), axis=0):
        @jax.custom_jvp
        def passed(x):
            return x

        passed.defjvp(lambda x, dx: (x[0], slope * dx[0]))
        inner = jax.jit(lambda x: x + np.array([table], "f4"))

        def function(x):
            x = lax.fori_loop(0, 2, lambda _, x: number * x, jax.nn.relu(x))
            return inner(passed(x)).sum(axis)

        return Program.trace(function, np.ones((2, 2), "f4")).code

    assert code() == code()
    for change in ({"number": 3.0}, {"slope": 2.0}, {"table": (1.0, 3.0)}, {"axis": 1}):
        assert code(**change) != code(), change


def with_tf32_products(function):
    """The operands of a product keep 10 bits, as on GPUs, unless it asks for all of them."""

    def rewritten(setting):
        if hasattr(setting, "consts"):
            return jax.make_jaxpr(lambda *xs: _evaluate(setting, bind, xs))(*setting.in_avals)
        if isinstance(setting, tuple) and any(hasattr(x, "consts") for x in setting):
            items = map(rewritten, setting)
            return type(setting)(*items) if hasattr(setting, "_fields") else tuple(items)
        return setting

    def bind(equation, inputs):
        is_product = equation.primitive.name == "dot_general"
        if is_product and equation.params["precision"] != (lax.Precision.HIGHEST,) * 2:
            inputs = [lax.reduce_precision(x, 8, 10) for x in inputs]
        settings = {name: rewritten(x) for name, x in equation.params.items()}
        return _bind(equation.replace(params=settings), inputs)

    def transformed(*args):
        with jax.default_matmul_precision(None):
            return jax.jit(lambda *args: _interpreted(function, bind, args))(*args)

    return transformed


@slow
def test_solvers_derivatives_and_covariances_use_exact_products():
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(n, 3)))[0] for n in (20, 3))
    a, y = (left * [1, 0.1, 0.01] @ right).astype("f4"), rng.normal(size=20).astype("f4")
    inverse = np.linalg.pinv(a.astype(float))

    def results(y):
        def first(y):
            result = eqopt.fit(lambda p, a: a @ p, jnp.zeros(3), a, y, sigma=1.0)
            return result.params[0], result.covariance

        x = jnp.ones(3) / 3
        _, _, loss = LevenbergMarquardt().init(x).descend(LeastSquares(lambda x: a @ x), x)
        (value, covariance), slopes = jax.value_and_grad(first, has_aux=True)(y)
        return (value, covariance, slopes, loss), a @ x

    found, rounded = with_tf32_products(results)(y)
    assert abs(rounded - a.mean(1)).max() > 1e-5
    expected = inverse[0] @ y, inverse @ inverse.T, inverse[0], np.sum(a.mean(1) ** 2)
    for x, exact in zip(found, expected, strict=True):
        assert_close(x, exact, 5e-5 * np.abs(exact).max())


def test_bounds_aux_and_progress(capsys):
    def residuals(p, y):
        return p["x"] - y, {"twice": 2 * p["x"], "name": "kept"}

    def solve(opt, start):
        loss, bounds = LeastSquares(residuals, has_aux=True), {"x": (None, [0.1, 9])}
        args = (np.array([1, 2], "f4"),)
        return minimize(opt, loss, start, args=args, bounds=bounds, has_aux=True, progress=True)

    start = {"x": np.zeros(2, "f4")}
    for opt in (LevenbergMarquardt().init(start), SGD(0.25)):
        result = solve(opt, start)
        assert result.converged and type(result.opt) is type(opt)
        assert result.params["x"][0] == np.nextafter(np.float32(0.1), np.float32(0))
        assert_close(result.aux["twice"], np.array([0.2, 4]), 1e-4)
        assert result.aux["name"] == "kept"
        assert re.fullmatch(r"Result.*status=.TOL, loss=0.8.*'x': .0.1 *, [12].*", repr(result))
        assert f"{result.steps}/1000" in capsys.readouterr().err


class Floats(eqx.Module):
    a: float
    size: int = 3


@pytest.mark.parametrize(
    ("error", "message", "start", "options"),
    [
        (TypeError, "integers.*: a", {"a": 1, "k": 1.0}, {}),
        (TypeError, "Python floats: a|only integers", Floats(1.0), {}),
        (ValueError, "a starts at 1.0, outside", {"a": 1.0}, {"bounds": {"a": (2, None)}}),
        (ValueError, "lower <= upper", {"a": 1.0}, {"bounds": {"a": (2, 0)}}),
        (ValueError, "matches no parameter", {"a": 1.0}, {"bounds": {"b": (0, 2)}}),
        (TypeError, "needs a pair", {"a": 1.0}, {"bounds": {"a": 2}}),
        (TypeError, "as a pair", {"a": 1.0}, {"has_aux": True}),
    ],
)
def test_bad_input(error, message, start, options):
    with pytest.raises(error, match=message):
        minimize(LBFGS(), lambda p: jnp.float32(0), start, **options)
