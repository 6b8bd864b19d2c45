"""Every slot of every optimizer follows `Carry(rows=)`, or the carry is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt import Carry
from eqopt._protocol.nesting import having
from tests.catalogue import OPTIMIZERS, build
from tests.support import assert_close, quick_first

# These mix rows in a preconditioner, or keep a sum over them.
REFUSING = {"SOAP", "Shampoo", "Kron", "GaLore", "Prodigy", "DAdaptAdamW", "DoG", "DoWG"}
REFUSING |= {"MoMo", "MoMoAdam", "Hyperball"}
# These draw noise by position, or start again on any change, so the next step is another.
UNREPEATABLE = {"Sophia", "BFGS"}
QUICK = {"AdamW", "Shampoo", "GaLore", "NorMuon", "Adafactor"}


def init(template, params, axes="out in", **options):
    return template.init(params, axes={"*": axes}, roles={"*": eqopt.Role.OTHER}, **options)


@jax.jit
def train(params, opt, targets):
    def step(carry, target):
        if having(opt, "residuals"):
            loss = eqopt.LeastSquares(lambda p: jnp.tanh(p) - jnp.tanh(target))
            return carry[1].descend(loss, carry[0])[:2], None
        return carry[1].descend(lambda p: jnp.mean(jnp.cosh(p - target)), carry[0])[:2], None

    return jax.lax.scan(step, (params, opt), targets)[0]


def problem(*shape):
    start, *targets = np.random.default_rng(0).normal(size=(14, *shape)) / 2
    return start, np.array(targets)


def trained(template, axes, *shape):
    start, targets = problem(*shape)
    params, opt = start, init(template, start, axes)
    for target in targets[:-1]:
        params, opt = train(params, opt, target[None])
    return params, opt, targets[-1:]


@pytest.mark.parametrize("name", quick_first(OPTIMIZERS, QUICK))
def test_reversed_rows_take_the_old_step_reversed(name, x64):
    template = build(name)
    if name == "Adafactor":
        template = eqopt.Adafactor(0.02, min_dim_size_to_factor=2)
    params, old, last = trained(template, "out in", 8, 12)
    carry = Carry(old, rows={"params": np.arange(8)[::-1]})
    if name in REFUSING:
        with pytest.raises(ValueError, match=f"{name}'s state .params.*does not mix them"):
            init(template, params[::-1], carry=carry)
        return
    found, _ = train(params[::-1], init(template, params[::-1], carry=carry), last[:, ::-1])
    if name in UNREPEATABLE:
        assert np.isfinite(found).all()
    else:
        assert_close(found[::-1], train(params, old, last)[0], 1e-9)


@pytest.mark.parametrize("name", quick_first(["Shampoo", "SOAP", "GaLore"], {"Shampoo"}))
def test_whole_matrices_of_a_stack_follow(name, x64):
    params, old, last = trained(build(name), "stack out in", 3, 4, 5)
    carry = Carry(old, rows={"params": [2, 0]})
    opt = init(build(name), params[np.array([2, 0])], "stack out in", carry=carry)
    # The mean of the loss is now over two thirds as many entries, which only scales the gradient.
    grad = np.sinh(params - last[0]) / params.size
    found, _ = opt.step(grad[[2, 0]], params[np.array([2, 0])])
    assert_close(found, old.step(grad, params)[0][np.array([2, 0])], 1e-9)


def test_a_statistic_of_the_inputs_refuses_rows_that_are_inputs(x64):
    params, old, _ = trained(eqopt.WhitenedMuon(0.02), "in out", 8, 12)
    with pytest.raises(ValueError, match="WhitenedMuon's state"):
        init(
            eqopt.WhitenedMuon(0.02), params, "in out", carry=Carry(old, rows={"params": range(8)})
        )


def test_rows_added_under_galore_train_once_its_state_is_dropped(x64):
    template = eqopt.GaLore(0.01, rank=2)
    params, old, _ = trained(template, "out in", 12, 8)
    grown, rows = jnp.pad(params, ((0, 2), (0, 0))), {"params": [*range(12), -1, -1]}
    with pytest.raises(ValueError, match="drop=True"):
        init(template, grown, carry=Carry(old, rows=rows))
    opt = init(template, grown, carry=Carry(old, rows=rows, drop=True))
    assert np.all(opt.step(jnp.cos(grown), grown)[0][12:] != 0)


class LeftStatistic(eqopt.AbstractRule):
    learning_rate: eqopt.Hyper = eqopt.hyper(0.1)

    def init_leaf(self, param, leaf):
        return {"left": jnp.zeros((len(param), len(param)))}

    def step_leaf(self, grad, param, state, leaf):
        return param - self.learning_rate * grad, {"left": state["left"] + grad @ grad.T}


def test_a_users_slot_whose_axes_sizes_cannot_tell_is_refused():
    params = jnp.ones((2, 3))
    _, old = LeftStatistic().init(params).step(params, params)
    with pytest.raises(ValueError, match="LeftStatistic's state"):
        LeftStatistic().init(params, carry=Carry(old, rows={"params": [1, 0]}))


def test_hyperball_does_not_stretch_the_rows_that_remain():
    template, params = eqopt.Hyperball(eqopt.SGD(0.0)), jnp.ones((4, 2))
    _, old = init(template, params).step(params, params)
    rows, pruned = {"params": [0]}, params[:1]
    with pytest.raises(ValueError, match="Hyperball's state"):
        init(template, pruned, carry=Carry(old, rows=rows))
    opt = init(template, pruned, carry=Carry(old, rows=rows, drop=True))
    assert_close(opt.step(pruned, pruned)[0], pruned, 1e-6)
