"""`minimize`: when it stops, what it says, and its derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt import LBFGS, SGD, LeastSquares, LevenbergMarquardt, Projected, Status, minimize
from eqopt.projections import Box, L2Ball
from tests.solvers.test_line_search import bowl
from tests.solvers.test_solvers import each_solver, valley
from tests.support import assert_close, assert_same_bits

slow = pytest.mark.slow


@jax.jit
def by_sgd(rate, start=1.0, gtol=0.0, ftol=0.0, xtol=0.0):
    """At a rate of 0.25 each step halves x - 2, and the loss is 1 + (x - 2)^2."""
    options = {"max_steps": 50, "gtol": gtol, "ftol": ftol, "xtol": xtol}
    return minimize(SGD(rate), lambda x: 1 + bowl(x, 2), start, **options)


@pytest.mark.parametrize(
    ("options", "status", "steps"),
    [
        ({"gtol": 0.01}, Status.GTOL, 8),  # 2 / 2^8
        ({"ftol": 0.01}, Status.FTOL, 5),  # 3 / 4^5
        ({"xtol": 0.01}, Status.XTOL, 6),  # 1 / 2^6, against 0.02
        ({"start": 2.0}, Status.GTOL, 0),
        ({"rate": 0.01}, Status.MAX_STEPS, 50),
        ({"rate": 0.0, "ftol": 0.1, "xtol": 0.1}, Status.MAX_STEPS, 50),
        ({"rate": 5e5}, Status.NONFINITE, 3),  # the loss is 1e12^steps
        ({"start": np.nan}, Status.NONFINITE, 0),
    ],
)
def test_says_why_it_stopped(options, status, steps):
    options = {"rate": 0.25, "start": 1.0, "gtol": 0.0, "ftol": 0.0, "xtol": 0.0} | options
    result = by_sgd(**options)
    assert (result.status, result.steps, result.opt.count) == (status, steps, steps)
    assert result.converged == (status in (Status.GTOL, Status.FTOL, Status.XTOL))
    error = (options["start"] - 2) * (1 - 2 * options["rate"]) ** steps
    np.testing.assert_allclose([result.params, result.loss], [2 + error, 1 + error**2], 1e-5)


@slow
@pytest.mark.parametrize(
    ("opt", "converges"),
    [
        (eqopt.Adam(0.1), True),
        (eqopt.MultiSteps(SGD(lambda count: jnp.where(count < 30, 0, 0.25)), 12), True),
        (eqopt.LossScale(eqopt.Backtracking(SGD(1e9))), True),
        (eqopt.Adam(1e-12), False),
    ],
    ids=["momentum", "pauses", "failed searches", "a tiny rate"],
)
def test_standing_still_is_not_convergence(opt, converges):
    result = minimize(opt, lambda x: 1 + bowl(x, 0.3), jnp.ones(2))
    assert result.converged == converges
    assert_close(result.params, np.full(2, 0.3 if converges else 1), 3e-4)


@slow
@each_solver
def test_the_defaults_ignore_the_scale_and_notice_a_wrong_gradient(solver):
    @jax.jit
    def solve(scale, sign, start):
        def residuals(x):
            x = (1 - sign) * jax.lax.stop_gradient(x) + sign * x
            return [scale * r for r in valley.residuals(x)]

        return minimize(solver, LeastSquares(residuals), start)

    for scale in (1e-6, 1.0, 1e6):
        result = solve(scale, 1.0, jnp.array([-1.2, 1.0]))
        assert result.converged
        assert_close(result.params, np.ones(2), 1e-5)
    assert solve(1.0, 1.0, result.params).converged
    assert solve(1.0, -1.0, jnp.array([0.5, 2.0])).status == Status.STALLED


def test_the_callback_sees_each_step_of_each_run():
    def solve(x):
        model = {"x": x, "name": "kept"}
        return minimize(
            SGD(0.25), lambda p: bowl(p["x"]), model, gtol=0.5, callback=lambda *x: seen.append(x)
        ).steps

    seen = []
    assert jax.vmap(solve)(jnp.array([0.5, 2.0])).tolist() == [1, 3]
    expected = [(1, 0.25), (1, 1), (2, 0.5), (3, 0.25)]
    assert sorted(seen, key=lambda x: x[:2]) == [
        (step, x**2, {"x": x, "name": "kept"}) for step, x in expected
    ]


def test_the_derivative_ignores_the_start():
    def mean(c, start):
        return minimize(
            LBFGS(), lambda x: jnp.array([1.0, 10, 100]) @ (x - c) ** 2, start
        ).params.mean()

    starts = jnp.array([[0.0, 0, 0], [2, 2, 2], [0, 2, 2]])
    by_c, by_start = jax.jit(jax.vmap(jax.grad(mean, (0, 1)), (None, 0)))(2.0, starts)
    assert_close((by_c, by_start), (np.ones(3), np.zeros((3, 3))), 1e-6)


def test_a_loss_with_forward_derivatives_only():
    def residuals(x, target):
        return (
            jax.lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] * x), (0, 1.0))[1]
            - target
        )

    def cube_root(target):
        return minimize(LevenbergMarquardt(), LeastSquares(residuals), 1.0, args=(target,)).params

    assert_close(jax.jit(lambda y: jax.jvp(cube_root, (y,), (1.0,)))(8.0), (2, 1 / 12), 1e-6)


@slow
@pytest.mark.parametrize("solver", [LevenbergMarquardt(), LBFGS()], ids=["LM", "LBFGS"])
def test_derivatives_equal_finite_differences(solver, x64):
    t = np.linspace(0, 2, 7)

    def solve(inputs):
        shift, weight, frozen, upper = inputs

        def residuals(p, y):
            return p["a"] * jnp.exp(-p["rate"] * t) + p["level"] - y, weight * (
                p["a"] - p["frozen"]
            )

        p = {"a": 1.0, "rate": 1.0, "level": -1.0, "unused": 1.0, "frozen": frozen}
        opt = Projected(solver, Box(-9, upper), "level").init(p, frozen="frozen")
        result = minimize(opt, LeastSquares(residuals), p, args=(1 / (shift + t),))
        return jnp.stack([result.loss, *(result.params[name] for name in ("a", "rate", "level"))])

    inputs, h = np.array([0.5, 0.3, 2.0, 0.1]), 1e-5
    both = jax.jit(lambda x: (solve(x), jax.jacfwd(solve)(x), jax.jacrev(solve)(x)))
    expected = np.array([both(inputs + e)[0] - both(inputs - e)[0] for e in h * np.eye(4)]).T / (
        2 * h
    )
    found, forward, reverse = both(inputs)
    assert found[3] == 0.1
    assert_close((forward, reverse), (expected, expected), 1e-6)


@slow
def test_derivatives_on_a_ball_and_of_second_order(x64):
    def nearest(c):
        opt = Projected(SGD(0.25), L2Ball(1))
        return minimize(opt, bowl, jnp.zeros(2), args=(jnp.stack([c, 4]),)).params[0]

    first, second = jax.jit(jax.value_and_grad(jax.grad(nearest)))(3.0)
    assert_close((first, second), (16 / 5**3, -3 * 16 * 3 / 5**5), 1e-9)  # of c / sqrt(c^2 + 16)


@slow
def test_the_derivative_of_a_large_problem():
    weights = np.linspace(1, 9, 3000, dtype="f4")

    def mean(c):
        return minimize(LBFGS(), lambda x: weights @ x**2 / 2 - c * x.sum(), weights).params.mean()

    assert_close(jax.jit(jax.grad(mean))(2.0), np.mean(1 / weights), 1e-5)


@slow
def test_a_run_can_be_continued(x64):
    solve = jax.jit(lambda opt, x, n: minimize(opt, valley, x, max_steps=n))
    x = jnp.array([-1.2, 1.0])
    opt = eqopt.BFGS().init(x)
    first = solve(opt, x, 4)
    rest, whole = solve(first.opt, first.params, 6), solve(opt, x, 10)
    assert (rest.steps, rest.opt.count, rest.status) == (6, 10, Status.MAX_STEPS)
    assert_close((rest.params, rest.loss), (whole.params, valley(whole.params)), 1e-12)
    assert_same_bits(solve(opt, x, 0).params, x)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (TypeError, "must be an optimizer", lambda x: minimize(bowl, LBFGS(), x)),
        (TypeError, "must be a function", lambda x: minimize(LBFGS(), x, bowl)),
        (TypeError, "real scalar", lambda x: minimize(LBFGS(), lambda x: x, x)),
        (TypeError, "LeastSquares", lambda x: minimize(LevenbergMarquardt(), bowl, x)),
        (ValueError, "gtol", lambda x: minimize(LBFGS(), bowl, x, gtol=-1)),
        (ValueError, "max_steps", lambda x: minimize(LBFGS(), bowl, x, max_steps=0.5)),
    ],
)
def test_bad_input(error, message, call):
    with pytest.raises(error, match=message):
        call(jnp.ones(2))
