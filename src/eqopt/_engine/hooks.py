"""What a whole-tree rule, a wrapper or a whole-tree transform may declare and override."""

from collections.abc import Collection, Set
from typing import Any, Self, cast

from jaxtyping import Array

from .._math import Flag, Named, Scalar
from .carry import with_tracked_of
from .context import Context
from .leaf import Leaf
from .stack import member

_NEEDS = ("value", "loss", "hvp", "residuals")


class Hooks:
    """The optional hooks. In each, the schedules on `self` are already evaluated.

    Attributes:
        needs: Any of `"value"`, `"loss"`, `"hvp"` and `"residuals"`, to read from `ctx`.
        traits: What it does that others must know of, such as `"guards"`.
        exact_slots: Slots that `Storage` must not compress.
        elementwise: Promises that its formulas treat each entry by itself.
    """

    # Without annotations, which would make fields of them.
    needs = traits = exact_slots = cast(Any, ())
    elementwise = False

    _has_default_hooks = True

    def __check_init__(self) -> None:
        for name in ("needs", "traits"):
            if isinstance(value := member(cast(Any, self), name), str):
                raise TypeError(f'{type(self).__name__}\'s {name} is a tuple, as in ("{value}",).')
        if unknown := set(member(cast(Any, self), "needs", ())) - set(_NEEDS):
            raise TypeError(f"{type(self).__name__} needs {min(unknown)!r}, not one of {_NEEDS}.")

    def start(self, params: Named, ctx: Context) -> Self:
        """Fill the `tracked(None)` fields, in `init`. The parts within have no state yet."""
        return self

    def gradient(self, grads: Named, params: Named, ctx: Context) -> Named:
        """Settle the gradient before any part applies it, as `SAM` does by a second pass."""
        return grads

    def record(self, params: Named, applied: Flag, ctx: Context) -> Self:
        """Take note of the final weights, after the whole stack has run."""
        return self

    def evaluate(self, params: Named, ctx: Context) -> Named:
        """The weights for `eval_params`, given those that the parts within propose."""
        return params

    def constrain(self, params: Named, ctx: Context) -> Named:
        """The nearest allowed weights. The engine applies it wherever weights are moved."""
        return params

    def listen(self, value: Scalar) -> Self:
        """Take a value from `observe`."""
        return self

    def report(self, metrics: dict[str, Array]) -> dict[str, Array]:
        """Add to or amend the metrics of this part and of those within it."""
        return metrics

    def slot_axes(self, slot: str, leaf: Leaf) -> Collection[int | None] | None:
        """The parameter's axis behind each axis of a slot, where sizes do not tell."""
        return None

    def carry_from(self, old: Self, fresh: Set[str], changed: Set[str]) -> Self:
        """Take over the tracked fields of `old`, in `init(carry=)`.

        Args:
            old: The earlier part of the same class.
            fresh: The parameters that get no slots from it.
            changed: Those that the two models do not have alike, trained or not.
        """
        return with_tracked_of(cast(Any, self), cast(Any, old))

    def upgrade(self, ctx: Context) -> dict[str, Array]:
        """Values, by key, for state that files from before it was added do not hold."""
        return {}
