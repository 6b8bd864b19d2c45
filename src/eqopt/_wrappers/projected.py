"""Constrained optimisation by projection."""

from collections.abc import Iterable
from dataclasses import KW_ONLY
from typing import Any, Self

from .._engine import AbstractWrapper, Context, Inner, Selector, option, selector
from .._math import Named
from ..projections import AbstractProjection


class Projected(AbstractWrapper[Inner]):
    """After each update, move the parameters to the nearest point of a set.

    The constraint holds from the first update on, and for `eval_params` too. On a ball or
    a simplex, a rule that scales each coordinate, as `Adam` does, stops short of the
    constrained minimum; `SGD` does not.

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

    def start(self, params: Named, ctx: Context) -> Self:
        # What it picks may be frozen for now, but not all in the hands of another group.
        picked = [name for name in self._names(ctx.parameters) if not ctx.parameters[name].frozen]
        if self.on is not None and (not self.on or (picked and not self._names(params))):
            raise ValueError("Projected's on matches no parameter of its own.")
        return self

    def constrain(self, params: Named, ctx: Context) -> Named:
        names = self._names(params)
        for group in filter(None, [[name] for name in names] if self.separately else [names]):
            dtypes = {name: ctx.parameters[name].dtype for name in group}
            params = params | self.projection.project({n: params[n] for n in group}, dtypes)
        return params

    def _names(self, among: Iterable[str]) -> list[str]:
        on: Any = self.on
        return [name for name in among if on is None or name in on]
