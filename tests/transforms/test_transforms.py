import inspect
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqopt
from tests.support import (
    assert_close,
    assert_same_bits,
    default_promotion,
    gradient_like,
    optax_trajectory,
    random_problem,
    trajectory,
)

KEY = jax.random.key(0)

# Found by search, with 0.5 for each required argument, so that a new one cannot escape.
TRANSFORMS = [
    cls(
        **{
            name: 0.5
            for name, parameter in inspect.signature(cls.__init__).parameters.items()
            if name != "self" and parameter.default is parameter.empty
        }
    )
    for cls in vars(eqopt).values()
    if isinstance(cls, type)
    and issubclass(cls, eqopt.AbstractTransform)
    and not cls.__name__.startswith("Abstract")
]
every_transform = pytest.mark.parametrize("template", TRANSFORMS, ids=lambda t: type(t).__name__)

OPTAX = [
    (eqopt.Ema(0.9), optax.ema(0.9)),
    (eqopt.Ema(0.9, debias=False), optax.ema(0.9, debias=False)),
    (eqopt.Trace(0.9), optax.trace(0.9)),
    (eqopt.Trace(0.9, nesterov=True), optax.trace(0.9, nesterov=True)),
    (eqopt.ScaleByAdam(), optax.scale_by_adam()),
    (
        eqopt.ScaleByAdam(0.8, 0.9, 1e-3, 1e-2, nesterov=True),
        optax.scale_by_adam(0.8, 0.9, 1e-3, 1e-2, nesterov=True),
    ),
    (
        eqopt.AddDecayedWeights(0.1, no_decay="vector"),
        optax.add_decayed_weights(0.1, mask={"matrix": True, "vector": False}),
    ),
    (eqopt.Scale(0.3), optax.scale(0.3)),
    (eqopt.ZeroNans(), optax.zero_nans()),
    (eqopt.ClipByValue(0.7), optax.clip(0.7)),
    (eqopt.ClipByGlobalNorm(4.0), optax.clip_by_global_norm(4.0)),
    (eqopt.AdaptiveClip(0.8), optax.adaptive_grad_clip(0.8, axis=-1)),
    (eqopt.Centralize(), optax.centralize()),
]


def init(template, params):
    """With the axes of bare matrices declared."""
    named = jax.tree.leaves_with_path(params)
    bare = [keys for keys, x in named if np.ndim(x) == 2 and not is_in_a_layer(keys)]
    names = [jax.tree_util.keystr(keys, simple=True, separator=".") or "params" for keys in bare]
    return template.init(params, axes=dict.fromkeys(names, "out in"))


def is_in_a_layer(keys):
    return any(isinstance(key, jax.tree_util.GetAttrKey) for key in keys)


def outputs(template, params, grads):
    """What the transform by itself makes of each of the stacked gradients."""
    return jax.lax.scan(lambda t, g: t.update(g, params)[::-1], init(template, params), grads)[1]


def once(template, grads, params=None):
    params = grads if params is None else params
    return init(template, params).update(grads, params)[0]


def signature(tree):
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(x.shape, x.dtype) if eqx.is_array(x) else x for x in leaves]


def test_the_search_finds_the_transforms():
    assert {type(t) for t, _ in OPTAX} | {eqopt.AddNoise} <= {type(t) for t in TRANSFORMS}


@pytest.mark.parametrize(
    "dtype, tolerance",
    [pytest.param(np.float32, 1e-5, marks=pytest.mark.slow), (np.float64, 1e-10)],
)
@pytest.mark.parametrize("template, tx", OPTAX, ids=[repr(t) for t, _ in OPTAX])
def test_follows_optax_alone_and_in_a_chain(template, tx, dtype, tolerance):
    def ours(params, grads):
        chain = eqopt.Chain(template, eqopt.SGD(0.01))
        chained, _ = trajectory(chain, params, grads, axes={"matrix": "out in"})
        return outputs(template, params, grads), chained

    def theirs(params, grads):
        chained = optax_trajectory(optax.chain(tx, optax.sgd(0.01)), params, grads)
        alone = jax.lax.scan(lambda s, g: tx.update(g, s, params)[::-1], tx.init(params), grads)
        return alone[1], chained

    with jax.enable_x64(dtype == np.float64):
        params, grads = random_problem(dtype)
        if isinstance(template, eqopt.ZeroNans):
            grads = jax.tree.map(lambda g: np.where(g > 1, np.nan, g), grads)
        with default_promotion():
            expected = jax.jit(theirs)(params, grads)
        assert_close(jax.jit(ours)(params, grads), expected, tolerance)


