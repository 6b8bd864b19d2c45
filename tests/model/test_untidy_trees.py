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
from tests.support import assert_close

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
    with pytest.raises(TypeError, match=r"inside, a .* is not a PyTree.*static=True"):
        SGD(0.1).init({"inside": hidden, "seen": ONE})


def test_one_matrix_in_two_places():
    tied = [jnp.eye(2)] * 2
    with pytest.raises(ValueError, match=r"0, 1 are one array.*eqx.nn.Shared"):
        SGD(0.1).init(tied)
    SGD(0.1).init(tied, frozen="1")
    SGD(0.1).init([jnp.zeros((2, 2))] * 2)
    jax.eval_shape(lambda x: SGD(0.1).init([x, x]), tied[0])


def test_constants_in_a_static_field_are_left_alone():
    class Model(eqx.Module):
        w: jax.Array
        constants: object = eqx.field(static=True)

    assert list(eqopt.Adam(0.1).init(Model(ONE, Plain(ONE))).state["mu"]) == ["w"]


def test_what_ran_earlier_does_not_change_how_state_is_packed():
    class Reordered(eqx.Module):
        p: jax.Array
        r: jax.Array
        q: jax.Array

    arrays = {"p": jnp.ones(2), "q": jnp.full(4, 2.0), "r": jnp.full(4, 3.0)}
    template, storage = SGD(0.5, momentum=0.5), eqopt.Storage(pack=True)
    for model in (arrays, Reordered(**arrays)):
        new, opt = template.init(model, storage=storage).step(model, model)
        assert_close(new, jax.tree.map(lambda x: x / 2, model), 0)
        assert opt.state_dict()["trace/r"].tolist() == [3] * 4


def test_keys_that_are_equal_but_read_otherwise_keep_their_own_names():
    for key in (1, True, 1.0):
        assert list(eqopt.Adam(0.1).init({key: ONE}).state["mu"]) == [str(key)]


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
