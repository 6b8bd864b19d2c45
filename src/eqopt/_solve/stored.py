"""Reuse the value and gradient that a line search ended on."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jaxtyping import PyTree

from .._engine.context import Context
from .._engine.part import Part, read_model
from .._engine.stack import having, is_part
from .._engine.weights import nearest_params
from .._math import Named, Scalar, conjugate, is_traced, own_copy, widened
from .._math.types import checked
from .._search.base import AbstractSearch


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
        search = _storing_search(state)
        (model, named), layout = read_model(search, params), search._layout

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
        grads = {
            name: conjugate(grad)
            for name, grad in Context(search, search.count).slot(search, "grad").items()
        }
        return search._value.astype(dtype), nearest_params(search._layout, grads)

    if not is_traced(bits := search._value_bits):
        # Copies, so that the pair and the optimizer can both be donated.
        return jax.tree.map(own_copy, recall(f"float{bits}")) if bits else evaluate()
    # Learning the dtype of the loss and branching share one trace.
    compiled = jax.jit(evaluate)
    dtype = compiled.eval_shape()[0].dtype
    return lax.cond(bits > 0, lambda: recall(dtype), compiled)


def _storing_search(state: PyTree) -> AbstractSearch:
    leaves = jax.tree.leaves(state, is_leaf=is_part)
    found = [(x, s) for x in leaves if isinstance(x, Part) for s in having(x, "searches")]
    if len(found) > 1:
        names = ", ".join(type(search).__name__ for _, search in found)
        raise KeyError(f"state holds several line searches ({names}). Pass only one of them.")
    if not found or not getattr(found[0][1], "store_grad", isinstance(found[0][1], AbstractSearch)):
        raise ValueError(
            "No part of state stores a value and a gradient. "
            "Use LBFGS, or Backtracking(..., store_grad=True)."
        )
    outermost, search = found[0]
    for part in having(outermost, "moves_weights"):
        if having(part, "searches"):
            raise ValueError(
                f"{type(part).__name__} moves the weights after {type(search).__name__} has "
                "stored their value and gradient. Call descend without value_and_grad."
            )
    return search
