"""Prodigy and the schedule-free rules."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import eqopt
from tests.support import assert_close, default_promotion, random_problem, trajectory


def regression(dtype):
    """A start, and the gradient of a robust regression on a new batch at each step."""
    params, data = random_problem(dtype, {"weight": (8,), "bias": ()})

    def gradient(params, step):
        x = data["weight"][(step + jnp.arange(20)) % 100]

        def loss(p):
            return jnp.mean(jnp.sqrt(1 + (x @ p["weight"] + p["bias"] - x.sum(1)) ** 2))

        return jax.grad(loss)(params)

    return params, gradient


def train(step, params, state, gradient):
    def one(carry, i):
        carry = step(gradient(carry[0], i), *carry)
        return carry, carry[0]

    (_, state), path = jax.lax.scan(one, (params, state), jnp.arange(100))
    return path, state


def ours_trained(opt, params, gradient):
    opt = opt.init(params)
    return train(lambda g, p, opt: opt.step(g, p), params, opt, gradient)


def theirs_trained(tx, params, gradient):
    def step(grads, params, state):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    with default_promotion():
        return train(step, params, tx.init(params), gradient)


@pytest.mark.parametrize("switched", [False, True])
def test_prodigy_follows_optax(switched, x64):
    opt, tx = eqopt.Prodigy(), contrib.prodigy()
    if switched:
        options = {
            "learning_rate": lambda t: jnp.minimum(1, (t.astype(float) + 1) / 10),
            "eps": 1e-3,
            "estim_lr0": 1e-3,
            "estim_lr_coef": 0.5,
            "weight_decay": 0.1,
            "safeguard_warmup": True,
        }
        opt = eqopt.Prodigy(b1=0.8, b2=0.9, b3=0.8, no_decay="bias", **options)
        mask = {"weight": True, "bias": False}
        tx = contrib.prodigy(betas=(0.8, 0.9), beta3=0.8, weight_decay_mask=mask, **options)
    path, opt = ours_trained(opt, *regression(np.float64))
    expected, state = theirs_trained(tx, *regression(np.float64))
    assert state.estim_lr > 0.01
    assert_close((path, opt.metrics()["estim_lr"]), (expected, state.estim_lr), 1e-10)


def test_prodigy_stays_put_on_zero_gradients():
    path, opt = trajectory(eqopt.Prodigy(), jnp.ones(3), jnp.zeros((3, 3)))
    assert np.all(path == 1)
    assert opt.metrics()["estim_lr"] == np.float32(1e-6)


def test_prodigy_does_not_leap_when_a_parameter_is_frozen():
    params = {"far": jnp.full(100, 10.0), "near": jnp.full(1, 1e-3)}
    opt = eqopt.Prodigy().init(params)
    for _ in range(40):
        params, opt = opt.step(params, params)
    before = opt.metrics()["estim_lr"]
    _, opt = eqopt.Prodigy().init(params, frozen="far", carry=opt).step(params, params)
    assert 0.1 < before == opt.metrics()["estim_lr"]


def test_schedule_free_evaluates_as_optax_does_inside_a_chain(x64):
    opt = eqopt.Chain(eqopt.ClipByGlobalNorm(0.5), eqopt.ScheduleFreeAdamW(0.1))
    tx = optax.chain(optax.clip_by_global_norm(0.5), contrib.schedule_free_adamw(0.1))
    path, opt = ours_trained(opt, *regression(np.float64))
    expected, state = theirs_trained(tx, *regression(np.float64))
    last, expected = jax.tree.map(lambda x: x[-1], (path, expected))
    assert_close(
        opt.eval_params(last), contrib.schedule_free_eval_params(state[1], expected), 1e-10
    )


def test_schedule_free_follows_its_paper_through_a_warmup_and_a_changing_b1(x64):
    def b1(step):
        return 0.5 + 0.4 * (step % 2)

    params, grads = random_problem(np.float64, {"w": (3,)})
    x = z = np.asarray(params["w"])
    squares, expected = 0, []
    for t, g in enumerate(np.asarray(grads["w"]), 1):
        rate = 0.1 * min(1, t / 30)
        z, squares = z - rate * g, squares + rate**2
        x = (1 - rate**2 / squares) * x + rate**2 / squares * z
        expected.append(b1(t - 1) * x + (1 - b1(t - 1)) * z)
    opt = eqopt.ScheduleFreeSGD(0.1, warmup_steps=30, b1=lambda t: b1(t.astype(float)))
    path, opt = trajectory(opt, params["w"], grads["w"])
    assert_close((path, opt.eval_params(path[-1])), (np.stack(expected), x), 1e-10)


@pytest.mark.parametrize(("warmup_steps", "rate"), [(None, 1), (0, 1), (4, 0.25)])
def test_schedule_free_reports_the_rate_that_it_will_use(warmup_steps, rate):
    opt = eqopt.ScheduleFreeSGD(1.0, warmup_steps=warmup_steps).init(jnp.zeros(()))
    assert opt.metrics()["learning_rate"] == rate
    assert opt.step(jnp.ones(()), jnp.zeros(()))[0] == -rate


def test_a_parameter_that_joins_late_starts_its_own_average():
    template = eqopt.ScheduleFreeSGD(0.1)
    params = grads = {"early": jnp.ones(()), "late": jnp.ones(())}
    opt = None
    for frozen, steps in (("late", 5), (None, 2)):
        opt = template.init(params, frozen=frozen, carry=opt)
        for _ in range(steps):
            params, opt = opt.step(grads, params)
    # The means of 0.9 down to 0.3, and of 0.9 and 0.8.
    assert_close(opt.eval_params(params), {"early": 0.6, "late": 0.85}, 1e-6)
