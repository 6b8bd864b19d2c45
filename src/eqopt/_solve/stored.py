"""Reuse the value and gradient that a line search ended on."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jaxtyping import PyTree

from .._core import checks
from .._core.annotations import Named, Scalar, checked
from .._core.arrays import is_traced, own_copy
from .._core.objective import widened
from .._core.part import Part, Trait
from .._core.paths import Flat
from .._core.weights import conjugate, nearest_params
from .base import AbstractSearch


@checked
def value_and_grad_from_state(fn: Callable[..., Any]) -> Callable[..., tuple[Scalar, PyTree]]:
    """Like `eqx.filter_value_and_grad`, but reuse what the last line search found.

    `LBFGS` and `Backtracking(..., store_grad=True)` end each step with the loss and its
    gradient at the new parameters. Handing them to the next `descend` saves one
    evaluation a step. That is right only while the loss, its data and the model stay as
    they were, which is why `descend` never does it by itself.

    Args:
        fn: The loss, which returns a real scalar.

    Returns:
        A function `(params, *args, state, **kwargs) -> (value, grads)`, where `state` is
        the optimizer or a tree that holds it. It runs `fn(params, *args, **kwargs)` only
        if no pair is stored yet. The gradient of a frozen parameter is `None`, and the
        value is at least float32. It raises a `KeyError` if `state` holds several line
        searches, and otherwise a `ValueError` if none stores a pair that can be used.

    Example:
        ```python
        opt = eqopt.Backtracking(eqopt.SGD(1.0), store_grad=True).init(model)
        value_and_grad = eqopt.value_and_grad_from_state(loss_fn)
        for _ in range(3):
            pair = value_and_grad(model, batch, state=opt)
            model, opt, loss = opt.descend(loss_fn, model, batch, value_and_grad=pair)
        ```
    """

    def value_and_grad(
        params: PyTree, /, *args: Any, state: PyTree, **kwargs: Any
    ) -> tuple[Scalar, PyTree]:
        search, model = _storing_search(state), Flat(params)
        layout = checks.layout_of(search)
        named = layout.read(model)
        checks.check_params(search, named)

        def evaluate() -> tuple[Scalar, Named]:
            value, grads = jax.value_and_grad(
                lambda trainable: fn(layout.write(model, trainable), *args, **kwargs)
            )(layout.pick(named))
            return widened(value), grads

        value, grads = _stored_or(evaluate, search)
        return value, layout.as_tree(model.structure, grads)

    return value_and_grad


def _stored_or(
    evaluate: Callable[[], tuple[Scalar, Named]], search: AbstractSearch
) -> tuple[Scalar, Named]:
    def recall(dtype: Any) -> tuple[Scalar, Named]:
        grads = {name: conjugate(grad) for name, grad in search._slot("grad").items()}
        return search._value.astype(dtype), nearest_params(search._layout, grads)

    if not is_traced(bits := search._value_bits):
        # Copies, so that the pair and the optimizer can both be donated.
        return jax.tree.map(own_copy, recall(f"float{bits}")) if bits else evaluate()
    # Learning the dtype of the loss and branching share one trace.
    compiled = jax.jit(evaluate)
    dtype = compiled.eval_shape()[0].dtype
    return lax.cond(bits > 0, lambda: recall(dtype), compiled)


def _storing_search(state: PyTree) -> AbstractSearch:
    leaves = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, Part))
    found = [(x, s) for x in leaves if isinstance(x, Part) for s in x._having(Trait.SEARCHES)]
    if len(found) > 1:
        names = ", ".join(type(search).__name__ for _, search in found)
        raise KeyError(f"state holds several line searches ({names}). Pass only one of them.")
    if not found or not found[0][1]._stores_grad():
        raise ValueError(
            "No part of state stores a value and a gradient. "
            "Use LBFGS, or Backtracking(..., store_grad=True)."
        )
    outermost, search = found[0]
    for part in outermost._having(Trait.MOVES_WEIGHTS):
        if part._having(Trait.SEARCHES):
            raise ValueError(
                f"{type(part).__name__} moves the weights after {type(search).__name__} has "
                "stored their value and gradient. Call descend without value_and_grad."
            )
    return search
