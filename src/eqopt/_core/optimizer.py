"""The interface of every optimizer, and the private protocol that they nest by."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, PyTree

from . import checks, sharding, summary, weights
from .annotations import Flag, Named, Scalar, Tree, checked
from .mismatch import complain
from .objective import Context, Objective, Start, widened
from .part import Trait
from .paths import Flat, Structure
from .stateful import Stateful

Opt = TypeVar("Opt", bound="AbstractOptimizer")


class AbstractOptimizer(Stateful):
    """An immutable PyTree that holds hyperparameters and state, and updates a model.

    To write one, subclass `AbstractRule`.
    """

    def step(self: Opt, grads: PyTree, params: Tree) -> tuple[Tree, Opt]:
        """Apply one gradient, and return the updated model and the updated optimizer.

        It runs compiled outside jit too.

        Args:
            grads: The gradient, as `eqx.filter_grad` or `jax.grad` gives it.
            params: The model.

        Raises:
            TypeError: The gradients, parameters and state disagree, or a part of this
                optimizer needs `descend`.
        """
        layout, model, gradient = checks.layout_of(self), Flat(params), Flat(grads)
        checks.check_order(gradient, model)
        named = layout.read(model)
        opt = sharding.following(self, named)
        new, opt = _compiled_update(opt, layout.read(gradient), named, model.structure, True)
        return layout.write(model, new), opt

    @checked
    def descend(
        self: Opt,
        loss_fn: Callable[..., Any],
        params: Tree,
        *args: Any,
        has_aux: bool = False,
        value_and_grad: tuple[Any, Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Tree, Opt, Any]:
        """Take the gradient of `loss_fn(params, *args, **kwargs)` and apply it.

        Args:
            loss_fn: Returns a real scalar. It is traced anew on every call.
            params: The model.
            *args: Passed on to `loss_fn`.
            has_aux: `loss_fn` returns `(loss, aux)`.
            value_and_grad: What `eqx.filter_value_and_grad(loss_fn)` would return here,
                if the caller has it already.
            **kwargs: Passed on to `loss_fn`.

        Returns:
            The updated model, the updated optimizer, and the loss before the step, which
            is `(loss, aux)` with `has_aux`.
        """
        layout, model = checks.layout_of(self), Flat(params)
        named = layout.read(model)
        checks.check_params(self, named)
        named |= {name: jnp.asarray(named[name]) for name in layout.trainable}

        def loss(trainable: Named) -> tuple[Any, Any]:
            return _with_aux(loss_fn(layout.write(model, trainable), *args, **kwargs), has_aux)

        outer_loss = sharding.as_the_caller_sees_it(loss, layout.pick(named))
        objective = Objective(outer_loss, layout, self._loss_scale())
        if value_and_grad is None:
            (value, aux), grads = objective.raw_value_and_grad(layout.pick(named))
        else:
            value, aux = _with_aux(value_and_grad[0], has_aux)
            grads = layout.read(Flat(value_and_grad[1]))

        opt, scaled = sharding.following(self, named), value_and_grad is None
        if self._having(Trait.NEEDS_LOSS):
            new, opt = _update(opt, grads, named, model.structure, scaled, objective, value)
        else:
            new, opt = _compiled_update(opt, grads, named, model.structure, scaled)
        return layout.write(model, new), opt, (value, aux) if has_aux else value

    def eval_params(self, params: Tree) -> Tree:
        """The weights to evaluate with: `params` itself, unless some part averages them."""
        layout, model = checks.layout_of(self), Flat(params)
        named = layout.read(model)
        checks.check_params(self, named)
        if not self._having(Trait.AVERAGES):
            return params
        return layout.write(model, _compiled_evaluation(self, layout.pick(named)))

    @checked
    def observe(self: Opt, value: ArrayLike) -> Opt:
        """Hand a validation metric, lower being better, to `ReduceOnPlateau`."""
        checks.layout_of(self)
        if not self._having(Trait.LISTENS):
            raise TypeError(
                f"No part of this {type(self).__name__} listens to observe. "
                "Wrap the optimizer in eqopt.ReduceOnPlateau."
            )
        if jnp.shape(value) not in ((), jnp.shape(self.count)):
            raise TypeError(f"observe takes a scalar, not an array of shape {jnp.shape(value)}.")
        return self._map_parts(
            lambda _, part: part._observe(value) if part._traits() & Trait.LISTENS else part
        )

    def summary(self) -> str:
        """A row per parameter: shape, role, rule, decayed or frozen, and bytes of state."""
        checks.layout_of(self)
        optimizers = (part for _, part in self._walk() if isinstance(part, AbstractOptimizer))
        # Inner parts come later, and overwrite those around them.
        rules = {name: type(opt).__name__ for opt in optimizers for name in opt._plan.specs}
        return summary.table(self, rules)

    # An update has three phases. Each runs through the whole stack before the next, so
    # a guard sees the final gradient and an average the final weights, in any nesting.
    # Their dicts hold the trainable parameters only, in at least float32.

    def _gradient(self, grads: Named, params: Named, objective: Objective) -> Named:
        """Phase 1: settle which gradient to apply."""
        for inner in self._inners():
            grads = grads | inner._gradient(
                inner._layout.pick(grads), inner._layout.pick(params), objective
            )
        return grads

    @abc.abstractmethod
    def _apply(self, grads: Named, params: Named, context: Context) -> tuple[Named, Self, Flag]:
        """Phase 2: the new weights and state, and whether an update happened."""

    def _record(self, params: Named, applied: Flag) -> Self:
        """Phase 3: take note of the weights that the user gets."""

        def record(_: str, child: Any) -> Any:
            is_listener = child._having(Trait.AVERAGES)
            return child._record(child._layout.pick(params), applied) if is_listener else child

        return self._map_children(record)

    def _evaluation(self, params: Named) -> Named:
        for inner in self._inners():
            params = params | inner._evaluation(inner._layout.pick(params))
        return params

    def _feasible(self, params: Named) -> Named:
        """`params` within the constraints that this optimizer and those in it promise."""
        for inner in self._inners():
            params = params | inner._feasible(inner._layout.pick(params))
        return params

    def _inners(self) -> list["AbstractOptimizer"]:
        return [x for x in self._children().values() if isinstance(x, AbstractOptimizer)]

    def _loss_scale(self) -> Scalar | None:
        return next((part._scale for part in self._having(Trait.SCALES_LOSS)), None)

    def _as_outermost(self) -> Self:
        return self._with(_remainder=weights.fresh_remainder(self._layout))


def _update(
    opt: Opt,
    grads: Named,
    params: Named,
    structure: Structure,
    scaled: bool,
    objective: Objective | None = None,
    value: Any = None,
) -> tuple[Named, Opt]:
    """One update. `scaled` says that `grads` carry the factor of a `LossScale`."""
    _check(opt, grads, params, has_loss=objective is not None)
    layout = opt._layout

    def update(opt: Opt, raw_grads: Named, stored: Named, value: Any) -> tuple[Named, Opt]:
        grads = weights.working_grads(layout, raw_grads, opt._loss_scale() if scaled else None)
        params, context = weights.working_params(opt, stored), Context(structure)
        checks.check_types(opt, grads, params)
        if objective is not None:
            inside = dataclasses.replace(objective, scale=opt._loss_scale())
            context = Context(structure, start=Start(inside, widened(value), grads))
            grads = opt._gradient(grads, params, inside)
        params, opt, applied = opt._apply(grads, params, context)
        return weights.stored_params(opt._record(params, applied), params, stored, applied)

    return sharding.keeping_shardings(update, opt, layout.pick(grads), layout.pick(params), value)


_compiled_update = jax.jit(_update, static_argnums=(3, 4), inline=True)


@jax.jit
def _compiled_evaluation(opt: AbstractOptimizer, params: Named) -> Named:
    def evaluate(opt: AbstractOptimizer, params: Named) -> Named:
        averaged = opt._evaluation(weights.working_params(opt, params))
        return weights.nearest_params(opt._layout, opt._feasible(averaged))

    checks.check_state(opt)
    return sharding.same_shardings(evaluate, params, opt, params)


def _check(opt: AbstractOptimizer, grads: Named, params: Named, has_loss: bool) -> None:
    if not has_loss and (parts := opt._having(Trait.NEEDS_LOSS)):
        raise TypeError(
            f"{type(parts[0]).__name__} evaluates the loss itself, so step cannot run it. "
            "Call model, opt, loss = opt.descend(loss_fn, model, *args) instead."
        )
    checks.check_params(opt, params)
    checks.check_grads(opt, grads)
    checks.check_state(opt)
    complain(
        "Only the outermost optimizer can step half-precision weights",
        (name for name in opt._layout.compensated if name not in opt._remainder),
        "Step the optimizer that init returned, or init this one by itself.",
    )


def _with_aux(returned: Any, has_aux: bool) -> tuple[Any, Any]:
    is_pair = isinstance(returned, tuple | list) and len(returned) == 2
    if is_pair != has_aux:
        raise TypeError(
            "With has_aux=True the loss must come as a pair, (loss, aux)."
            if has_aux
            else "The loss came as a pair. Pass has_aux=True if that is (loss, aux)."
        )
    return tuple(returned) if has_aux else (returned, None)
