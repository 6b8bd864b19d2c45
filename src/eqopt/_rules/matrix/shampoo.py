"""Preconditioning by inverse roots of the gradient's row and column statistics."""

from dataclasses import KW_ONLY
from typing import Any, Literal, NotRequired, TypedDict

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Inexact

from ..._base import Axes, Hyper, Leaf, hyper, option
from ..._math import (
    Magnitudes,
    Scalar,
    Slots,
    Tensor,
    adam_direction,
    average,
    debias,
    divide,
    norm,
    with_decay,
    zero_moments,
)
from ..._math.linalg import PER_MATRIX, Square, adjoint, factorisation
from .kronecker import AbstractKroneckerRule, sandwich, statistics


@factorisation
def _power(statistic: Square, exponent: Scalar, relative_floor: Scalar) -> Square:
    """A power of a positive semidefinite matrix, or the identity for a zero one."""
    values, vectors = jnp.linalg.eigh(statistic)
    # A floor, unlike a shift, leaves no trace of the rounding noise below it.
    values = jnp.maximum(values, relative_floor * values[-1])
    powers = jnp.where(values <= 0, 1, values) ** exponent
    return (vectors * powers[None]) @ adjoint(vectors)


class ShampooState(TypedDict):
    mu: Tensor
    nu: NotRequired[Magnitudes]
    left: NotRequired[Inexact[Array, "batch rows rows"]]
    left_root: NotRequired[Inexact[Array, "batch rows rows"]]
    right: NotRequired[Inexact[Array, "batch cols cols"]]
    right_root: NotRequired[Inexact[Array, "batch cols cols"]]


class Shampoo(AbstractKroneckerRule[ShampooState]):
    r"""Precondition the momentum on both sides, and take the step's length from another method.

    $$L \leftarrow \beta_2 L + (1 - \beta_2) G G^H, \qquad
    R \leftarrow \beta_2 R + (1 - \beta_2) G^H G, \qquad
    P = \hat L^{-1/4} \hat M \hat R^{-1/4}$$

    $$W \leftarrow W - \eta \left(
    \frac{\lVert A \rVert_F}{\lVert P \rVert_F} P + \lambda W \right)$$

    $\hat M$ is Adam's debiased momentum, and $A$ the step that `graft` would take.
    Derivatives through a step treat the two roots as constants.

    It takes the same parameters as `Muon`, and reads their axes in the same way.

    Gupta et al., [Shampoo: Preconditioned stochastic tensor
    optimization](https://arxiv.org/abs/1802.09568), 2018. The averages and the grafting
    follow Shi et al., [A distributed data-parallel PyTorch implementation of the
    Distributed Shampoo optimizer](https://arxiv.org/abs/2309.06497), 2023.

    Attributes:
        eps: Adam's `eps`, used when `graft` is `"adam"`.
        matrix_eps: Eigenvalues are raised to at least this fraction of the largest.
        graft: The method whose step length is used: `"adam"`, so that Adam's learning rate carries
            over, `"sgd"`, for which $A = \hat M$, or `None`, for which $A = P$.
        precondition_frequency: The number of updates from one refresh of the roots to
            the next. The updates in between run no factorisation, unless the optimizer is vmapped.
        max_precond_dim: A side of the matrix that is longer than this is not preconditioned, and
            the other side takes the power $-1/2$. If both sides are longer, the step is $A$. The
            state for a side of length $n$ is $2 n^2$ numbers.
        outputs_last: As for `Muon`.

    Example:
        ```python
        opt = eqopt.Groups(
            hidden=(eqopt.Role.MATRIX, eqopt.Shampoo(3e-3)), rest=eqopt.AdamW(3e-3)
        ).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    _: KW_ONLY
    b1: Hyper = hyper(0.9, at_least=0, below=1)
    b2: Hyper = hyper(0.999, at_least=0, below=1)
    eps: Hyper = hyper(1e-8, at_least=0)
    matrix_eps: Hyper = hyper(1e-6, above=0, at_most=1)
    graft: Literal["adam", "sgd"] | None = option("adam")

    # The roots magnify the small directions of `mu`, and so would magnify its rounding noise.
    exact_slots = ("mu", "nu", "left", "right", "left_root", "right_root")

    def init_matrices(self, param: Tensor, leaf: Leaf) -> ShampooState:
        moments = zero_moments(param) if self.graft == "adam" else {"mu": jnp.zeros_like(param)}
        return self._init_sides(param, leaf.axes, "root") | moments

    def matrix_axes(self, slot: str | None, leaf: Leaf) -> Axes:
        return self._matrices_of(slot, leaf)

    def step_matrices(
        self, grad: Tensor, param: Tensor, state: ShampooState, leaf: Leaf
    ) -> tuple[Tensor, ShampooState]:
        direction, moments = self._graft_direction(grad, state, leaf)
        state = state | moments
        sides = statistics(leaf.axes.to_matrices(grad), state, self.b2)
        if sides:
            roots = lax.cond(
                self._is_due(leaf),
                lambda: self._roots(sides, leaf),
                lambda: {f"{side}_root": state[f"{side}_root"] for side in sides},
            )
            state |= sides | roots
            momentum = leaf.axes.to_matrices(debias(self.b1, leaf.count) * state["mu"])
            # Rounding in these products does no more harm than rounding the gradient does.
            whitened = sandwich(state.get("left_root"), momentum, state.get("right_root"))
            if self.graft is not None:
                length = norm(leaf.axes.to_matrices(direction), PER_MATRIX)
                whitened = length * divide(whitened, norm(whitened, PER_MATRIX))
            direction = leaf.axes.from_matrices(whitened)
        direction = with_decay(direction, param, self.weight_decay, leaf.decays)
        return param - self.learning_rate * direction, state

    def _graft_direction(self, grad: Tensor, state: Any, leaf: Leaf) -> tuple[Tensor, Any]:
        if self.graft == "adam":
            return adam_direction(grad, state, leaf.count, self.b1, self.b2, self.eps)
        mu = average(state["mu"], grad, self.b1)
        return debias(self.b1, leaf.count) * mu, {"mu": mu}

    def _roots(self, sides: Slots, leaf: Leaf) -> Slots:
        batch, _, _ = leaf.axes.matrix_shape
        floor = jnp.full(batch, self.matrix_eps)
        exponent = jnp.full_like(floor, -0.5 / len(sides))
        scale = debias(self.b2, leaf.count)
        return {
            f"{side}_root": _power(*lax.stop_gradient((scale * statistic, exponent, floor)))
            for side, statistic in sides.items()
        }
