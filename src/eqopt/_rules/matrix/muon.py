"""Momentum, orthogonalised by Newton-Schulz iteration."""

import dataclasses
import math
from dataclasses import KW_ONLY
from typing import Literal, TypedDict, TypeVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._base import AbstractMatrixRule, Axes, Hyper, Leaf, OptionalHyper, hyper, option
from ..._math import (
    Scalar,
    Tensor,
    abs2,
    average,
    divide,
    momentum_estimate,
    norm,
    safe_sqrt,
)
from ..._math.linalg import PER_MATRIX, Matrices
from .newton_schulz import Quintic, checked_coeffs, newton_schulz

State = TypeVar("State")


class MuonState(TypedDict):
    mu: Tensor


class NorMuonState(MuonState):
    nu: Float[Array, "*neurons"]


class AbstractMuon(AbstractMatrixRule[State]):
    """Muon's hyperparameters and its orthogonalised momentum."""

    _: KW_ONLY
    beta: Hyper = hyper(0.95, at_least=0, below=1)
    eps: Hyper = hyper(1e-8, at_least=0)
    consistent_rms: OptionalHyper = hyper(None, at_least=0)
    nesterov: bool = option(True)
    ns_steps: int = option(5, at_least=1)
    ns_coeffs: Literal["standard", "polar_express"] | Quintic = eqx.field(
        static=True, default="standard", converter=checked_coeffs
    )
    bias_correction: bool = option(True)

    # The iteration would lift the rounding noise in a low-rank momentum to full size.
    exact_slots = ("mu",)
    batch_limit = 2**12  # a larger matrix is faster by itself, since it then stays in the cache

    def can_carry_rows(self, leaf: Leaf) -> bool:
        return True

    def _orthogonal(self, grad: Tensor, state: MuonState, leaf: Leaf) -> tuple[Matrices, Tensor]:
        """The orthogonalised momentum, and the new `mu`."""
        mu = average(state["mu"], grad, self.beta)
        if self.bias_correction:
            x = momentum_estimate(mu, grad, self.beta, leaf.count, self.nesterov)
        elif self.nesterov:
            x = average(mu, grad, self.beta)
        else:
            x = mu
        return newton_schulz(leaf.axes.to_matrices(x), self.ns_coeffs, self.ns_steps, self.eps), mu


