"""Find the gradients that are zero outside a few rows, and compute those rows alone.

JAX computes the gradient of a lookup by adding rows into an array of zeros. This module evaluates
the gradient's jaxpr unchanged, and notes for each such array which rows were added to it. If the
caller then uses only the rows, the dense array is dead code, and XLA never computes it.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jaxtyping import Array, Inexact, Int

from .jaxprs import scan_inputs
from .types import Named


class Rows(NamedTuple):
    """Rows to add into a table of zeros. An index of the table's length stands for no row."""

    indices: Int[Array, " rows"]
    values: Inexact[Array, "rows ..."]


class _Carried:
    """Stands for the rows that the earlier iterations of a `scan` have added."""


Terms = tuple[Rows | _Carried, ...] | None
"""What an array is the sum of: `()` if it is all zeros, and `None` if that is not known."""


class _Value(NamedTuple):
    array: Any
    terms: Terms = None


def with_row_gradients(
    value_and_grad: Callable[[Named], tuple[Any, Named]], params: Named, tables: Collection[str]
) -> tuple[Any, Named, dict[str, Rows]]:
    """`value_and_grad(params)`, and the rows of each table whose gradient has only a few.

    The indices of a table's rows are distinct and sorted.
    """
    traced, outline, static = eqx.filter_make_jaxpr(value_and_grad)(params)
    interpreter = _Interpreter({params[name].shape for name in tables})
    inputs = map(_Value, [*traced.consts, *jax.tree.leaves(params)])
    outputs = interpreter.run(traced.jaxpr, list(inputs))

    structure = jax.tree.structure(outline)
    value, grads = eqx.combine(structure.unflatten([x.array for x in outputs]), static)
    _, annotated = structure.unflatten(outputs)
    rows = {}
    for name in tables:
        terms, length = annotated[name].terms, len(params[name])
        if terms and 0 < sum(len(term.indices) for term in terms) < length:
            rows[name] = _summed(terms, length, grads[name].dtype)
    return value, grads, rows


def _summed(terms: Sequence[Rows], length: int, dtype: np.dtype) -> Rows:
    """Sum the rows with equal indices. The result is padded with zeros to a fixed length."""
    with jax.numpy_dtype_promotion("standard"):
        indices, values = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *terms)
    ordered = jnp.sort(indices, stable=False)
    is_first = jnp.diff(ordered, prepend=np.array(-1, ordered.dtype)) != 0
    distinct = jnp.sort(jnp.where(is_first, ordered, length), stable=False)
    places = jnp.searchsorted(distinct, indices)
    places = jnp.where(indices < length, places, len(indices))
    sums = jnp.zeros_like(values).at[places].add(values, mode="drop")
    return Rows(distinct, sums.astype(dtype))


