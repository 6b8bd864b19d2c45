"""`descend` keeps what the loss writes into a Flax NNX module."""

import jax
import jax.numpy as jnp
import pytest

import eqopt
from tests.support import assert_close

nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
pytestmark = pytest.mark.usefixtures("lenient")


def network():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), nnx.BatchNorm(8, rngs=rngs))


def loss(model):
    y = model(jnp.arange(32.0).reshape(4, 8))
    return jnp.sum(y**3), y


def by_descend(model, opt):
    model, opt, (_, y) = opt.descend(loss, model, has_aux=True)
    return model, opt, y


def by_flax(model, opt):
    grads, y = nnx.grad(loss, has_aux=True)(model)
    return *opt.step(grads, model), y


def run(step):
    model, outputs = network(), []
    opt = eqopt.SGD(0.01).init(model)
    for _ in range(3):
        model, opt, y = step(model, opt)
        outputs.append(y)
    return outputs, jax.tree.leaves(nnx.state(model, (nnx.BatchStat, nnx.RngCount)))


def test_dropout_and_batch_statistics_move_on_as_under_nnx_grad():
    assert_close(run(nnx.jit(by_descend)), run(nnx.jit(by_flax)), 1e-5)
