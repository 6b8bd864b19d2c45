"""`Constrained` and `ProximalGradient`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.linear_model import Lasso

import eqopt
from eqopt import LBFGS, Constrained, LeastSquares, Projected, ProximalGradient, Status, minimize
from eqopt.projections import L1, Box, L2Ball
from tests.support import assert_close

slow = pytest.mark.slow


def by_differences(function, x, h=1e-5):
    return np.array([function(x + e) - function(x - e) for e in h * np.eye(len(x))]).T / (2 * h)


@slow
def test_problem_71_of_hock_and_schittkowski_and_its_derivatives(x64):
    def solve(inputs):
        factor, squares, product = inputs
        opt = Constrained(
            Projected(LBFGS(), Box(1, 5)),
            equal=lambda x, _: {"sphere": x @ x - squares},
            at_most=lambda x, product: (product - jnp.prod(x), x[1:3] - 100),
        )

        def loss(x, _):
            return factor * (x[0] * x[3] * x[:3].sum() + x[2])

        result = minimize(opt, loss, np.array([1.0, 5, 5, 1]), args=(product,))
        return jnp.hstack([result.params, result.loss, *jax.tree.leaves(result.opt.multipliers)])

    inputs = np.array([1.0, 40, 25])
    both = jax.jit(lambda x: (solve(x), jax.jacrev(solve)(x)))
    found, slopes = both(inputs)
    assert_close(found[:5], np.array([1, 4.7429994, 3.8211503, 1.3794082, 17.0140173]), 1e-6)
    assert_close(slopes, by_differences(lambda x: both(x)[0], inputs, 1e-3), 1e-5)
    # A multiplier is the loss's derivative by its constraint.
    assert_close(found[5:], np.array([-slopes[4, 1], slopes[4, 2], 0, 0]), 1e-7)
    assert np.isnan(both(np.array([1.0, 3, 25]))[1]).all()  # no point within the box is feasible


@slow
def test_around_levenberg_marquardt_in_any_units():
    @jax.jit
    def solve(factor, lowest):
        opt = Constrained(
            eqopt.LevenbergMarquardt(),
            equal=lambda x: factor * (x.sum() - 1),
            at_most=lambda x: lowest - x,
        )
        return minimize(opt, LeastSquares(lambda x: x - np.array([1, 2], "f4")), jnp.zeros(2))

    for factor in (1e-4, 1.0, 1e4):
        result = solve(factor, 0.25)
        assert result.converged
        assert_close(result.params, np.array([0.25, 0.75]), 1e-5)
        equal, at_most = result.opt.multipliers
        assert_close((factor * equal, at_most), (2.5, np.array([1, 0])), 1e-3)
    assert solve(1.0, 1.0).status == Status.STALLED


def test_adam_holds_a_constraint_on_a_network():
    model = eqx.nn.MLP("scalar", "scalar", 16, 1, jnp.tanh, key=jax.random.key(0))
    arrays, rest = eqx.partition(model, eqx.is_array)
    x = jnp.linspace(-1, 1, 32)

    def loss(arrays, x):
        return jnp.mean((jax.vmap(eqx.combine(arrays, rest))(x) - x**2) ** 2)

    def mean_less_half(arrays, x):
        return jax.vmap(eqx.combine(arrays, rest))(x).mean() - 0.5

    def step(carry, _):
        arrays, opt, _ = carry[1].descend(loss, carry[0], x)
        return (arrays, opt), mean_less_half(arrays, x)

    opt = Constrained(eqopt.Adam(eqopt.schedules.CosineDecay(1e-2, 3000)), mean_less_half)
    with pytest.raises(TypeError, match=r"init\(params, args="):
        opt.init(arrays)
    (arrays, opt), gaps = jax.lax.scan(step, (arrays, opt.init(arrays, args=(x,))), length=3000)
    assert abs(gaps[-100:]).max() < 1e-3
    shift = 0.5 - np.mean(x**2)  # the best curve is the parabola, moved up by this
    assert_close((loss(arrays, x), opt.multipliers), (shift**2, -2 * shift), 5e-3)


def test_the_lasso_equals_scikit_learn_and_has_derivatives(x64):
    rng = np.random.default_rng(0)
    a = rng.normal(size=(30, 12)) @ (np.eye(12) + 0.2) * np.logspace(-1, 1, 12)
    y = a[:, ::3] @ np.ones(4) + 2 + rng.normal(size=30)

    def solve(inputs):
        strength, factor = inputs
        opt = ProximalGradient(L1(strength), on="w")
        start = {"w": np.zeros(12), "b": 0.0}
        result = minimize(
            opt, lambda p: jnp.mean((a @ p["w"] + p["b"] - factor * y) ** 2) / 2, start
        )
        return jnp.append(result.params["w"], result.params["b"])

    def expected(inputs):
        lasso = Lasso(inputs[0], tol=1e-14, max_iter=100_000).fit(a, inputs[1] * y)
        return np.append(lasso.coef_, lasso.intercept_)

    inputs = np.array([0.3, 1.0])
    found, slopes = jax.jit(lambda x: (solve(x), jax.jacfwd(solve)(x)))(inputs)
    assert_close(found, expected(inputs), 1e-9)
    assert np.array_equal(found == 0, expected(inputs) == 0) and 0 < np.sum(found == 0) < 12
    assert_close(slopes, by_differences(expected, inputs), 1e-6)


@slow
def test_proximal_gradient_finds_the_minimum_on_a_ball():
    def loss(p):
        return (p[0] - 2) ** 2 + 30 * (p[1] - 2) ** 2

    result = minimize(ProximalGradient(L2Ball(1)), loss, jnp.zeros(2))
    assert result.converged
    assert_close(result.params, np.array([0.0643, 0.9979]), 1e-4)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("needs a function", lambda x: Constrained(LBFGS())),
        ("inside Constrained", lambda x: Constrained(Constrained(LBFGS(), jnp.sum), jnp.sum)),
        ("return a - b", lambda x: Constrained(LBFGS(), at_most=lambda x: x < 1).init(x)),
        ("descend", lambda x: Constrained(eqopt.SGD(1), jnp.sum).init(x).step(x, x)),
        ("AbstractProjection", lambda x: Projected(eqopt.SGD(1), L1(1))),
    ],
)
def test_bad_input(message, call):
    with pytest.raises(TypeError, match=message):
        call(jnp.ones(2))


def test_a_penalty_on_an_if_any_that_picks_nothing_penalises_nothing():
    opt = eqopt.ProximalGradient(eqopt.projections.L1(1.0), on=eqopt.IfAny("missing"))
    result = eqopt.minimize(opt, lambda x: jnp.sum((x - 2) ** 2), jnp.zeros(2))
    assert_close(result.params, jnp.full(2, 2.0), 1e-6)
