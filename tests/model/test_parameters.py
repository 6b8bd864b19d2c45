"""What counts as a parameter, what it is called, and how selectors pick it."""

import pickle
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt import Role
from tests.support import assert_close, assert_same_bits, gradient_like, mlp

KEY = jax.random.key(0)


class Net(eqx.Module):
    embed: eqx.nn.Embedding
    norm: eqx.nn.LayerNorm
    head: eqx.nn.Linear
    gain: jax.Array

    def __init__(self):
        self.embed = eqx.nn.Embedding(5, 3, key=KEY)
        self.norm = eqx.nn.LayerNorm(3)
        self.head = eqx.nn.Linear(3, 2, key=KEY)
        self.gain = jnp.ones(())


def trained_names(tree, **options):
    return set(eqopt.Adam(0.1).init(tree, **options).state.get("mu", {}))


def test_names():
    one = jnp.ones(())
    assert trained_names(one) == {"params"}
    assert trained_names({"a": [one, (one,)], "b.c": one}) == {"a.0", "a.1.0", "b.c"}
    assert len(trained_names({"a.b": one, "a": {"b": one}})) == 2
    assert "layers.0.weight" in trained_names(mlp())


@pytest.mark.parametrize(
    ("selector", "names"),
    [
        ("head.*", {"head.weight", "head.bias"}),
        ("gain", {"gain"}),
        (eqx.nn.Embedding, {"embed.weight"}),
        (Role.MATRIX, {"head.weight"}),
        (Role.OTHER, {"gain"}),
        (lambda m: m.norm, {"norm.weight", "norm.bias"}),
        (lambda m: (m.gain, m.head.bias), {"gain", "head.bias"}),
        ((Role.BIAS, Role.NORM), {"head.bias", "norm.weight", "norm.bias"}),
        (["gain", eqx.nn.Conv2d], {"gain"}),
    ],
)
def test_one_language_serves_every_selector(selector, names):
    model = Net()
    everything = trained_names(model)
    assert trained_names(model, trainable=selector) == names
    assert trained_names(model, frozen=selector) == everything - names
    grouped = eqopt.Groups(picked=(selector, eqopt.Adam(0.1)), rest=eqopt.SGD(0.1)).init(model)
    assert set(grouped.inner["picked"].state["mu"]) == names
    rows = eqopt.AdamW(0.1, no_decay=selector).init(model).summary().splitlines()
    assert {row.split()[0] for row in rows if "decayed" in row} == everything - names


def test_selectors_that_pick_nothing():
    with pytest.raises(ValueError, match=r"'haed\.\*' matches no parameter.*head\.bias"):
        trained_names(Net(), frozen=("gain", "haed.*"))
    with pytest.raises(ValueError, match="matches no parameter"):
        trained_names(mlp(), trainable=eqx.nn.Embedding)
    with pytest.raises(TypeError, match="not new values"):
        trained_names(Net(), frozen=lambda m: jax.tree.map(lambda x: 2 * x, m))
    with pytest.raises(TypeError, match="not a selector"):
        eqopt.AdamW(0.1, no_decay=Net())


def test_an_initialised_optimizer_keeps_only_names():
    def build():
        return eqopt.AdamW(0.1, no_decay=lambda m: m.layers[0]).init(
            mlp(), frozen=lambda m: m.layers[1]
        )

    assert jax.tree.structure(build()) == jax.tree.structure(build())
    assert eqx.tree_equal(pickle.loads(pickle.dumps(build())), build())
    assert build().init(mlp()).count == 0
    with pytest.raises(ValueError, match="template"):
        build().init(mlp(depth=2))


def stacked(build):
    return eqx.filter_vmap(build)(jax.random.split(KEY, 5))


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (
            lambda: eqx.nn.Linear(2, 3, key=KEY),
            [(Role.MATRIX, (), (1, 3, 2)), (Role.BIAS, (), (1, 3, 1))],
        ),
        (
            lambda: stacked(lambda k: eqx.nn.Linear(2, 3, key=k)),
            [(Role.MATRIX, (0,), (5, 3, 2)), (Role.BIAS, (0,), (5, 3, 1))],
        ),
        (
            lambda: eqx.nn.Conv2d(4, 6, 3, groups=2, key=KEY),
            [(Role.MATRIX, (), (2, 3, 18)), (Role.BIAS, (), (1, 6, 1))],
        ),
        (
            lambda: eqx.nn.ConvTranspose1d(4, 6, 3, use_bias=False, key=KEY),
            [(Role.MATRIX, (), (1, 6, 12))],
        ),
        (lambda: eqx.nn.Embedding(7, 3, key=KEY), [(Role.EMBEDDING, (), (1, 3, 7))]),
        (
            lambda: stacked(lambda _: eqx.nn.RMSNorm((2, 3), use_bias=False)),
            [(Role.NORM, (0,), (5, 6, 1))],
        ),
        (
            lambda: eqx.nn.LSTMCell(2, 3, use_bias=False, key=KEY),
            [(Role.MATRIX, (), (1, 12, 2)), (Role.MATRIX, (), (1, 12, 3))],
        ),
        (lambda: jnp.ones((4, 3, 2)), [(Role.OTHER, (), (4, 3, 2))]),
    ],
)
def test_roles_and_axes_come_from_the_layer(layer, expected):
    seen = []

    class Spy(eqopt.AbstractTransform):
        def init_leaf(self, param, leaf):
            seen.append((leaf.role, leaf.axes.stack, leaf.axes.matrix_shape))
            x = np.arange(param.size).reshape(param.shape)
            assert leaf.axes.from_matrices(leaf.axes.to_matrices(x)).shape == x.shape
            return {}

        def update_leaf(self, grad, param, state, leaf):
            return leaf.axes.from_matrices(leaf.axes.to_matrices(grad)), state

    model = layer()
    weights = eqx.filter(model, eqx.is_array)
    assert_same_bits(Spy().init(model).update(weights)[0], weights)
    assert seen == expected


