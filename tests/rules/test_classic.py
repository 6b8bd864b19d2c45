"""The rules of jax.example_libraries and of TensorFlow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.example_libraries import optimizers

import eqopt
from tests.support import assert_close, default_promotion, random_problem, trajectory

# Each optimizer of jax.example_libraries, and the settings that reproduce it.
CLASSICS = {
    "sgd": (optimizers.sgd(0.1), eqopt.SGD(0.1)),
    "momentum": (optimizers.momentum(0.1, 0.9), eqopt.SGD(0.1, momentum=0.9)),
    "nesterov": (optimizers.nesterov(0.1, 0.9), eqopt.SGD(0.1, momentum=0.9, nesterov=True)),
    "adagrad": (
        optimizers.adagrad(0.1),
        eqopt.Adagrad(0.1, initial_accumulator_value=0, eps=0, momentum=0.9),
    ),
    "rmsprop": (optimizers.rmsprop(0.1), eqopt.RMSProp(0.1)),
    "rmsprop_momentum": (optimizers.rmsprop_momentum(0.1), eqopt.RMSProp(0.1, momentum=0.9)),
    "adam": (optimizers.adam(0.1), eqopt.Adam(0.1)),
    "adamax": (optimizers.adamax(0.1, eps=0), eqopt.Adamax(0.1, eps=0)),
    "sm3": (optimizers.sm3(0.1), eqopt.SM3(0.1, eps=0)),
}


def classic_trajectory(triple, params, grads):
    init, update, get_params = triple
    state, path = init(params), []
    with default_promotion():
        update = jax.jit(update)
        for i, grad in enumerate(np.asarray(grads)):
            state = update(i, grad, state)
            path.append(get_params(state))
    return np.stack(path)


def problem(shape):
    params, grads = random_problem(np.float64, {"w": shape})
    return params["w"], grads["w"]


def minimize(opt, loss, params, steps):
    def step(carry, _):
        params, opt = carry
        return opt.step(jax.grad(loss)(params), params), None

    return jax.lax.scan(step, (params, opt.init(params)), length=steps)[0][0]


@pytest.mark.parametrize("name", CLASSICS)
def test_reproduces_example_libraries(name, x64):
    theirs, ours = CLASSICS[name]
    params, grads = problem((4, 2, 3))
    assert_close(
        trajectory(ours, params, grads)[0], classic_trajectory(theirs, params, grads), 1e-10
    )


@pytest.mark.parametrize("name", CLASSICS)
def test_minimizes_a_sum_of_squares(name):
    def loss(x):
        return jnp.sum(x**2)

    assert loss(minimize(CLASSICS[name][1], loss, jnp.ones(3), 100)) < 1e-2


def test_the_place_of_adamax_eps_barely_matters(x64):
    params, grads = problem((5,))
    path, _ = trajectory(eqopt.Adamax(0.1), params, grads)
    assert_close(path, classic_trajectory(optimizers.adamax(0.1), params, grads), 1e-9)


def test_sm3_treats_scalars_and_vectors_as_adagrad_does(x64):
    params, grads = random_problem(np.float64, {"scalar": (), "vector": (3,)})
    path, _ = trajectory(eqopt.SM3(0.1, momentum=None, eps=0), params, grads)
    for name, g in jax.device_get(grads).items():
        steps = 0.1 * g / np.sqrt(np.cumsum(g**2, 0))
        assert_close(path[name], np.asarray(params[name]) - np.cumsum(steps, 0), 1e-10)


def test_sm3_keeps_one_vector_per_axis():
    opt = eqopt.SM3(0.1, momentum=None).init(jnp.ones((4, 2, 3)))
    shapes = {slot: held["params"].shape for slot, held in opt.state.items()}
    assert shapes == {"mu_0": (4,), "mu_1": (2,), "mu_2": (3,)}


@pytest.mark.parametrize(
    "opt",
    [
        eqopt.Adagrad(0.5, initial_accumulator_value=0, eps=0),
        eqopt.ProximalAdagrad(0.5, initial_accumulator_value=0),
        eqopt.FTRL(0.5, initial_accumulator_value=0),
        eqopt.SM3(0.5, eps=0, momentum=0),
    ],
    ids=lambda opt: type(opt).__name__,
)
def test_a_zero_accumulator_gives_a_zero_step(opt):
    params, _ = opt.init(jnp.ones(2)).step(jnp.array([0.0, 2.0]), jnp.ones(2))
    assert params.tolist() == [1, 0.5]


def tensorflow_problem(opt, start, steps):
    params = {"a": jnp.array(start[:2], float), "b": jnp.array(start[2:], float)}
    grads = {"a": jnp.array([0.1, 0.2]), "b": jnp.array([0.01, 0.02])}
    opt = opt.init(params)
    for _ in range(steps):
        params, opt = opt.step(grads, params)
    return np.concatenate([params["a"], params["b"]]), opt


@pytest.mark.parametrize(
    ("start", "l1", "l2", "steps", "expected"),
    [
        ([0, 0, 0, 0], 0, 0, 3, [-2.60260963, -4.29698515, -0.28432083, -0.56694895]),
        ([1, 2, 4, 3], 0, 0, 3, [-1.60261, -2.296985, 3.715679, 2.433051]),
        ([1, 2, 4, 3], 0.001, 0, 10, [-6.663634, -9.190331, 2.959304, 1.029232]),
        ([1, 2, 4, 3], 0.001, 2, 10, [-0.0495, -0.0995, -0.0045, -0.0095]),
    ],
)
def test_proximal_adagrad_gives_the_figures_of_tensorflow(start, l1, l2, steps, expected):
    found, opt = tensorflow_problem(eqopt.ProximalAdagrad(3.0, l1=l1, l2=l2), start, steps)
    assert_close(found, np.array(expected), 1e-5)
    assert list(opt.state) == ["sum_of_squares"]
    squares = {"a": np.array([0.1, 0.2]) ** 2, "b": np.array([0.01, 0.02]) ** 2}
    assert_close(
        opt.state["sum_of_squares"], {k: 0.1 + steps * x for k, x in squares.items()}, 1e-6
    )


@pytest.mark.parametrize("rule", [eqopt.ProximalAdagrad, eqopt.FTRL])
def test_without_penalties_it_is_adagrad(rule, x64):
    def rate(step):
        return jnp.where(step % 10 == 0, 0, 0.1 + step.astype(float) / 100)

    params, grads = problem((5,))
    expected, _ = trajectory(eqopt.Adagrad(rate, eps=0), params, grads)
    assert_close(trajectory(rule(rate), params, grads)[0], expected, 1e-10)


def soft_threshold(x, by):
    return np.sign(x) * np.maximum(np.abs(x) - by, 0)


def test_proximal_adagrad_follows_its_formula_to_exact_zeros(x64):
    params, grads = problem((12,))
    w, a, expected = np.asarray(params), 0.5, []
    for g in np.asarray(grads):
        a = a + g**2
        r = 0.3 / np.sqrt(a)
        w = soft_threshold(w - r * g, r * 0.4) / (1 + r * 0.2)
        expected.append(w)
    opt = eqopt.ProximalAdagrad(0.3, initial_accumulator_value=0.5, l1=0.4, l2=0.2)
    path, _ = trajectory(opt, params, grads)
    assert_close(path, np.stack(expected), 1e-10)
    assert np.any(path == 0)
    assert np.array_equal(path == 0, np.stack(expected) == 0)


@pytest.mark.parametrize("start", [0.0, 1.0])
def test_ftrl_follows_algorithm_1_of_its_paper_to_exact_zeros(start, x64):
    """Beyond the paper, the rate changes, and the weights may start away from zero."""
    params, grads = problem((12,))
    w, n, beta, l1, l2 = start * np.asarray(params), 0.1, 0.5, 2.0, 0.3
    z, inverse_rate, expected = 0, 0, []
    for t, g in enumerate(np.asarray(grads)):
        n = n + g**2
        sigma = (beta + np.sqrt(n)) / (30 / (t + 100)) - inverse_rate
        z, inverse_rate = z + g - sigma * w, inverse_rate + sigma
        w = -soft_threshold(z, l1) / (inverse_rate + l2)
        expected.append(w)
    opt = eqopt.FTRL(lambda t: 30 / (t.astype(float) + 100), beta=beta, l1=l1, l2=l2)
    path, _ = trajectory(opt, start * params, grads)
    assert_close(path, np.stack(expected), 1e-10)
    assert np.any(path == 0)
    assert np.array_equal(path == 0, np.stack(expected) == 0)


def test_a_rule_takes_a_traced_rate_and_is_differentiable_through_scan(x64):
    def final(rate, start):
        return minimize(eqopt.SGD(rate), lambda x: x**2 / 2, start, 75)

    expected = (-75 * 2 * 0.99**74, 0.99**75)  # of start * (1 - rate)**75
    for jacobian in (jax.jacfwd, jax.jacrev):
        found = jax.jit(jacobian(final, (0, 1)))(jnp.array(0.01), jnp.array(2.0))
        assert_close(found, expected, 1e-10)
