import os
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqopt
from benchmarks import nist
from tests.solvers.test_line_search import bowl, descent, uneven
from tests.support import assert_close, assert_same_bits, default_promotion, mlp

slow, optimized = pytest.mark.slow, pytest.mark.usefixtures("optimized")


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def scaled_rosenbrock(scale, x):
    return scale * rosenbrock(x)


def optax_directions(memory_size, path, grads):
    tx = optax.scale_by_lbfgs(memory_size)
    with default_promotion():
        return -jax.lax.scan(
            lambda state, at: tx.update(at[1], state, at[0])[::-1], tx.init(path[0]), (path, grads)
        )[1]


def dense_direction(pairs, grad):
    """Nocedal and Wright's equations 7.16 and 7.20, with the matrix written out."""
    if not pairs:
        return -grad / max(1, np.linalg.norm(grad))
    identity, (s, y) = np.eye(len(grad)), pairs[-1]
    inverse_hessian = identity * (s @ y) / (y @ y)
    for s, y in pairs:
        v = identity - np.outer(y, s) / (s @ y)
        inverse_hessian = v.T @ inverse_hessian @ v + np.outer(s, s) / (s @ y)
    return -inverse_hessian @ grad


@pytest.mark.parametrize(
    ("memory_size", "curv_rtol"), [pytest.param(1, 0.9, marks=slow), (10, 0.1)]
)
def test_takes_strong_wolfe_steps_along_the_bfgs_direction(memory_size, curv_rtol, x64):
    x = jnp.tile(jnp.array([-1.2, 1.0]), 15)
    template = eqopt.LBFGS(memory_size=memory_size, curv_rtol=curv_rtol)
    path, metrics = descent(template, rosenbrock, x, 100)
    path = np.concatenate([x[None], path])
    values, grads = map(np.asarray, jax.vmap(jax.value_and_grad(rosenbrock))(path))
    moves = np.diff(path, axis=0)
    pairs = list(zip(moves, np.diff(grads, axis=0), strict=True))

    steps = np.asarray(metrics["step_size"])[:, None]
    directions = [dense_direction(pairs[:k][-memory_size:], grads[k]) for k in range(100)]
    assert_close(moves, steps * np.array(directions), 1e-10)
    assert_close(moves, steps * optax_directions(memory_size, path[:-1], grads[:-1]), 1e-10)
    slopes_before, slopes_after = (np.sum(g * moves, axis=1) for g in (grads[:-1], grads[1:]))
    assert (np.diff(values) <= 1e-4 * slopes_before).all()
    assert (abs(slopes_after) <= -curv_rtol * slopes_before).all()
    assert metrics["search_trials"].max() > 1


@optimized
@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e25])
def test_needs_no_rate_and_then_stays_put(scale):
    loss = jax.tree_util.Partial(scaled_rosenbrock, jnp.float32(scale))
    path, _ = descent(eqopt.LBFGS(), loss, jnp.array([-1.2, 1.0]), 150)
    assert_close(path[-1], np.ones(2), 1e-5)
    assert_same_bits(path[-1], path[100])


@optimized
def test_converges_further_than_the_value_can_tell():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(40, 8)).astype("f4"), rng.normal(size=40).astype("f4")
    path, metrics = descent(eqopt.LBFGS(), lambda x: 1000 + bowl(a @ x, b), jnp.zeros(8), 100)
    assert_close(path[-1], np.linalg.lstsq(a.astype(float), b)[0], 1e-6)
    assert_same_bits(path[-1], path[60])
    assert metrics["search_failed"][-1]


def test_steps_back_from_where_the_loss_is_undefined():
    x = jnp.full(3, 0.01)
    opt = eqopt.LBFGS().init(x)
    for _ in range(20):
        x, opt, _ = opt.descend(lambda x: jnp.sum(1000 * x - jnp.log(x)), x)
    assert_close(x, np.full(3, 1e-3), 1e-8)


