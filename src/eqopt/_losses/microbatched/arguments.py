"""Cut the arguments of a loss into micro-batches."""

import functools
import inspect
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from ..._devices.slices import stacked_slices
from ..._math import is_array, show
from ..._math.lists import is_list_of_numbers
from ..._model.variables import is_state_variable


class Run(NamedTuple):
    """A run of `count` micro-batches of one `size`. Each array's first axis runs over them."""

    arrays: list[Array]
    count: int  # pyright: ignore[reportIncompatibleMethodOverride]
    size: int


def is_state(x: object) -> bool:
    return isinstance(x, eqx.nn.State)


class Arguments:
    """The loss's arguments after the model, sorted into batched arrays, keys, states and the rest.

    Attributes:
        length: The number of examples.
        states: Each `eqx.nn.State` among the arguments.
    """

    def __init__(self, loss_fn: Callable[..., Any], args: tuple, kwargs: dict, in_axes: PyTree):
        found, self._structure = jax.tree.flatten_with_path((args, kwargs), is_leaf=_is_one_leaf)
        self._leaves = [leaf for _, leaf in found]
        # These three are by position among the leaves.
        self._batch_axes: dict[int, int] = {}
        self._keys: list[int] = []
        self._states = [i for i, leaf in enumerate(self._leaves) if is_state(leaf)]

        lengths = {}
        axes = _axis_of_each_leaf(loss_fn, args, kwargs, in_axes)
        self._leaves = _with_lists_as_arrays(self._leaves, axes)
        for i, ((path, _), leaf, axis) in enumerate(zip(found, self._leaves, axes, strict=True)):
            if not is_array(leaf) or _is_text(leaf):
                continue
            root = "args" if path[0].idx == 0 else "kwargs"
            name = root + jax.tree_util.keystr(path[1:])
            if axis is not None and leaf.ndim > 0:
                self._batch_axes[i] = _checked_axis(name, leaf, axis)
                lengths[name] = leaf.shape[axis]
            elif jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                self._keys.append(i)
            elif leaf.dtype == np.uint32 and leaf.shape == (2,):
                raise TypeError(
                    f"{name} looks like a raw random key, which would give every micro-batch the "
                    "same noise. Pass jax.random.wrap_key_data(key), or make it with "
                    "jax.random.key. If it is no key, give it another dtype."
                )
        self.length = _common_length(lengths)
        self.states = [self._leaves[i] for i in self._states]

    def cut(self, size: int) -> list[Run]:
        """The full micro-batches, and then the shorter last one if there is one."""
        size = min(size, self.length)
        full, left_over = divmod(self.length, size)
        keys = [_split(self._leaves[i], full + (left_over > 0)) for i in self._keys]

        def run(first: int, count: int, own_size: int) -> Run:
            arrays = [
                stacked_slices(self._leaves[i], axis, first * size, count, own_size)
                for i, axis in self._batch_axes.items()
            ]
            return Run(arrays + [x[first : first + count] for x in keys], count, own_size)

        runs = [run(0, full, size)]
        if left_over:
            runs.append(run(full, 1, left_over))
        return runs

    def outline(self, function: Callable[..., Any]) -> Any:
        """What a function would return for the whole batch, with shapes in place of arrays."""
        arrays = [self._leaves[i] for i in (*self._batch_axes, *self._keys)]
        return eqx.filter_eval_shape(functools.partial(self.call, function), arrays, self.states)

    def call(self, function: Callable[..., Any], arrays: list[Array], states: list) -> Any:
        """Call a function with one micro-batch's arrays and states, and the shared arguments."""
        leaves = list(self._leaves)
        positions = [*self._batch_axes, *self._keys, *self._states]
        for i, leaf in zip(positions, [*arrays, *states], strict=True):
            leaves[i] = leaf
        args, kwargs = self._structure.unflatten(leaves)
        return function(*args, **kwargs)


def _is_one_leaf(x: object) -> bool:
    """Whether a node is treated as a whole, although JAX would flatten it further."""
    return is_state(x) or is_state_variable(x) or is_list_of_numbers(x)


