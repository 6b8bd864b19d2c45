"""Constrained optimisation by projection."""

from dataclasses import KW_ONLY
from typing import Self

import equinox as eqx

from .._core.annotations import Flag, Named
from .._core.control import select
from .._core.hyper import show
from .._core.objective import Context
from .._core.part import Trait
from .._core.selectors import Catalogue, Selection, Selector, selector
from .._core.wrapper import AbstractWrapper, refuse_owners_of_weights
from ..projections import AbstractProjection


class Projected(AbstractWrapper):
    """After each update, move the parameters to the nearest point of a set.

    The constraint holds from the first update on, and for `eval_params` too.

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
    on: Selector | None = selector()
    _: KW_ONLY
    separately: bool = eqx.field(static=True, default=False)

    def __check_init__(self) -> None:
        refuse_owners_of_weights(self)

    def _traits(self) -> Trait:
        return Trait.MOVES_WEIGHTS

    def _canonical(self) -> Self:
        return self._with(projection=self.projection._canonical())

    def _resolved(self, catalogue: Catalogue) -> Self:
        opt = super()._resolved(catalogue)
        if isinstance(opt.on, Selection):
            # What it picks may be frozen for now, but not all in the hands of another group.
            picked = opt.on.names & catalogue.trainable
            if not opt.on.names or (picked and picked.isdisjoint(self._layout.trainable)):
                raise ValueError(
                    f"Projected's on: {show(self.on)} matches no parameter of its own."
                )
        return opt

    def _apply(self, grads: Named, params: Named, context: Context) -> tuple[Named, Self, Flag]:
        params, opt, applied = super()._apply(grads, params, context)
        return select(applied, self._projected(params), params), opt, applied

    def _feasible(self, params: Named) -> Named:
        return self._projected(super()._feasible(params))

    def _projected(self, params: Named) -> Named:
        projection, facts = self.projection._at(self.count), self._layout.trainable
        names = [n for n in facts if not isinstance(self.on, Selection) or n in self.on.names]
        params = dict(params)
        for group in filter(None, [[name] for name in names] if self.separately else [names]):
            params |= projection._project(
                {n: params[n] for n in group}, {n: facts[n].dtype for n in group}
            )
        return params
