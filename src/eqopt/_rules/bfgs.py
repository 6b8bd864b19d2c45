"""Dense BFGS, and its self-scaled Broyden variant."""

from collections.abc import Set
from dataclasses import KW_ONLY
from typing import Literal, Self

import jax
import jax.numpy as jnp

from .._engine import AbstractTreeRule, Context, Hyper, Leaf, hyper, option, tracked
from .._math import Count, Flag, Named, Scalar, Tensor, all_finite, global_norm, times
from .._search import bounds
from .._search.base import AbstractSearch, StoredGradient
from .._search.line import differ
from .._search.quasi_newton import searched
from .._search.vector import LARGEST_MATRIX, Matrix, Vector, as_tree, as_vector


class BFGS(AbstractSearch, AbstractTreeRule[StoredGradient]):
    r"""BFGS with a full matrix, for smooth, full-batch losses of up to 10,000 real numbers.

    From each change $s$ of the parameters and $y$ of the gradient it mends its estimate of
    the inverse Hessian, which starts as $\frac{s^\top y}{y^\top y} I$:

    $$H \leftarrow \frac{1}{\tau} \left(H - \frac{H y y^\top H}{y^\top H y}
    + \phi \, (y^\top H y) \, v v^\top\right) + \frac{s s^\top}{s^\top y},
    \qquad v = \frac{s}{s^\top y} - \frac{H y}{y^\top H y}$$

    Plain BFGS has $\tau = \phi = 1$. The search along $-\eta H g$, the metrics and the bounds
    are those of `LBFGS`. A search that finds nothing starts $H$ afresh.

    Nocedal and Wright, *Numerical Optimization*, chapter 6. Urbán, Stefanou and Pons,
    [Unveiling the optimization process of Physics Informed Neural
    Networks](https://arxiv.org/abs/2405.04230), 2024, for the self-scaled Broyden update.

    Attributes:
        learning_rate: $\eta$, which only sets the first trial of each search.
        scaling: `"broyden"` chooses $\tau$ and $\phi$ anew at each step, by Al-Baali's rule.
            That pays on ill-conditioned losses, such as those of physics-informed networks.
        max_steps: The most trials in one search, after which it takes the lowest.
        slope_rtol: The part of the foreseen decrease that must come true.
        curv_rtol: The part of the slope that may remain. A smaller one is more exact.

    Example:
        ```python
        opt = eqopt.BFGS(scaling="broyden").init(model)
        model, opt, loss = opt.descend(loss_fn, model, batch)
        ```
    """

    learning_rate: Hyper = hyper(1.0, at_least=0)
    _: KW_ONLY
    scaling: Literal["broyden"] | None = option(None)
    max_steps: Hyper = hyper(30, at_least=1, integer=True)
    slope_rtol: Hyper = hyper(1e-4, at_least=0, below=0.5)
    curv_rtol: Hyper = hyper(0.9, above=0, below=1)

    _inverse_hessian: Matrix = tracked(None)
    _pairs: Count = tracked(0)  # since the matrix last started afresh
    _idle_steps: Count = tracked(0)

    traits, exact_slots = ("takes_bounds", "only_bounds"), ("grad",)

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

    def carry_from(self, old: Self, fresh: Set[str], changed: Set[str]) -> Self:  # pyright: ignore[reportIncompatibleMethodOverride]
        rule = super().carry_from(old, fresh, changed)
        if fresh or changed or old._inverse_hessian.shape != self._inverse_hessian.shape:
            return rule.evolve(_pairs=self._pairs, _inverse_hessian=self._inverse_hessian)
        return rule

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self, Flag]:
        g, old = as_vector(grads), self._inverse_hessian
        identity, free = jnp.eye(g.size, dtype=g.dtype), jnp.ones(g.size, bool)
        if ctx.bounds:
            free = ~bounds.blocked(-g, as_vector(params), *bounds.as_vectors(ctx.bounds, params))
            # Entries held at a bound drop out, until the gradient lets them go.
            old = jnp.where(jnp.outer(free, free) | (identity > 0), old, 0)
        g, is_fresh = jnp.where(free, g, 0), self._pairs == 0
        d = -jnp.where(is_fresh, g / jnp.maximum(global_norm([g]), 1), old @ g)
        direction = as_tree(times(self.learning_rate, d), params)
        moved, rule, secant, found = searched(self, params, direction, ctx)

        # Where the pair is unusable, ones keep the arithmetic and its derivative finite.
        s, y = as_vector(secant.s), jnp.where(free, as_vector(secant.y), 0)
        s, y = (jnp.where(secant.is_usable, x, 1) for x in (s, y))
        y_norm = global_norm([y])
        h = jnp.where(is_fresh, s @ y / y_norm / y_norm * identity, old)
        tau = phi = jnp.ones((), g.dtype)
        if self.scaling == "broyden" and g.size > 1:
            # Along an unbent line, s = -alpha H g, which gives s H^-1 s without an inverse.
            alpha = rule.step_size.astype(g.dtype) * self.learning_rate.astype(g.dtype)
            is_known = secant.is_usable & ~is_fresh
            if ctx.bounds:
                is_known &= ~differ(
                    bounds.where_free(direction, direction, moved, ctx.bounds), direction
                )
            b = jnp.where(is_known, -alpha * (s @ g) / (s @ y), 1)
            tau, phi = jnp.where(is_known, _self_scaled(b, y @ (h @ y) / (s @ y), g.size), 1)
        new = _updated(h, s, y, tau, phi)
        new = jnp.where(secant.is_usable & all_finite([new]), new, self._inverse_hessian)
        return moved, rule.evolve(_inverse_hessian=new), found


@jax.jit
def _updated(h: Matrix, s: Vector, y: Vector, tau: Scalar, phi: Scalar) -> Matrix:
    def square(x: Vector) -> Matrix:
        return jnp.outer(x, x)

    hy = h @ y
    sy, yhy = s @ y, y @ hy
    v = s / sy - hy / yhy
    unit = jnp.sqrt(yhy)
    return (h - square(hy / unit) + phi * square(unit * v)) / tau + square(s / jnp.sqrt(sy))


def _self_scaled(b: Scalar, h: Scalar, n: int) -> Vector:
    """`tau` and `phi`, from `b = s H^-1 s / s y` and `h = y H y / s y`."""
    a = jnp.maximum(b * h - 1, jnp.finfo(b.dtype).eps ** 0.5)
    rho = jnp.minimum(1, h / (1 + a) / (1 + jnp.sqrt(a / (1 + a))))  # h (1 - sqrt(a / (1 + a)))
    theta = jnp.maximum((rho - 1) / a, jnp.minimum(1 / rho, (1 - b) / b))
    sigma = 1 + a * theta
    limit, root = jnp.minimum(1, 1 / b), sigma ** (1 / (1 - n))
    tau = jnp.where(
        theta > 0,
        limit * jnp.minimum(root, 1 / jnp.where(theta > 0, theta, 1)),
        jnp.minimum(limit * root, sigma),
    )
    return jnp.stack([tau, (1 - theta) / sigma])
