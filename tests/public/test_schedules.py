import math
import pickle
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.example_libraries import optimizers as examples

import eqopt
from eqopt import schedules
from eqopt.schedules import (
    Constant,
    CosineDecay,
    CosineRestarts,
    ExponentialDecay,
    InverseTimeDecay,
    Join,
    Linear,
    OneCycle,
    PiecewiseConstant,
    PolynomialDecay,
    WarmupCosine,
    WarmupStableDecay,
)
from tests.support import assert_close, assert_follows_optax, default_promotion

LAST = 2**31 - 1


def sgdr(*cycles):
    keys = "peak_value", "decay_steps", "end_value"
    shared = {"init_value": 0.0, "warmup_steps": 0}
    return optax.sgdr_schedule([shared | dict(zip(keys, x, strict=True)) for x in cycles])


# Each schedule, a maker of its outside reference, and its value at the last step there is.
CASES = [
    (Constant(0.3), lambda: examples.constant(0.3), 0.3),
    (ExponentialDecay(0.1, 30, 0.5), lambda: examples.exponential_decay(0.1, 30, 0.5), 0),
    (
        ExponentialDecay(0.1, 60, 2, staircase=True),
        lambda: optax.exponential_decay(0.1, 60, 2.0, staircase=True),
        np.finfo(np.float32).max,
    ),
    (
        ExponentialDecay(0.1, 30, 0.5, end_value=0.02),
        lambda: optax.exponential_decay(0.1, 30, 0.5, end_value=0.02),
        0.02,
    ),
    (
        ExponentialDecay(0.1, 30, 2, end_value=0.5),
        lambda: optax.exponential_decay(0.1, 30, 2.0, end_value=0.5),
        0.5,
    ),
    (
        CosineDecay(0.5, 70, 0.1, exponent=0.7),
        lambda: optax.cosine_decay_schedule(0.5, 70, alpha=0.2, exponent=0.7),
        0.1,
    ),
    (
        WarmupCosine(1, 10, 90, 0.1, exponent=2),
        lambda: optax.warmup_cosine_decay_schedule(0, 1, 10, 90, 0.1, exponent=2),
        0.1,
    ),
    (
        CosineRestarts(1, 50, exponent=2),
        lambda: lambda t: optax.cosine_decay_schedule(1, 50, exponent=2)(t % 50),
        (1 + math.cos(math.pi * (LAST % 50) / 50)) ** 2 / 4,
    ),
    (
        InverseTimeDecay(0.1, 30, 2),
        lambda: examples.inverse_time_decay(0.1, 30, 2),
        0.1 / (1 + 2 * LAST / 30),
    ),
    (
        InverseTimeDecay(0.1, 30, 2, staircase=True),
        lambda: examples.inverse_time_decay(0.1, 30, 2, staircase=True),
        0.1 / (1 + 2 * (LAST // 30)),
    ),
    (PolynomialDecay(1, 64, 0.1, 0.5), lambda: examples.polynomial_decay(1, 64, 0.1, 0.5), 0.1),
    (
        PiecewiseConstant([25, 75], [1, 0.5, 0.1]),
        lambda: examples.piecewise_constant([25, 75], [1, 0.5, 0.1]),
        0.1,
    ),
    (Linear(0.2, decay_steps=70, end_value=1), lambda: optax.linear_schedule(0.2, 1, 70), 1),
    (CosineDecay(0.5, 70, 0.1), lambda: optax.cosine_decay_schedule(0.5, 70, alpha=0.2), 0.1),
    (
        WarmupCosine(1, 10, 90, 0.1),
        lambda: optax.warmup_cosine_decay_schedule(0, 1, 10, 90, 0.1),
        0.1,
    ),
    (
        WarmupStableDecay(1, 10, 90, 20, 0.1),
        lambda: lambda t: jnp.interp(t, np.array([0.0, 10, 70, 90]), np.array([0, 1, 1, 0.1])),
        0.1,
    ),
    (OneCycle(1, 95), lambda: optax.cosine_onecycle_schedule(95, 1.0), 4e-6),
    (
        CosineRestarts(1, 50),
        lambda: sgdr(*[(1, 50, 0)] * 3),
        (1 + math.cos(math.pi * (LAST % 50) / 50)) / 2,
    ),
    (
        CosineRestarts(0.9, 10, 0.1, length_factor=3, decay_rate=0.5),
        lambda: sgdr((0.9, 10, 0.1), (0.5, 30, 0.1), (0.3, 90, 0.1)),
        0.1 + 0.4 * 0.5**18 * (1 + math.cos(math.pi * (LAST - 5 * (3**18 - 1)) / (10 * 3**18))),
    ),
    (
        Join(
            [Linear(0, decay_steps=10, end_value=1), 0.7, lambda t: 0.5 ** t.astype(float)],
            [10, 40],
        ),
        lambda: optax.join_schedules([lambda t: t / 10, lambda t: 0.7, lambda t: 0.5**t], [10, 40]),
        0,
    ),
]
every_case = pytest.mark.parametrize(
    "schedule, reference, last", CASES, ids=[type(case[0]).__name__ for case in CASES]
)


def test_every_schedule_has_a_case():
    assert {type(case[0]).__name__ for case in CASES} | {"AbstractSchedule"} == {*schedules.__all__}


@every_case
def test_follows_its_reference_up_to_the_last_step(schedule, reference, last):
    with jax.enable_x64():
        with default_promotion():
            expected = jax.jit(jax.vmap(reference()))(np.arange(120.0))
        doubles = schedule(np.arange(120))
    singles = schedule(np.arange(120))
    assert (singles.dtype, doubles.dtype) == (np.float32, np.float64)
    assert_close(doubles, expected, 1e-14)
    assert_close(singles, expected, 5e-7)
    np.testing.assert_allclose(schedule(LAST), last, rtol=1e-6)


@every_case
def test_has_finite_derivatives(schedule, reference, last):
    steps = np.array([0, 10, 25, 64, 70, 90, 95, 1000, LAST], np.int32)

    @eqx.filter_jit
    def derivatives(schedule):
        values, counts = eqx.partition(schedule, eqx.is_inexact_array)
        modes = jax.jacfwd, jax.jacrev
        return [mode(lambda v: eqx.combine(v, counts)(steps))(values) for mode in modes]

    for forward, reverse in zip(*map(jax.tree.leaves, derivatives(schedule)), strict=True):
        assert np.isfinite(forward).all()
        np.testing.assert_allclose(forward, reverse, rtol=1e-5, atol=1e-7)


@every_case
def test_is_the_same_before_and_after_init(schedule, reference, last):
    assert all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(schedule))
    held = eqopt.SGD(schedule).init({}).learning_rate
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(held))
    assert held(17).shape == ()
    assert held(jnp.int32(17)) == schedule(17)
    np.testing.assert_allclose(held(17), schedule(np.arange(120))[17], rtol=1e-6)