@every_transform
def test_keeps_structure_and_dtypes_and_traces_once(template, x64):
    dtypes = jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64, jnp.complex64
    arrays = [jnp.asarray(np.arange(6).reshape(2, 3).astype(dtype)) for dtype in dtypes]
    edges = [jnp.ones(shape, np.float32) for shape in [(), (0,), (2, 0)]]
    params = {"arrays": arrays + edges, "steps": np.arange(2), "activation": jax.nn.relu}
    grads, traces = eqx.filter(params, eqx.is_inexact_array), []

    @eqx.filter_jit
    def update(transform, grads):
        traces.append(1)
        return transform.update(grads, params)

    new, transform = grads, (first := init(template, params))
    with jax.numpy_dtype_promotion("standard"):  # for the complex leaf
        for _ in range(3):
            new, transform = update(transform, new)
    assert (len(traces), transform.count) == (1, 3)
    assert signature((new, transform)) == signature((grads, first))
    assert all(np.isfinite(np.asarray(x).astype(complex)).all() for x in new["arrays"])


@every_transform
def test_mixes_float_widths_under_strict_promotion(template, x64):
    params = [np.ones((2, 2), dtype) for dtype in (jnp.bfloat16, jnp.float32, jnp.float64)]
    grads = params[::-1]
    new = jax.eval_shape(lambda g, p: once(template, g, p), grads, params)
    assert [x.dtype for x in new] == [x.dtype for x in grads]


@every_transform
def test_takes_an_empty_tree(template):
    new, transform = template.init({}).update({}, {})
    assert (new, transform.count) == ({}, 1)


@every_transform
def test_refuses_mismatches(template):
    params = {"w": jnp.ones(3)}
    transform = template.init(params)
    for wrong in {"w": np.ones((3, 1))}, {"w": np.ones(1)}, {"w": None}, {"v": np.ones(3)}:
        with pytest.raises(TypeError, match=r"w: expected shape \(3,\)"):
            transform.update(wrong, params)
        with pytest.raises(TypeError, match=r"w: expected shape \(3,\)"):
            transform.update(params, wrong)
    with pytest.raises(TypeError, match="no state yet"):
        template.update(params, params)
    if template.needs_params:
        with pytest.raises(TypeError, match="needs the parameters"):
            transform.update(params)


@every_transform
def test_has_finite_derivatives_at_a_zero_gradient(template):
    values, rest = eqx.partition(template, eqx.is_inexact_array)

    def result(values, grad, param):
        return once(eqx.combine(values, rest), grad, param)

    @jax.jit
    def derivatives(*args):
        return [mode(result, (0, 1, 2))(*args) for mode in (jax.jacfwd, jax.jacrev)]

    found = derivatives(values, np.zeros((2, 2)), np.array([[0.0, 0], [1, 2]]))
    for forward, reverse in zip(*map(jax.tree.leaves, found), strict=True):
        assert np.isfinite(forward).all()
        np.testing.assert_allclose(forward, reverse, rtol=1e-5)


def test_a_chain_of_parts_is_adamw():
    decay = {"weight_decay": 0.1, "no_decay": "vector"}
    chain = eqopt.Chain(eqopt.ScaleByAdam(), eqopt.AddDecayedWeights(**decay), eqopt.SGD(0.01))
    found, chain = trajectory(chain, *random_problem())
    expected, adamw = trajectory(eqopt.AdamW(0.01, **decay), *random_problem())
    assert_same_bits((found, chain.transforms[0].state), (expected, adamw.state))


