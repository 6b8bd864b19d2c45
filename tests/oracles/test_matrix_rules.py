"""The matrix methods against PyTorch and pytorch-optimizer, over 100 steps."""

import functools

import numpy as np
import pytest
import pytorch_optimizer
import torch
from pytorch_optimizer.optimizer.muon import normuon

import eqopt

from ..support import assert_close, random_problem, trajectory


def assert_follows(opt, make_theirs, shape, dtype, tolerance, rate_at=None):
    params, grads = random_problem(dtype, {"w": shape})
    param = torch.nn.Parameter(torch.tensor(np.asarray(params["w"])))
    theirs, expected = make_theirs([param]), []
    for step, grad in enumerate(np.asarray(grads["w"]), 1):
        if rate_at is not None:
            theirs.param_groups[0]["lr"] = rate_at(step)
        param.grad = torch.tensor(grad)
        theirs.step()
        expected.append(param.detach().numpy().copy())
    assert np.max(abs(expected[-1] - expected[0])) > 20 * tolerance
    path, _ = trajectory(opt, params, grads, axes={"w": "out in"})
    assert_close(path, np.array(expected), tolerance)


@pytest.mark.parametrize("shape", [(12, 5), (5, 12)])
@pytest.mark.parametrize(("rms", "scaling"), [(None, "original"), (0.2, "match_rms_adamw")])
@pytest.mark.parametrize("nesterov", [False, True])
def test_muon_follows_pytorch(shape, rms, scaling, nesterov):
    """PyTorch iterates in bfloat16, and does not debias the two terms of a Nesterov step."""
    options = {"nesterov": nesterov, "weight_decay": 0.1}
    theirs = functools.partial(torch.optim.Muon, lr=0.02, adjust_lr_fn=scaling, **options)
    opt = eqopt.Muon(0.02, consistent_rms=rms, bias_correction=not nesterov, **options)
    assert_follows(opt, theirs, shape, np.float32, 1e-2)


@pytest.mark.parametrize("shape", [(12, 5), (5, 12)])
@pytest.mark.parametrize(("rms", "scaling"), [(None, "preserve_norm"), (0.2, "match_rms")])
@pytest.mark.parametrize("nesterov", [False, True])
def test_normuon_follows_pytorch_optimizer(shape, rms, scaling, nesterov, x64, monkeypatch):
    """Its iteration is switched from bfloat16 to float64, and each eps is removed."""
    exact = functools.partial(normuon.zero_power_via_newton_schulz_5, dtype=torch.float64, eps=0)
    monkeypatch.setattr(normuon, "zero_power_via_newton_schulz_5", exact)
    options = {"nesterov": nesterov, "weight_decay": 0.1, "eps": 0.0}

    def theirs(params):
        groups = [{"params": params, "use_muon": True}]
        return normuon.NorMuon(groups, 0.02, update_scale=scaling, foreach=False, **options)

    opt = eqopt.NorMuon(0.02, consistent_rms=rms, bias_correction=not nesterov, **options)
    assert_follows(opt, theirs, shape, np.float64, 1e-10)


@pytest.mark.parametrize(("shape", "cap"), [((6, 6), 10000), ((12, 5), 8)])
def test_soap_follows_pytorch_optimizer(shape, cap, x64):
    """Its QR is in float32. It adds eps before debiasing, and decays after the step."""
    options = {"weight_decay": 0.0, "eps": 0.0}
    theirs = functools.partial(pytorch_optimizer.SOAP, lr=0.01, max_precondition_dim=cap, **options)
    opt = eqopt.SOAP(0.01, max_precond_dim=cap, **options)
    assert_follows(opt, theirs, shape, np.float64, 1e-6)


def test_shampoo_follows_pytorch_optimizer(x64):
    """Without momentum, its RMSProp graft is Adam's but for debiasing, which the rate adds."""
    theirs = functools.partial(
        pytorch_optimizer.ScalableShampoo,
        betas=(0.0, 0.99),
        graft_type=3,  # RMSProp
        start_preconditioning_step=1,
        preconditioning_compute_steps=1,
        shape_interpretation=False,
        nesterov=False,
        diagonal_eps=0.0,
        matrix_eps=0.0,
        use_svd=True,
    )
    opt = eqopt.Shampoo(0.01, b1=0, b2=0.99, eps=0, matrix_eps=1e-12, precondition_frequency=1)
    assert_follows(opt, theirs, (6, 6), np.float64, 1e-10, lambda t: 0.01 * (1 - 0.99**t) ** 0.5)
