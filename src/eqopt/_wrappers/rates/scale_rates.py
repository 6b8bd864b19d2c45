"""Learning rates for single parameters, layers or entries."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ..._base import (
    AbstractWrapper,
    Context,
    Inner,
    Leaf,
    Parameter,
    Role,
    Selector,
    as_pairs,
    selector,
)
from ..._math import Flag, Named, is_real, is_traced, is_whole, show, widened
from ..._math.control import held_if
from ..refusals import WHOLE_TREE

Factor: TypeAlias = Float[Array, "..."] | Float[np.ndarray, "..."]


class ScaleRates(AbstractWrapper[Inner]):
    """Multiply the learning rate of some parameters, which scales decoupled weight decay too.

    Pass a dict from selectors to factors. A factor is a number, or an array that lines up with the
    parameter's *leading* axes. Where several selectors match, their factors multiply. A factor of 0
    leaves those entries exactly unchanged, even if they violate a constraint of `inner`. Unlike
    frozen parameters, they still have state. If the rule is not `elementwise`, an array of factors
    may vary only along stack axes.

    Attributes:
        factors: The factors, keyed by glob, by role (`"Role.BIAS"`), or else by position (`"#0"`).
            They are array leaves, so they are saved, and can be swept, learnt, or set with
            `eqx.tree_at`.

    Example:
        ```python
        opt = eqopt.ScaleRates(eqopt.AdamW(1e-3), {"layers.0.*": 0.1, "*.bias": 2}).init(model)
        ```
    """

    factors: dict[str, Factor]
    _selectors: tuple[tuple[str, Any], ...] = selector(labelled=True)  # by sorted key

    moves_weights = False
    elementwise = True
    refuses = WHOLE_TREE

    def __init__(
        self,
        inner: Inner,
        factors: Mapping[Any, ArrayLike | Sequence] | Sequence[tuple[Selector, Any]],
    ):
        keyed = {}
        for index, (chosen, x) in enumerate(as_pairs(factors, "ScaleRates' factors")):
            key = repr(chosen) if isinstance(chosen, Role) else chosen
            if not isinstance(key, str) or key in keyed:
                key = f"#{index}"
            keyed[key] = chosen, _as_factor(x, chosen)
        self.inner = inner
        self.factors = {key: x for key, (_, x) in keyed.items()}
        self._selectors = tuple(("ScaleRates", keyed[key][0]) for key in sorted(keyed))

    def start(self, params: Named, ctx: Context) -> Self:
        for key, names, _ in self._matches():
            # Its parameters may be frozen for now. It is a mistake if another group has them all.
            trained = {name for name in names if not ctx.parameters[name].frozen}
            # A role may match nothing in a group, as it may in a model.
            if trained and trained.isdisjoint(params) and not (names.by_role or names.may_be_empty):
                raise ValueError(f"ScaleRates: {key!r} matches no parameter of its own group.")
        self.rate_factors({name: ctx.parameters[name] for name in params})  # for its errors
        return self

    def skips_zero_rows(self, leaf: Leaf) -> bool:
        has_rows = any(factor.shape[:1] > (1,) for factor in self.factors.values())
        return not (has_rows and self._has_to_hold_weights())

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self, Flag]:
        moved, inner, applied = ctx.run(self.inner, grads, params)
        if self._has_to_hold_weights():
            factors = self.rate_factors({name: ctx.parameters[name] for name in params})
            for name, factor in factors.items():
                moved[name] = held_if(factor == 0, params[name], moved[name])
        return moved, self.evolve(inner=inner), applied

    def shown_arguments(self) -> list[tuple[str | None, Any]]:
        return [(None, self.inner), (None, self.factors)]

    def _has_to_hold_weights(self) -> bool:
        # At a factor of 0 the engine already leaves a rule's weights unchanged, at no cost in
        # memory. Only a wrapper or a line search inside this one could still move them.
        return bool(self.within("moves_weights", "searches"))

    def _matches(self) -> list[tuple[str, Any, Any]]:
        """Each key, with the names that its selector picked and with its factor."""
        pairs = zip(sorted(self.factors), self._selectors, strict=True)
        return [(key, names, self.factors[key]) for key, (_, names) in pairs]

    def rate_factors(self, parameters: Mapping[str, Parameter]) -> Named:
        products = {}
        for key, names, factor in self._matches():
            for name in (name for name in names if name in parameters):
                shape = parameters[name].shape
                fits = (n in (1, size) for n, size in zip(factor.shape, shape, strict=False))
                if factor.ndim > len(shape) or not all(fits):
                    raise ValueError(
                        f"ScaleRates: the factor for {key!r}, of shape {factor.shape}, does not "
                        f"line up with the leading axes of {name}, of shape {shape}."
                    )
                aligned = jnp.expand_dims(factor, range(factor.ndim, len(shape)))
                products[name] = products[name] * aligned if name in products else aligned
        return products


def _as_factor(value: Any, chosen: Selector) -> Factor:
    label = f"ScaleRates: the factor for {show(chosen)}"
    x = value
    if isinstance(value, Sequence):
        x = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    if not (is_real(x) or is_whole(x) or isinstance(x, bool)):
        raise TypeError(f"{label} must be a real number or an array, not {show(value)}.")
    # Numbers become NumPy arrays, since JAX arrays would start the backend.
    factor = widened(x) if isinstance(x, jax.Array) else np.array(x, np.float64)
    if not is_traced(factor) and not np.all(np.isfinite(factor) & np.greater_equal(factor, 0)):
        raise ValueError(f"{label} must be finite and at least 0, but is {show(value)}.")
    return factor
