"""Steps to the edge of a norm ball that suits each layer."""

import math
from dataclasses import KW_ONLY
from typing import Literal

import jax.numpy as jnp

from ..._base import AbstractMatrixRule, Axes, Hyper, Leaf, hyper, option
from ..._math import Tensor, average, divide, norm, sign, with_decay
from ..._math.linalg import Matrices
from .muon import MuonState
from .newton_schulz import newton_schulz


class Scion(AbstractMatrixRule[MuonState]):
    r"""Step along the point $U$ of a norm's unit ball that is best aligned with the momentum.

    $$M \leftarrow \beta M + (1 - \beta) G, \qquad
    W \leftarrow W - \eta \left( \rho \, U(M) + \lambda W \right)$$

    `weight_decay=1` is the paper's constrained method, whose weights stay within the radius $\rho$
    if they start there. $\rho$ is `scale`. `init` leaves the weights as they are; the authors' code
    and the package heavyball reinitialise them at that radius.

    | `norm` | $U$ for an `(out, in)` matrix | The paper uses it for |
    |---|---|---|
    | `"spectral"` | `Muon`'s orthogonalisation, times $\sqrt{out / in}$ | hidden layers |
    | `"sign"` | the signs, divided by $in$ | the output layer |
    | `"column"` | columns of norm $\sqrt{out}$ | embeddings |
    | `"row"` | rows of norm $1 / \sqrt{in}$ | the output layer |

    Biases, norm gains and vectors always get a root mean square of 1. An `Embedding` has a
    column for each token. A convolution's spectral factor is $\sqrt{out / in}$ counted in channels,
    divided by the size of its kernel. A matrix with several input axes is treated as a convolution,
    unless its layer or the trace shows that it is not one, as for attention's output kernel. Under
    a mesh, the matrices are divided among the devices, provided that every array in the group has
    just one input axis.

    Pethick et al., [Training deep learning models with norm-constrained
    LMOs](https://arxiv.org/abs/2502.07529), 2025.

    Attributes:
        beta: One minus the paper's $\alpha$, which pytorch-optimizer calls `momentum`.
        no_decay: A selector for the parameters that are exempt from `weight_decay`, $\lambda$.
        ns_steps: As for `Muon`.
        outputs_last: As for `Muon`.

    Example:
        ```python
        opt = eqopt.Groups(
            head=("layers.1.weight", eqopt.Scion(2e-4, scale=3000, norm="sign", weight_decay=1)),
            rest=eqopt.Scion(2e-4, scale=50, weight_decay=1),
        ).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = hyper(1e-3, at_least=0)
    _: KW_ONLY
    beta: Hyper = hyper(0.9, at_least=0, below=1)
    scale: Hyper = hyper(1.0, at_least=0)
    norm: Literal["spectral", "sign", "column", "row"] = option("spectral")
    ns_steps: int = option(5, at_least=1)

    exact_slots = ("mu",)
    takes_vectors = True
    slot_family = "moments"

    def matrix_axes(self, slot: str | None, leaf: Leaf) -> Axes | None:
        axes = self.axes_of(leaf)
        # The mesh hands out plain matrices, and a vector or a convolution needs another norm.
        return axes if len(axes.inputs) == 1 else None

    def can_carry_rows(self, leaf: Leaf) -> bool:
        return True

    def init_matrices(self, param: Tensor, leaf: Leaf) -> MuonState:
        return {"mu": jnp.zeros_like(param)}

    def step_matrices(
        self, grad: Tensor, param: Tensor, state: MuonState, leaf: Leaf
    ) -> tuple[Tensor, MuonState]:
        mu = average(state["mu"], grad, self.beta)
        unit = leaf.axes.from_matrices(self._on_the_ball(leaf.axes.to_matrices(mu), leaf.axes))
        direction = with_decay(self.scale * unit, param, self.weight_decay, leaf.decays)
        return param - self.learning_rate * direction, {"mu": mu}

    def _on_the_ball(self, x: Matrices, axes: Axes) -> Matrices:
        _, rows, cols = x.shape
        if self.norm == "column" or not axes.inputs:
            return math.sqrt(rows) * divide(x, norm(x, (1,)))
        if self.norm == "row":
            return divide(x, norm(x, (2,))) / math.sqrt(cols)
        if self.norm == "sign":
            return sign(x) / cols
        x = newton_schulz(x, "standard", self.ns_steps, 0.0)
        return math.sqrt(rows / cols / _kernel_size(axes)) * x


def _kernel_size(axes: Axes) -> int:
    """The number of positions in a convolution's kernel, or 1 for any other matrix."""
    if axes.is_dense:
        return 1
    # The input channels lie next to the output channels. Both come before the positions in
    # Equinox and PyTorch, and after them in Flax.
    before = [axis for axis in axes.inputs if axis < axes.outputs[0]]
    has_channels_first = len(before) < len(axes.inputs) / 2
    positions = axes.inputs[1:] if has_channels_first else axes.inputs[:-1]
    return math.prod(axes.shape[axis] for axis in positions)
