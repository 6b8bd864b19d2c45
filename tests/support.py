"""Problems and comparisons that many tests share."""

import contextlib

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

SHAPES = {"matrix": (4, 3), "vector": (5,)}


def quick_first(cases, quick):
    """`cases` for `parametrize`, with all but the representatives in `quick` marked slow."""
    return [pytest.param(x, marks=() if x in quick else pytest.mark.slow) for x in cases]


@contextlib.contextmanager
def default_promotion():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def random_problem(dtype=np.float32, shapes=SHAPES, steps=100, seed=0):
    """Parameters, and `steps` gradients for them, stacked along a first axis."""
    rng = np.random.default_rng(seed)
    params = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    grads = {name: rng.normal(size=(steps, *shape)) for name, shape in shapes.items()}
    return jax.tree.map(lambda x: jnp.asarray(x, dtype), (params, grads))


def trajectory(opt, params, grads, **init_options):
    """The parameters after each of the stacked gradients, and the final optimizer."""

    def step(carry, grad):
        params, opt = carry[1].step(grad, carry[0])
        return (params, opt), params

    (_, opt), path = jax.lax.scan(step, (params, opt.init(params, **init_options)), grads)
    return path, opt


def optax_trajectory(tx, params, grads):
    def step(carry, grad):
        updates, state = tx.update(grad, carry[1], carry[0])
        params = optax.apply_updates(carry[0], updates)
        return (params, state), params

    with default_promotion():
        return jax.lax.scan(step, (params, tx.init(params)), grads)[1]


def assert_close(found, expected, tolerance):
    """Every element within `tolerance`. `pytest -rP` shows the largest difference."""
    found, expected = (jax.tree.leaves(eqx.filter(x, eqx.is_array_like)) for x in (found, expected))
    assert len(found) == len(expected) > 0
    largest = 0.0
    for a, b in zip(found, expected, strict=True):
        assert np.shape(a) == np.shape(b)
        difference = np.abs(np.asarray(a).astype(complex) - np.asarray(b).astype(complex))
        largest = np.maximum(largest, np.max(difference, initial=0))
    print(f"largest difference: {largest:.1e}")
    assert largest <= tolerance


def assert_follows_optax(opt, tx, dtype, shapes=SHAPES):
    """Over 100 steps: to 1e-5 in float32, and to 1e-10 in float64."""
    with jax.enable_x64(dtype == np.float64):
        params, grads = random_problem(dtype, shapes)
        path, _ = trajectory(opt, params, grads)
        expected = optax_trajectory(tx, params, grads)
        assert_close(path, expected, 1e-10 if dtype == np.float64 else 1e-5)


def assert_same_bits(found, expected):
    found, expected = (jax.tree.leaves(eqx.filter(x, eqx.is_array)) for x in (found, expected))
    assert len(found) == len(expected) > 0
    for a, b in zip(found, expected, strict=True):
        if jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes(), f"{a} != {b}"


def mlp(width=8, depth=1, seed=0, dtype=None):
    return eqx.nn.MLP(3, 2, width, depth, key=jax.random.key(seed), dtype=dtype)


def gradient_like(model, value=1.0):
    return jax.tree.map(lambda x: jnp.full_like(x, value), eqx.filter(model, eqx.is_inexact_array))


def cast(model, dtype):
    return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, model)
