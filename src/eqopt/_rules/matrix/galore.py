"""Adam in a low-rank subspace of each matrix's gradient."""

from dataclasses import KW_ONLY
from typing import NotRequired, TypedDict

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact

from ..._base import AbstractMatrixRule, Axes, Hyper, Leaf, hyper, option
from ..._math import Moments, Tensor, adam_direction, with_decay, zero_moments
from ..._math.linalg import Matrices, adjoint, factorisation, safe_svd
from .kronecker import ACCELERATOR_BATCH_LIMIT, BATCH_LIMIT, batch_axis


class GaLoreState(TypedDict):
    mu: Inexact[Array, "*moments"]
    nu: Float[Array, "*moments"]
    projector: NotRequired[Inexact[Array, "batch size rank"]]


class GaLore(AbstractMatrixRule[GaLoreState]):
    r"""AdamW on each matrix's gradient, projected to a low rank, so that the moments are small.

    With $G$ transposed if necessary so that it is tall, $P$ holds its first `rank` left singular
    vectors. It is recomputed on the first update and every `update_proj_gap` from there.

    $$W \leftarrow W - \eta \left( s P \operatorname{Adam}(P^H G) + \lambda W \right)$$

    $s$ is `scale`. Biases, norm gains and vectors get plain AdamW. Convolution kernels and
    stacked layers are read as by `Muon`, whereas optax projects only arrays with two axes. As
    in optax, $P$ acts on the longer side; in the paper it is the shorter. The moments are
    kept when $P$ changes. Derivatives through a step treat $P$ as a constant.

    Zhao et al., [GaLore: memory-efficient LLM training by gradient low-rank
    projection](https://arxiv.org/abs/2403.03507), 2024.

    Attributes:
        no_decay: A selector for the parameters that are exempt from `weight_decay`, $\lambda$.
        outputs_last: As for `Muon`.

    Example:
        ```python
        opt = eqopt.GaLore(1e-2, rank=2, scale=0.25).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    _: KW_ONLY
    rank: int = option(128, at_least=1)
    update_proj_gap: Hyper = hyper(200, at_least=1, integer=True)
    scale: Hyper = hyper(1.0, at_least=0)
    b1: Hyper = hyper(0.9, at_least=0, below=1)
    b2: Hyper = hyper(0.999, at_least=0, below=1)
    eps: Hyper = hyper(1e-8, at_least=0)

    exact_slots = ("projector",)
    traits = ("whitens", "squares")
    batch_limit = BATCH_LIMIT
    accelerator_batch_limit = ACCELERATOR_BATCH_LIMIT
    takes_vectors = True

    def init_matrices(self, param: Tensor, leaf: Leaf) -> GaLoreState:
        if not leaf.axes.inputs:
            return {**zero_moments(param)}
        batch, *sides = leaf.axes.matrix_shape
        rank = min(self.rank, *sides)
        moments = zero_moments(jnp.zeros((batch, rank, min(sides)), param.dtype))
        return {**moments, "projector": jnp.zeros((batch, max(sides), rank), param.dtype)}

    def step_matrices(
        self, grad: Tensor, param: Tensor, state: GaLoreState, leaf: Leaf
    ) -> tuple[Tensor, GaLoreState]:
        def adam(grad: Tensor) -> tuple[Tensor, Moments]:
            return adam_direction(grad, state, leaf.count, self.b1, self.b2, self.eps)

        if "projector" in state:
            grad, old = leaf.axes.to_matrices(grad), state["projector"]
            _, _, rank = old.shape
            is_due = (leaf.count - 1) % self.update_proj_gap == 0
            projector = lax.cond(is_due, lambda: _basis(grad)[..., :rank], lambda: old)
            projected, moments = adam(adjoint(projector) @ _turned_if_wide(grad, leaf.axes))
            direction = _turned_if_wide(projector @ projected, leaf.axes)
            direction = self.scale * leaf.axes.from_matrices(direction)
            state = {**state, "projector": projector}
        else:
            direction, moments = adam(grad)
        direction = with_decay(direction, param, self.weight_decay, leaf.decays)
        return param - self.learning_rate * direction, {**state, **moments}

    def can_carry_rows(self, leaf: Leaf) -> bool:
        is_vector = not self.axes_of(leaf).inputs
        return is_vector or super().can_carry_rows(leaf)

    def slot_axes(self, slot: str, leaf: Leaf) -> tuple[int | None, ...] | None:
        axes = self.axes_of(leaf)
        if not axes.inputs:
            return None
        long, short = axes.outputs, axes.inputs
        if _is_wide(axes):
            long, short = short, long
        if slot == "projector":
            return batch_axis(axes), long[0], None
        return batch_axis(axes), None, short[0]


def _is_wide(axes: Axes) -> bool:
    _, rows, cols = axes.matrix_shape
    return rows < cols


def _turned_if_wide(x: Matrices, axes: Axes) -> Matrices:
    """The formula is for tall matrices, so a wide one is transposed on the way in and out."""
    return adjoint(x) if _is_wide(axes) else x


@factorisation
def _thin_svd(matrix: Inexact[Array, "rows cols"]) -> tuple[Array, ...]:
    return safe_svd(matrix, full_matrices=False)


def _basis(grad: Matrices) -> Matrices:
    """The singular vectors of the longer side, in order."""
    u, _, vh = _thin_svd(lax.stop_gradient(grad))
    return adjoint(vh) if grad.shape[1] < grad.shape[2] else u
