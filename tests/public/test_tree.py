import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.example_libraries import optimizers as examples

import eqopt
from eqopt import tree
from tests.support import assert_close, assert_same_bits, default_promotion, gradient_like, mlp

KEY = jax.random.key(0)


class Model(eqx.Module):
    net: eqx.nn.MLP
    indices: jax.Array
    key: jax.Array
    temperature: float = 2.0


@pytest.fixture(scope="module")
def model():
    return Model(mlp(depth=0), jnp.arange(3), KEY)


def floats(x):
    return eqx.filter(x, eqx.is_inexact_array)


@pytest.mark.parametrize(
    "function",
    [
        tree.zeros_like,
        lambda x: tree.clip_grads(x, 0.1),
        lambda x: tree.add_scalar_mul(x, 2, x),
        lambda x: tree.add_scalar_mul(x, 2, gradient_like(x)),
        lambda x: tree.random_like(KEY, x),
        lambda x: tree.cast(x, jnp.bfloat16),
    ],
)
def test_only_parameters_change(model, function):
    for new in function(model), eqx.filter_jit(function)(model):
        assert jax.tree.structure(new) == jax.tree.structure(model)
        assert_same_bits((new.indices, new.key), (model.indices, model.key))
        assert new.temperature is model.temperature
        assert new.net.activation is model.net.activation
        assert not np.array_equal(new.net.layers[0].weight, model.net.layers[0].weight)
    assert function({}) == {}


def test_agrees_with_optax_and_jax(model):
    a, b = floats(model), floats(Model(mlp(depth=0, seed=1), jnp.arange(3), KEY))
    with default_promotion():
        norm, product = examples.l2_norm(a), optax.tree.vdot(a, b)
        clipped, added = examples.clip_grads(a, 0.5), optax.tree.add_scale(a, -0.3, b)
    assert_close((tree.l2_norm(model), tree.vdot(model, b)), (norm, product), 1e-6)
    assert_close(floats(tree.clip_grads(model, 0.5)), clipped, 1e-7)
    assert_close(floats(tree.add_scalar_mul(model, -0.3, b)), added, 1e-7)
    assert_same_bits(tree.clip_grads(model, 1e3), model)


@pytest.mark.parametrize(
    "dtype, unit", [(jnp.float16, 100), (jnp.float32, 1e20), (jnp.float32, 1e-30)]
)
def test_norms_neither_overflow_nor_underflow(dtype, unit):
    grads = [jnp.array(3 * unit, dtype), jnp.array([4 * unit], dtype)]
    np.testing.assert_allclose(tree.l2_norm(grads), 5 * unit, rtol=1e-6)
    limit = min(1, unit)
    clipped = tree.clip_grads(grads, limit)
    assert [x.dtype for x in clipped] == [dtype, dtype]
    expected = [0.6 * limit, 0.8 * limit]
    np.testing.assert_allclose(np.hstack(clipped), expected, rtol=2 * jnp.finfo(dtype).eps)


def test_norms_at_the_edges():
    assert tree.l2_norm({}) == tree.vdot({}, {}) == tree.l2_norm(jnp.zeros(0)) == 0
    assert tree.l2_norm((3.0, None, np.array([4.0]))) == 5
    assert tree.l2_norm([1.0, np.inf]) == np.inf
    assert np.isnan(tree.l2_norm([1.0, np.nan]))
    assert jax.grad(tree.l2_norm)(0.0) == 0
    assert jax.grad(tree.clip_grads)(0.0, 1.0) == 1


def test_norms_of_complex_leaves(lenient):
    assert tree.l2_norm([3 + 4j, 12.0]) == 13
    assert_close(tree.clip_grads([3 + 4j, 12.0], 6.5), [1.5 + 2j, 6.0], 1e-6)


def test_mixed_precision(x64):
    x = [jnp.full(2, 300, dtype) for dtype in (jnp.float16, jnp.bfloat16, jnp.float64)]
    assert tree.vdot(x[0], x[0]) == 180_000
    assert tree.vdot(x, x[::-1]) == 540_000
    assert tree.vdot(x, x).dtype == tree.l2_norm(x).dtype == np.float64
    assert_same_bits(tree.add_scalar_mul(x, jnp.float64(1), x[::-1]), [2 * leaf for leaf in x])


def test_vdot_conjugates_the_first_tree():
    a, b = [jnp.array([1 + 2j]), jnp.array(2.0)], [jnp.array([3 + 1j]), jnp.array(1j)]
    assert tree.vdot(a, b) == (1 - 2j) * (3 + 1j) + 2j


def test_add_scalar_mul_keeps_the_gaps_of_the_first_tree():
    found = tree.add_scalar_mul({"a": 1.0, "b": None}, 2, {"a": 3.0, "b": [jnp.ones(2)]})
    assert found == {"a": 7, "b": None}
    assert tree.add_scalar_mul(None, 2, jnp.ones(2)) is None


def test_add_scalar_mul_never_drops_an_imaginary_part():
    assert tree.add_scalar_mul(1j, 2j, 3.0) == 7j
    with pytest.raises(TypeError, match="complex multiple"):
        tree.add_scalar_mul(1.0, 2j, 3.0)
    with pytest.raises(TypeError, match="expected dtype float32, found complex64"):
        tree.add_scalar_mul(1.0, 2, 3j)


