"""Constrained optimisation by projection."""

from collections.abc import Iterable
from dataclasses import KW_ONLY
from typing import Any, Self

from ..._base import AbstractWrapper, Context, Inner, Selector, Trait, option, selector
from ..._math import Flag, Named, differ
from ..._math.bounds import clipped, widest
from ...projections import AbstractProjection, Box, NonNegative


class Projected(AbstractWrapper[Inner]):
    """After each update, move the parameters to the nearest point of a set.

    The constraint holds from the first update on, and for `eval_params` too. On a ball or
    a simplex, `SGD` converges to the constrained minimum, but a rule that scales each coordinate,
    such as `Adam`, does not.

    `LBFGS`, `BFGS` and `LevenbergMarquardt` take a `Box` or `NonNegative` as bounds: they
    search within it, and end at a constrained minimum. If they start outside the bounds, their
    first step only moves the parameters inside. They cannot take any other set.

    Attributes:
        projection: One of `eqopt.projections`.
        on: A selector for the constrained parameters; all trainable ones by default.
        separately: Project each parameter by itself, instead of all as one vector.

    Example:
        ```python
        box = eqopt.projections.Box(-0.1, 0.1)
        opt = eqopt.Projected(eqopt.Adam(1e-3), box, on=eqopt.Role.MATRIX).init(model)
        ```
    """

    projection: AbstractProjection
    on: Selector = selector()
    _: KW_ONLY
    separately: bool = option(False)

    def __check_init__(self) -> None:
        if not self.constrains_to_box() and (solvers := self.within("takes_bounds")):
            raise TypeError(
                f"{type(solvers[0]).__name__} cannot search within "
                f"{type(self.projection).__name__}, so it would miss the constrained minimum. Give "
                "it a Box or NonNegative, or use ProximalGradient(projection) or "
                "Backtracking(Projected(SGD(...), projection))."
            )

    @property
    def traits(self) -> tuple[Trait, ...]:  # pyright: ignore[reportIncompatibleVariableOverride]
        return ("spans_shards",) if self.constrains_to_box() else ()

    def start(self, params: Named, ctx: Context) -> Self:
        on: Any = self.on
        if on is None or on.may_be_empty:
            return self
        # Its parameters may be frozen for now. It is a mistake if another group has them all.
        trained = [name for name in self._names(ctx.parameters) if not ctx.parameters[name].frozen]
        if not on or (trained and not self._names(params)):
            raise ValueError("Projected: on= matches no parameter of its own group.")
        return self

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self, Flag]:
        """Run `inner`. The engine then calls `constrain` on any weights that were updated."""
        if not (self.constrains_to_box() and self.within("takes_bounds")):
            params, inner, applied = ctx.run(self.inner, grads, params)
            return params, self.evolve(inner=inner), applied

        # Projecting the widest bounds so far gives the ends of the box.
        lower, upper = (self.constrain(clipped(end, ctx.bounds), ctx) for end in widest(params))
        bounds = {**ctx.bounds} | {name: (lower[name], upper[name]) for name in self._names(params)}
        # From outside, the solver does not run. The step still counts, so that it is projected.
        is_outside = differ(clipped(params, bounds), params)
        params, inner, applied = ctx.run(self.inner, grads, params, ~is_outside, bounds=bounds)
        return params, self.evolve(inner=inner), applied | is_outside

    def constrain(self, params: Named, ctx: Context) -> Named:
        names = self._names(params)
        if not names:
            return params
        groups = [[name] for name in names] if self.separately else [names]
        for group in groups:
            dtypes = {name: ctx.parameters[name].dtype for name in group}
            params = params | self.projection.project({n: params[n] for n in group}, dtypes)
        return params

    def constrains_to_box(self) -> bool:
        return isinstance(self.projection, Box | NonNegative)

    def _names(self, among: Iterable[str]) -> list[str]:
        on: Any = self.on
        return [name for name in among if on is None or name in on]
