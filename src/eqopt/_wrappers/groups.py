"""Different optimizers for different parameters."""

from collections.abc import Collection
from typing import Any, Self

import equinox as eqx
from jaxtyping import Array

from .._core.annotations import Count, Flag, Named
from .._core.hyper import show
from .._core.objective import Context
from .._core.optimizer import AbstractOptimizer
from .._core.part import Trait
from .._core.selectors import Catalogue, Selection, Selector, as_selector
from .._core.wrapper import refuse, refuse_loss_evaluation


class Groups(AbstractOptimizer):
    """Give each group of parameters its own optimizer. The first match wins.

    Each keyword is `name=(selector, optimizer)`, and `rest` takes what they leave. The
    name prefixes the group's metrics and picks it in `replace(group=...)`.

    Attributes:
        inner: The optimizers, by the name of their group.

    Example:
        ```python
        opt = eqopt.Groups(
            first=("layers.0.*", eqopt.AdamW(1e-4)),
            rest=eqopt.AdamW(1e-3),
        ).init(model)
        opt = opt.replace(group="first", learning_rate=1e-5)
        ```
    """

    inner: dict[str, AbstractOptimizer]
    _selectors: tuple[tuple[str, Any], ...] = eqx.field(static=True)

    def __init__(
        self,
        /,
        *,
        rest: AbstractOptimizer | None = None,
        **groups: tuple[Selector, AbstractOptimizer],
    ):
        for name, group in groups.items():
            if not (
                isinstance(group, tuple | list)
                and len(group) == 2
                and isinstance(group[1], AbstractOptimizer)
            ):
                raise TypeError(
                    f"Group {name} must be a pair, (selector, optimizer), not {show(group)}."
                )
            if "/" in name:
                raise ValueError(f"A group's name cannot hold a slash, as {name!r} does.")
        if not isinstance(rest, AbstractOptimizer | None):
            raise TypeError(f"rest must be an optimizer, with no selector, not {show(rest)}.")
        if not groups and rest is None:
            raise TypeError("Groups needs at least one name=(selector, optimizer).")
        self.inner = {name: opt for name, (_, opt) in groups.items()} | (
            {} if rest is None else {"rest": rest}
        )
        self._selectors = tuple(
            (name, as_selector(selector)) for name, (selector, _) in groups.items()
        )

    def __check_init__(self) -> None:
        refuse_loss_evaluation(self)
        refuse(self, Trait.ACCUMULATES | Trait.GUARDS, "the groups would no longer share one count")

    @property
    def count(self) -> Count:
        return self.inner[min(self.inner)].count

    def _resolved(self, catalogue: Catalogue) -> Self:
        selections, taken = [], frozenset()
        for name, selector in self._selectors:
            selection = catalogue.select(selector, f"Group {name}")
            if not (own := selection.names - taken):
                reason = (
                    "Earlier groups took all that it matches."
                    if selection.names
                    else catalogue.nearest(show(selector))
                )
                raise ValueError(f"Group {name}: {show(selector)} matches no parameter. {reason}")
            selections.append((name, Selection(own, selection.among)))
            taken |= own
        left = [name for name in self._layout.trainable if name not in taken]
        if left and "rest" not in self.inner:
            raise ValueError(
                f"{len(left)} trainable parameters are in no group: {', '.join(left[:4])}"
                f"{', ...' * (len(left) > 4)}. Add rest=optimizer, or freeze them in init."
            )
        return self._with(_selectors=tuple(selections))

    def _share(self, label: str) -> Collection[str]:
        members = {name: selection.names for name, selection in self._selectors}
        if (name := label.removeprefix("inner.")) in members:
            return members[name]
        return set(self._layout.trainable).difference(*members.values())

    def _apply(self, grads: Named, params: Named, context: Context) -> tuple[Named, Self, Flag]:
        new, inner = {}, {}
        for name, opt in self.inner.items():
            own, inner[name], _ = opt._apply(
                opt._layout.pick(grads), opt._layout.pick(params), context
            )
            new |= own
        return new, self._with(inner=inner), True

    def _metrics(self, count: Count) -> dict[str, Array]:
        return {
            f"{name}/{key}": value
            for name, opt in self.inner.items()
            for key, value in opt._metrics(count).items()
        }

    def _repr_items(self) -> list[str]:
        items = [
            f"{name}=({show(selector)}, {self.inner[name]!r})" for name, selector in self._selectors
        ]
        return items + ([f"rest={self.inner['rest']!r}"] if "rest" in self.inner else [])
