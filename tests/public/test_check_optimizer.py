"""`check_optimizer` passes sound optimizers of every kind, and each of its checks can fail."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt import SGD
from eqopt.testing import CHECKS, check_optimizer
from tests.protocol.test_protocol import Polyak, Smooth

KEY = jax.random.key(0)
slow = pytest.mark.slow


class Rule(eqopt.AbstractRule):
    """Steps along `direction(grad, leaf)`."""

    direction: Callable = eqopt.option(lambda grad, leaf: grad)
    learning_rate: eqopt.Hyper = eqopt.hyper(0.1)

    def init_leaf(self, param, leaf):
        return {"last": jnp.zeros_like(param)}

    def step_leaf(self, grad, param, state, leaf):
        return param - self.learning_rate * self.direction(grad, leaf), {"last": grad}


class Elementwise(Rule):
    elementwise = True


class Batched(Rule):
    batch_limit = math.inf

    step_leaf = Rule.step_leaf


def noisy(key_of, scale=1e-3, cls=Rule):
    return cls(lambda g, leaf: g + scale * jax.random.normal(key_of(leaf), g.shape, g.dtype))


class Newton(eqopt.AbstractTreeRule):
    """For a diagonal Hessian."""

    needs = ("hvp",)

    def apply(self, grads, params, ctx):
        curvature = ctx.hvp({name: jnp.ones_like(x) for name, x in params.items()})
        return {name: p - grads[name] / (1 + curvature[name]) for name, p in params.items()}, self


class Tentative(eqopt.AbstractTreeRule):
    needs = ("loss",)

    def error(self, params, ctx):
        return ctx.loss(params)

    def apply(self, grads, params, ctx):
        trial = {name: p - 0.2 * grads[name] for name, p in params.items()}
        helps = self.error(trial, ctx) < ctx.value
        return {name: jnp.where(helps, trial[name], p) for name, p in params.items()}, self


class TentativeFit(Tentative):
    needs = ("residuals",)

    def error(self, params, ctx):
        return sum(jnp.sum(abs(x) ** 2) for x in jax.tree.leaves(ctx.residuals(params)))


@pytest.mark.parametrize(
    "opt",
    [
        pytest.param(Polyak(), id="value"),
        pytest.param(Newton(), id="hvp", marks=slow),
        pytest.param(Tentative(), id="loss", marks=slow),
        pytest.param(TentativeFit(), id="residuals", marks=slow),
        pytest.param(Smooth(SGD(0.1)), id="wrapper", marks=slow),
        pytest.param(noisy(lambda leaf: leaf.key, cls=Elementwise), id="stochastic", marks=slow),
    ],
)
def test_a_users_optimizer_passes(opt):
    check_optimizer(opt)


class Branches(Rule):
    def step(self, grads, params):
        return super().step(grads, params) if self.count < 100 else (params, self)


class Broadcasts(Rule):
    def step(self, grads, params):
        grads = jax.tree.map(lambda g, p: jnp.broadcast_to(g, p.shape), grads, params)
        return super().step(grads, params)


class SavesZeros(Rule):
    def state_dict(self):
        return {key: jnp.zeros_like(x) for key, x in super().state_dict().items()}


class Uphill(eqopt.AbstractWrapper):
    def apply(self, grads, params, ctx):
        moved, inner, _ = ctx.run(self.inner, grads, params)
        return {name: 2 * p - moved[name] for name, p in params.items()}, self.evolve(inner=inner)


class Jitter(eqopt.AbstractWrapper):
    def apply(self, grads, params, ctx):
        key = jax.random.fold_in(KEY, self.count)
        grads = {name: g + jax.random.normal(key, g.shape, g.dtype) for name, g in grads.items()}
        return super().apply(grads, params, ctx)


class Normalise(eqopt.AbstractTransform):
    elementwise = True

    def update_leaf(self, grad, param, state, leaf):
        return grad / jnp.linalg.norm(grad, axis=0, keepdims=True), state


def by_count(leaf):
    return jax.random.fold_in(KEY, leaf.count)


def by_name(leaf):
    return jax.random.wrap_key_data(jnp.asarray(leaf.seed)) if leaf.seed is not None else leaf.key


FAULTS = [
    ("converges", "the loss went from", Rule(lambda g, _: 0 * g)),
    ("converges", "the loss went from", Uphill(SGD(1e-3))),
    ("compiles", "boolean conversion", Branches()),
    ("sweeps", "vmap_method", Rule(lambda g, _: jax.pure_callback(np.sign, g, g))),
    ("differentiates", "not finite", Rule(lambda g, _: g / (jnp.sqrt(g**2) + 1e-8))),
    ("keeps_dtypes", "float", Rule(lambda g, _: g.astype(jnp.float32))),
    ("complex", "did not fall", Rule(lambda g, _: -jnp.maximum(g, 0).real)),
    ("edge_cases", "a zero gradient", Rule(lambda g, _: g / jnp.abs(g))),
    ("edge_cases", "zero-size", Rule(lambda g, _: g / (1 + jnp.max(g)))),
    ("refuses_mismatches", "a broadcastable gradient was accepted", Broadcasts()),
    ("resumes", "another optimizer", SavesZeros()),
    ("noise", "equal shape get equal noise", noisy(by_count)),
    ("noise", "equal shape get equal noise", noisy(by_count, cls=Batched)),
    ("noise", "equal shape get equal noise", Jitter(noisy(lambda leaf: leaf.key))),
    ("noise", "each step gets the same", noisy(by_name)),
    ("noise", "while it is traced", Rule(lambda g, _: g + np.random.rand(*g.shape).astype("f"))),
    ("elementwise", "only the others", Elementwise(lambda g, _: g / jnp.maximum(1, abs(g).max()))),
    ("elementwise", "under Normalise", eqopt.Chain(Normalise(), Rule())),
    (
        "elementwise",
        "its own learning rate",
        Elementwise(lambda g, x: jax.lax.cond(x.count, abs, abs, g)),
    ),
]


@pytest.mark.parametrize(("check", "cause", "opt"), FAULTS, ids=[x[0] for x in FAULTS])
def test_a_faulty_optimizer_fails_by_name(check, cause, opt):
    with pytest.raises(AssertionError, match=f"(?s){type(opt).__name__} fails.*{check}: .*{cause}"):
        check_optimizer(opt, only=[check])


def test_every_check_has_its_fault():
    assert {check for check, *_ in FAULTS} == set(CHECKS)


def twice(grad, leaf):
    return jax.random.normal(leaf.key, grad.shape) * jax.random.normal(leaf.key, grad.shape) * grad


def kept_mask(grad, leaf):
    return noisy(lambda _: jax.random.fold_in(by_name(leaf), leaf.count // 100)).direction(
        grad, leaf
    )


SOUND_NOISE = {
    "leaf.key": noisy(lambda leaf: leaf.key),
    "batched": noisy(lambda leaf: leaf.key, cls=Batched),
    "switched off": noisy(lambda leaf: leaf.key, scale=0),
    "drawn twice from one key": Rule(twice),
    "renewed seldom": Rule(kept_mask),
    "a shared step length": Rule(lambda g, leaf: g * jax.random.uniform(by_count(leaf))),
    "a fixed probe": Rule(
        lambda g, _: g / (1 + abs(g @ jax.random.normal(KEY, g.shape[1:])).max())
    ),
    "accumulated": eqopt.Chain(eqopt.AddNoise(0.01, 0.5), eqopt.MultiSteps(SGD(0.1), 2)),
}


@pytest.mark.parametrize("name", SOUND_NOISE)
def test_sound_uses_of_randomness_pass(name):
    check_optimizer(SOUND_NOISE[name], only=["noise"])


def test_an_unknown_check():
    with pytest.raises(ValueError, match=CHECKS[0]):
        check_optimizer(SGD(0.1), skip=["convergence"])
