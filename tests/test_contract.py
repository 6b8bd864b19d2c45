"""The contract, for every exported optimizer, and proof that its checks can fail."""

import jax.numpy as jnp
import pytest

import eqopt
from eqopt.testing import CHECKS, check_optimizer

from .catalogue import MATRIX_RULES, OPTIMIZERS, build


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_contract(name):
    # Hyperball cannot leave its sphere for the minimum; test_modifiers.py gives it one on it.
    skip = ["converges"] * (name == "Hyperball")
    check_optimizer(build(name), matrices_only=name in MATRIX_RULES, skip=skip)


class SignMomentum(eqopt.AbstractRule):
    learning_rate: eqopt.Hyper = eqopt.hyper(at_least=0)
    decay: eqopt.Hyper = eqopt.hyper(0.9, at_least=0, below=1)

    def init_leaf(self, param, leaf):
        return {"trace": jnp.zeros_like(param)}

    def step_leaf(self, grad, param, state, leaf):
        trace = self.decay * state["trace"] + (1 - self.decay) * grad
        return param - self.learning_rate * jnp.sign(trace), {"trace": trace}


def test_a_users_rule_passes():
    check_optimizer(SignMomentum(0.003))


@pytest.mark.parametrize(
    ("check", "direction"),
    [
        ("converges", lambda grad: -grad),
        ("differentiates", lambda grad: grad / (jnp.sqrt(grad**2) + 1e-8)),
        ("keeps_dtypes", lambda grad: grad.astype(jnp.float32)),
        ("complex", lambda grad: jnp.maximum(grad, 0).real * -1),
        ("edge_cases", lambda grad: grad / jnp.abs(grad)),
        ("edge_cases", lambda grad: grad / (1 + jnp.max(grad))),
    ],
)
def test_a_faulty_rule_fails_by_name(check, direction):
    class Faulty(eqopt.AbstractRule):
        learning_rate: eqopt.Hyper = eqopt.hyper()

        def init_leaf(self, param, leaf):
            return {}

        def step_leaf(self, grad, param, state, leaf):
            return param - self.learning_rate * direction(grad), state

    with pytest.raises(AssertionError, match=f"Faulty fails.*\n\n{check}: "):
        check_optimizer(Faulty(0.01), only=[check])


def test_an_unknown_check():
    with pytest.raises(ValueError, match=CHECKS[0]):
        check_optimizer(eqopt.SGD(0.1), skip=["convergence"])