class Muon(AbstractMuon[MuonState]):
    r"""Momentum with its singular values pushed toward 1, for hidden weight matrices.

    $$M \leftarrow \beta M + (1 - \beta) G, \qquad
    W \leftarrow W - \eta \left( s \, \mathrm{NS}\!\left(
    \frac{\hat M}{\lVert \hat M \rVert_F + \epsilon} \right) + \lambda W \right)$$

    $\hat M$ is the debiased momentum, which looks one step ahead with `nesterov`. NS is the
    Newton-Schulz iteration, which repeats $X \leftarrow a X + b (X X^H) X + c (X X^H)^2 X$.

    The output and input axes come from the layer, or from `trace=` or `axes=` in `init`. A
    convolution kernel is one `(out, in * kernel)` matrix per group, and stacked layers are taken
    one by one. Biases, norm gains and vectors raise a `TypeError`: give them another rule, as
    below. Embeddings and the output layer usually do better with AdamW too.

    Jordan et al., [Muon: An optimizer for hidden layers in neural
    networks](https://kellerjordan.github.io/posts/muon/), 2024.
    Liu et al., [Muon is scalable for LLM training](https://arxiv.org/abs/2502.16982), 2025.
    Amsel et al., [The Polar Express](https://arxiv.org/abs/2505.16932), 2025.

    Attributes:
        consistent_rms: With `None`, $s = \sqrt{\max(1, \mathrm{out} / \mathrm{in})}$.
            With a number $r$, $s = r \sqrt{\max(\mathrm{out}, \mathrm{in})}$, which makes
            the update's root mean square about $r$. At 0.2, AdamW's learning rate carries over.
        ns_steps: The number of Newton-Schulz steps.
        ns_coeffs: `"standard"`, `"polar_express"`, which changes from step to step and
            converges to the exact polar factor, or your own `(a, b, c)`.
        bias_correction: True follows optax, which debiases the two terms of a Nesterov
            step by different factors. False follows the authors' code and PyTorch, where
            $\hat M = \beta M + (1 - \beta) G$. The difference fades as $\beta^t$.
        outputs_last: How to read an undeclared array. `True` is `(in, out)`, as in Flax and in
            `x @ W`, and `False` is `(..., out, in)`. By default such an array is a `TypeError`.

    Example:
        ```python
        opt = eqopt.Groups(
            hidden=(eqopt.Role.MATRIX, eqopt.Muon(0.02)), rest=eqopt.AdamW(3e-4)
        ).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    slot_family = "moments"

    def init_matrices(self, param: Tensor, leaf: Leaf) -> MuonState:
        return {"mu": jnp.zeros_like(param)}

    def matrix_axes(self, slot: str | None, leaf: Leaf) -> Axes:
        return self.axes_of(leaf)

    def step_matrices(
        self, grad: Tensor, param: Tensor, state: MuonState, leaf: Leaf
    ) -> tuple[Tensor, MuonState]:
        orthogonal, mu = self._orthogonal(grad, state, leaf)
        _, rows, cols = orthogonal.shape
        if self.consistent_rms is None:
            scale = math.sqrt(max(1, rows / cols))
        else:
            scale = self.consistent_rms * math.sqrt(max(rows, cols))
        return self.moved(param, scale * orthogonal, leaf), {"mu": mu}


class NorMuon(AbstractMuon[NorMuonState]):
    r"""Muon with each neuron's update divided by its running root mean square.

    With $O$ the orthogonalised momentum of `Muon`, whose arguments it shares:

    $$v_i \leftarrow \beta_2 v_i + (1 - \beta_2) \operatorname{mean}_j |O_{ij}|^2, \qquad
    N_{ij} = \frac{O_{ij}}{\sqrt{v_i} + \epsilon}, \qquad
    W \leftarrow W - \eta \left( s \frac{N}{\lVert N \rVert_F} + \lambda W \right)$$

    Li et al., [NorMuon: Making Muon more efficient and
    scalable](https://arxiv.org/abs/2510.05491), 2025.

    Attributes:
        consistent_rms: With `None`, $s$ is the norm of Muon's update, as in the authors'
            code, so Muon's learning rate carries over. A number is the update's exact root mean
            square; the paper has 0.2.
        bias_correction: As for `Muon`. Pass False to follow the authors' code.

    Example:
        ```python
        opt = eqopt.Groups(
            hidden=(eqopt.Role.MATRIX, eqopt.NorMuon(0.02)), rest=eqopt.AdamW(3e-4)
        ).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    _: KW_ONLY
    b2: Hyper = hyper(0.95, at_least=0, below=1)

    exact_slots = ("mu", "nu")

    def init_matrices(self, param: Tensor, leaf: Leaf) -> NorMuonState:
        nu = jnp.zeros(neurons(leaf.axes).shape, param.real.dtype)
        return {"mu": jnp.zeros_like(param), "nu": nu}

    def matrix_axes(self, slot: str | None, leaf: Leaf) -> Axes:
        return neurons(self.axes_of(leaf)) if slot == "nu" else self.axes_of(leaf)

    def step_matrices(
        self, grad: Tensor, param: Tensor, state: NorMuonState, leaf: Leaf
    ) -> tuple[Tensor, NorMuonState]:
        orthogonal, mu = self._orthogonal(grad, state, leaf)
        _, rows, cols = orthogonal.shape
        normalised, nu = even_rows(orthogonal, state["nu"], leaf.axes, self.b2, self.eps)
        if self.consistent_rms is None:
            length = math.sqrt(max(1, rows / cols)) * norm(orthogonal, PER_MATRIX)
        else:
            length = self.consistent_rms * math.sqrt(rows * cols)
        return self.moved(param, length * normalised, leaf), {"mu": mu, "nu": nu}


def even_rows(
    x: Matrices, nu: Array, axes: Axes, b2: Scalar, eps: Scalar
) -> tuple[Matrices, Array]:
    """Divide each row by its running root mean square, and scale each matrix to a norm of 1.

    Returns:
        Those matrices, and the new running mean squares, `nu`.
    """
    squares = jnp.mean(abs2(x), 2, keepdims=True)
    nu = average(neurons(axes).to_matrices(nu), squares, b2)
    x = divide(x, safe_sqrt(nu) + eps)
    return divide(x, norm(x, PER_MATRIX)), neurons(axes).from_matrices(nu)


def neurons(axes: Axes) -> Axes:
    """The axes of an array with one entry for each row of each matrix."""
    splits = axes.splits or (1,) * len(axes.shape)
    shape = tuple(splits[a] if a in axes.inputs else n for a, n in enumerate(axes.shape))
    return dataclasses.replace(axes, shape=shape)
