"""Half precision, complex numbers and derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt import Storage
from eqopt._math import rounding
from tests.support import assert_close, assert_same_bits, random_problem, trajectory

pytestmark = pytest.mark.usefixtures("optimized")

HALVES = [jnp.bfloat16, jnp.float16]


def constant_gradient(opt, params, steps, **options):
    def step(_, carry):
        return carry[1].step(jnp.ones_like(params), carry[0])

    return jax.lax.fori_loop(0, steps, step, (params, opt.init(params, **options)))


def test_derivatives_through_adam_at_a_zero_gradient(x64):
    def outcome(rate, params):
        def loss(p):
            return p[1] + 0 * p[0]

        new, _, _ = eqopt.Adam(rate).init(params).descend(loss, params)
        return jnp.sum(new**2)

    rate, params, h = 0.1, jnp.array([1.0, 2.0]), 1e-6
    by_rate, by_params = jax.grad(outcome, (0, 1))(rate, params)
    assert_close(by_rate, (outcome(rate + h, params) - outcome(rate - h, params)) / (2 * h), 1e-7)
    differences = [
        (outcome(rate, params + d) - outcome(rate, params - d)) / (2 * h) for d in h * np.eye(2)
    ]
    assert_close(by_params, np.array(differences), 1e-7)


def test_forward_and_reverse_agree_through_75_steps_with_a_traced_rate():
    @jax.jit
    def outcome(rate):
        def step(carry, _):
            return carry[1].descend(lambda p: p**2 / 2, carry[0])[:2], None

        start = jnp.ones(())
        return jax.lax.scan(step, (start, eqopt.SGD(rate).init(start)), length=75)[0][0]

    for differentiate in (jax.jacfwd, jax.jacrev):
        np.testing.assert_allclose(differentiate(outcome)(0.01), -75 * 0.99**74, rtol=1e-5)


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: eqopt.Chain(eqopt.ClipByGlobalNorm(99), eqopt.MultiSteps(x, 1))]
)
def test_complex_gradients_are_conjugated_once(wrap, lenient):
    p = jnp.array(3 + 4j)
    opt = wrap(eqopt.SGD(0.1)).init(p)
    assert_close(opt.step(jax.grad(lambda z: abs(z) ** 2)(p), p)[0], 2.4 + 3.2j, 1e-6)
    assert_close(opt.descend(lambda z: abs(z) ** 2, p)[0], 2.4 + 3.2j, 1e-6)


@pytest.mark.parametrize("size", [0.0, 1e-30, 1e20])
def test_the_norm_of_a_gradient_that_is_a_compile_time_constant(size):
    found = jax.jit(lambda: eqopt.tree.l2_norm([jnp.full(4, size), jnp.zeros(2)]))()
    np.testing.assert_allclose(found, 2 * size, rtol=1e-6)


def test_adam_on_float16():
    p = jnp.ones(3, jnp.float16)
    new, _ = eqopt.Adam(0.01).init(p).step(jnp.array([0, 1e-3, 1], jnp.float16), p)
    assert_same_bits(new, jnp.array([1, 0.99, 0.99], jnp.float16))


@pytest.mark.parametrize(("rate", "steps", "result"), [(1e-3, 100, 0.9), (3e-6, 20_000, 0.94)])
def test_small_steps_add_up_in_bfloat16(rate, steps, result):
    new, _ = constant_gradient(eqopt.SGD(rate), jnp.ones(2, jnp.bfloat16), steps)
    assert_same_bits(new, jnp.full(2, result, jnp.bfloat16))


def test_nearest_rounding_drops_them():
    p = jnp.ones(2, jnp.bfloat16)
    assert_same_bits(
        constant_gradient(eqopt.SGD(1e-3), p, 100, storage=Storage(rounding="nearest"))[0], p
    )


def test_the_second_moment_of_bfloat16_weights():
    _, opt = constant_gradient(eqopt.Adam(0.0), jnp.ones((), jnp.bfloat16), 3000)
    assert_close(opt.state["nu"]["params"], 1 - 0.999**3000, 1e-4)


@pytest.mark.parametrize("dtype", HALVES)
def test_half_precision_weights_are_the_float32_run_rounded(dtype):
    params, grads = random_problem()
    half = jax.tree.map(lambda x: x.astype(dtype), params)
    opt = eqopt.Lookahead(eqopt.AdamW(1e-4, weight_decay=0.1))
    wide, _ = trajectory(opt, jax.tree.map(lambda x: x.astype(jnp.float32), half), grads)
    assert_same_bits(trajectory(opt, half, grads)[0], jax.tree.map(lambda x: x.astype(dtype), wide))


@pytest.mark.parametrize("dtype", HALVES)
def test_a_remainder_holds_every_bit(dtype):
    rng = np.random.default_rng(0)
    near_powers = (2.0 ** np.arange(-10, 10)[:, None] * (1 + np.arange(-50, 50) * 2.0**-24)).ravel()
    x = np.concatenate(
        [rng.uniform(1, 2, 5000) * 2.0 ** rng.integers(-12, 14, 5000), near_powers, [0, np.inf]]
    )
    x = jnp.asarray(np.concatenate([x, -x]), jnp.float32)
    # Ties go to even, which leaves 2**16 + 1 remainders: a tie may lose its last bit.
    is_tie = np.asarray(x).view(np.uint32) & 0xFFFF == 0x8000
    back = rounding.join(*rounding.split(x, dtype))
    np.testing.assert_array_equal(back[~is_tie], x[~is_tie])
    np.testing.assert_array_max_ulp(back[is_tie], x[is_tie], 1)


def test_steps_below_the_smallest_float16_add_up():
    new, _ = constant_gradient(eqopt.SGD(2.0**-30), jnp.zeros(1, jnp.float16), 256)
    assert new == -(2.0**-22)


def test_weights_that_the_user_zeroes_stay_zero():
    p, opt = constant_gradient(eqopt.SGD(1e-3), jnp.ones(2, jnp.bfloat16), 1)
    assert np.all(opt.step(0 * p, 0 * p)[0] == 0)


@pytest.mark.parametrize("dtype", HALVES)
def test_stochastic_rounding_is_unbiased_seeded_and_keeps_nothing(dtype):
    def run(seed):
        storage = Storage(rounding="stochastic", seed=seed)
        return constant_gradient(eqopt.SGD(1e-4), jnp.ones((100, 100), dtype), 200, storage=storage)

    new, opt = run(0)
    # Each step moves a weight by one gap with probability 1e-4 / gap, independently.
    gap = float(jnp.finfo(dtype).eps) / 2
    spread = np.sqrt(200 * 1e-4 * (gap - 1e-4))
    values = np.asarray(new, np.float64)
    assert abs(values.mean() - 0.98) < 4 * spread / 100
    assert abs(values.std() / spread - 1) < 0.05
    assert_same_bits(run(0)[0], new)
    assert not np.array_equal(run(1)[0], new)
    assert set(opt.state_dict()) == {"count", "learning_rate"}


def test_an_inner_optimizer_cannot_step_half_precision_weights():
    p = jnp.ones(2, jnp.bfloat16)
    with pytest.raises(TypeError, match="outermost"):
        eqopt.SkipNonFinite(eqopt.SGD(0.1)).init(p).inner.step(p, p)


def test_a_donated_update_allocates_nothing_of_a_parameters_size():
    params = {"w": jnp.ones((512, 512)), "v": jnp.ones((512, 512))}
    step = jax.jit(lambda grads, params, opt: opt.step(grads, params), donate_argnums=(1, 2))
    memory = step.lower(params, params, eqopt.AdamW(1e-3).init(params)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < params["w"].nbytes / 100
