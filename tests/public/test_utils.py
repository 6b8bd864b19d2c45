import functools
import statistics

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from eqopt import utils
from tests.support import assert_close, assert_same_bits, mlp

KEY = jax.random.key(0)


class TestScaleGradient:
    @pytest.mark.parametrize("scale", [-0.5, 0, 1, 2.0, np.array([0, 3])])
    @pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
    def test_scales_derivatives_and_not_values(self, mode, scale):
        def loss(x, scale):
            return jnp.sum(utils.scale_gradient({"x": x}, scale)["x"] ** 2)

        x = np.float32([[3, 4]])
        assert loss(x, scale) == 25
        for derivative in mode(loss), jax.jit(mode(loss)):
            np.testing.assert_array_equal(derivative(x, scale), 2 * x * scale)

    def test_zero_blocks_an_infinite_derivative(self):
        def after(x, scale):
            return jnp.sqrt(utils.scale_gradient(x, scale))

        def before(x, scale):
            return utils.scale_gradient(jnp.sqrt(x), scale)

        for derivative in jax.grad(after), jax.jacfwd(before):
            assert derivative(0.0, 0.0) == jax.jit(derivative)(0.0, 0.0) == 0

    def test_the_scale_has_no_derivative(self):
        assert jax.grad(utils.scale_gradient, 1)(3.0, 2.0) == 0

    def test_takes_an_unfiltered_half_precision_model(self):
        def loss(model, scale):
            return utils.scale_gradient(model, scale)(jnp.ones(3, jnp.bfloat16)).sum()

        model, grad = mlp(depth=0, dtype=jnp.bfloat16), eqx.filter_jit(eqx.filter_grad(loss))
        doubled = jax.tree.map(lambda x: 2 * x, grad(model, jnp.float32(1)))
        assert_same_bits(grad(model, jnp.float32(2)), doubled)

    def test_refuses_a_scale_that_would_change_a_shape(self):
        with pytest.raises(TypeError, match=r"b: shape \(1,\)"):
            utils.scale_gradient({"a": jnp.ones(2), "b": jnp.ones(1)}, jnp.ones(2))


class TestMultiNormal:
    LOC, LOG_SCALE = np.array([[1.0], [-2.0]]), np.array([-1.0, 0.0, 0.5])

    def test_keeps_its_parameters_as_given(self):
        normal = utils.multi_normal(self.LOC, 0)
        assert isinstance(normal, utils.MultiNormalDiagFromLogScale)
        assert normal.params[0] is self.LOC
        assert (normal.params[1], normal.param_shape) == (0, (2, 1))

    def test_samples_have_the_right_shape_and_moments(self):
        normal = utils.multi_normal(self.LOC, self.LOG_SCALE)
        samples = eqx.filter_jit(normal.sample)([50, 100], KEY)
        assert samples.shape == (50, 100, 2, 3)
        scores = (np.asarray(samples) - self.LOC) / np.exp(self.LOG_SCALE)
        assert np.abs(scores.mean((0, 1))).max() < 5 / 5000**0.5
        assert np.abs(scores.var((0, 1)) - 1).max() < 5 / 2500**0.5
        assert utils.multi_normal(1, 0).sample((), KEY).shape == ()

    def test_log_prob_sums_over_the_parameter_axes(self, x64):
        density = np.vectorize(lambda x, mu, sigma: statistics.NormalDist(mu, sigma).pdf(x))
        x = np.random.default_rng(0).normal(size=(4, 2, 3))
        expected = np.log(density(x, self.LOC, np.exp(self.LOG_SCALE))).sum((1, 2))
        assert_close(utils.multi_normal(self.LOC, self.LOG_SCALE).log_prob(x), expected, 1e-12)
        assert_close(utils.multi_normal(0, 0).log_prob(x), np.log(density(x, 0, 1)), 1e-12)

    def test_log_prob_is_finite_where_the_variance_is_not(self):
        found = utils.multi_normal(0.0, 100.0).log_prob(1.0)
        assert_close(found, -100 - np.log(2 * np.pi) / 2, 1e-5)

    def test_refuses_shapes_that_do_not_broadcast(self):
        with pytest.raises(ValueError, match=r"broadcasting: loc \(2,\) and log_scale \(3,\)"):
            utils.multi_normal(jnp.ones(2), jnp.ones(3))
        with pytest.raises(ValueError, match=r"x \(3,\) and param_shape \(2,\)"):
            utils.multi_normal(jnp.ones(2), 0).log_prob(jnp.ones(3))


@pytest.mark.parametrize(
    "dtype, diags, result",
    [
        (np.float32, np.arange(6), np.float32),
        (np.float16, np.arange(6) / 2, np.float16),
        (np.int32, np.arange(6), np.int32),
        (np.int32, np.arange(6) / 2, np.float32),
        (np.float32, np.arange(6) * 1j, np.complex64),
    ],
)
def test_set_diags(dtype, diags, result):
    a, diags = np.arange(18, dtype=dtype).reshape(2, 3, 3), diags.reshape(2, 3)
    expected = a.astype(result)
    for matrix, diag in zip(expected, diags, strict=True):
        np.fill_diagonal(matrix, diag)
    assert_same_bits(utils.set_diags(a, diags), expected)


@pytest.mark.parametrize(
    "a, diags, message",
    [
        ((3, 3), (1, 3), r"`a`.*\(n, d, d\).*\(3, 3\)"),
        ((2, 3, 4), (2, 3), r"`a`.*\(2, 3, 3\).*\(2, 3, 4\)"),
        ((2, 3, 3), (3,), r"`new_diags`.*\(2, 3\).*\(3,\)"),
        ((2, 3, 3), (1, 3), r"`new_diags`.*\(2, 3\).*\(1, 3\)"),
    ],
)
def test_set_diags_refuses_wrong_shapes(a, diags, message):
    with pytest.raises(ValueError, match=message):
        utils.set_diags(np.ones(a), np.ones(diags))


@pytest.mark.parametrize("shape", [(3,), (2, 3), (2, 3, 1)])
def test_tile_second_to_last_dim(shape):
    a = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    assert_same_bits(utils.tile_second_to_last_dim(a), np.stack([a] * shape[-1], axis=-1))


def test_a_scalar_cannot_be_tiled():
    with pytest.raises(ValueError, match="at least one axis"):
        utils.tile_second_to_last_dim(1.0)


def test_canonicalize_dtype():
    assert utils.canonicalize_dtype(None) is None
    assert utils.canonicalize_dtype("bfloat16") == jnp.bfloat16
    assert utils.canonicalize_dtype(np.float64) == np.float32
    with jax.enable_x64():
        assert utils.canonicalize_dtype(float) == np.float64


def test_extract_fns_kwargs():
    fns = lambda a, /, b, *, c: 0, functools.partial(lambda x, b, **rest: 0, 1), lambda: 0
    kwargs = {"a": 1, "b": 2, "c": 3, "rest": 4}
    shares, rest = utils.extract_fns_kwargs(fns, kwargs)
    assert (shares, rest) == ([{"b": 2, "c": 3}, {"b": 2}, {}], {"a": 1, "rest": 4})
    assert len(kwargs) == 4


def test_safe_sqrt_has_a_finite_derivative_at_zero():
    assert jax.value_and_grad(utils.safe_sqrt)(0.0) == (0, 0)
    assert jax.value_and_grad(utils.safe_sqrt)(4.0) == (2, 0.25)
