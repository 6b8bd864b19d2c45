"""Adam in the eigenbasis of Shampoo's statistics."""

from dataclasses import KW_ONLY
from typing import NotRequired, TypedDict

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Inexact, Int

from ..._base import Axes, Hyper, Leaf, OptionalHyper, hyper
from ..._math import (
    Magnitudes,
    Slots,
    Tensor,
    abs2,
    adam_divisor,
    average,
    debias,
    divide,
    real_product,
    with_decay,
    zero_moments,
)
from ..._math.linalg import PER_MATRIX, Matrices, Square, adjoint, factorisation, safe_svd
from .kronecker import AbstractKroneckerRule, factors, sandwich, statistics

# Adam scales any signal up to a full step, rounding noise included. So wherever a basis
# vector or a rotated gradient would be noise alone, the functions here put something
# definite in its place. Otherwise results would change with the device and the sharding.


@factorisation
def _first_basis(factor: Inexact[Array, "size other"]) -> Square:
    """The eigenvectors of `F F^H`, largest first, with a definite basis of its null space."""
    size, other = factor.shape
    # The SVD resolves small eigenvalues that forming the product would round away.
    basis, values, _ = safe_svd(factor, full_matrices=size > other)
    is_null = jnp.pad(values, (0, size - len(values))) <= _epsilon(factor) ** 0.5 * values[0]
    # Within the null space, diagonalise a fixed ramp. The other columns are entered
    # below the ramp's range, so they come back unmixed and in order.
    ramp = jnp.linspace(0, 1, size, dtype=values.dtype)
    null = jnp.where(is_null[None], basis, 0)
    others = jnp.diag(jnp.where(is_null, 0, ramp - 2))
    _, rotation = jnp.linalg.eigh(adjoint(null) @ (ramp[:, None] * null) + others)
    return basis @ rotation


@factorisation
def _next_basis(statistic: Square, basis: Square) -> tuple[Square, Int[Array, " size"]]:
    """The basis after one step of subspace iteration, and the old position of each column."""
    product = statistic @ basis
    values = jnp.sum(real_product(basis, product), 0)
    noise = _epsilon(basis) ** (2 / 3) * jnp.max(values)
    order = jnp.argsort(-jnp.maximum(values, noise))
    product, basis = product[:, order], basis[:, order]
    new, triangle = jnp.linalg.qr(product)
    # A column that adds nothing to those before it keeps its old direction.
    is_null = jnp.abs(jnp.diag(triangle)) <= noise
    repaired = jnp.where(is_null[None], basis, product)
    return lax.cond(jnp.any(is_null), lambda: jnp.linalg.qr(repaired).Q, lambda: new), order


def _is_noise(nu: Matrices) -> Array:
    """Where the rotated gradient has been no larger than the rounding of the rotation."""
    return nu < (16 * _epsilon(nu)) ** 2 * jnp.sum(nu, PER_MATRIX, keepdims=True)


def _epsilon(x: Array) -> float:
    return float(jnp.finfo(x.dtype).eps)


class SOAPState(TypedDict):
    mu: Tensor
    nu: Magnitudes
    left: NotRequired[Inexact[Array, "batch rows rows"]]
    left_basis: NotRequired[Inexact[Array, "batch rows rows"]]
    right: NotRequired[Inexact[Array, "batch cols cols"]]
    right_basis: NotRequired[Inexact[Array, "batch cols cols"]]


