"""The interface of the `ctx` that hooks receive. `_engine.step.context` implements it."""

import abc
import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, Literal, Self, TypeAlias, TypeVar

from jaxtyping import Array, PyTree

from .._math import Flag, Named, Scalar
from .._math.bounds import Bounds
from .._math.derivatives import Term
from .._model.parameter import Parameter
from .leaf import Leaf

Optimizer = TypeVar("Optimizer")
"""Any rule, wrapper or transform."""

Formula: TypeAlias = Callable[..., tuple[Array, Any]]
"""An unbound method for one parameter: `(self, *inputs, state, leaf) -> (array, state)`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Context(abc.ABC):
    """The `ctx` that hooks receive. You never construct one yourself.

    Its dicts are keyed by parameter name, and hold arrays of at least float32.

    Attributes:
        when: For an optimizer that `skips_itself`: if this is false, it must change nothing.
        weight: What `step` was given as `weight=`, or `None`.
        rates: The factors by which wrappers multiply the learning rates of individual parameters.
        bounds: The `(lower, upper)` arrays that a wrapper asks a solver to stay within, for
            the parameters that have any.
        units: From `minimize`, a natural size for a change of each entry: the loss has a
            curvature of about 1 in such units. A solver may precondition with them.
        shards: The named axes over which `Distributed` says that the parameters are split.
    """

    when: Flag = True
    weight: Scalar | None = None
    rates: Named = dataclasses.field(default_factory=dict)
    bounds: Bounds = dataclasses.field(default_factory=dict)
    units: Named = dataclasses.field(default_factory=dict)
    shards: tuple[Hashable, ...] = ()

    @abc.abstractmethod
    def run(
        self,
        inner: Optimizer,
        grads: Named,
        params: Named,
        when: Flag = True,
        *,
        value: Scalar | None = None,
        weight: Scalar | None = None,
        rates: Scalar | Named | None = None,
        bounds: Bounds | None = None,
        shards: tuple[Hashable, ...] | None = None,
    ) -> tuple[Named, Optimizer, Flag]:
        """Run `inner`, and return the new parameters, the new `inner`, and whether it updated.

        A transform gives gradients in place of parameters. An optimizer that has only some of
        the parameters takes and returns those.

        Args:
            inner: The optimizer or transform.
            grads: Its gradients.
            params: Its parameters.
            when: If false, nothing runs and nothing changes.
            value: The loss that `grads` belong to, if it is not this optimizer's.
            weight: The weight of `grads`, if it is not this optimizer's.
            rates: A factor that multiplies every learning rate in `inner`, or a dict of arrays by
                name, each with its parameter's rank.
            bounds: What the inner optimizers see as `ctx.bounds`.
            shards: What they see as `ctx.shards`.
        """

    @abc.abstractmethod
    def map(
        self, part: Optimizer, formula: Formula, *inputs: Any, when: Flag = True
    ) -> tuple[Named, Optimizer]:
        """Call `formula(part, *inputs, state, leaf) -> (array, state)` for each parameter.

        Args:
            part: The optimizer whose slots and hyperparameters the formula gets.
            formula: An unbound method. Its array is shaped like its first input.
            *inputs: Dicts by name, or scalars that are common to all parameters.
            when: If false, the first input and `part` come back as they are.
        """

    @abc.abstractmethod
    def slot(self, part: Any, slot: str) -> Named:
        """One of an optimizer's slots, unpacked and decompressed, for the parameters with it."""

    @abc.abstractmethod
    def with_slots(self, part: Optimizer, **slots: Named) -> Optimizer:
        """A copy of the optimizer that holds new values in these slots."""

    @abc.abstractmethod
    def leaf(self, part: Any, name: str) -> Leaf:
        """What the optimizer's formulas are told about one parameter."""

    @abc.abstractmethod
    def norm(self, named: Named) -> Scalar:
        """The joint norm of arrays by name, across `shards` too."""

    @abc.abstractmethod
    def all_finite(self, arrays: Iterable[Array]) -> Flag:
        """Whether there is no inf or NaN, on any of the `shards`."""

    @property
    @abc.abstractmethod
    def parameters(self) -> Mapping[str, Parameter]:
        """All the model's parameters, each with `shape`, `dtype`, `role`, `axes` and `frozen`."""

    @abc.abstractmethod
    def scheduled(self, inner: Optimizer) -> Optimizer:
        """An inner optimizer, with the hyperparameters that it would run with now."""

    @property
    @abc.abstractmethod
    def value(self) -> Scalar:
        """The loss that the gradients belong to. It needs `needs = ("value",)`."""

    @abc.abstractmethod
    def loss(self, params: Named) -> Scalar:
        """The loss at other parameters. It needs `needs = ("loss",)`."""

    @abc.abstractmethod
    def value_and_grad(
        self, params: Named | None = None, *, known: tuple[Scalar, Named] | None = None
    ) -> tuple[Scalar, Named]:
        """The loss and its gradient at `params`, or else where this step began.

        Args:
            params: Where to evaluate them.
            known: The loss and gradient, if a line search has already computed them under
                `stop_gradient`. They become differentiable again, and the loss is evaluated only if
                their derivatives are needed.
        """

    @abc.abstractmethod
    def hvp(self, vector: Named) -> Named:
        """The Hessian of the loss in this optimizer's parameters, times `vector`.

        It needs `needs = ("hvp",)`.
        """

    @abc.abstractmethod
    def residuals(self, params: Named) -> PyTree:
        """The residuals of a `LeastSquares` loss. It needs `needs = ("residuals",)`."""

    @abc.abstractmethod
    def residual_terms(self) -> list[Term]:
        """The same residuals as pairs `(function, points)`, for a Jacobian point by point.

        `function(params, point)` gives the residuals of one row of `points`. If `points` is `None`,
        it is called once, with `None`. It needs `needs = ("residuals",)`.
        """

    @abc.abstractmethod
    def call(self, function: Callable[..., PyTree], params: Named) -> PyTree:
        """`function(model, *args)`, with the arguments of the loss. It needs `needs = ("loss",)`.

        In a `start` hook, the arguments are those of `init(model, args=...)`.
        """

    @abc.abstractmethod
    def with_squares(self, residuals: Callable[[Named], PyTree]) -> Self:
        """A context whose loss has the sum of the squares of `residuals(params)` added to it.

        Pass the new loss and its gradient to its `run`. It needs `needs = ("loss",)`.
        """

    @property
    @abc.abstractmethod
    def loss_scale(self) -> Scalar | None:
        """What to multiply the loss by before you differentiate it, under `LossScale`."""

    @abc.abstractmethod
    def rounded(
        self, params: Named, how: Literal["nearest", "stochastic", "kept"] = "nearest"
    ) -> Named:
        """`params`, rounded to the precision of the model's half-precision weights.

        With `how="kept"`, the extra bits that compensated rounding would store are preserved.
        """

    @abc.abstractmethod
    def constrain(self, inner: Any, params: Named) -> Named:
        """`params`, projected onto the constraints of `inner` and of the optimizers in it."""

    @abc.abstractmethod
    def evaluate(self, inner: Any, params: Named) -> Named:
        """The weights to evaluate with, according to `inner`."""

    @abc.abstractmethod
    def as_model(self, named: Mapping[str, Any]) -> PyTree:
        """`named` in the shape of the model, with `None` elsewhere, for a user's function."""

    @abc.abstractmethod
    def as_named(self, tree: PyTree) -> Named:
        """Undo `as_model`."""

    @abc.abstractmethod
    def init(self, inner: Optimizer, names: Collection[str]) -> Optimizer:
        """In a `start` hook: an inner optimizer, initialised for some of the parameters only."""
