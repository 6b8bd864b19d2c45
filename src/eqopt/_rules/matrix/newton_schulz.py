"""The Newton-Schulz iteration, which pushes a matrix's singular values toward 1."""

import itertools
import math
import numbers
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Inexact

from ..._math import Scalar, divide, norm
from ..._math.linalg import PER_MATRIX, Matrices, Squares, adjoint

Quintic: TypeAlias = tuple[float, float, float]
"""The coefficients of `a x + b x^3 + c x^5`, which one step applies to each singular value."""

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
# As a margin for rounding, that algorithm shrinks the matrix by 1% at the start, and again before
# each quintic but the last.
_POLAR_EXPRESS_MARGINS = (1.01**2, 1.01, 1.01, 1.01, 1.01, 1.01, 1.01, 1.0)


def newton_schulz(x: Matrices, coeffs: str | Quintic, steps: int, eps: Scalar | float) -> Matrices:
    """Normalise, then apply each quintic to the singular values through the smaller Gram matrix."""
    x = divide(x, norm(x, PER_MATRIX) + eps)
    quintics = _quintics(coeffs, steps)
    _, rows, cols = x.shape
    is_wide = rows <= cols
    is_oblong = max(rows, cols) >= 2 * min(rows, cols)

    # A round takes one or two steps on one Gram matrix. Two save two products along the long
    # side. If products are rounded to bfloat16, that is stable only for the standard quintic,
    # and only after its first step.
    per_round = 2 if is_oblong and set(quintics) == {_STANDARD} else 1
    rounds = [quintics[:1]]
    rounds += [quintics[i : i + per_round] for i in range(1, len(quintics), per_round)]

    def one_round(x: Matrices, own_quintics: Array) -> tuple[Matrices, None]:
        gram = x @ adjoint(x) if is_wide else adjoint(x) @ x
        factor = _factor(gram, own_quintics[0])
        for second in own_quintics[1:]:
            factor = _factor(factor @ gram @ factor, second) @ factor
        return (factor @ x if is_wide else x @ factor), None

    # Rounds of equal length share a scan, so that they are compiled once.
    for _, alike in itertools.groupby(rounds, len):
        x, _ = lax.scan(one_round, x, jnp.array(list(alike), x.dtype))
    return x


def checked_coeffs(value: Any) -> Any:
    """The value of an `ns_coeffs` option: a known name, or a tuple of three floats."""
    if isinstance(value, str) and value in ("standard", "polar_express"):
        return value
    is_triple = isinstance(value, tuple | list) and len(value) == 3
    if is_triple and all(isinstance(x, numbers.Real) and math.isfinite(x) for x in value):
        return tuple(map(float, value))
    raise ValueError(
        f"ns_coeffs must be 'standard', 'polar_express' or three finite numbers, not {value!r}."
    )


def _quintics(coeffs: str | Quintic, steps: int) -> list[Quintic]:
    if not isinstance(coeffs, str):
        return [coeffs] * steps
    if coeffs == "standard":
        return [_STANDARD] * steps
    table = [
        (a / margin, b / margin**3, c / margin**5)
        for (a, b, c), margin in zip(_POLAR_EXPRESS, _POLAR_EXPRESS_MARGINS, strict=True)
    ]
    return [table[min(step, len(table) - 1)] for step in range(steps)]


def _factor(gram: Squares, quintic: Inexact[Array, " 3"]) -> Squares:
    """The matrix by which one step multiplies `x`."""
    a, b, c = quintic
    return a * jnp.eye(gram.shape[1], dtype=gram.dtype)[None] + b * gram + c * (gram @ gram)