@pytest.mark.parametrize(
    "schedule, expected",
    [
        (WarmupCosine(2, 0, 2), [2, 1, 0, 0]),
        (WarmupCosine(2, 2, 2, 0.5), [0, 1, 2, 0.5]),
        (WarmupStableDecay(2, 0, 2, 0), [2, 2, 0, 0]),
        (WarmupStableDecay(2, 1, 3, 2), [0, 2, 1, 0]),
        (WarmupStableDecay(2, 0, 2, 2), [2, 1, 0, 0]),
        (OneCycle(2, 1, end_value=0), [2, 0, 0, 0]),
        (OneCycle(1, 4, warmup_steps=2, init_value=3, end_value=2), [3, 2, 1, 1.5]),
        (Linear(0, decay_steps=0, end_value=2), [2, 2, 2, 2]),
        (CosineDecay(1, 0, 2), [2, 2, 2, 2]),
        (PolynomialDecay(1, 0, 2, 0.5), [2, 2, 2, 2]),
        (CosineRestarts(2, 1), [2, 2, 2, 2]),
        (PiecewiseConstant([], [2]), [2, 2, 2, 2]),
        (PiecewiseConstant(np.array([0, 2]), np.array([1, 2, 3])), [1, 2, 2, 3]),
        (Join([2], []), [2, 2, 2, 2]),
        (Join([9, 1, 9, Linear(2, decay_steps=1, end_value=3)], [0, 2, 2]), [1, 1, 2, 3]),
        (Join([0, Join([1, lambda t: t + 5], [1])], [1]), [0, 1, 5, 6]),
    ],
    ids=repr,
)
def test_phases_of_no_length(schedule, expected):
    assert_close(schedule(np.arange(4)), np.array(expected), 3e-7)