def test_everything_else_passes_through():
    model = {
        "net": mlp(),
        "steps": jnp.array(3),
        "key": KEY,
        "dropout": eqx.nn.Dropout(0.5),
        "rate": 0.25,
        "label": "x",
    }
    new, _ = eqopt.AdamW(0.1).init(model).step(gradient_like(model), model)
    assert all(new[name] is model[name] for name in ("steps", "key", "rate", "label"))
    assert new["dropout"].p == 0.5 and new["net"].activation is model["net"].activation
    assert_close(new["net"].layers[0].bias, model["net"].layers[0].bias - 0.1, 1e-4)


def test_a_float_that_jit_makes_an_array_still_passes_through():
    class Scaled(eqx.Module):
        weight: jax.Array
        temperature: float

    model = Scaled(jnp.ones(2), 3.0)

    @jax.jit
    def step(model, opt):
        return opt.step(jax.grad(lambda m: m.temperature * m.weight.sum())(model), model)

    new, _ = step(model, eqopt.SGD(0.1).init(model))
    assert new.temperature == 3
    assert_close(new.weight, jnp.full(2, 0.7), 1e-6)


def test_python_floats_and_numpy_arrays_are_parameters():
    params = {"a": 1.0, "b": np.ones(2), "c": np.float32(1), "n": 4}
    new, _ = (
        eqopt.SGD(0.5).init(params).step({"a": 1.0, "b": np.ones(2), "c": 1.0, "n": None}, params)
    )
    assert new["n"] == 4
    assert all(
        isinstance(new[k], jax.Array) and new[k].dtype == jnp.float32 and (new[k] == 0.5).all()
        for k in "abc"
    )


def test_a_weakly_typed_parameter_does_not_retrace():
    traces = []

    @jax.jit
    def step(params, opt):
        traces.append(None)
        return opt.descend(lambda p: p.sum(), params)[:2]

    params = jnp.full(3, 1.0)
    step(*step(params, eqopt.Adam(0.1).init(params)))
    assert len(traces) == 1


def test_frozen_means_no_state_no_decay_no_norm_and_the_same_bits():
    params = {"frozen": jnp.ones(1), "free": jnp.ones(1)}
    opt = eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), eqopt.AdamW(0.1, weight_decay=0.1))
    opt, new = opt.init(params, frozen="frozen"), params
    for grad in [None, jnp.full(1, jnp.nan)] * 5:
        new, opt = opt.step({"frozen": grad, "free": jnp.full(1, 0.5)}, new)
    assert new["frozen"] is params["frozen"]
    assert opt.metrics()["grad_norm"] == 0.5
    assert not any(key.endswith("/frozen") for key in opt.state_dict())


def test_summary():
    opt = eqopt.Groups(head=("head.*", eqopt.SGD(0.1)), rest=eqopt.AdamW(0.1, no_decay=Role.NORM))
    rows = [
        " ".join(row.split())
        for row in opt.init(Net(), frozen=eqx.nn.Embedding).summary().splitlines()
    ]
    assert rows[1:] == [
        "embed.weight (5, 3) EMBEDDING in out layer - - - - frozen 0",
        "norm.weight (3,) NORM out layer rest AdamW 0.1 - - 24",
        "norm.bias (3,) NORM out layer rest AdamW 0.1 - - 24",
        "head.weight (2, 3) MATRIX out in layer head SGD 0.1 - - 0",
        "head.bias (2,) BIAS out layer head SGD 0.1 - - 0",
        "gain () OTHER - - rest AdamW 0.1 0.0001 decayed 8",
        "total: 15 trainable and 15 frozen values, 56 bytes of state",
        "fused: no, the model is too small to gain",
    ]


def test_parameters_that_are_out_of_sight():
    with pytest.raises(TypeError, match="not a PyTree"):
        eqopt.SGD(0.1).init(types.SimpleNamespace(w=jnp.ones(2)))
    with pytest.raises(TypeError, match="trainable="):
        eqopt.SGD(0.1).init(eqopt.Adam(0.1).init(jnp.ones(2)))


def test_a_subclass_of_dropout_may_have_parameters():
    class Learned(eqx.nn.Dropout):
        logit: jax.Array

        def __init__(self):
            self.p, self.inference, self.logit = jnp.array(0.5), False, jnp.zeros(())

    assert trained_names(Learned()) == {"logit"}


def test_static_fields_come_back_as_they_were():
    class Tagged(eqx.Module):
        w: jax.Array
        tag: object = eqx.field(static=True)

    for tag in (1, 1.0, True):
        model = Tagged(jnp.ones(2), tag)
        assert eqopt.SGD(0.1).init(model).step(model, model)[0].tag is tag
