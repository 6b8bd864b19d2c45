"""What `minimize` minimises: a loss, with the constraints and penalties of its optimizer."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ..._base import AbstractOptimizer, AbstractWrapper
from ..._engine.step.context import StepContext, mixed_dtypes, scheduled_at
from ..._engine.step.objective import Advice, Objective, averaged_over
from ..._engine.weights import nearest_params
from ..._math import Flag, Named, Scalar, difference, divide, sign, total, widened
from ..._math.bounds import Bounds, clipped, free_gradient, widest
from ..._math.derivatives import Term
from ..._math.program import Program
from ..._math.vector import Vector, as_vector
from ..._model.layout import Layout
from ..._model.paths import Flat, Structure
from ..._protocol.component import Component, setup_of
from ..._protocol.nesting import components, having, map_components
from ..._protocol.tags import Tag
from ..constraints.interface import AbstractConstrained
from ..point import Point
from ..solver import AbstractSolver
from .loss import TracedLoss


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """A loss together with the optimizer that minimises it.

    It holds only arrays and traced code, which can be compared, so jit compiles equal problems only
    once. Its methods take the trainable parameters by name.

    Attributes:
        loss: The user's loss.
        constraints: Returns the values of `equal` and `at_most`, if the optimizer has them.
        box: What `minimize` was given as `bounds=`.
        frozen: The parameters that do not train, which `descend` still expects to see.
        opt: The optimizer. See `with_traced_constraints`.
        structure: The structure of the user's model.
    """

    loss: TracedLoss
    constraints: Program | None
    box: Bounds
    frozen: Named
    opt: AbstractOptimizer
    structure: Structure = dataclasses.field(metadata={"static": True})

    def with_opt(self, opt: AbstractOptimizer) -> Self:
        return dataclasses.replace(self, opt=opt)

    # What kind of optimizer it has.

    @property
    def layout(self) -> Layout:
        return setup_of(self.opt).layout

    def has(self, *tags: Tag) -> bool:
        return bool(having(self.opt, *tags))

    @property
    def solvers(self) -> list[AbstractSolver]:
        return instances_in(self.opt, AbstractSolver)

    @property
    def constrained_optimizer(self) -> AbstractConstrained | None:
        return next(iter(instances_in(self.opt, AbstractConstrained)), None)

    @property
    def finds_step_length(self) -> bool:
        """Whether a solver chooses the whole step. `Backtracking` only shortens another's."""
        found = having(self.opt, "takes_bounds")
        return any(not isinstance(component, AbstractWrapper) for component in found)

    @property
    def can_jump(self) -> bool:
        """Whether `minimize` may move the parameters to a lower point that it has found itself.

        That suits a solver, but not an optimizer whose state describes the current weights.
        """
        for _, component in components(self.opt):
            if isinstance(component, AbstractWrapper):
                keeps_step = not component.moves_weights or component.constrains_to_box()
                allows_jump = keeps_step and bool(having(component, "takes_bounds"))
            else:
                allows_jump = "takes_bounds" in component.traits
            if not allows_jump:
                return False
        return not self.has("keeps_weights", "averages")

    # The loss.

    def value(self, params: Named) -> Scalar:
        return self._objective().value(params)

    def value_and_grad(self, params: Named) -> tuple[Scalar, Named]:
        return self._objective().value_and_grad(params)

    def descend(self, point: Point, units: Named) -> tuple[Named, AbstractOptimizer]:
        """One step of the optimizer."""
        loss = _LossForStep(self, Advice(self.box, units))
        known = None
        if not self.has("scales_loss", "distributes"):
            grads = jax.tree.map(jnp.conj, point.grads)
            known = point.value, self.layout.as_tree(self.structure, grads)
        model = self.layout.as_tree(self.structure, self.frozen | point.params)
        model, opt, _ = self.opt.descend(loss, model, loss, value_and_grad=known)
        params = loss.read(model)
        if self.box:  # a solver has stayed within it already, but other optimizers ignore it
            params = self.in_model_dtypes(clipped(jax.tree.map(widened, params), self.box))
        return params, opt

    # Constraints that are functions.

    def constraint_values(self, params: Named) -> Vector:
        assert self.constraints is not None
        pair = averaged_over(self.opt.replica_axes(), self.constraints)(
            self.in_model_dtypes(params)
        )
        return as_vector(pair, jax.eval_shape(as_vector, params).dtype)

    def is_feasible(self, params: Named) -> Flag:
        if self.constrained_optimizer is None:
            return jnp.array(True)
        return self.constrained_optimizer.is_feasible(self.constraint_values(params))

    def merit(self, params: Named) -> Scalar:
        """The loss, plus the current penalty on the constraints of an `AbstractConstrained`."""
        if self.constrained_optimizer is None:
            return self.value(params)
        residuals = self.constrained_optimizer.penalty_residuals(self.constraint_values(params))
        return total([self.value(params), residuals @ residuals])

    # Sets and penalties.

    @property
    def is_unrestricted(self) -> bool:
        """Whether there are no bounds, sets or penalties, so that `proximal` does nothing."""
        return not self.box and not self.has("constrains", "penalises")

    @property
    def is_separable(self) -> bool:
        """Whether `proximal` treats each entry by itself, so that each may have its own step."""
        return all(component.constrains_to_box() for component in having(self.opt, "constrains"))

    def projected(self, params: Named) -> Named:
        ctx = StepContext(self.opt, self.opt.count, self.structure)
        return clipped(ctx.constrain(self.opt, jax.tree.map(widened, params)), self.box)

    def proximal(self, params: Named, steps: Named) -> Named:
        for component in self._penalisers():
            own = setup_of(component)
            with mixed_dtypes():
                params = params | component.proximal(own.pick(params), own.pick(steps))
        return self.projected(params)

    def penalty(self, params: Named) -> Scalar:
        params = jax.tree.map(widened, params)
        values = [x.penalty_value(setup_of(x).pick(params)) for x in self._penalisers()]
        return total(value for value in values if value is not None)

    def in_model_dtypes(self, params: Named) -> Named:
        return nearest_params(self.layout, params)

    def projected_gradient(self, point: Point) -> Named:
        """The gradient without what bounds, sets and penalties cancel. It is 0 at a minimum."""
        params, grads = jax.tree.map(widened, point.params), point.grads
        if self.constraints is not None:
            grads = self._objective(self.merit).value_and_grad(params)[1]
        if self.is_unrestricted:
            return grads
        if self.has("penalises") or not self.is_separable:
            ones = {name: jnp.ones_like(x.real) for name, x in params.items()}
            return difference(params, self.proximal(difference(params, grads), ones))
        lower, upper = map(self.projected, widest(params))
        # An entry within rounding error of a bound counts as being at it.
        nudged = {}
        for name, x in params.items():
            nudged[name] = x - negligible_move(x, point.value, grads[name]) * sign(grads[name])
        bounds = {name: (lower[name], upper[name]) for name in params}
        return free_gradient(grads, self.projected(nudged), bounds)

    def _penalisers(self) -> list[Component]:
        return [scheduled_at(x, x.count) for x in having(self.opt, "penalises")]

    def _objective(self, function: Callable[[Named], Scalar] | None = None) -> Objective:
        function = function or averaged_over(self.opt.replica_axes(), self.loss)
        return Objective(lambda params: (function(params), None), None, self.layout, {}, None)


