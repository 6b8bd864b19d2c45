"""MARS, QHAdam, Scion and Kron against pytorch-optimizer and psgd-jax: 100 steps in float64."""

import functools
import sys
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import pytorch_optimizer
import torch
from pytorch_optimizer.optimizer import scion

import eqopt

from ..support import assert_close, random_problem, trajectory

pytestmark = pytest.mark.usefixtures("x64", "lenient")

SHAPES = {"tall": (6, 3), "wide": (2, 5), "vector": (5,)}


def torch_trajectory(make, params, grads):
    weights = [torch.tensor(np.asarray(x), requires_grad=True) for x in jax.tree.leaves(params)]
    opt, path = make(weights), []
    for step in zip(*map(np.asarray, jax.tree.leaves(grads)), strict=True):
        for weight, grad in zip(weights, step, strict=True):
            weight.grad = torch.tensor(grad)
        opt.step()
        path.append([x.detach().numpy().copy() for x in weights])
    return list(map(np.stack, zip(*path, strict=True)))


@pytest.mark.parametrize("size", [1.0, 0.2], ids=["clipped", "sometimes-clipped"])
def test_mars_follows_pytorch_optimizer(size):
    """It adds 1e-15 under the root, and its eps comes before debiasing, so that is left out."""
    params, grads = random_problem(np.float64, SHAPES)
    grads, options = jax.tree.map(lambda x: size * x, grads), {"weight_decay": 0.1, "eps": 0.0}
    theirs = functools.partial(pytorch_optimizer.MARS, optimize_1d=True, foreach=False, **options)
    path, _ = trajectory(eqopt.MARS(**options), params, grads)
    assert_close(path, torch_trajectory(theirs, params, grads), 1e-9)


def test_qhadam_follows_pytorch_optimizer(monkeypatch):
    """It would keep its bias corrections in float32."""
    monkeypatch.setattr(torch, "float32", torch.float64)
    params, grads = random_problem(np.float64, SHAPES)
    options = {"betas": (0.95, 0.999), "nus": (0.7, 1.0), "weight_decouple": True}
    theirs = functools.partial(pytorch_optimizer.QHAdam, lr=0.01, weight_decay=0.1, **options)
    path, _ = trajectory(eqopt.QHAdam(0.01, b1=0.95, weight_decay=0.1), params, grads)
    assert_close(path, torch_trajectory(theirs, params, grads), 1e-9)


@pytest.fixture
def exact_iteration(monkeypatch):
    """pytorch-optimizer's, in float64 instead of bfloat16."""
    exact = functools.partial(scion.zero_power_via_newton_schulz_5, dtype=torch.float64)
    monkeypatch.setattr(scion, "zero_power_via_newton_schulz_5", exact)


@pytest.mark.parametrize("constrained", [False, True])
@pytest.mark.parametrize(
    ("norm", "kind"), [("spectral", "AUTO"), ("sign", "SIGN"), ("column", "COL"), ("row", "ROW")]
)
def test_scion_follows_pytorch_optimizer(norm, kind, constrained, exact_iteration):
    """It adds 1e-8 to the norms of vectors, columns and rows."""
    shapes = {name: x for name, x in SHAPES.items() if len(x) == 2 or kind == "AUTO"}
    params, grads = random_problem(np.float64, shapes)
    options = {"scale": 3.0, "constraint": constrained, "norm_type": scion.LMONorm[kind]}
    theirs = functools.partial(scion.SCION, foreach=False, **options)
    ours = eqopt.Scion(scale=3, norm=norm, weight_decay=int(constrained), outputs_last=False)
    assert_close(trajectory(ours, params, grads)[0], torch_trajectory(theirs, params, grads), 1e-7)


def test_scion_follows_pytorch_optimizer_on_a_convolution(exact_iteration):
    model = eqx.nn.Conv2d(3, 4, (2, 3), use_bias=False, key=jax.random.key(0))
    grads = jax.tree.map(lambda x: np.random.default_rng(0).normal(size=(100, *x.shape)), model)
    expected = torch_trajectory(functools.partial(scion.SCION, foreach=False), model, grads)
    assert_close(trajectory(eqopt.Scion(), model, grads)[0], expected, 1e-12)


class Kron(eqopt.Kron):
    """Returns the noise that its namesake draws: keys go by the name of the class."""

    def step_leaf(self, grad, param, state, leaf):
        return jax.random.normal(leaf.key, param.shape, param.dtype), state


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"b1": 0.5, "weight_decay": 0.1, "preconditioner_update_probability": 0.3},
        {"max_size_triangular": 4, "preconditioner_lr": 0.3, "preconditioner_init_scale": 4.0},
    ],
    ids=["defaults", "seldom", "diagonal"],
)
def test_kron_follows_psgd_jax(options, monkeypatch):
    """It is given the same noise."""
    # It imports chex without requiring it, and a module that optax no longer has without using it.
    monkeypatch.setitem(sys.modules, "optax._src.clipping", types.SimpleNamespace())
    monkeypatch.setitem(sys.modules, "chex", types.SimpleNamespace(Array=jax.Array))
    from psgd_jax.kron import kron

    params, grads = random_problem(np.float64, SHAPES)
    noises, _ = trajectory(Kron(outputs_last=False), params, grads)
    path, _ = trajectory(eqopt.Kron(0.01, eps=0, outputs_last=False, **options), params, grads)
    tx = kron(0.01, precond_update_precision="highest", **options)

    def step(carry, inputs):
        (params, state), (grad, noise) = carry, inputs
        by_shape = {x.shape: x for x in noise.values()}
        monkeypatch.setattr(jax.random, "normal", lambda _, shape, dtype: by_shape[shape])
        updates, state = tx.update(grad, state, params)
        params = optax.apply_updates(params, updates)
        return (params, state), params

    expected = jax.lax.scan(step, (params, tx.init(params)), (grads, noises))[1]
    assert all(jnp.max(abs(x[-1] - x[0])) > 0.01 for x in expected.values())
    assert_close(path, expected, 1e-10)
