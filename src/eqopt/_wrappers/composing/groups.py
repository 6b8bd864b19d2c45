"""Different optimizers for different parameters."""

from typing import Any, Self

from ..._base import AbstractOptimizer, AbstractWrapper, Context, Leaf, Selector, selector
from ..._math import Flag, Named, described, some
from ..refusals import USES_LOSS

_ONE_COUNT = "each group would then count its steps differently"

_DECLARE = "An array that no layer owns has only the role that init's trace= or roles= gives it."


class Groups(AbstractWrapper[Any]):
    """Give each group of parameters its own optimizer.

    Each keyword is `name=(selector, optimizer)`, and `rest=optimizer` gets the remaining
    parameters. A parameter goes to the first group whose selector picks it. A group's name prefixes
    its metrics, and identifies it in `replace(group=...)`.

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

    inner: dict[str, AbstractOptimizer]  # pyright: ignore[reportIncompatibleVariableOverride]
    _selectors: tuple[tuple[str, Any], ...] = selector(labelled=True)

    moves_weights = False
    elementwise = True
    refuses = {**USES_LOSS, "accumulates": _ONE_COUNT, "guards": _ONE_COUNT}

    def __init__(
        self,
        /,
        *,
        rest: AbstractOptimizer | None = None,
        **groups: tuple[Selector, AbstractOptimizer],
    ):
        for name, group in groups.items():
            is_pair = isinstance(group, tuple | list) and len(group) == 2
            if not is_pair or hasattr(group, "update"):  # an optax transformation is a pair too
                raise TypeError(
                    f"Group {name} must be a pair, (selector, optimizer), not {described(group)}."
                )
            if not isinstance(group[1], AbstractOptimizer):
                raise TypeError(
                    f"Group {name} must be a pair, (selector, optimizer), but it ends in "
                    f"{described(group[1])}."
                )
            if "/" in name:
                raise ValueError(f"A group's name cannot contain a slash, as {name!r} does.")
        if not isinstance(rest, AbstractOptimizer | None):
            raise TypeError(f"rest must be an optimizer, with no selector, not {described(rest)}.")
        if not groups and rest is None:
            raise TypeError("Groups needs at least one name=(selector, optimizer).")
        inner = {name: opt for name, (_, opt) in groups.items()}
        if rest is not None:
            inner["rest"] = rest
        self.inner = inner
        self._selectors = tuple((f"Group {name}", chosen) for name, (chosen, _) in groups.items())

    def start(self, params: Named, ctx: Context) -> Self:
        inner, taken = {}, set()
        for name, chosen in self._groups():
            own = set(chosen) - taken
            if not own and (chosen or not chosen.may_be_empty):
                if chosen:
                    cause = "Earlier groups took all the parameters that it picks."
                else:
                    cause = f"It picks none of {some(params)}. {_DECLARE}"
                raise ValueError(f"Group {name} matches no parameter. {cause}")
            inner[name] = ctx.init(self.inner[name], own)
            taken |= own
        left = [name for name in params if name not in taken]
        if "rest" in self.inner:
            inner["rest"] = ctx.init(self.inner["rest"], set(left))
        elif left:
            raise ValueError(
                f"{len(left)} trainable parameters are in no group: {some(left)}. "
                "Add rest=optimizer, or freeze them in init."
            )
        return self.evolve(inner=inner)

    def skips_zero_rows(self, leaf: Leaf) -> bool:
        return True

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self, Flag]:
        new, inner = {}, {}
        for name, opt in self.inner.items():
            own, inner[name], _ = ctx.run(opt, grads, params)
            new |= own
        return new, self.evolve(inner=inner), True

    def shown_arguments(self) -> list[tuple[str | None, Any]]:
        items: list = [(name, (chosen, self.inner[name])) for name, chosen in self._groups()]
        if "rest" in self.inner:
            items.append(("rest", self.inner["rest"]))
        return items

    def _groups(self) -> list[tuple[str, Any]]:
        return [(label.removeprefix("Group "), x) for label, x in self._selectors]
