"""Under a mesh, divide the matrices of a rule such as Muon among the devices.

A rule opts in through its hook `matrix_axes`. The arrays of each call are cut into single matrices.
Each matrix then goes through the usual `call_formula`, on one device, as a stack of one.
"""

import collections
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..._devices.jobs import Job, divided
from ..._devices.placement import mesh_of
from ..._math import Slots
from ..._math.jaxprs import outputs_depending_on
from ..._model.axes import Axes
from ..._protocol.component import Component
from ..._protocol.context import Formula
from ..._protocol.fields import altered
from ..._protocol.hooks import promises
from ..._protocol.leaf import Leaf
from .batches import Batch
from .formula import Arguments, Call, Returned, call_formula, naming


class _Matrices(NamedTuple):
    """The arrays of a call, each with a first axis that runs over single matrices."""

    inputs: list[Array]
    state: Slots
    rate_factor: Array | None


class _Task(NamedTuple):
    """One call of a formula, with the axes that cut its parameter and its slots into matrices."""

    batch: Batch
    call: Call
    arguments: Arguments
    axes: Axes
    slot_axes: dict[str, Axes]

    @property
    def length(self) -> int:
        """The number of its matrices."""
        return len(self.batch.names) * self.axes.matrix_shape[0]

    @property
    def kind(self) -> Hashable:
        """The matrices of tasks of one kind can go through one trace of the formula."""
        leaf, dtype = self.arguments.leaf, self.arguments.inputs[0].dtype
        has_factor = self.arguments.rate_factor is not None
        sides = self.axes.matrix_shape[1:]
        return sides, dtype, leaf.role, leaf.selectors, id(leaf.count), has_factor

    def cut(self) -> _Matrices:
        inputs, factor = self.arguments.inputs, self.arguments.rate_factor
        if factor is not None:
            everywhere = jnp.broadcast_to(factor, inputs[0].shape)
            factor = self._to_matrices(everywhere, self.axes)[:, 0, 0]
        state = self.arguments.state
        return _Matrices(
            [self._to_matrices(x, self.axes) for x in inputs],
            {slot: self._to_matrices(x, self.slot_axes[slot]) for slot, x in state.items()},
            factor,
        )

    def joined(self, matrices: Returned) -> Returned:
        """What the call would have returned, from the results for its matrices."""
        changed = matrices.changed_slots
        slots = {slot: self._from_matrices(x, self.slot_axes[slot]) for slot, x in changed.items()}
        return Returned(self._from_matrices(matrices.array, self.axes), slots)

    def _to_matrices(self, x: Array, axes: Axes) -> Array:
        if self.call.stacked is None:
            return axes.to_matrices(x)
        return jax.vmap(axes.to_matrices)(x).reshape(-1, *axes.matrix_shape[1:])

    def _from_matrices(self, x: Array, axes: Axes) -> Array:
        if self.call.stacked is None:
            return axes.from_matrices(x)
        return jax.vmap(axes.from_matrices)(x.reshape(-1, *axes.matrix_shape))


def run_on_mesh(
    component: Component, formula: Formula, calls: dict[Batch, tuple[Call, Arguments]]
) -> dict[Batch, Returned]:
    """Run the calls whose matrices can be divided among devices, and return their results."""
    if not promises(component, "matrix_axes"):
        return {}
    mesh = mesh_of([(arguments.inputs, arguments.state) for _, arguments in calls.values()])
    if mesh is None or mesh.size == 1:
        return {}

    by_kind = collections.defaultdict(list)
    for batch, (call, arguments) in calls.items():
        if task := _task(component, batch, call, arguments):
            by_kind[task.kind].append(task)
    groups, jobs = [], []
    for tasks in by_kind.values():
        if job := _job(formula, tasks):
            groups.append(tasks)
            jobs.append(job)
    if not jobs:
        return {}

    returned = {}
    for tasks, results in zip(groups, divided(jobs, mesh), strict=True):
        start = 0
        for task in tasks:
            own = _rows(results, slice(start, start + task.length))
            returned[task.batch] = task.joined(own)
            start += task.length
    return returned


def _task(component: Component, batch: Batch, call: Call, arguments: Arguments) -> _Task | None:
    """The call as a task, or `None` if it does not divide into matrices."""
    leaf, factor = arguments.leaf, arguments.rate_factor
    is_compressed, is_empty = bool(arguments.salts), 0 in leaf.axes.shape
    if is_compressed or is_empty or any(x is None for x in arguments.inputs):
        return None
    if factor is not None:
        own_shape = factor.shape[factor.ndim - len(leaf.axes.shape) :]
        varying = {axis for axis, size in enumerate(own_shape) if size > 1}
        if not varying <= set(leaf.axes.stack):
            return None

    axes, slot_axes = component.matrix_axes(None, leaf), {}
    for slot in arguments.state:
        if found := component.matrix_axes(slot, leaf):
            slot_axes[slot] = found
    if axes is None or len(slot_axes) < len(arguments.state):
        return None
    return _Task(batch, call, arguments, axes, slot_axes)


def _job(formula: Formula, tasks: list[_Task]) -> Job | None:
    """The matrices of these tasks as one job, or `None` if the formula draws random numbers.

    Those are drawn for a whole parameter at once, and must not depend on the mesh.
    """
    first = tasks[0]
    pieces = jax.tree.map(lambda *xs: jnp.concatenate(xs), *(task.cut() for task in tasks))
    _, rows, cols = first.axes.matrix_shape
    one = Axes((1, rows, cols), outputs=(1,), inputs=(2,), stack=(0,), splits=(1, 1, 1))
    zero = jnp.zeros((), jnp.uint32)
    common = first.arguments.component, altered(first.arguments.leaf, axes=one, seed=(zero, zero))

    # The declared types describe whole slots, not the pieces of them.
    call = first.call._replace(stacked=None, state_type=None)
    step = jax.jit(functools.partial(_step_one_matrix, formula, call))
    with naming(first.batch.names[0]):
        if _draws_noise(step, common, _rows(pieces, 0)):
            return None

    # A product or a factorisation of an m x n matrix costs about min(m, n)^2 (m + n).
    shapes = [x.shape[1:] for x in (pieces.inputs[0], *pieces.state.values())]
    return Job(step, common, pieces, cost=sum(min(shape) ** 2 * sum(shape) for shape in shapes))


def _step_one_matrix(
    formula: Formula, call: Call, common: tuple[Any, Leaf], matrix: _Matrices
) -> Returned:
    component, leaf = common
    inputs, state = _rows((matrix.inputs, matrix.state), None)
    arguments = Arguments(component, inputs, state, leaf, matrix.rate_factor, salts={})
    return _rows(call_formula(formula, call, arguments), 0)


def _draws_noise(step: Callable[..., Returned], common: tuple[Any, Leaf], one: _Matrices) -> bool:
    jaxpr = step.trace(common, one).jaxpr.jaxpr  # pyright: ignore[reportFunctionMemberAccess]
    (_, leaf), _ = jax.tree.structure((common, one)).unflatten(jaxpr.invars)
    return any(outputs_depending_on(jaxpr, leaf.seed))


def _rows(tree: Any, index: int | slice | None) -> Any:
    return jax.tree.map(lambda x: x[index], tree)
