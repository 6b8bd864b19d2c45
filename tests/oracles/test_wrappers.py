import jax.numpy as jnp
import numpy as np
import pytest
import torch

import eqopt

from ..support import assert_close, random_problem, trajectory


@pytest.mark.parametrize(("patience", "cooldown"), [(0, 0), (2, 0), (1, 3)])
def test_plateau_follows_pytorch(patience, cooldown, x64):
    peer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    options = {"factor": 0.9, "patience": patience, "cooldown": cooldown}
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
        peer, threshold=0.01, min_lr=0.05, **options
    )
    opt = eqopt.ReduceOnPlateau(eqopt.SGD(1.0), rtol=0.01, min_scale=0.05, **options).init(
        jnp.zeros(1)
    )
    ours, theirs = [], []
    for value in np.linspace(2, 1, 100) + 0.1 * np.random.default_rng(0).normal(size=100):
        scheduler.step(value)
        opt = opt.observe(value)
        ours.append(opt.metrics()["learning_rate"])
        theirs.append(peer.param_groups[0]["lr"])
    assert theirs[-1] < 0.5
    assert_close(ours, theirs, 1e-12)


def test_loss_scale_follows_pytorch():
    weight = torch.zeros(1, requires_grad=True)
    peer, scaler = (
        torch.optim.SGD([weight], lr=0.125),
        torch.amp.GradScaler("cpu", 64.0, growth_interval=3),
    )
    p = jnp.zeros(1)
    opt = eqopt.LossScale(eqopt.SGD(0.125), init_scale=64, growth_interval=3).init(p)
    for slope in np.random.default_rng(0).choice([1, -2, 3, np.inf], 100).tolist():
        peer.zero_grad()
        scaler.scale(slope * weight.sum()).backward()
        scaler.step(peer)
        scaler.update()
        p, opt, _ = opt.descend(lambda p, slope: slope * p.sum(), p, slope)
        assert (p.item(), opt.metrics()["loss_scale"]) == (weight.item(), scaler.get_scale())


def test_the_uniform_average_follows_pytorch(x64):
    params, grads = random_problem(np.float64, {"w": (3,)})
    path, opt = trajectory(eqopt.AverageWeights(eqopt.SGD(0.1), None), params, grads)
    model = torch.nn.ParameterList([torch.zeros(3, dtype=torch.float64)])
    averaged = torch.optim.swa_utils.AveragedModel(model)
    for weights in np.array(path["w"]):
        model[0].data = torch.from_numpy(weights)
        averaged.update_parameters(model)
    assert_close(opt.eval_params(params), averaged.module[0].detach().numpy(), 1e-12)
