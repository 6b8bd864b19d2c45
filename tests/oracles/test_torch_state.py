"""Ten steps in PyTorch, ten here and ten in PyTorch again are thirty in PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import optim

import eqopt
from eqopt import export_torch_state, import_torch_state
from tests.support import assert_close, random_problem

pytestmark = pytest.mark.usefixtures("x64")

NAMES = ["vector", "matrix"]  # not in eqopt's order


def torch_run(build, params, noises, state_dict=None):
    weights = [torch.tensor(np.asarray(params[name]), requires_grad=True) for name in NAMES]
    opt = build(weights)
    if state_dict is not None:
        opt.load_state_dict(state_dict)
    for step in range(len(noises["matrix"])):
        for name, x in zip(NAMES, weights, strict=True):
            x.grad = x.detach() - torch.tensor(np.asarray(noises[name][step]))
        opt.step()
    return {n: x.detach().numpy() for n, x in zip(NAMES, weights, strict=True)}, opt.state_dict()


def our_run(opt, params, noises):
    def step(carry, noise):
        return carry[1].step(jax.tree.map(jnp.subtract, carry[0], noise), carry[0]), None

    return jax.lax.scan(step, (params, opt), noises)[0]


def tens(noises):
    return [{name: x[i : i + 10] for name, x in noises.items()} for i in (0, 10, 20)]


def two_groups(weights, **options):
    groups = [{"params": weights[:1], "lr": 0.3, "weight_decay": 0}, {"params": weights[1:]}]
    return optim.AdamW(groups, **options)


RMS = {"decay": 0.99, "eps_in_sqrt": False}
CASES = {
    "sgd": (eqopt.SGD(0.1, momentum=0.9), optim.SGD, {"lr": 0.1, "momentum": 0.9}),
    "sgd-decay": (
        eqopt.Chain(eqopt.AddDecayedWeights(0.2), eqopt.SGD(0.1, momentum=0.9, nesterov=True)),
        optim.SGD,
        {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.2},
    ),
    "adam": (eqopt.Adam(0.1, b1=0.8), optim.Adam, {"lr": 0.1, "betas": (0.8, 0.999)}),
    "adamw": (eqopt.AdamW(0.1, weight_decay=0.2), optim.AdamW, {"lr": 0.1, "weight_decay": 0.2}),
    "rmsprop": (eqopt.RMSProp(0.01, **RMS), optim.RMSprop, {"lr": 0.01}),
    "rmsprop-momentum": (
        eqopt.RMSProp(0.01, momentum=0.9, centered=True, **RMS),
        optim.RMSprop,
        {"lr": 0.01, "momentum": 0.9, "centered": True},
    ),
    "adamax": (eqopt.Adamax(0.1), optim.Adamax, {"lr": 0.1}),
    "radam": (eqopt.RAdam(0.1, eps=0), optim.RAdam, {"lr": 0.1, "eps": 0}),
    "adagrad": (
        eqopt.Adagrad(0.1, eps=0),
        optim.Adagrad,
        {"lr": 0.1, "eps": 0, "initial_accumulator_value": 0.1},
    ),
    "adadelta": (eqopt.Adadelta(weight_decay=0.1), optim.Adadelta, {"weight_decay": 0.1}),
    "rprop": (eqopt.Rprop(0.01), optim.Rprop, {"lr": 0.01}),
    "groups": (
        eqopt.SkipNonFinite(
            eqopt.Groups(a=("vector", eqopt.AdamW(0.3, weight_decay=0)), rest=eqopt.AdamW(0.1))
        ),
        two_groups,
        {"lr": 0.1, "weight_decay": 1e-4},
    ),
    "rates": (
        eqopt.AverageWeights(
            eqopt.ScaleRates(eqopt.AdamW(0.1, no_decay="vector"), {"vector": 3}), 0.9
        ),
        two_groups,
        {"lr": 0.1, "weight_decay": 1e-4},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_there_and_back(case):
    template, peer, options = CASES[case]
    start, noises = random_problem(np.float64, steps=30)
    first, second, third = tens(noises)

    def build(weights):
        return peer(weights, **options)

    params, state_dict = torch_run(build, start, first)
    opt = import_torch_state(template.init(params), state_dict, NAMES)
    params, opt = our_run(opt, params, second)
    # With PyTorch's defaults, so that every hyperparameter must come from the export.
    params, _ = torch_run(peer, params, third, export_torch_state(opt, NAMES))
    assert_close(params, torch_run(build, start, noises)[0], 1e-10)


@pytest.mark.parametrize(
    ("template", "peer", "shapes"),
    [
        (eqopt.NAdam(0.1), optim.NAdam, None),
        (eqopt.AMSGrad(0.1), lambda x: optim.Adam(x, amsgrad=True), None),
        (eqopt.Adafactor(0.1, min_dim_size_to_factor=2), optim.Adafactor, None),
        (eqopt.Muon(0.1, outputs_last=False), optim.Muon, {"matrix": (4, 3), "vector": (2, 5)}),
    ],
    ids=["nadam", "amsgrad", "adafactor", "muon"],
)
def test_rules_whose_steps_differ_keep_their_state(template, peer, shapes):
    start, noises = random_problem(np.float64, shapes or {"matrix": (4, 3), "vector": (5,)}, 30)
    first, second, _ = tens(noises)
    params, state_dict = torch_run(peer, start, first)
    opt = import_torch_state(template.init(params), state_dict, NAMES)
    with pytest.warns(UserWarning, match="will take other steps"):
        exported = export_torch_state(opt, NAMES)
    torch.testing.assert_close(exported["state"], state_dict["state"], check_dtype=False)
    torch_run(peer, params, second, exported)


def test_half_precision_frozen_and_unused_parameters():
    weights = [torch.ones(2, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    theirs = optim.Adam(weights, betas=(0.5, 0.5))
    weights[1].grad = torch.ones(2, dtype=torch.bfloat16)
    theirs.step()
    names = ["frozen", "used", "unused"]
    opt = eqopt.Adam(0.1).init({n: jnp.ones(2, jnp.bfloat16) for n in names}, frozen="frozen")
    opt = import_torch_state(opt, theirs.state_dict(), names)
    assert opt.count == 1 and opt.state["mu"]["used"].tolist() == [0.5, 0.5]
    theirs.load_state_dict(exported := export_torch_state(opt, names))
    assert exported["state"].keys() == {1}
    theirs.step()
