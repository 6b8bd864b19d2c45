"""Transforms, then an optimizer."""

from typing import Any, Self

from ..._base import (
    AbstractOptimizer,
    AbstractTransform,
    AbstractWrapper,
    Context,
    Inner,
    Leaf,
    Refusals,
)
from ..._math import Flag, Named, described
from ..refusals import USES_LOSS


class Chain(AbstractWrapper[Inner]):
    """Pass the gradient through each transform in turn, then hand it to one optimizer.

    Attributes:
        transforms: The transforms, in order.
        inner: The optimizer.

    Example:
        ```python
        opt = eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), eqopt.AdamW(1e-3)).init(model)
        ```
    """

    transforms: tuple[AbstractTransform[Any], ...]

    moves_weights = False
    elementwise = True

    def __init__(self, *parts: *tuple[*tuple[AbstractTransform[Any], ...], Inner]):
        transforms = tuple(part for part in parts[:-1] if isinstance(part, AbstractTransform))
        if len(transforms) != len(parts) - 1 or not isinstance(parts[-1], AbstractOptimizer):
            raise TypeError(
                "Chain takes any number of transforms and then exactly one optimizer, as in "
                f"Chain(ClipByGlobalNorm(1.0), Adam(1e-3)), "
                f"but got: {', '.join(map(described, parts)) or 'nothing'}."
            )
        self.inner = parts[-1]
        self.transforms = transforms

    @property
    def refuses(self) -> Refusals:  # pyright: ignore[reportIncompatibleVariableOverride]
        for transform in map(type, self.transforms):
            if transform.init_leaf is not AbstractTransform.init_leaf:
                reason = (
                    f"a NaN would reach the state of {transform.__name__} before it was noticed"
                )
                return {**USES_LOSS, "guards": reason}
        return USES_LOSS

    def skips_zero_rows(self, leaf: Leaf) -> bool:
        return True

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self, Flag]:
        transforms = []
        for transform in self.transforms:
            grads, transform, _ = ctx.run(transform, grads, params)
            transforms.append(transform)
        params, inner, applied = ctx.run(self.inner, grads, params)
        return params, self.evolve(transforms=tuple(transforms), inner=inner), applied

    def shown_arguments(self) -> list[tuple[str | None, Any]]:
        return [(None, x) for x in (*self.transforms, self.inner)]