@pytest.mark.parametrize(
    "function",
    [tree.vdot, lambda a, b: tree.add_scalar_mul(a, 1, b), lambda a, b: tree.where(True, a, b)],
)
@pytest.mark.parametrize(
    "other, message",
    [
        ({"w": np.ones((3, 1))}, r"w: expected shape \(3,\), found \(3, 1\)"),
        ({"w": 1.0}, r"w: expected shape \(3,\), found \(\)"),
        ({"w": None}, r"w: expected shape \(3,\), found nothing"),
        ({"w": np.ones(3), "v": np.ones(3)}, "v: expected nothing"),
    ],
)
def test_a_mismatch_names_the_leaf(function, other, message):
    with pytest.raises(TypeError, match=message):
        function({"w": jnp.ones(3)}, other)


def test_scalars_are_checked():
    x = jnp.ones(3)
    for call in (
        lambda: tree.add_scalar_mul(x, x, x),
        lambda: tree.add_scalar_mul([x], [x], 1.0),
        lambda: tree.clip_grads(x, x),
        lambda: tree.where(x > 0, x, x),
    ):
        with pytest.raises(TypeError, match="must be a scalar"):
            call()
    with pytest.raises(ValueError, match="max_norm must be at least 0"):
        tree.clip_grads(x, -1)


def test_random_like_draws_each_leaf_by_itself():
    dtypes = jnp.float32, jnp.float32, jnp.bfloat16, jnp.complex64
    like = [jnp.zeros(1000, dtype) for dtype in dtypes]
    draws = tree.random_like(KEY, like)
    assert [(x.shape, x.dtype) for x in draws] == [(x.shape, x.dtype) for x in like]
    assert_same_bits(tree.random_like(KEY, like), draws)
    parts = np.array([*draws[:3], draws[3].real * 2**0.5, draws[3].imag * 2**0.5], float)
    assert np.abs(np.cov(parts) - np.eye(5)).max() < 5 * (2 / 1000) ** 0.5
    signs = tree.random_like(KEY, like[0], sampler=jax.random.rademacher)
    assert set(signs.tolist()) == {-1, 1}


def test_random_like_keeps_the_sharding():
    mesh = jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        x = jax.device_put(np.ones(4, np.float32), jax.P("x"))
        assert tree.random_like(jax.random.key(0), x).sharding == x.sharding


def test_zeros_like_resets_counts_outside_modules():
    totals = {"loss": 2.5, "seen": jnp.array([3, 4]), "sum": np.ones(2, np.float16), "name": "val"}
    zeros = tree.zeros_like(totals)
    assert zeros["name"] == "val"
    assert_same_bits(zeros, [np.float32(0), np.zeros(2, np.int32), np.zeros(2, np.float16)])


def test_cast_keeps_integers_and_imaginary_parts(x64):
    x = [np.float64(1.5), np.arange(2), np.complex128(1j)]
    assert_same_bits(tree.cast(x, "bfloat16"), [jnp.bfloat16(1.5), x[1], np.complex64(1j)])
    assert_same_bits(tree.cast(x, np.float64), x)
    assert tree.cast(x, None) is x


def test_where_chooses_every_array_of_a_model_and_its_optimizer(model):
    old = model, eqopt.Adam(0.1).init(model)
    other = Model(model.net, jnp.array([7, 8, 9]), jax.random.key(1))
    new = old[1].step(gradient_like(model), other)
    choose = eqx.filter_jit(tree.where)
    for condition, expected in (True, new), (False, old):
        found = choose(jnp.array(condition), new, old)
        assert_same_bits(found, expected)
        assert found[0].temperature is model.temperature


def test_where_chooses_python_numbers_and_ignores_the_other_side():
    assert tree.where(False, (np.nan, 1, None), (2.0, 3, None)) == (2, 3, None)


def test_a_tree_of_integers_alone_is_read_as_numbers():
    v = jnp.array([3, 4])
    assert eqopt.tree.l2_norm(v) == eqopt.tree.l2_norm([3, 4]) == 5
    assert eqopt.tree.vdot(v, v) == eqopt.skip_large_updates(v, 1)[1]["norm_squared"] == 25
    assert eqopt.tree.clip_grads(v, 2.5).tolist() == [1.5, 2]
    assert eqopt.tree.add_scalar_mul(v, 2, v).tolist() == [9, 12]


@pytest.mark.parametrize(
    ("grads", "expected"),
    [([np.inf, 1], [1, 0]), ([np.inf, -np.inf], [0.5**0.5, -(0.5**0.5)]), ([np.nan, 2], [0, 1])],
)
def test_clip_grads_bounds_the_norm_of_any_input(grads, expected):
    clipped = eqopt.tree.clip_grads([float(x) for x in grads], 1)
    np.testing.assert_allclose(clipped, expected, rtol=1e-6)


def test_a_shared_flax_variable_is_zeroed_in_each_place():
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))

    class Tied(nnx.Module):
        def __init__(self):
            self.first = self.second = nnx.Param(jnp.ones(2))

    zeros = tree.zeros_like(Tied())
    assert not np.any(zeros.first[...]) and not np.any(zeros.second[...])
