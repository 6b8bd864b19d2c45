"""Rules whose formula depends on what counts as a layer."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import eqopt
from tests.support import assert_close, random_problem, trajectory

ADAFACTOR = eqopt.Adafactor(0.1, min_dim_size_to_factor=2, clipping_threshold=0.5)


def linear(weight, bias):
    layer = eqx.filter_eval_shape(eqx.nn.Linear, 3, 4, key=jax.random.key(0))
    return eqx.tree_at(lambda m: (m.weight, m.bias), layer, (weight, bias))


@pytest.mark.parametrize(
    "opt",
    [eqopt.LAMB(0.1), eqopt.LARS(10.0), eqopt.NovoGrad(0.1), eqopt.SM3(0.1), ADAFACTOR],
    ids=lambda opt: type(opt).__name__,
)
def test_stacked_layers_behave_as_separate_ones(opt):
    # The stack is the longest axis, so Adafactor would pick it if it could.
    params, grads = random_problem(shapes={"weight": (5, 4, 3), "bias": (5, 4)}, steps=5)

    @jax.jit
    def both(params, grads):
        together, _ = trajectory(opt, linear(**params), linear(**grads))
        return together, jax.vmap(lambda p, g: trajectory(opt, p, g)[0], (0, 1), 1)(params, grads)

    together, apart = both(params, grads)
    assert_close({"weight": together.weight, "bias": together.bias}, apart, 1e-5)


@pytest.mark.parametrize(
    ("opt", "along_rows", "along_columns"),
    [(ADAFACTOR, "v_row", "v_col"), (eqopt.SM3(0.1), "mu_0", "mu_1")],
    ids=["Adafactor", "SM3"],
)
def test_factors_of_a_square_weight_are_sharded_like_their_axis(opt, along_rows, along_columns):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Auto,) * 2)
    weight = jax.device_put(np.ones((4, 4), np.float32), NamedSharding(mesh, P("x", "y")))
    state = opt.init(weight).state
    assert state[along_rows]["params"].sharding.spec == P("x")
    assert state[along_columns]["params"].sharding.spec == P("y")


def test_lazy_adam_leaves_a_row_without_gradient_alone():
    grads = jnp.array([[[1.0, 1], [1, 1]], [[0, 0], [1, 0]]])
    path, opt = trajectory(eqopt.LazyAdam(0.1), jnp.ones((2, 2)), grads)
    # One nonzero element makes the whole second row take Adam's step.
    coasting = 0.9 - 0.1 * (0.09 / 0.19) / np.sqrt(0.000999 / 0.001999)
    assert_close(path[-1], np.array([[0.9, 0.9], [0.8, coasting]]), 1e-5)
    assert_close(opt.state["mu"]["params"], np.array([[0.1, 0.1], [0.19, 0.09]]), 1e-6)
