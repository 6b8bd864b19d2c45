"""Rules against PyTorch and their authors' packages, over 100 steps in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import prodigyopt
import pytest
import pytorch_optimizer
import schedulefree
import torch

import eqopt
from tests.support import assert_close, random_problem, trajectory

pytestmark = pytest.mark.usefixtures("x64")


def tensors(params):
    return {name: torch.tensor(np.asarray(x), requires_grad=True) for name, x in params.items()}


def arrays(weights):
    return {name: x.detach().numpy().copy() for name, x in weights.items()}


def torch_trajectory(opt, weights, gradient):
    path = []
    for step in range(100):
        for name, grad in gradient(step).items():
            weights[name].grad = grad
        opt.step()
        path.append(arrays(weights))
    return jax.tree.map(lambda *xs: np.stack(xs), *path)


def replay(grads):
    return lambda step: {name: torch.tensor(np.asarray(x)[step]) for name, x in grads.items()}


PAIRS = {
    "Rprop": (eqopt.Rprop(0.01), lambda p: torch.optim.Rprop(p, 0.01)),
    "Rprop-options": (
        eqopt.Rprop(0.01, eta_minus=0.7, eta_plus=1.5, min_step_size=5e-3, max_step_size=0.02),
        lambda p: torch.optim.Rprop(p, 0.01, etas=(0.7, 1.5), step_sizes=(5e-3, 0.02)),
    ),
    "Adamax": (eqopt.Adamax(0.01, eps=0.1), lambda p: torch.optim.Adamax(p, 0.01, eps=0.1)),
    "Adadelta": (
        eqopt.Adadelta(weight_decay=0.1),
        lambda p: torch.optim.Adadelta(p, weight_decay=0.1),
    ),
    "RMSProp": (
        eqopt.RMSProp(0.01, eps_in_sqrt=False, centered=True, momentum=0.9),
        lambda p: torch.optim.RMSprop(p, 0.01, alpha=0.9, centered=True, momentum=0.9),
    ),
    "Adan-as-published": (
        eqopt.Adan(0.01, difference_weight=0.92, eps_root=0),
        lambda p: pytorch_optimizer.Adan(p, 0.01),
    ),
    "FTRL": (
        eqopt.FTRL(0.1, initial_accumulator_value=0, l1=2.0, l2=0.5),
        lambda p: pytorch_optimizer.FTRL(p, 0.1, lambda_1=2.0, lambda_2=0.5),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_follows_its_peer(name):
    ours, build = PAIRS[name]
    params, grads = random_problem(np.float64)
    weights = tensors(params)
    expected = torch_trajectory(build(list(weights.values())), weights, replay(grads))
    assert_close(trajectory(ours, params, grads)[0], expected, 1e-10)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("b1, b2", [(0.9, 0.999), (0.5, 0.9)])
def test_lazy_adam_follows_sparse_adam(b1, b2):
    params, grads = random_problem(np.float64, {"table": (6, 3)})
    looked_up = np.random.default_rng(0).random((100, 6, 1)) < 0.3
    grads = {"table": np.where(looked_up, grads["table"], 0)}
    weights = tensors(params)
    # PyTorch adds its eps before bias correction, so only a negligible one compares.
    theirs = torch.optim.SparseAdam(weights.values(), 0.01, (b1, b2), eps=1e-30)
    expected = torch_trajectory(
        theirs, weights, lambda step: {"table": replay(grads)(step)["table"].to_sparse(1)}
    )
    path, _ = trajectory(eqopt.LazyAdam(0.01, b1=b1, b2=b2, eps=1e-30), params, grads)
    assert_close(path, expected, 1e-10)


SWITCHED = {"warmup_steps": 30, "weight_decay": 0.1, "weight_lr_power": 1.0}
SCHEDULE_FREE = {
    "SGD": (eqopt.ScheduleFreeSGD(), schedulefree.SGDScheduleFree),
    "SGD-options": (
        eqopt.ScheduleFreeSGD(0.1, b1=0.8, **SWITCHED),
        lambda p: schedulefree.SGDScheduleFree(p, 0.1, momentum=0.8, **SWITCHED),
    ),
    "AdamW": (eqopt.ScheduleFreeAdamW(), schedulefree.AdamWScheduleFree),
    "AdamW-options": (
        eqopt.ScheduleFreeAdamW(0.1, b1=0.8, b2=0.9, eps=0.01, **SWITCHED),
        lambda p: schedulefree.AdamWScheduleFree(p, 0.1, betas=(0.8, 0.9), eps=0.01, **SWITCHED),
    ),
}


@pytest.mark.parametrize("name", SCHEDULE_FREE)
def test_schedule_free_follows_its_authors(name):
    ours, build = SCHEDULE_FREE[name]
    params, grads = random_problem(np.float64)
    weights = tensors(params)
    theirs = build(weights.values())
    theirs.train()
    expected = torch_trajectory(theirs, weights, replay(grads))
    theirs.eval()
    path, ours = trajectory(ours, params, grads)
    average = ours.eval_params(jax.tree.map(lambda x: x[-1], path))
    assert_close((path, average), (expected, arrays(weights)), 1e-10)


@pytest.mark.parametrize(
    ("options", "their_options"),
    [
        ({}, {}),
        (
            {"b1": 0.8, "b2": 0.9, "b3": 0.8, "estim_lr0": 1e-3, "estim_lr_coef": 0.5},
            {"betas": (0.8, 0.9), "beta3": 0.8, "d0": 1e-3, "d_coef": 0.5},
        ),
        ({"weight_decay": 0.1, "safeguard_warmup": True, "eps": 1e-3},) * 2,
    ],
)
def test_prodigy_follows_its_authors_on_a_regression(options, their_options):
    params, data = random_problem(np.float64, {"weight": (8,), "bias": ()})

    @jax.jit
    def gradient(params, step):
        x = data["weight"][(step + jnp.arange(20)) % 100]

        def loss(p):
            return jnp.mean(jnp.sqrt(1 + (x @ p["weight"] + p["bias"] - x.sum(1)) ** 2))

        return jax.grad(loss)(params)

    def torch_gradient(step):
        return {k: torch.tensor(np.asarray(g)) for k, g in gradient(arrays(weights), step).items()}

    weights = tensors(params)
    theirs = prodigyopt.Prodigy(weights.values(), use_bias_correction=True, **their_options)
    expected = torch_trajectory(theirs, weights, torch_gradient)

    ours, path = eqopt.Prodigy(**options).init(params), []
    for step in range(100):
        params, ours = ours.step(gradient(params, step), params)
        path.append(params)
    path = jax.tree.map(lambda *xs: np.stack(xs), *path)
    estimate = theirs.param_groups[0]["d"]
    assert estimate > 0.01
    assert_close((path, ours.metrics()["estim_lr"]), (expected, estimate), 1e-10)
