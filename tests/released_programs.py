"""Programs written against the first release, each of which a later one could break."""

import equinox as eqx
import jax
import jax.numpy as jnp

import eqopt


class Namesake(eqopt.AbstractRule):
    """Its own members have names that the protocol also uses."""

    learning_rate: eqopt.Hyper = eqopt.hyper(at_least=0)
    needs: eqopt.Hyper = eqopt.hyper(0.5)
    elementwise: eqopt.Hyper = eqopt.hyper(0.25)
    partition: int = eqx.field(static=True, default=2)
    traits: str = eqx.field(static=True, default="gentle")

    def init_leaf(self, param, leaf):
        return self.start(param)

    def start(self, param):
        return {"trace": jnp.zeros_like(param)}

    def evolve(self, trace, grad):
        return self.needs * trace + self.elementwise * grad

    def apply(self, param, trace):
        return param - self.learning_rate * trace / self.partition

    def report(self, file):
        print(self, file=file)

    def step_leaf(self, grad, param, state, leaf):
        trace = self.evolve(state["trace"], grad)
        return self.apply(param, trace), {"trace": trace}


class NamesakeTransform(eqopt.AbstractTransform):
    needs = ("loss", "coffee")

    def apply(self, grad):
        return jnp.tanh(grad)

    def evolve(self, grad):
        return 2 * self.apply(grad)

    def update_leaf(self, grad, param, state, leaf):
        return self.evolve(grad), state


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
