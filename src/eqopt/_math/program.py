"""A traced function as a PyTree, so that jit compiles equal computations only once."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_jaxpr
from jax.extend.core import Jaxpr, Var

from .arrays import is_inexact, is_traced

_WITH_RULES = {"custom_jvp_call", "custom_vjp_call"}
_ORDERS = 2  # solvers take first and second derivatives
_LARGEST_READ = 1024  # entries. A larger JAX array is compared by identity.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Program:
    """A function of arrays. The arrays that it closed over are leaves, and its code is static.

    Caching by the function itself would miss a new lambda, and would go stale when a global that
    it reads changes. Tracing it each time and comparing the code does neither.
    """

    constants: list
    code: "_Code" = dataclasses.field(metadata={"static": True})

    @classmethod
    def trace(cls, function: Callable[..., Any], *args: Any) -> Self:
        # JAX would reuse its last trace of a function that it has seen before.
        traced, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
        return cls(list(traced.consts), _Code(traced.jaxpr, jax.tree.structure(shapes)))

    def __call__(self, *args: Any) -> Any:
        return self.code.outputs.unflatten(self.code.run(self.constants, *jax.tree.leaves(args)))


class Same:
    """Holds any object as static data. One that cannot be hashed equals only itself."""

    def __init__(self, held: Any):
        self.held = held
        try:
            hash(held)
            self._key: Hashable = type(held), held
        except TypeError:
            self._key = id(held)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


class _Code:
    """A jaxpr that equals any other with the same equations."""

    def __init__(self, jaxpr: Jaxpr, outputs: Any):
        self.jaxpr = jaxpr
        self.outputs = outputs

    @functools.cached_property
    def run(self) -> Callable[..., list]:
        """Under jit, so that the many places where a solver calls it share their derivatives."""
        return jax.jit(functools.partial(eval_jaxpr, self.jaxpr))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, _Code) and self._key == other._key)

    def __hash__(self) -> int:
        return hash((len(self.jaxpr.eqns), self.outputs))

    @functools.cached_property
    def _key(self) -> Hashable:
        reader = _Reader()
        keys = [self.outputs, reader.jaxpr_key(self.jaxpr)]
        # A custom derivative is a Python function, new in each trace. So compare what it computes.
        jaxpr, constants = self.jaxpr, None
        for _ in range(_ORDERS):
            if not reader.has_rules:
                break
            derivative = _derivative(jaxpr, constants)
            if derivative is None:
                return object()  # which equals nothing else, so this is compiled afresh
            reader = _Reader()
            keys.append(reader.key(derivative))
            jaxpr, constants = derivative.jaxpr, derivative.consts
        return tuple(keys)


class _Reader:
    """Turns a jaxpr into nested tuples that can be compared. Variables are numbered in order."""

    def __init__(self) -> None:
        self.has_rules = False

    def jaxpr_key(self, jaxpr: Jaxpr) -> Hashable:
        numbers: dict[Var, int] = {}

        def defined(variable: Var) -> Hashable:
            numbers[variable] = len(numbers)
            return variable.aval

        def used(atom: Any) -> Hashable:
            if isinstance(atom, Var):
                return numbers[atom]
            return atom.aval, self.key(atom.val)

        key: list[Hashable] = [tuple(map(defined, (*jaxpr.constvars, *jaxpr.invars)))]
        for equation in jaxpr.eqns:
            inputs = tuple(map(used, equation.invars))
            outputs = tuple(map(defined, equation.outvars))
            key.append((equation.primitive, self._settings(equation), inputs, outputs))
        return *key, tuple(map(used, jaxpr.outvars))

    def key(self, value: Any) -> Hashable:
        if hasattr(value, "eqns"):
            constants = getattr(value, "consts", ())
            return self.jaxpr_key(getattr(value, "jaxpr", value)), self.key(constants)
        if isinstance(value, tuple | list):
            return tuple(map(self.key, value))
        if _is_readable(value):
            array = np.asarray(value)
            return array.dtype, array.shape, array.tobytes()
        return Same(value)

    def _settings(self, equation: Any) -> Hashable:
        if equation.primitive.name in _WITH_RULES:
            self.has_rules = True
            return self.key(equation.params["call_jaxpr"])
        return tuple((name, self.key(value)) for name, value in equation.params.items())


def _is_readable(value: Any) -> bool:
    if isinstance(value, jax.Array):
        is_numbers = not jnp.issubdtype(value.dtype, jax.dtypes.extended)
        return is_numbers and not is_traced(value) and value.size <= _LARGEST_READ
    is_numpy = hasattr(value, "__array__") and not isinstance(value, type)
    return is_numpy or isinstance(value, float | complex)


def _derivative(jaxpr: Jaxpr, constants: list | None) -> Any:
    """The jaxpr of a derivative in any mode, or `None`. Unknown constants become arguments."""
    variables = [*jaxpr.constvars, *jaxpr.invars] if constants is None else jaxpr.invars
    inputs = [_outline(variable.aval) for variable in variables]

    def function(*inputs: Any) -> list:
        known = [*(constants or ()), *inputs]
        split = len(jaxpr.constvars)
        return list(filter(is_inexact, eval_jaxpr(jaxpr, known[:split], *known[split:])))

    def of_floats(inputs: tuple) -> tuple[Callable[[list], list], list]:
        def call(floats: list) -> list:
            remaining = iter(floats)
            return function(*(next(remaining) if is_inexact(x) else x for x in inputs))

        return call, list(filter(is_inexact, inputs))

    def reverse(*inputs: Any) -> Any:
        outputs, pullback = jax.vjp(*of_floats(inputs))
        return pullback(outputs)

    def forward(*inputs: Any) -> Any:
        call, floats = of_floats(inputs)
        return jax.jvp(call, (floats,), (floats,))

    for derivative in (reverse, forward):
        try:
            return jax.make_jaxpr(derivative)(*inputs)
        except Exception:  # a rule may refuse, in any way, inputs that no solver will vary
            continue
    return None


def _outline(aval: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
