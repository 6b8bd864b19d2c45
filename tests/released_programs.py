"""The programs that wrote some of the recorded checkpoints, after their upgrade steps."""

import equinox as eqx
import jax
import jax.numpy as jnp

import eqopt


class Namesake(eqopt.AbstractRule):
    """Its file has the hyperparameters `needs` and `elementwise`, names that eqopt now uses."""

    learning_rate: eqopt.Hyper = eqopt.hyper(at_least=0)
    decay: eqopt.Hyper = eqopt.hyper(0.5)
    share: eqopt.Hyper = eqopt.hyper(0.25)
    partition: int = eqx.field(static=True, default=2)

    def init_leaf(self, param, leaf):
        return {"trace": jnp.zeros_like(param)}

    def apply(self, param, trace):
        return param - self.learning_rate * trace / self.partition

    def step_leaf(self, grad, param, state, leaf):
        trace = self.decay * state["trace"] + self.share * grad
        return self.apply(param, trace), {"trace": trace}


class NamesakeTransform(eqopt.AbstractTransform):
    def update_leaf(self, grad, param, state, leaf):
        return 2 * jnp.tanh(grad), state


class AdamWithTally(eqopt.Adam):
    """It has a slot that Adam does not declare."""

    def init_leaf(self, param, leaf):
        return super().init_leaf(param, leaf) | {"tally": jnp.zeros((), param.dtype)}

    def step_leaf(self, grad, param, state, leaf):
        param, moments = super().step_leaf(grad, param, state, leaf)
        return param, moments | {"tally": state["tally"] + jnp.sum(grad)}


class Learner(eqx.Module):
    weight: jax.Array
    opt: eqopt.Adam


def learner():
    """A model that holds an optimizer, whose hyperparameters are trained with it."""
    weight = jnp.array([1.0, 2.0])
    model = Learner(weight, eqopt.Adam(0.1).init(weight))
    return model, eqopt.Adam(1e-4).init(model, trainable=("weight", eqopt.Adam))


def batch_norm():
    """A Flax NNX model with running statistics."""
    from flax import nnx

    model = nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), nnx.BatchNorm(3, rngs=nnx.Rngs(0)))
    return model, eqopt.AdamW(0.01).init(model)
