"""Reuse the value and gradient that a line search ended on."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jaxtyping import PyTree

from ..._engine.checks import read_model
from ..._engine.step.context import StepContext
from ..._engine.weights import nearest_params
from ..._math import Named, Scalar, conjugate, is_traced, own_copy, widened
from ..._math.types import checked
from ..._model.layout import Layout
from ..._protocol.component import setup_of
from ..._protocol.nesting import having, is_component
from ..solver import AbstractSolver, Evaluation


@checked
def value_and_grad_from_state(fn: Callable[..., Any]) -> Callable[..., tuple[Scalar, PyTree]]:
    """Like `eqx.filter_value_and_grad`, but reuse what the last line search found.

    `LBFGS` and `Backtracking(..., store_grad=True)` end each step with the loss and its
    gradient at the new parameters. Passing them to the next `descend` saves one
    evaluation per step. That is correct only if the loss, its data and the model have not
    changed in between, so `descend` never does it by itself.

    Args:
        fn: The loss, which returns a real scalar.

    Returns:
        A function `(params, *args, state, **kwargs) -> (value, grads)`, where `state` is
        the optimizer or a tree that holds it. It runs `fn(params, *args, **kwargs)` only
        if nothing is stored yet. The gradient of a frozen parameter is `None`, and the
        value is at least float32. It raises a `KeyError` if `state` holds several line
        searches, and a `ValueError` if none stores a usable value and gradient.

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
        solver, stored = _stored_evaluation(state)
        model, named = read_model(solver, params)
        layout = setup_of(solver).layout

        def evaluate() -> tuple[Scalar, Named]:
            value, grads = jax.value_and_grad(
                lambda trainable: fn(layout.write(model, trainable), *args, **kwargs)
            )(layout.pick(named))
            return widened(value), grads

        value, grads = _stored_or(evaluate, stored, layout)
        return value, layout.as_tree(model.structure, grads)

    return value_and_grad


def _stored_or(
    evaluate: Callable[[], tuple[Scalar, Named]], stored: Evaluation, layout: Layout
) -> tuple[Scalar, Named]:
    def recall(dtype: Any) -> tuple[Scalar, Named]:
        grads = {name: conjugate(grad) for name, grad in stored.grads.items()}
        return stored.value.astype(dtype), nearest_params(layout, grads)

    if is_traced(stored.is_valid):
        # Under jit, the loss is traced only once, both for its dtype and for the branch.
        compiled = jax.jit(evaluate)
        value, _ = compiled.eval_shape()
        return lax.cond(stored.is_valid, lambda: recall(value.dtype), compiled)
    if not stored.is_valid:
        return evaluate()
    # Return copies, so that they and the optimizer can both be donated.
    return jax.tree.map(own_copy, recall(stored.value.dtype))


def _stored_evaluation(state: PyTree) -> tuple[AbstractSolver, Evaluation]:
    """The one line search in `state`, and the value and gradient where its last step ended."""
    stacks = filter(is_component, jax.tree.leaves(state, is_leaf=is_component))
    found = [(stack, search) for stack in stacks for search in having(stack, "searches")]
    if len(found) > 1:
        names = ", ".join(type(search).__name__ for _, search in found)
        raise KeyError(f"state holds several line searches ({names}). Pass only one of them.")
    for stack, search in found:
        stored = None
        if isinstance(search, AbstractSolver):
            stored = search.last_evaluation(StepContext(search, search.count))
        if stored is None or stored.grads_are_from_start:
            continue
        for wrapper in having(stack, "moves_weights"):
            if having(wrapper, "searches"):
                raise ValueError(
                    f"{type(wrapper).__name__} moves the weights after {type(search).__name__} has "
                    "stored their value and gradient. Call descend without value_and_grad."
                )
        return search, stored
    raise ValueError(
        "No optimizer in state stores a value and a gradient. "
        "Use LBFGS, or Backtracking(..., store_grad=True)."
    )