def test_ema_stores_the_raw_average():
    new, ema = eqopt.Ema(0.75).init(0.0).update(8.0)
    assert (new, ema.state["ema"]["params"]) == (8, 2)


def test_complex_gradients_keep_the_convention_of_jax_grad(lenient):
    param = jnp.array(3 + 4j)
    penalised = jax.grad(lambda p: (2 * p).imag + 0.5 / 2 * jnp.abs(p) ** 2)(param)
    plain = jax.grad(lambda p: (2 * p).imag)(param)
    assert_close(once(eqopt.AddDecayedWeights(0.5), plain, param), penalised, 1e-6)
    assert once(eqopt.ClipByValue(3.5), param) == 3 + 3.5j


def test_scale_never_flips_the_sign():
    with pytest.raises(ValueError, match="step_size must be at least 0"):
        eqopt.Scale(-1e-3)
    with pytest.raises(ValueError, match="step_size must be at least 0"):
        eqopt.Scale(1).init(1.0).replace(step_size=-1)
    assert np.isnan(once(eqopt.Scale(lambda step: -1.0), 1.0))
    swept = jax.vmap(lambda x: once(eqopt.Scale(x), 3.0))(jnp.array([-1.0, 0, 2]))
    np.testing.assert_array_equal(swept, [np.nan, 0, 6])


def test_zero_nans_keeps_infinities():
    found = once(eqopt.ZeroNans(), jnp.array([jnp.nan, jnp.inf, -jnp.inf, 2]))
    np.testing.assert_array_equal(found, [0, np.inf, -np.inf, 2])


@pytest.mark.parametrize("dtype, unit", [(jnp.float16, 100), (jnp.float32, 1e20)])
@pytest.mark.parametrize("template", [eqopt.ClipByGlobalNorm(1), eqopt.AdaptiveClip(1)], ids=repr)
def test_clips_a_gradient_whose_square_overflows(template, dtype, unit):
    found = once(template, jnp.array([3 * unit, 4 * unit], dtype), jnp.array([1, 0], dtype))
    assert_close(found, np.array([0.6, 0.8]), jnp.finfo(dtype).eps)


@pytest.mark.parametrize("unit, limit", [(1e-30, 1e-30), (1e36, 1e-6)])
@pytest.mark.parametrize("cls", [eqopt.ClipByGlobalNorm, eqopt.AdaptiveClip])
def test_clipping_does_not_underflow(cls, unit, limit):
    found = once(cls(limit), jnp.array([3 * unit, 4 * unit]), jnp.array([1.0, 0]))
    np.testing.assert_allclose(found, [0.6 * limit, 0.8 * limit], rtol=1e-6)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("cls", [eqopt.ClipByGlobalNorm, eqopt.AdaptiveClip])
def test_clipping_by_norm_does_not_hide_a_non_finite_gradient(cls, bad):
    assert not np.isfinite(once(cls(1), jnp.array([bad, 1]), jnp.ones(2))[0])


def test_the_global_norm_is_reported_and_leaves_frozen_parameters_out():
    params = {"a": 3.0, "b": 4.0, "frozen": 100.0}
    opt = eqopt.Chain(eqopt.ClipByGlobalNorm(math.inf), eqopt.SGD(1)).init(params, frozen="frozen")
    params, opt = opt.step(params, params)
    assert params == {"a": 0, "b": 0, "frozen": 100}
    assert opt.metrics()["grad_norm"] == 5


def filled(make):
    """`make()` with weights from NumPy, which needs no compiling."""
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda x: rng.uniform(-0.5, 0.5, x.shape).astype(x.dtype), jax.eval_shape(make)
    )


def layers():
    """A convolution, and three linear layers stacked by vmap."""
    stack = eqx.filter_vmap(lambda key: eqx.nn.Linear(4, 2, key=key))
    conv = filled(lambda: eqx.nn.Conv2d(2, 3, 2, key=KEY))
    return conv, filled(lambda: stack(jax.random.split(KEY, 3)))


