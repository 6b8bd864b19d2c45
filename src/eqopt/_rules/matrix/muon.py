"""Momentum, orthogonalised by Newton-Schulz iteration."""

import dataclasses
import itertools
import math
import numbers
from dataclasses import KW_ONLY
from typing import Any, Literal, TypeAlias, TypedDict, TypeVar

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact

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
from ..._math.linalg import PER_MATRIX, Matrices, Squares, adjoint

_Quintic: TypeAlias = tuple[float, float, float]  # a x + b x^3 + c x^5

State = TypeVar("State")

_STANDARD = (3.4445, -4.7750, 2.0315)

# Algorithm 1 of Amsel et al. The last quintic serves for every further step.
_POLAR_EXPRESS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
    (1.875, -1.25, 0.375),
)
# That algorithm shrinks the input, and each quintic's but the last, by 1% against rounding.
_POLAR_EXPRESS_MARGINS = (1.01**2, 1.01, 1.01, 1.01, 1.01, 1.01, 1.01, 1.0)


def _quintics(coeffs: str | _Quintic, steps: int) -> list[_Quintic]:
    if not isinstance(coeffs, str):
        return [coeffs] * steps
    if coeffs == "standard":
        return [_STANDARD] * steps
    table = [
        (a / margin, b / margin**3, c / margin**5)
        for (a, b, c), margin in zip(_POLAR_EXPRESS, _POLAR_EXPRESS_MARGINS, strict=True)
    ]
    return (table + table[-1:] * steps)[:steps]


def newton_schulz(x: Matrices, coeffs: str | _Quintic, steps: int, eps: Scalar | float) -> Matrices:
    """Normalise, then apply each quintic to the singular values through the smaller Gram matrix."""
    x, quintics = divide(x, norm(x, PER_MATRIX) + eps), _quintics(coeffs, steps)
    _, rows, cols = x.shape
    is_wide, is_oblong = rows <= cols, max(rows, cols) >= 2 * min(rows, cols)
    # Two steps on one Gram matrix save two products along the long side. Where products are
    # rounded to bfloat16, only the standard quintic has the margin for it, and not at first.
    stride = 2 if is_oblong and set(quintics) == {_STANDARD} else 1
    later = [quintics[i : i + stride] for i in range(1, len(quintics), stride)]

    def on_one_gram(x: Matrices, steps: Array) -> tuple[Matrices, None]:
        gram = x @ adjoint(x) if is_wide else adjoint(x) @ x
        factor = _factor(gram, steps[0])
        for second in steps[1:]:
            factor = _factor(factor @ gram @ factor, second) @ factor
        return factor @ x if is_wide else x @ factor, None

    for _, alike in itertools.groupby([quintics[:1], *later], len):
        x, _ = lax.scan(on_one_gram, x, jnp.array(list(alike), x.dtype))
    return x


def _factor(gram: Squares, quintic: Inexact[Array, " 3"]) -> Squares:
    """The matrix by which one step multiplies `x`."""
    a, b, c = quintic
    return a * jnp.eye(gram.shape[1], dtype=gram.dtype)[None] + b * gram + c * (gram @ gram)


def _as_coeffs(value: Any) -> Any:
    if isinstance(value, str) and value in ("standard", "polar_express"):
        return value
    is_triple = isinstance(value, tuple | list) and len(value) == 3
    if is_triple and all(isinstance(x, numbers.Real) and math.isfinite(x) for x in value):
        return tuple(map(float, value))
    raise ValueError(
        f"ns_coeffs must be 'standard', 'polar_express' or three finite numbers, not {value!r}."
    )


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
    ns_coeffs: Literal["standard", "polar_express"] | _Quintic = eqx.field(
        static=True, default="standard", converter=_as_coeffs
    )
    bias_correction: bool = option(True)

    # The iteration would lift the rounding noise in a low-rank momentum to full size.
    exact_slots = ("mu",)
    batch_limit = 2**12  # the iteration on a larger matrix is faster alone, in cache

    def can_carry_rows(self, leaf: Leaf) -> bool:
        return True

    def _orthogonal(self, grad: Tensor, state: MuonState, leaf: Leaf) -> tuple[Matrices, Tensor]:
        """The orthogonalised momentum, and the new `mu`."""
        mu = average(state["mu"], grad, self.beta)
        if self.bias_correction:
            x = momentum_estimate(mu, grad, self.beta, leaf.count, self.nesterov)
        else:
            x = average(mu, grad, self.beta) if self.nesterov else mu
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
    """Each row over its running root mean square, at norm 1 for the matrix; and the new `nu`."""
    squares = jnp.mean(abs2(x), 2, keepdims=True)
    nu = average(neurons(axes).to_matrices(nu), squares, b2)
    x = divide(x, safe_sqrt(nu) + eps)
    return divide(x, norm(x, PER_MATRIX)), neurons(axes).from_matrices(nu)


def neurons(axes: Axes) -> Axes:
    """The axes of an array with one entry for each row of each matrix."""
    splits = axes.splits or (1,) * len(axes.shape)
    shape = tuple(splits[a] if a in axes.inputs else n for a, n in enumerate(axes.shape))
    return dataclasses.replace(axes, shape=shape)