class SOAP(AbstractKroneckerRule[SOAPState]):
    r"""Adam, run in the eigenbasis of Shampoo's preconditioner.

    $$M \leftarrow \beta_1 M + (1 - \beta_1) G, \qquad
    V \leftarrow \beta_2 V + (1 - \beta_2) |Q_L^H G Q_R|^2$$

    $$W \leftarrow W - \eta \left(
    Q_L \frac{Q_L^H \hat M Q_R}{\sqrt{\hat V} + \epsilon} Q_R^H + \lambda W \right)$$

    $Q_L$ and $Q_R$ track the eigenvectors of running averages of $G G^H$ and $G^H G$.
    The first gradient only sets them up, and leaves the weights as they are. No step is taken in
    directions where the gradient is only rounding noise. Derivatives through a step treat $Q_L$ and
    $Q_R$ as constants.

    It takes the same parameters as `Muon`, and reads their axes in the same way.

    Vyas et al., [SOAP: Improving and stabilizing Shampoo using
    Adam](https://arxiv.org/abs/2409.11321), 2024.

    Attributes:
        shampoo_beta: The decay of the two averages. `None` means `b2`.
        precondition_frequency: The number of updates from one refresh of the bases to
            the next. The updates in between run no factorisation, unless the optimizer is vmapped.
        max_precond_dim: A side of the matrix that is longer than this is not rotated. The state for
            a side of length $n$ is $2 n^2$ numbers.
        outputs_last: As for `Muon`.

    Example:
        ```python
        opt = eqopt.Groups(
            hidden=(eqopt.Role.MATRIX, eqopt.SOAP(3e-3)), rest=eqopt.AdamW(3e-3)
        ).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    _: KW_ONLY
    weight_decay: Hyper = hyper(0.01, at_least=0)
    b1: Hyper = hyper(0.95, at_least=0, below=1)
    b2: Hyper = hyper(0.95, at_least=0, below=1)
    shampoo_beta: OptionalHyper = hyper(None, at_least=0, below=1)
    eps: Hyper = hyper(1e-8, at_least=0)

    # Rounding noise in `mu` would be rotated into directions where `nu` is tiny.
    exact_slots = ("mu", "nu", "left", "right", "left_basis", "right_basis")

    def init_matrices(self, param: Tensor, leaf: Leaf) -> SOAPState:
        return self._init_sides(param, leaf.axes, "basis") | zero_moments(param)

    def matrix_axes(self, slot: str | None, leaf: Leaf) -> Axes:
        return self._matrices_of(slot, leaf)

    def step_matrices(
        self, grad: Tensor, param: Tensor, state: SOAPState, leaf: Leaf
    ) -> tuple[Tensor, SOAPState]:
        grad, mu, nu = map(leaf.axes.to_matrices, (grad, state["mu"], state["nu"]))
        is_first = leaf.count == 1
        count = jnp.maximum(leaf.count - 1, 1)
        direction, mu, nu = self._adam(jnp.where(is_first, 0, grad), mu, nu, state, count)
        direction = with_decay(
            leaf.axes.from_matrices(direction), param, self.weight_decay, leaf.decays
        )
        param = jnp.where(is_first, param, param - self.learning_rate * direction)

        decay = self.b2 if self.shampoo_beta is None else self.shampoo_beta
        state = state | statistics(grad, state, decay)
        bases, nu = lax.cond(
            self._is_due(leaf),
            lambda: lax.cond(is_first, _set_up, _refresh, *lax.stop_gradient((grad, state)), nu),
            lambda: ({slot: state[slot] for slot in state if slot.endswith("_basis")}, nu),
        )
        moments = {"mu": leaf.axes.from_matrices(mu), "nu": leaf.axes.from_matrices(nu)}
        return param, state | bases | moments

    def _adam(
        self, grad: Matrices, mu: Matrices, nu: Matrices, state: SOAPState, count: Array
    ) -> tuple[Matrices, Matrices, Matrices]:
        """The step before the learning rate, and the new moments. Only `nu` is held rotated."""
        left, right = state.get("left_basis"), state.get("right_basis")
        left_h, right_h = (None if basis is None else adjoint(basis) for basis in (left, right))
        mu = average(mu, grad, self.b1)
        with jax.default_matmul_precision("highest"):  # or `nu` could not tell noise from signal
            nu = average(nu, abs2(sandwich(left_h, grad, right)), self.b2)
        divisor = adam_divisor(nu, self.b2, count, self.eps)
        rotated = divide(debias(self.b1, count) * sandwich(left_h, mu, right), divisor)
        if left is not None or right is not None:
            rotated = jnp.where(_is_noise(nu), 0, rotated)
        return sandwich(left, rotated, right_h), mu, nu


def _set_up(grad: Matrices, state: Slots, nu: Matrices) -> tuple[Slots, Matrices]:
    """The first bases, and `nu` unchanged."""
    return {f"{side}_basis": _first_basis(x) for side, x in factors(grad, state).items()}, nu


def _refresh(grad: Matrices, state: Slots, nu: Matrices) -> tuple[Slots, Matrices]:
    """The next bases, and `nu` reordered to match them."""
    bases = {}
    for side, axis, other_axis in (("left", 1, 2), ("right", 2, 1)):
        if side in state:
            bases[f"{side}_basis"], order = _next_basis(state[side], state[f"{side}_basis"])
            # `nu` is stored in these bases, so it must follow their new order.
            nu = jnp.take_along_axis(nu, jnp.expand_dims(order, other_axis), axis)
    return bases, nu
