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
from ..._math.vector import Vector, as_tree, as_vector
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
    """It holds only arrays and comparable code, so jit can tell that two problems are alike.

    Its methods take the trainable parameters by name.

    Attributes:
        loss: The user's loss.
        constraints: Gives the pair of values of an `AbstractConstrained`, if there is one.
        box: What `minimize` was given as `bounds=`.
        frozen: The parameters that do not train, which a step must be shown.
        opt: The optimizer. See `with_traced_constraints`.
        structure: That of the user's model.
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
    def may_be_moved(self) -> bool:
        """Whether any lower point is one that the optimizer would be content to go on from."""
        for _, component in components(self.opt):
            if isinstance(component, AbstractWrapper):
                is_plain = not component.moves_weights or component.constrains_to_box()
                is_plain &= len(having(component, "takes_bounds")) > 0
            else:
                is_plain = "takes_bounds" in component.traits
            if not is_plain:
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
        if self.box:  # solvers have kept to it already, but other optimizers do not know of it
            params = self.stored(clipped(jax.tree.map(widened, params), self.box))
        return params, opt

    # Constraints that are functions.

    def constraint_values(self, params: Named) -> Vector:
        assert self.constraints is not None
        pair = averaged_over(self.opt.replica_axes(), self.constraints)(self.stored(params))
        return as_vector(pair, jax.eval_shape(as_vector, params).dtype)

    def is_feasible(self, params: Named) -> Flag:
        if self.constrained_optimizer is None:
            return jnp.array(True)
        return self.constrained_optimizer.is_feasible(self.constraint_values(params))

    def merit(self, params: Named) -> Scalar:
        """The smooth function that the optimizer is minimising for now."""
        if self.constrained_optimizer is None:
            return self.value(params)
        residuals = self.constrained_optimizer.penalty_residuals(self.constraint_values(params))
        return total([self.value(params), residuals @ residuals])

    # Sets and penalties.

    @property
    def is_unrestricted(self) -> bool:
        return not self.box and not self.has("constrains", "penalises")

    @property
    def is_separable(self) -> bool:
        """Whether `proximal` treats each entry by itself, and so takes a step for each."""
        return all(component.constrains_to_box() for component in having(self.opt, "constrains"))

    def constrained(self, params: Named) -> Named:
        ctx = StepContext(self.opt, self.opt.count, self.structure)
        return clipped(ctx.constrain(self.opt, jax.tree.map(widened, params)), self.box)

    def proximal(self, params: Named, steps: Named) -> Named:
        for component in self._penalisers():
            own = setup_of(component)
            with mixed_dtypes():
                params = params | component.proximal(own.pick(params), own.pick(steps))
        return self.constrained(params)

    def penalty(self, params: Named) -> Scalar:
        params = jax.tree.map(widened, params)
        values = [x.penalty_value(setup_of(x).pick(params)) for x in self._penalisers()]
        return total(value for value in values if value is not None)

    def stored(self, params: Named) -> Named:
        return nearest_params(self.layout, params)

    def unbalanced(self, point: Point) -> Named:
        """The part of the gradient that nothing holds back, which is zero at a minimum."""
        params, grads = jax.tree.map(widened, point.params), point.grads
        if self.constraints is not None:
            grads = self._objective(self.merit).value_and_grad(params)[1]
        if self.is_unrestricted:
            return grads
        if self.has("penalises") or not self.is_separable:
            ones = {name: jnp.ones_like(x.real) for name, x in params.items()}
            return difference(params, self.proximal(difference(params, grads), ones))
        lower, upper = map(self.constrained, widest(params))
        nudged = {
            n: x - rounding(x, point.value, grads[n]) * sign(grads[n]) for n, x in params.items()
        }
        bounds = {name: (lower[name], upper[name]) for name in params}
        return free_gradient(grads, self.constrained(nudged), bounds)

    def _penalisers(self) -> list[Component]:
        return [scheduled_at(x, x.count) for x in having(self.opt, "penalises")]

    def _objective(self, function: Callable[[Named], Scalar] | None = None) -> Objective:
        function = function or averaged_over(self.opt.replica_axes(), self.loss)
        return Objective(lambda params: (function(params), None), None, self.layout, {}, None)


class Landscape:
    """A problem's functions, on one real vector of parameters."""

    def __init__(self, problem: Problem, like: Named):
        self.problem = problem
        self.like = jax.tree.map(widened, like)

    def params(self, x: Vector) -> Named:
        return as_tree(x, self.like)

    def real_entries(self, x: Vector) -> Named:
        """By name, with one real number for each entry, be it real or complex."""
        params = self.params(x)
        return {n: (z.real + z.imag) / 2 if jnp.iscomplexobj(z) else z for n, z in params.items()}

    def merit(self, x: Vector) -> Scalar:
        return self.problem.merit(self.params(x)).astype(x.dtype)

    def total(self, x: Vector) -> Scalar:
        return self.merit(x) + self.problem.penalty(self.params(x)).astype(x.dtype)

    def proximal(self, x: Vector, steps: Vector) -> Vector:
        if self.problem.is_unrestricted:
            return x
        params = self.problem.proximal(self.params(x), self.real_entries(steps))
        return as_vector(params, x.dtype)

    def shared_steps(self, steps: Vector) -> Vector:
        """The steps as `proximal` will use them: one for both parts of a complex entry."""
        shared = self.real_entries(steps)
        parts = {n: (shared[n],) * (1 + jnp.iscomplexobj(x)) for n, x in self.like.items()}
        return as_vector(parts, steps.dtype)


def rounding(x: Array, value: Scalar, grad: Array) -> Array:
    """A move of each entry that neither it nor the loss could tell from rounding."""
    unseen = jnp.minimum(divide(abs(value).astype(abs(x).dtype), abs(grad)), 1)
    return (4 * jnp.finfo(x.dtype).eps * (abs(x) + unseen)).astype(x.dtype)


def instances_in(opt: Component, cls: type) -> list[Any]:
    return [component for _, component in components(opt) if isinstance(component, cls)]


def changing(opt: Any, cls: type, change: Callable[[Any], Component]) -> Any:
    """`opt`, with `change` applied to each component of this class."""
    return map_components(opt, lambda _, x: change(x) if isinstance(x, cls) else x)


def with_traced_constraints(opt: Any) -> Any:
    """`opt` with constraints that look up `Problem.constraints`, and close over nothing."""
    return changing(opt, AbstractConstrained, lambda x: x.evolve(equal=_equal, at_most=_at_most))


def _equal(model: PyTree, loss: "_LossForStep") -> PyTree:
    equal, _ = loss.constraints(model)
    return equal


def _at_most(model: PyTree, loss: "_LossForStep") -> PyTree:
    _, at_most = loss.constraints(model)
    return at_most


class _LossForStep:
    """The problem as a loss for `descend`. It is also that loss's one argument."""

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