@slow
def test_trains_an_unfiltered_mlp():
    def fit(model, x):
        return jnp.mean((jax.vmap(model)(x) - jnp.sin(x[:, :2])) ** 2)

    @eqx.filter_jit(donate="all-except-first")
    def step(x, model, opt):
        return opt.descend(fit, model, x)

    model, x = mlp(), np.random.default_rng(0).normal(size=(16, 3)).astype("f4")
    model, opt, first = step(x, model, eqopt.LBFGS().init(model))
    for _ in range(59):
        model, opt, loss = step(x, model, opt)
    assert loss < first / 50
    assert opt.count == 60


@slow
@optimized
def test_mixed_widths(x64):
    dtypes = "bfloat16", "float16", "float32", "float64"

    def loss(params):
        return sum(uneven(x.astype(float)) for x in params)

    path, _ = descent(eqopt.LBFGS(), loss, [jnp.ones(3, dtype) for dtype in dtypes], 40)
    assert tuple(x.dtype.name for x in path) == dtypes
    assert_close([x[-1] for x in path], [np.full(3, 0.25)] * 4, 2e-3)


@slow
def test_complex_numbers_are_pairs_of_real_ones(lenient, x64):
    def loss(z):
        return rosenbrock(jnp.concatenate([z.real, z.imag]))

    x = jnp.array([-1.2, 1.0, 0.5, 2.0])
    path, _ = descent(eqopt.LBFGS(), loss, x[:2] + 1j * x[2:], 15)
    expected, _ = descent(eqopt.LBFGS(), rosenbrock, x, 15)
    assert_close(jnp.concatenate([path.real, path.imag], axis=1), expected, 1e-9)


def test_a_pair_comes_from_one_loss():
    x, opt = jnp.zeros(3), eqopt.LBFGS().init(jnp.zeros(3))
    for centre in (2.0, -1.0, 3.0):
        x, opt, _ = opt.descend(bowl, x, centre)
    s, y = (opt.state[slot]["params"] for slot in ("diff_params_memory", "diff_updates_memory"))
    assert_close(y, 2 * s, 1e-5)
    assert_close(x, np.full(3, 3.0), 1e-5)


@slow
def test_carry_ignores_a_pair_that_lost_its_curvature():
    def saddle(p):
        return 10 * p["a"] ** 2 - p["b"] ** 2

    p = {"a": jnp.array(2.0), "b": jnp.array(0.5)}
    p, opt, _ = eqopt.LBFGS().init(p).descend(saddle, p)
    assert opt.state["diff_params_memory"]["b"][0] * opt.state["diff_updates_memory"]["b"][0] < 0
    p = {"b": jnp.array(3.0)}
    opt = eqopt.LBFGS().init(p, carry=eqopt.Carry(opt, drop=True))
    p, opt, _ = opt.descend(lambda p: p["b"] ** 2, p)
    assert (float(p["b"]), opt.count) == (pytest.approx(2), 2)


@pytest.mark.parametrize("params", [{}, {"empty": np.zeros((0, 2), "f4")}])
def test_nothing_to_train(params):
    new, opt, loss = eqopt.LBFGS().init(params).descend(lambda _: jnp.ones(()), params)
    assert (new.keys(), opt.count, loss) == (params.keys(), 1, 1)


@pytest.mark.parametrize("bad", [{"memory_size": 0}, {"curv_rtol": 1}, {"max_steps": 0}])
def test_bad_settings(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        eqopt.LBFGS(**bad)


@slow
@pytest.mark.skipif("EQOPT_NIST" not in os.environ, reason="EQOPT_NIST names no data folder")
def test_solves_most_of_nist(x64):
    problems = [nist.read_problem(Path(os.environ["EQOPT_NIST"]), name) for name in nist.MODELS]
    for problem in problems:
        expected = pytest.approx(problem.certified_loss, rel=1e-6, abs=1e-19)
        assert float(jax.jit(problem.loss)(problem.certified)) == expected, problem.name
    errors = [
        error
        for problem in problems
        for error in nist.errors(problem, nist.with_eqopt(problem.loss))
    ]
    solved = sum(error <= nist.TOLERANCE for error in errors)
    print(f"solved {solved} of {len(errors)}")
    assert solved >= 47
