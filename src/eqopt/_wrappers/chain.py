"""Transforms, then an optimizer."""

from typing import Self

from .._core.annotations import Flag, Named
from .._core.hyper import show
from .._core.objective import Context
from .._core.optimizer import AbstractOptimizer
from .._core.part import Trait
from .._core.transform import AbstractTransform
from .._core.wrapper import AbstractWrapper, refuse, refuse_loss_evaluation


class Chain(AbstractWrapper):
    """Pass the gradient through each transform in turn, then hand it to one optimizer.

    Attributes:
        transforms: The transforms, in order.
        inner: The optimizer.

    Example:
        ```python
        opt = eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), eqopt.AdamW(1e-3)).init(model)
        ```
    """

    transforms: tuple[AbstractTransform, ...]

    def __init__(self, *parts: AbstractTransform | AbstractOptimizer):
        transforms = tuple(part for part in parts[:-1] if isinstance(part, AbstractTransform))
        if len(transforms) != len(parts) - 1 or not isinstance(parts[-1], AbstractOptimizer):
            names = (
                part.__name__ + " (the class)" if isinstance(part, type) else type(part).__name__
                for part in parts
            )
            raise TypeError(
                "Chain takes any number of transforms and then exactly one optimizer, as in "
                f"Chain(ClipByGlobalNorm(1.0), Adam(1e-3)), "
                f"but got: {', '.join(names) or 'nothing'}."
            )
        self.inner = parts[-1]
        self.transforms = transforms

    def __check_init__(self) -> None:
        refuse_loss_evaluation(self)
        for transform in self.transforms:
            if transform._is_stateful():
                refuse(
                    self,
                    Trait.GUARDS,
                    f"a NaN would spoil the state of {type(transform).__name__} first",
                )

    def _apply(self, grads: Named, params: Named, context: Context) -> tuple[Named, Self, Flag]:
        transforms = []
        for transform in self.transforms:
            grads, transform = transform._advance(grads, params, self.count)
            transforms.append(transform)
        params, inner, applied = self.inner._apply(grads, params, context)
        return params, self._with(transforms=tuple(transforms), inner=inner), applied

    def _repr_items(self) -> list[str]:
        return [show(part) for part in (*self.transforms, self.inner)]
