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
    """The `ctx` that `apply` and the hooks receive. You never construct one yourself.

    Its dicts are keyed by parameter name, and hold arrays of at least float32. The argument `part`
    of its methods is an optimizer or a transform, usually `self`.

    Attributes:
        when: False if an outer wrapper is skipping this step. Only a wrapper that declares
            `skips_itself` runs in that case, and it must then change nothing.
        weight: What `step` was given as `weight=`, or `None`.
        rates: The factors by which outer wrappers multiply the learning rates of individual
            parameters.
        bounds: The `(lower, upper)` arrays that a wrapper asks a solver to stay within, for the
            parameters that have any.
        units: Under `minimize`, a natural scale for each entry, in which the loss has a curvature
            of about 1. A solver may use these as a diagonal preconditioner.
        shards: The named device axes over which the parameters are split, from `Distributed`.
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

        A transform returns gradients in place of parameters. An optimizer that trains only some of
        the parameters returns only those.

        Args:
            inner: The optimizer or transform.
            grads: Its gradients.
            params: Its parameters.
            when: If false, the step is skipped and nothing changes.
            value: The loss that `grads` belong to, if that differs from `ctx.value`.
            weight: The weight of `grads`, if that differs from `ctx.weight`.
            rates: A factor for every learning rate in `inner`, or a dict of factors by parameter
                name, each an array of its parameter's rank.
            bounds: What the inner optimizers see as `ctx.bounds`.
            shards: What they see as `ctx.shards`.
        """

    @abc.abstractmethod
    def map(
        self, part: Optimizer, formula: Formula, *inputs: Any, when: Flag = True
    ) -> tuple[Named, Optimizer]:
        """Call `formula(part, *inputs, state, leaf) -> (array, state)` for each parameter.

        Returns the arrays by name, and a copy of `part` that holds the new state.

        Args:
            part: The optimizer whose slots and hyperparameters the formula receives.
            formula: A method taken from the class, such as `Smooth.blend`, or a plain function. The
                array that it returns must be shaped like its first input.
            *inputs: Dicts by parameter name, or scalars that all parameters share.
            when: If false, the first input and `part` are returned unchanged.
        """

    @abc.abstractmethod
    def slot(self, part: Any, slot: str) -> Named:
        """One slot of an optimizer, unpacked and decompressed, for each parameter that has it."""

    @abc.abstractmethod
    def with_slots(self, part: Optimizer, **slots: Named) -> Optimizer:
        """A copy of the optimizer that holds new values in these slots."""

    @abc.abstractmethod
    def leaf(self, part: Any, name: str) -> Leaf:
        """The `Leaf` that the optimizer's `step_leaf` would receive for one parameter."""

    @abc.abstractmethod
    def norm(self, named: Named) -> Scalar:
        """The joint L2 norm of the arrays, including their `shards` on other devices."""

    @abc.abstractmethod
    def all_finite(self, arrays: Iterable[Array]) -> Flag:
        """Whether the arrays hold no inf or NaN, including their `shards` on other devices."""

    @property
    @abc.abstractmethod
    def parameters(self) -> Mapping[str, Parameter]:
        """All the model's parameters, each with `shape`, `dtype`, `role`, `axes` and `frozen`."""

    @abc.abstractmethod
    def scheduled(self, inner: Optimizer) -> Optimizer:
        """A copy of an inner optimizer, with its schedules evaluated for the current step."""

    @property
    @abc.abstractmethod
    def value(self) -> Scalar:
        """The loss that the gradients belong to. Declare `needs = ("value",)` to read it."""

    @abc.abstractmethod
    def loss(self, params: Named) -> Scalar:
        """The loss at other parameters. Declare `needs = ("loss",)` to call it."""

    @abc.abstractmethod
    def value_and_grad(
        self, params: Named | None = None, *, known: tuple[Scalar, Named] | None = None
    ) -> tuple[Scalar, Named]:
        """The loss and its gradient at `params`. Declare `needs = ("loss",)` to call it.

        Args:
            params: Where to evaluate them. By default, that is where this step began.
            known: The loss and gradient, if a line search has already computed them under
                `stop_gradient`. They become differentiable again, and the loss is evaluated only if
                their derivatives are needed.
        """

    @abc.abstractmethod
    def hvp(self, vector: Named) -> Named:
        """The product of `vector` with the Hessian of the loss in this optimizer's parameters.

        Declare `needs = ("hvp",)` to call it.
        """

    @abc.abstractmethod
    def residuals(self, params: Named) -> PyTree:
        """The residuals of a `LeastSquares` loss. Declare `needs = ("residuals",)` to call it."""

    @abc.abstractmethod
    def residual_terms(self) -> list[Term]:
        """The same residuals as pairs `(function, points)`, to build a Jacobian point by point.

        `function(params, point)` gives the residuals of one row of `points`. If `points` is `None`,
        call it once, with `None`. Declare `needs = ("residuals",)` to use this method.
        """

    @abc.abstractmethod
    def call(self, function: Callable[..., PyTree], params: Named) -> PyTree:
        """Return `function(model, *args)`, for a model with `params` and the loss's own arguments.

        Declare `needs = ("loss",)` to call it. In a `start` hook, the arguments are those of
        `init(model, args=...)`.
        """

    @abc.abstractmethod
    def with_squares(self, residuals: Callable[[Named], PyTree]) -> Self:
        """A context whose loss has the sum of the squares of `residuals(params)` added to it.

        Pass the new loss and its gradient to that context's `run`. Declare `needs = ("loss",)` to
        call it.
        """

    @property
    @abc.abstractmethod
    def loss_scale(self) -> Scalar | None:
        """What to multiply the loss by before you differentiate it, under `LossScale`."""

    @abc.abstractmethod
    def rounded(
        self, params: Named, how: Literal["nearest", "stochastic", "kept"] = "nearest"
    ) -> Named:
        """`params`, rounded to values that the model's half-precision weights can hold.

        Args:
            params: The weights to round. They keep their dtypes.
            how: `"nearest"` and `"stochastic"` are the two kinds of rounding. `"kept"` rounds to
                the nearest value too, unless the optimizer stores the low bits of the weights.
        """

    @abc.abstractmethod
    def constrain(self, inner: Any, params: Named) -> Named:
        """`params`, projected onto the constraints of `inner` and of the optimizers in it."""

    @abc.abstractmethod
    def evaluate(self, inner: Any, params: Named) -> Named:
        """The weights to evaluate with, according to `inner`."""

    @abc.abstractmethod
    def as_model(self, named: Mapping[str, Any]) -> PyTree:
        """Arrange arrays by name in the structure of the model, with `None` elsewhere."""

    @abc.abstractmethod
    def as_named(self, tree: PyTree) -> Named:
        """Turn a tree with the structure of the model into a dict by name. It undoes `as_model`."""

    @abc.abstractmethod
    def init(self, inner: Optimizer, names: Collection[str]) -> Optimizer:
        """Initialise an inner optimizer for the parameters with these names, in a `start` hook."""
