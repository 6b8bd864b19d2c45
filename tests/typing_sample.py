"""A user's script, which `make lint` gives to pyright. An unneeded ignore is an error there."""

# pyright: strict, reportUnnecessaryTypeIgnoreComment=true

from typing import TypedDict, assert_type

import equinox as eqx
import jax

import eqopt


def train(model: eqx.nn.MLP, grads: eqx.nn.MLP) -> None:
    opt = eqopt.AdamW(eqopt.schedules.WarmupCosine(1e-3, 10, 100), b1=0.9).init(model)
    assert_type(opt, eqopt.AdamW)
    assert_type(opt.step(grads, model), tuple[eqx.nn.MLP, eqopt.AdamW])
    assert_type(opt.replace(learning_rate=0.1), eqopt.AdamW)
    assert_type(opt.b1, jax.Array)

    wrapped = eqopt.MultiSteps(eqopt.Chain(eqopt.ClipByGlobalNorm(1), eqopt.SGD(0.1)), 4).init(
        model
    )
    new_model, wrapped, _ = wrapped.descend(lambda m: m.layers[0].weight.sum(), model)
    assert_type(new_model, eqx.nn.MLP)
    assert_type(wrapped, eqopt.MultiSteps[eqopt.Chain[eqopt.SGD]])
    assert_type(eqopt.load("run", (model, opt)), tuple[eqx.nn.MLP, eqopt.AdamW])

    eqopt.AdamW(1e-3, weight_decya=0.1)  # pyright: ignore[reportCallIssue]
    eqopt.AdamW("fast")  # pyright: ignore[reportArgumentType]
    eqopt.AdamW()  # pyright: ignore[reportCallIssue]
    eqopt.schedules.WarmupCosine(1e-3)  # pyright: ignore[reportCallIssue]


def scaled(model: eqx.nn.MLP, batch: jax.Array) -> None:
    def loss_fn(model: eqx.nn.MLP, batch: jax.Array) -> jax.Array:
        return model(batch).sum()

    opt = eqopt.AverageWeights(eqopt.LossScale(eqopt.Adam(1e-3)), 0.99).init(model)
    assert_type(opt.inner.scale(1.0), jax.Array)
    assert_type(opt.inner.inner, eqopt.Adam)
    opt.descend(loss_fn, model, batch)
    opt.descend(loss_fn, model)  # pyright: ignore[reportCallIssue]


class Velocity(TypedDict):
    velocity: jax.Array


class Momentum(eqopt.AbstractRule[Velocity]):
    learning_rate: eqopt.Hyper = eqopt.required_hyper(at_least=0)

    def init_leaf(self, param: jax.Array, leaf: eqopt.Leaf) -> Velocity:
        return {"velocity": 0 * param}

    def step_leaf(
        self, grad: jax.Array, param: jax.Array, state: Velocity, leaf: eqopt.Leaf
    ) -> tuple[jax.Array, Velocity]:
        state["velocty"] = grad  # pyright: ignore[reportGeneralTypeIssues]
        return param - self.learning_rate * state["velocity"], state