def _is_text(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind in "OSU"


def _is_foreign_array(x: object) -> bool:
    return hasattr(type(x), "__array__") and not is_array(x) and not is_state_variable(x)


def _with_lists_as_arrays(leaves: list[Any], axes: list[Any]) -> list[Any]:
    """A list with an item for each example is a part of the batch. Any other list is shared.

    Another library's array, such as a column of pandas, becomes one of NumPy's.
    """
    leaves = [
        np.asarray(leaf) if axis is not None and _is_foreign_array(leaf) else leaf
        for leaf, axis in zip(leaves, axes, strict=True)
    ]
    lengths = set()
    for leaf, axis in zip(leaves, axes, strict=True):
        if is_array(leaf) and isinstance(axis, int) and -leaf.ndim <= axis < leaf.ndim:
            lengths.add(leaf.shape[axis])
    converted = []
    for leaf, axis in zip(leaves, axes, strict=True):
        is_batch = axis == 0 and is_list_of_numbers(leaf) and lengths <= {len(leaf)}
        converted.append(np.asarray(leaf) if is_batch else leaf)
    return converted


def _axis_of_each_leaf(
    loss_fn: Callable[..., Any], args: tuple, kwargs: dict, in_axes: PyTree
) -> list[Any]:
    of_args, of_kwargs = in_axes, in_axes
    if isinstance(in_axes, tuple | list):
        of_args, of_kwargs = tuple(in_axes), dict.fromkeys(kwargs, 0)
        if kwargs and len(in_axes) > len(args):
            # An argument keeps its entry when it is passed by keyword.
            names = list(inspect.signature(loss_fn).parameters)
            by_name = dict(zip(names[len(args) :], in_axes[len(args) :], strict=False))
            if by_name.keys() <= kwargs.keys() and len(names) >= len(in_axes):
                of_args, of_kwargs = of_args[: len(args)], of_kwargs | by_name

    axes = []

    def spread(axis: Any, subtree: PyTree) -> None:
        axes.extend([axis] * len(jax.tree.leaves(subtree, is_leaf=_is_one_leaf)))

    try:
        jax.tree.map(spread, (of_args, of_kwargs), (args, kwargs), is_leaf=lambda x: x is None)
    except ValueError as error:
        raise ValueError(
            f"in_axes={in_axes!r} does not fit the {len(args)} positional arguments after the "
            "model. Give one integer, or a tuple with an entry for each of those arguments."
        ) from error
    return axes


def _checked_axis(name: str, array: Any, axis: Any) -> int:
    if not isinstance(axis, numbers.Integral) or isinstance(axis, bool):
        raise TypeError(f"in_axes must hold integers and None, not {show(axis)}.")
    if not -array.ndim <= int(axis) < array.ndim:
        raise ValueError(f"in_axes asks for axis {axis} of {name}, of shape {array.shape}.")
    return int(axis) % array.ndim


def _common_length(lengths: dict[str, int]) -> int:
    if not lengths:
        raise ValueError(
            "microbatched found no batch to cut. Pass the batch as arrays after the model, with "
            "in_axes giving their batch axis."
        )
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        hint = ""
        if 2 in lengths.values():  # the length of a key from jax.random.PRNGKey
            hint = " Wrap a raw random key in jax.random.wrap_key_data."
        raise ValueError(
            f"The arguments after the model have unequal batch lengths: {listed}. Give in_axes "
            f"a None for each one that all micro-batches share.{hint}"
        )
    (length,) = set(lengths.values())
    if length == 0:
        raise ValueError("The batch is empty, so its mean loss is undefined.")
    return length


def _split(keys: PRNGKeyArray, count: int) -> PRNGKeyArray:
    """`count` keys for each of `keys`, along a new first axis."""
    split = functools.partial(jax.random.split, num=count)
    for _ in range(keys.ndim):
        split = jax.vmap(split, out_axes=1)
    return split(keys)
