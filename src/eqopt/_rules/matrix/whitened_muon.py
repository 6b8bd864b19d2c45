"""NorMuon in coordinates where a layer's inputs are uncorrelated."""

import math
from dataclasses import KW_ONLY
from typing import NotRequired

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Inexact

from ..._base import Axes, Hyper, Leaf, hyper, option
from ..._math import Scalar, Tensor, average, divide
from ..._math.linalg import Matrices, Square, Squares, adjoint, factorisation
from .kronecker import AbstractKroneckerRule
from .muon import NorMuonState, even_rows, neurons
from .newton_schulz import newton_schulz


@factorisation
def _inverse_factor(statistic: Square, damping: Scalar) -> Square:
    """`P` such that `P P^H` is the inverse of `statistic / its mean eigenvalue + damping`."""
    identity = jnp.eye(len(statistic), dtype=statistic.dtype)
    mean = jnp.mean(jnp.diag(statistic).real)
    # While the gradient is zero the statistic decays, and then underflows entry by entry. What is
    # left is not positive semidefinite, so it is treated as zero from just before that point.
    info = jnp.finfo(mean.dtype)
    has_faded = mean < float(info.tiny / info.eps)
    damped = divide(statistic, jnp.where(has_faded, 0, mean)) + damping * identity
    return adjoint(solve_triangular(jnp.linalg.cholesky(damped), identity, lower=True))


class WhitenedMuonState(NorMuonState):
    right: NotRequired[Inexact[Array, "batch cols cols"]]
    right_root: NotRequired[Inexact[Array, "batch cols cols"]]


class WhitenedMuon(AbstractKroneckerRule[WhitenedMuonState]):
    r"""NorMuon that steps less along the inputs that dominate a layer's gradient.

    $$M \leftarrow \beta M + (1 - \beta) G, \qquad
    R \leftarrow \beta_R R + (1 - \beta_R) G^H G, \qquad
    P P^H = (R / \bar r + \delta I)^{-1}$$

    $$O = \mathrm{NS}\big((\nu M + (1 - \nu) G) \, P\big) \, P^H, \qquad
    W \leftarrow W - \eta \left(
    \sqrt{\mathrm{out}} \, \frac{N}{\lVert N \rVert_F} + \lambda W \right)$$

    $\bar r$ is the mean of $R$'s diagonal, $\delta$ is `damping` and $\nu$ is
    `momentum_share`. NS is the iteration of `Muon`, and $N$ is $O$ with its rows normalised as in
    `NorMuon`. As in those two rules, an entry moves by about $\eta / \sqrt{\mathrm{in}}$. $P$ comes
    from a Cholesky factorisation, and derivatives through a step treat it as a constant.

    It takes the same parameters as `Muon`, and reads their axes in the same way. The
    combination is eqopt's own, made for `presets.transformer`. It is built from `NorMuon`, the
    right-hand statistic of `Shampoo`, and the momentum of `QHAdam`.

    Attributes:
        precondition_frequency: The number of updates from one refresh of $R$ and $P$
            to the next. The updates in between leave both as they are.
        shampoo_beta: $\beta_R$, the decay of $R$ at each refresh.
        max_precond_dim: With more inputs than this, $P$ is the identity. Otherwise the state for
            $n$ inputs is $2 n^2$ numbers.
        outputs_last: As for `Muon`.

    Example:
        ```python
        opt = eqopt.Groups(
            hidden=(eqopt.Role.MATRIX, eqopt.WhitenedMuon(0.02)), rest=eqopt.AdamW(3e-4)
        ).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    _: KW_ONLY
    beta: Hyper = hyper(0.92, at_least=0, below=1)
    momentum_share: Hyper = hyper(0.76, at_least=0, at_most=1)
    b2: Hyper = hyper(0.95, at_least=0, below=1)
    shampoo_beta: Hyper = hyper(0.7, at_least=0, below=1)
    damping: Hyper = hyper(0.6, above=0)
    eps: Hyper = hyper(1e-8, at_least=0)
    ns_steps: int = option(5, at_least=1)

    exact_slots = ("mu", "nu", "right", "right_root")

    def init_matrices(self, param: Tensor, leaf: Leaf) -> WhitenedMuonState:
        sides = self._init_sides(param, leaf.axes, "root", only="right")
        nu = jnp.zeros(neurons(leaf.axes).shape, param.real.dtype)
        return sides | {"mu": jnp.zeros_like(param), "nu": nu}

    def matrix_axes(self, slot: str | None, leaf: Leaf) -> Axes:
        return neurons(self.axes_of(leaf)) if slot == "nu" else self._matrices_of(slot, leaf)

    def can_carry_rows(self, leaf: Leaf) -> bool:
        return 0 not in self.axes_of(leaf).inputs  # the statistic mixes only the inputs

    def step_matrices(
        self, grad: Tensor, param: Tensor, state: WhitenedMuonState, leaf: Leaf
    ) -> tuple[Tensor, WhitenedMuonState]:
        axes = leaf.axes
        state = state.copy()
        state["mu"] = average(state["mu"], grad, self.beta)
        if "right" in state:
            old = state["right"], state["right_root"]
            state["right"], state["right_root"] = lax.cond(
                self._is_due(leaf),
                self._refreshed,
                lambda *_: old,
                axes.to_matrices(grad),
                state["right"],
            )
        root = state.get("right_root")
        x = axes.to_matrices(average(state["mu"], grad, self.momentum_share))
        if root is not None:
            x = x @ root
        x = newton_schulz(x, "standard", self.ns_steps, self.eps)
        if root is not None:
            x = x @ adjoint(root)
        x, state["nu"] = even_rows(x, state["nu"], axes, self.b2, self.eps)
        _, rows, _ = x.shape
        return self.moved(param, math.sqrt(rows) * x, leaf), state

    def _refreshed(self, grad: Matrices, right: Squares) -> tuple[Squares, Squares]:
        # The damping is far larger than any rounding, so this product needs no full precision.
        right = average(right, adjoint(grad) @ grad, self.shampoo_beta)
        damping = jnp.full(len(right), self.damping)
        return right, _inverse_factor(*lax.stop_gradient((right, damping)))
