"""Dense BFGS, and its self-scaled Broyden variant."""

from collections.abc import Set
from dataclasses import KW_ONLY
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._base import Context, Leaf, option, tracked
from .._math import Named, Scalar, Tensor, all_finite, bounds, differ, global_norm
from .._math.vector import LARGEST_MATRIX, Matrix, Vector, as_tree, as_vector
from .searches import line
from .solver import StoredGradient
from .wolfe_solver import AbstractWolfeSolver, LineStep


class BFGS(AbstractWolfeSolver[StoredGradient]):
    r"""BFGS with a full matrix, for smooth, full-batch losses of up to 10,000 real numbers.

    With $s$ the change of the parameters in a step and $y$ that of the gradient, it updates its
    estimate of the inverse Hessian, which starts as $\frac{s^\top y}{y^\top y} I$:

    $$H \leftarrow \frac{1}{\tau} \left(H - \frac{H y y^\top H}{y^\top H y}
    + \phi \, (y^\top H y) \, v v^\top\right) + \frac{s s^\top}{s^\top y},
    \qquad v = \frac{s}{s^\top y} - \frac{H y}{y^\top H y}$$

    Plain BFGS has $\tau = \phi = 1$. The search along $-\eta H g$, the metrics and the bounds
    are those of `LBFGS`. If a search finds no lower loss, $H$ is reset.

    Nocedal and Wright, *Numerical Optimization*, chapter 6. Urbán, Stefanou and Pons,
    [Unveiling the optimization process of Physics Informed Neural
    Networks](https://arxiv.org/abs/2405.04230), 2024, for the self-scaled Broyden update.

    Attributes:
        learning_rate: $\eta$, which only sets the first trial of each search.
        scaling: `"broyden"` chooses $\tau$ and $\phi$ anew at each step, by Al-Baali's rule.
            That helps on ill-conditioned losses, such as those of physics-informed networks.
        max_steps: The maximum number of trials in one search. After that, the trial with the lowest
            loss is taken.
        slope_rtol: The fraction of the predicted decrease that a step must achieve.
        curv_rtol: The fraction of the initial slope that may remain. A smaller value makes the
            search more exact.

    Example:
        ```python
        opt = eqopt.BFGS(scaling="broyden").init(model)
        model, opt, loss = opt.descend(loss_fn, model, batch)
        ```
    """

    _: KW_ONLY
    scaling: Literal["broyden"] | None = option(None)

    _inverse_hessian: Matrix = tracked(None)

    def init_leaf(self, param: Tensor, leaf: Leaf) -> StoredGradient:
        return {"grad": jnp.zeros_like(param)}

    def start(self, params: Named, ctx: Context) -> Self:
        x = jax.eval_shape(as_vector, params)
        if x.size**2 > LARGEST_MATRIX:
            raise ValueError(
                f"BFGS keeps a full matrix, so it trains at most {LARGEST_MATRIX**0.5:,.0f} "
                f"numbers, not {x.size:,}. Use LBFGS."
            )
        return super().start(params, ctx).evolve(_inverse_hessian=jnp.eye(x.size, dtype=x.dtype))

    def carry_from(self, old: Any, fresh: Set[str], changed: Set[str]) -> Self:
        solver = super().carry_from(old, fresh, changed)
        if fresh or changed or old._inverse_hessian.shape != self._inverse_hessian.shape:
            return solver.restarted().evolve(_inverse_hessian=self._inverse_hessian)
        return solver

    def direction(self, grads: Named, params: Named, ctx: Context) -> Named:
        g = as_vector(grads)
        units = _units(params, ctx)
        # Without a history, go down the gradient, by at most 1 in these units.
        steepest = units * (units * g / jnp.maximum(global_norm([units * g]), 1))
        quasi_newton = self._estimate(_free_entries(params, ctx)) @ g
        return as_tree(-jnp.where(self.history_length == 0, steepest, quasi_newton), params)

    def learn(self, step: LineStep, ctx: Context) -> Self:
        free, is_first = _free_entries(step.params, ctx), self.history_length == 0
        s, y = as_vector(step.s), as_vector(step.y)
        if free is not None:
            y = jnp.where(free, y, 0)
        # If s and y are unusable, ones keep the arithmetic and its derivative finite.
        s, y = jnp.where(step.has_curvature, s, 1), jnp.where(step.has_curvature, y, 1)

        units = _units(step.params, ctx)
        y_norm = global_norm([units * y])
        first_estimate = jnp.diag(s @ y / y_norm / y_norm * units**2)
        h = jnp.where(is_first, first_estimate, self._estimate(free))
        tau = phi = jnp.ones((), s.dtype)
        if self.scaling == "broyden" and s.size > 1:
            # Along a straight line, s = -length * H g, which gives s H^-1 s without an inverse.
            is_known = step.has_curvature & ~is_first & _is_straight(step, ctx)
            s_g = s @ as_vector(step.grads)
            b = jnp.where(is_known, -step.length.astype(s.dtype) * s_g / (s @ y), 1)
            chosen = _broyden_parameters(b, y @ (h @ y) / (s @ y), s.size)
            tau, phi = jnp.where(is_known, chosen, 1)

        updated = _updated(h, s, y, tau, phi)
        is_usable = step.has_curvature & all_finite([updated])
        return self.evolve(_inverse_hessian=jnp.where(is_usable, updated, self._inverse_hessian))

    def _estimate(self, free: Bool[Array, " n"] | None) -> Matrix:
        """The inverse Hessian, with no coupling to the entries that a bound holds."""
        if free is None:
            return self._inverse_hessian
        is_kept = jnp.outer(free, free) | jnp.eye(free.size, dtype=bool)
        return jnp.where(is_kept, self._inverse_hessian, 0)