def negligible_move(x: Array, value: Scalar, grad: Array) -> Array:
    """A change of each entry that is within the rounding error of the entry or of the loss."""
    unseen = jnp.minimum(divide(abs(value).astype(abs(x).dtype), abs(grad)), 1)
    return (4 * jnp.finfo(x.dtype).eps * (abs(x) + unseen)).astype(x.dtype)


def instances_in(opt: Component, cls: type) -> list[Any]:
    return [component for _, component in components(opt) if isinstance(component, cls)]


def map_instances(opt: Any, cls: type, change: Callable[[Any], Component]) -> Any:
    """`opt`, with `change` applied to each component of this class."""
    return map_components(opt, lambda _, x: change(x) if isinstance(x, cls) else x)


def with_traced_constraints(opt: Any) -> Any:
    """`opt`, with constraint functions that call `Problem.constraints` in place of the user's.

    The user's functions are static fields, so each new lambda would cause a recompilation, and the
    arrays that they close over would be baked in.
    """
    return map_instances(
        opt, AbstractConstrained, lambda x: x.evolve(equal=_equal, at_most=_at_most)
    )


def _equal(model: PyTree, loss: "_LossForStep") -> PyTree:
    equal, _ = loss.constraints(model)
    return equal


def _at_most(model: PyTree, loss: "_LossForStep") -> PyTree:
    _, at_most = loss.constraints(model)
    return at_most


class _LossForStep:
    """The problem as a loss for `descend`.

    It is also passed as the loss's only argument, which is how `_equal` and `_at_most` reach it.
    """

    def __init__(self, problem: Problem, advice: Advice):
        self._problem = problem
        self.solver_advice = advice

    def read(self, model: PyTree) -> Named:
        layout = self._problem.layout
        return layout.pick(layout.read(Flat(model)))

    def __call__(self, model: PyTree, _: Self) -> Scalar:
        return self._problem.loss(self.read(model))

    def residuals(self, model: PyTree, _: Self) -> PyTree:
        return self._problem.loss.residuals(self.read(model))

    def terms(self, _: Self) -> list[Term]:
        def of_model(function: Callable, model: PyTree, point: Any) -> PyTree:
            return function(self.read(model), point)

        terms = self._problem.loss.terms
        return [Term(functools.partial(of_model, function), points) for function, points in terms]

    def constraints(self, model: PyTree) -> tuple[PyTree, PyTree]:
        assert self._problem.constraints is not None
        return self._problem.constraints(self.read(model))