def test_centralize_reads_axes_from_the_layer():
    spared = filled(lambda: (eqx.nn.LayerNorm((2, 3)), eqx.nn.Linear(1, 3, key=KEY)))
    conv, stack = layers()
    new_conv, new_stack, new_spared = once(eqopt.Centralize(), (conv, stack, spared))
    assert_close(new_conv.weight, conv.weight - conv.weight.mean((1, 2, 3), keepdims=True), 1e-7)
    assert_close(new_stack.weight, stack.weight - stack.weight.mean(2, keepdims=True), 1e-7)
    assert_same_bits((new_conv.bias, new_stack.bias, new_spared), (conv.bias, stack.bias, spared))


def test_adaptive_clip_reads_units_from_the_layer():
    model = layers()
    new = once(eqopt.AdaptiveClip(0.1), gradient_like(model), model)
    units = (1, 2, 3), (0, 1, 2), 2, 1
    for grad, param, axes in zip(*map(jax.tree.leaves, (new, model)), units, strict=True):
        grad_norm, param_norm = (np.sqrt(np.sum(np.square(x), axes)) for x in (grad, param))
        np.testing.assert_allclose(grad_norm, 0.1 * param_norm, rtol=1e-6)


def test_adaptive_clip_lets_zero_weights_move():
    found = once(eqopt.AdaptiveClip(0.5, eps=0.1), jnp.array([3.0, 4]), jnp.zeros(2))
    assert_close(found, np.array([0.03, 0.04]), 1e-8)


def test_decay_spares_a_role():
    conv, _ = layers()
    new = once(eqopt.AddDecayedWeights(2, no_decay=eqopt.Role.BIAS), gradient_like(conv), conv)
    assert_close(new.weight, 1 + 2 * conv.weight, 2e-7)
    np.testing.assert_array_equal(new.bias, 1)


class TestAddNoise:
    SIZE = 2000

    def problem(self, steps):
        params = {name: jnp.zeros(self.SIZE) for name in "ab"}
        return params, {name: jnp.zeros((steps, self.SIZE)) for name in "ab"}

    def test_has_the_variance_of_optax_alone_and_in_a_chain(self):
        params, grads = self.problem(100)
        noise = eqopt.AddNoise(0.3, 0.55, seed=1)
        tx = optax.chain(optax.add_noise(0.3, 0.55, key=1), optax.sgd(1.0))
        paths = trajectory(eqopt.Chain(noise, eqopt.SGD(1)), params, grads)[0]
        ours, theirs = (
            -np.diff(path["a"], axis=0, prepend=0)
            for path in (paths, optax_trajectory(tx, params, grads))
        )
        assert_close(outputs(noise, params, grads)["a"], ours, 1e-5)
        variance = 0.3 / np.arange(1, 101) ** 0.55
        for draws in ours, theirs:
            # Five standard errors, for one step and for all together.
            ratios, error = np.mean(draws**2, axis=1) / variance, 5 * math.sqrt(2 / self.SIZE)
            assert np.abs(ratios - 1).max() < error
            assert abs(ratios.mean() - 1) < error / 10

    def test_is_independent_across_parameters_steps_and_seeds(self):
        params, grads = self.problem(3)
        sweep = jax.vmap(lambda seed: outputs(eqopt.AddNoise(1, 0, seed), params, grads))
        draws = np.array(jax.tree.leaves(sweep(jnp.array([0, 1, 0]))))
        np.testing.assert_array_equal(draws[:, 0], draws[:, 2])
        correlations = np.corrcoef(draws[:, :2].reshape(12, self.SIZE)) - np.eye(12)
        assert np.abs(correlations).max() < 5 / math.sqrt(self.SIZE)

    def test_is_independent_across_groups_with_one_seed(self):
        params, noise = {"a": 0.0, "b": 0.0}, eqopt.AddNoise(1, 0)
        a, b = (noise.init(params, trainable=name).update(params)[0][name] for name in "ab")
        assert a != b

    def test_resumes_from_a_checkpoint(self):
        _, saved = eqopt.AddNoise(1, 0.5, seed=7).init(0.0).update(0.0)
        loaded = eqopt.AddNoise(1, 0.5).init(0.0).load_state_dict(saved.state_dict())
        assert loaded.update(0.0)[0] == saved.update(0.0)[0] != 0