def _units(params: Named, ctx: Context) -> Vector:
    """`ctx.units` as a vector. The two parts of a complex entry share their unit."""
    if not ctx.units:
        return jnp.ones_like(as_vector(params))
    return as_vector({name: bounds.filled(x, ctx.units[name]) for name, x in params.items()})


def _free_entries(params: Named, ctx: Context) -> Bool[Array, " n"] | None:
    """Where the gradient does not press against a bound, or None if there are no bounds."""
    if not ctx.bounds:
        return None
    _, grads = ctx.value_and_grad()
    lower, upper = bounds.as_vectors(ctx.bounds, params)
    return ~bounds.blocked(-as_vector(grads), as_vector(params), lower, upper)


def _is_straight(step: LineStep, ctx: Context) -> Bool[Array, ""]:
    """Whether the step followed its direction to the end, with no bound in the way."""
    if not ctx.bounds:
        return jnp.array(True)
    end = line.along(step.params, step.length, step.direction)
    tangent = bounds.where_free(step.direction, step.direction, end, ctx.bounds)
    return ~differ(tangent, step.direction)


@jax.jit
def _updated(h: Matrix, s: Vector, y: Vector, tau: Scalar, phi: Scalar) -> Matrix:
    """The update of the class's docstring. Roots are taken first, so that nothing overflows."""

    def outer(x: Vector) -> Matrix:
        return jnp.outer(x, x)

    hy = h @ y
    sy, yhy = s @ y, y @ hy
    v = s / sy - hy / yhy
    root = jnp.sqrt(yhy)
    return (h - outer(hy / root) + phi * outer(root * v)) / tau + outer(s / jnp.sqrt(sy))


def _broyden_parameters(b: Scalar, h: Scalar, n: int) -> Vector:
    """`tau` and `phi` by Al-Baali's rule, from `b = s H^-1 s / s y` and `h = y H y / s y`."""
    a = jnp.maximum(b * h - 1, jnp.finfo(b.dtype).eps ** 0.5)
    # This is h (1 - sqrt(a / (1 + a))), written so that it does not cancel.
    rho = jnp.minimum(1, h / (1 + a) / (1 + jnp.sqrt(a / (1 + a))))
    theta = jnp.maximum((rho - 1) / a, jnp.minimum(1 / rho, (1 - b) / b))
    sigma = 1 + a * theta
    limit, root = jnp.minimum(1, 1 / b), sigma ** (1 / (1 - n))
    tau = jnp.where(
        theta > 0,
        limit * jnp.minimum(root, 1 / jnp.where(theta > 0, theta, 1)),
        jnp.minimum(limit * root, sigma),
    )
    return jnp.stack([tau, (1 - theta) / sigma])