class _Interpreter:
    """Evaluates a jaxpr, and follows the arrays that have the shape of a table."""

    def __init__(self, shapes: set[tuple[int, ...]]):
        self._shapes = shapes

    def run(self, jaxpr: Jaxpr, inputs: list[_Value]) -> list[_Value]:
        """`inputs` are the jaxpr's constants, and then its arguments."""
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

        def read(atom: Any) -> _Value:
            if not isinstance(atom, Literal):
                return values[atom]
            is_zero = np.shape(atom.val) == () and atom.val == 0
            return _Value(atom.val, () if is_zero else None)

        for equation in jaxpr.eqns:
            source = equation.source_info
            names = source_info_util.current_name_stack() + source.name_stack
            with source_info_util.user_context(source.traceback, name_stack=names):
                results = self._apply(equation, [read(atom) for atom in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _apply(self, equation: JaxprEqn, inputs: list[_Value]) -> list[_Value]:
        primitive, params = equation.primitive, equation.params
        makes_a_table = any(
            getattr(x.aval, "shape", None) in self._shapes for x in equation.outvars
        )
        if makes_a_table and primitive.name == "jit":
            return self._call(params["jaxpr"], inputs)
        if makes_a_table and primitive.name == "remat2" and params["differentiated"]:
            return self._recompute(params["jaxpr"], inputs)
        if makes_a_table and primitive.name == "scan":
            return self._scan(params, inputs)

        with equation.ctx.manager:
            arrays = [x.array for x in inputs]
            result = primitive.bind(*arrays, **primitive.get_bind_params(params))
        if primitive.multiple_results:
            return [_Value(array) for array in result]
        rule = _RULES.get(primitive.name) if makes_a_table else None
        return [_Value(result, rule(params, *inputs) if rule else None)]

    def _call(self, closed: Any, inputs: list[_Value]) -> list[_Value]:
        return self.run(closed.jaxpr, [*map(_Value, closed.consts), *inputs])

    def _recompute(self, jaxpr: Jaxpr, inputs: list[_Value]) -> list[_Value]:
        """The backward pass of `jax.checkpoint`, whose barrier stops XLA from reusing values."""
        arrays = lax.optimization_barrier([x.array for x in inputs if not self._is_table(x)])
        behind = iter(arrays)
        return self.run(jaxpr, [x if self._is_table(x) else _Value(next(behind)) for x in inputs])

    def _is_table(self, value: _Value) -> bool:
        return np.shape(value.array) in self._shapes

    def _scan(self, params: dict[str, Any], inputs: list[_Value]) -> list[_Value]:
        """A scan whose iterations add rows to their carry gives the rows of all of them."""
        constants, starts, slices = scan_inputs(params, inputs)

        def iteration(carry: list[Any], sliced: list[Any]) -> tuple[list[Any], Any]:
            earlier = [_Carried() for _ in carry]
            carried = [_Value(array, (mark,)) for array, mark in zip(carry, earlier, strict=True)]
            fixed = [_Value(x.array) for x in constants]
            outputs = self._call(params["jaxpr"], [*fixed, *carried, *map(_Value, sliced)])
            added = list(map(_added_to, earlier, outputs))
            arrays = [x.array for x in outputs]
            return arrays[: len(carry)], (arrays[len(carry) :], added)

        ends, (stacked, added) = lax.scan(
            iteration,
            [x.array for x in starts],
            [x.array for x in slices],
            length=params["length"],
            reverse=params["reverse"],
            unroll=params["unroll"],
        )
        results = []
        for start, end, rows in zip(starts, ends, added, strict=True):
            if start.terms is None or rows is None:
                results.append(_Value(end))
            else:
                rows = jax.tree.map(lambda x: lax.collapse(x, 0, 2), rows)
                results.append(_Value(end, (*start.terms, *rows)))
        return results + [_Value(array) for array in stacked]


def _added_to(earlier: _Carried, value: _Value) -> list[Rows] | None:
    """The rows that make `value` out of `earlier`, if it is such a sum."""
    terms = value.terms or ()
    if [term for term in terms if isinstance(term, _Carried)] != [earlier]:
        return None
    return [term for term in terms if isinstance(term, Rows)]


# Each rule gives the terms of a primitive's result, or None if they are not known.


def _signed(indices: Array, length: int) -> Array:
    """Cast to the default integer type, so that an index beyond the table stays beyond it."""
    return jnp.minimum(indices, min(length, jnp.iinfo(indices.dtype).max)).astype(int)


def _broadcast(params: dict[str, Any], operand: _Value, *_: _Value) -> Terms:
    return () if operand.terms == () else None


def _add(params: dict[str, Any], a: _Value, b: _Value) -> Terms:
    if a.terms is None or b.terms is None or np.shape(a.array) != np.shape(b.array):
        return None
    return a.terms + b.terms


def _convert(params: dict[str, Any], operand: _Value) -> Terms:
    """Rows are never narrowed here. In bfloat16, the sum of a frequent row would stop growing."""
    old, new = jnp.result_type(operand.array), params["new_dtype"]
    is_real_to_real = jnp.issubdtype(old, jnp.floating) and jnp.issubdtype(new, jnp.floating)
    if operand.terms is None or not is_real_to_real:
        return None
    converted = []
    for term in operand.terms:
        if isinstance(term, _Carried):
            return None
        with jax.numpy_dtype_promotion("standard"):
            wider = jnp.promote_types(term.values.dtype, new)
        converted.append(Rows(term.indices, term.values.astype(wider)))
    return tuple(converted)


def _scatter_add(params: dict[str, Any], table: _Value, where: _Value, updates: _Value) -> Terms:
    """The gradient of indexing with an array."""
    dims, indices = params["dimension_numbers"], jnp.asarray(where.array)
    if table.terms is None or dims.operand_batching_dims:
        return None
    if 0 not in dims.scatter_dims_to_operand_dims:
        return None
    if 0 not in dims.inserted_window_dims and updates.array.shape[dims.update_window_dims[0]] != 1:
        return None  # each update spans several rows

    length, *row_shape = table.array.shape
    component = dims.scatter_dims_to_operand_dims.index(0)
    rows = _signed(indices[..., component].ravel(), length)
    if params["mode"] == lax.GatherScatterMode.CLIP:
        rows = jnp.clip(rows, 0, length - 1)
    rows = jnp.where((rows >= 0) & (rows < length), rows, length)

    # The same scatter, with each update sent to a row of its own.
    count = math.prod(indices.shape[:-1])
    own_rows = jnp.arange(count).reshape(indices.shape[:-1])
    indices = indices.astype(own_rows.dtype).at[..., component].set(own_rows)
    zeros = jnp.zeros((count, *row_shape), table.array.dtype)
    values = lax.scatter_add(zeros, indices, updates.array, dims, mode=params["mode"])
    return (*table.terms, Rows(rows, values))


def _update_slice(params: dict[str, Any], table: _Value, update: _Value, *starts: _Value) -> Terms:
    """The gradient of indexing with a scalar, and of `lax.dynamic_slice`."""
    if table.terms != ():
        return None
    length, *row_shape = table.array.shape
    count = len(update.array)
    first, *others = (jnp.asarray(start.array) for start in starts)
    zeros = jnp.zeros((count, *row_shape), table.array.dtype)
    values = lax.dynamic_update_slice_p.bind(zeros, update.array, jnp.zeros_like(first), *others)
    return (Rows(jnp.clip(_signed(first, length), 0, length - count) + jnp.arange(count), values),)


def _pad(params: dict[str, Any], operand: _Value, padding: _Value) -> Terms:
    """The gradient of a slice with fixed ends."""
    (before, after, between), *others = params["padding_config"]
    if padding.terms != () or min(before, after) < 0:
        return None
    indices = before + (between + 1) * jnp.arange(len(operand.array))
    return (Rows(indices, lax.pad(operand.array, padding.array, [(0, 0, 0), *others])),)


_RULES: dict[str, Callable[..., Terms]] = {
    "add": _add,
    "add_any": _add,
    "broadcast_in_dim": _broadcast,
    "convert_element_type": _convert,
    "dynamic_update_slice": _update_slice,
    "pad": _pad,
    "scatter-add": _scatter_add,
}
