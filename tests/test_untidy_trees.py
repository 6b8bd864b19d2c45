"""Models that do not train as they seem to."""

import dataclasses
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt import SGD

from .support import assert_close

ONE, KEY = jnp.array(1.0), jax.random.key(0)


class Bag(dict):
    pass


@dataclasses.dataclass
class Plain:
    w: jax.Array


@pytest.mark.parametrize("hidden", [Bag(w=ONE), types.MappingProxyType({"w": ONE}), Plain(ONE)])
def test_arrays_that_jax_cannot_see(hidden):
    with pytest.raises(TypeError, match="not a PyTree"):
        SGD(0.1).init(hidden)
    with pytest.warns(UserWarning, match="inside holds arrays but is not a PyTree"):
        SGD(0.1).init({"inside": hidden, "seen": ONE})


def test_one_matrix_in_two_places():
    with pytest.warns(UserWarning, match="eqx.nn.Shared"):
        SGD(0.1).init([jnp.ones((2, 2))] * 2)


def test_a_dataclass_that_converts_its_fields():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Converts:
        w: jax.Array

        def __post_init__(self):
            self.w = jnp.asarray(self.w)

    model = Converts(1.0)
    assert SGD(0.5).init(model).descend(lambda m: m.w, model)[0].w == 0.5


def test_stacked_layers_without_a_fixed_rank_stay_apart():
    def block(scale):
        linear = jax.tree.map(lambda x: scale * x, eqx.nn.Linear(3, 2, key=KEY))
        return eqx.nn.WeightNorm(linear), eqx.nn.PReLU(scale * jnp.array([1.0, 2.0]))

    @eqx.filter_jit
    def stepped(model):
        grads = jax.tree.map(jnp.cos, eqx.filter(model, eqx.is_inexact_array))
        return eqopt.LAMB(0.1).init(model).step(grads, model)[0]

    scales = jnp.array([1.0, 50.0])
    together = stepped(eqx.filter_vmap(block)(scales))
    assert_close(together, eqx.filter_vmap(lambda x: stepped(block(x)))(scales), 1e-4)


def test_an_optimizer_within_a_model_trains_its_hyperparameters_only():
    model = {"w": ONE, "opt": eqopt.Adam(0.1).init(ONE)}
    grads = jax.tree.map(lambda x: -jnp.ones_like(x), eqx.filter(model, eqx.is_inexact_array))
    new, _ = SGD(0.01).init(model, trainable=eqopt.Adam).step(grads, model)
    assert new["opt"].learning_rate == pytest.approx(0.11)
    assert 0.999 < new["opt"].b2 < 1
    assert new["opt"].state["mu"]["params"] == 0
    assert np.isfinite(new["opt"].step(ONE, ONE)[0])