def test_ends_and_peaks_are_exact():
    found = WarmupCosine(3e-4, 7, 41, 1e-5)(np.array([0, 7, 41]))
    np.testing.assert_array_equal(found, np.float32([0, 3e-4, 1e-5]))


def test_single_steps_count_beyond_the_integers_of_float32():
    steps = np.array([LAST - 2, LAST - 1, LAST])
    np.testing.assert_array_equal(PiecewiseConstant([LAST - 2], [1, 2])(steps), [1, 2, 2])
    np.testing.assert_array_equal(
        Join([5, Linear(0, decay_steps=2, end_value=2)], [LAST - 1])(steps), [5, 0, 1]
    )
    np.testing.assert_allclose(
        Linear(1, decay_steps=LAST, end_value=0)(steps), [2 / LAST, 1 / LAST, 0], rtol=1e-6
    )
    tail = np.sin(np.pi / 2 * (LAST - steps) / LAST) ** 2
    np.testing.assert_allclose(CosineDecay(1, LAST)(steps), tail, rtol=1e-6)
    np.testing.assert_allclose(OneCycle(1, LAST)(3 * LAST // 10), 1)


def test_every_restart_falls_on_its_step():
    starts = 2 ** np.arange(5, 32) - 1
    schedule = CosineRestarts(1, 1, length_factor=2)
    np.testing.assert_array_equal(schedule(starts), 1)
    assert np.all(schedule(starts - 1) < 0.01)


def test_takes_steps_of_any_dtype_and_shape():
    schedule = Linear(0, decay_steps=4, end_value=8)
    assert schedule(0.5) == 1
    assert schedule(np.uint8(3)) == 6
    np.testing.assert_array_equal(schedule(np.array([[-1, 1], [2, 9]])), [[0, 2], [4, 8]])
    assert jax.jit(schedule)(2) == 4
    assert jax.jit(Linear(0, decay_steps=4, end_value=4))(2) == 2


def test_values_of_mixed_precision(x64):
    assert Linear(jnp.float32(1), decay_steps=3, end_value=0)(1) == 2 / 3
    assert Linear(jnp.float32(1), decay_steps=3, end_value=jnp.bfloat16(0))(1).dtype == np.float32
    assert Join([jnp.float32(1), 0.1], [1])(1) == 0.1


def test_join_hands_a_function_one_step_of_its_own_at_a_time():
    with default_promotion():
        table = examples.piecewise_constant([1], [4.0, 5.0])
        np.testing.assert_array_equal(Join([1, table], [1])(np.arange(4)), [1, 4, 4, 5])

    def value(scale):
        return Join([lambda t: scale * jnp.sqrt(4 - t.astype(float)), scale], [3])(10)

    assert jax.grad(value)(2.0) == 1


def test_drives_an_optimizer_like_optax():
    rate = optax.warmup_cosine_decay_schedule(0, 0.01, 10, 90)
    assert_follows_optax(eqopt.Adam(WarmupCosine(0.01, 10, 90)), optax.adam(rate), np.float32)


def test_sweeps_the_peak_and_the_warmup_under_vmap():
    def train(peak, warmup):
        opt = eqopt.SGD(WarmupCosine(peak, warmup, 10)).init(jnp.zeros(()))
        (param, opt), _ = jax.lax.scan(
            lambda x, _: (x[1].step(jnp.ones(()), x[0]), None), (jnp.zeros(()), opt), length=2
        )
        return param, opt

    params, opts = jax.vmap(train)(jnp.array([1.0, 8.0]), jnp.array([2, 4]))
    assert_close(params, np.array([-0.5, -2]), 1e-7)
    assert_close(opts.metrics()["learning_rate"], np.array([1, 4]), 1e-7)


def test_new_values_and_step_counts_do_not_retrace():
    traces = []

    @jax.jit
    def rate(opt):
        traces.append(1)
        return opt.metrics()["learning_rate"]

    for value, end in (1, 0), (2, 5):
        schedule = Join([PiecewiseConstant([end], [value, 9]), CosineDecay(1, end)], [end + 1])
        assert rate(eqopt.SGD(schedule).init({})) == value
    assert len(traces) == 1


def test_a_number_replaces_a_schedule():
    opt = eqopt.SGD(WarmupCosine(1, 10, 100)).init(1.0).replace(learning_rate=0.5)
    assert opt.metrics()["learning_rate"] == 0.5
    assert opt.step(1.0, 1.0)[0] == 0.5


def test_survives_a_checkpoint_and_a_pickle():
    def make(value, boundary):
        return eqopt.SGD(Join([0, PiecewiseConstant([boundary], [1, value])], [1])).init({})

    saved = make(7, 2)
    for loaded in make(0, 0).load_state_dict(saved.state_dict()), pickle.loads(pickle.dumps(saved)):
        np.testing.assert_array_equal(loaded.learning_rate(np.arange(5)), [0, 1, 1, 1, 7])


@pytest.mark.parametrize(
    "make, error, message",
    [
        (lambda: eqopt.Adam(WarmupCosine(-1, 1, 9)), ValueError, "learning_rate must be at least"),
        (lambda: eqopt.Adam(Join([1, -1], [5])), ValueError, "learning_rate must be at least"),
        (
            lambda: eqopt.Adam(1, b1=Linear(0.9, decay_steps=9, end_value=1)),
            ValueError,
            "b1 must be below 1",
        ),
        (lambda: WarmupCosine(math.nan, 1, 9), ValueError, "peak_value must be finite"),
        (lambda: WarmupCosine(1, 10, 9), ValueError, "warmup_steps must be at most total.*10 > 9"),
        (lambda: WarmupCosine(1, 0.1, 9), ValueError, "warmup_steps must be a whole number"),
        (lambda: WarmupStableDecay(1, LAST, LAST, 5), ValueError, r"warmup_steps \+ decay_steps"),
        (lambda: OneCycle(1, 9, warmup_steps=10), ValueError, "at most total_steps"),
        (lambda: ExponentialDecay(1, 0, 0.5), ValueError, "decay_steps must be at least 1"),
        (lambda: ExponentialDecay(1, 9, -0.5), ValueError, "decay_rate must be above 0"),
        (lambda: ExponentialDecay(1, 9, 0.5, staircase="no"), TypeError, "staircase must be bool"),
        (lambda: PiecewiseConstant([1], [1]), ValueError, "1 values and 1 boundaries"),
        (lambda: PiecewiseConstant([2, 1], [1, 2, 3]), ValueError, "must not decrease"),
        (lambda: PiecewiseConstant([1], [1, math.inf]), ValueError, r"values\[1\] must be finite"),
        (lambda: PiecewiseConstant(5, [1, 2]), TypeError, "boundaries must be a sequence"),
        (lambda: Join([1, "fast"], [1]), TypeError, r"schedules\[1\] must be a real number"),
        (lambda: Join([1, 2], [-1]), ValueError, r"boundaries\[0\] must be at least 0"),
        (lambda: Join([lambda t: jnp.ones(2)], [])(0), TypeError, "must return a real scalar"),
        (lambda: WarmupCosine(1, Constant(1), 9), TypeError, "a number, not a schedule"),
    ],
)
def test_refuses(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_construction_does_not_start_the_backend():
    # JAX refuses to change the number of devices once it has started.
    code = """
import eqopt, jax
from eqopt.schedules import *
parts = [WarmupCosine(1, 2, 9), PiecewiseConstant([1], [1, 2]), OneCycle(1, 9), 0.1, abs]
repr(eqopt.Chain(eqopt.AddNoise(1, 1, seed=3), eqopt.Adam(Join(parts, [1, 2, 3, 4]))))
jax.config.update("jax_num_cpu_devices", 3)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
