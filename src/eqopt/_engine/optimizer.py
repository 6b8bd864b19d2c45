"""The interface of every optimizer."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, Self, TypeVar, overload

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from .._math import Tree, is_real, show, widened
from .._model.paths import Flat
from . import checks, driver, replicas, sharding, summary, weights
from .objective import objective_of, with_aux
from .part import Part, read_model
from .returns import adopted
from .stack import having, layout_of, map_parts, member
from .tunable import scheduled

Arguments = ParamSpec("Arguments")
Aux = TypeVar("Aux")


class AbstractOptimizer(Part):
    """An immutable PyTree that holds hyperparameters and state, and updates a model.

    To write one, subclass `AbstractRule`, `AbstractTreeRule` or `AbstractWrapper`.
    """

    def step(
        self,
        grads: object,
        params: Tree,
        *,
        value: ArrayLike | None = None,
        weight: ArrayLike | None = None,
    ) -> tuple[Tree, Self]:
        """Apply one gradient, and return the updated model and the updated optimizer.

        It runs compiled outside jit too.

        Args:
            grads: The gradient, as `eqx.filter_grad` or `jax.grad` gives it.
            params: The model.
            value: The loss, for a rule that needs it. Under `LossScale`, the unscaled one.
            weight: This micro-batch's weight in `MultiSteps`, such as its number of tokens.

        Raises:
            TypeError: The gradients, parameters and state disagree, or a part of this
                optimizer needs `descend`.
        """
        layout, model, gradient = layout_of(self), Flat(params), Flat(grads)
        checks.check_order(gradient, model)
        named = layout.read(model)
        opt, grads = sharding.following(self, named), layout.read(gradient)
        grads, value, weight = replicas.averaged(opt, grads, value, weight)
        new, opt = driver.compiled_update(opt, grads, named, value, weight, model.structure, True)
        return layout.write(model, new), opt

    if TYPE_CHECKING:
        # A ParamSpec allows no keyword of ours beside those of the loss.
        @overload
        def descend(
            self,
            loss_fn: Callable[Concatenate[Tree, Arguments], ArrayLike],
            params: Tree,
            *args: Arguments.args,
            **kwargs: Arguments.kwargs,
        ) -> tuple[Tree, Self, Array]: ...
        @overload
        def descend(
            self,
            loss_fn: Callable[..., tuple[ArrayLike, Aux]],
            params: Tree,
            *args: Any,
            has_aux: Literal[True],
            **kwargs: Any,
        ) -> tuple[Tree, Self, tuple[Array, Aux]]: ...
        @overload
        def descend(
            self,
            loss_fn: Callable[..., Any],
            params: Tree,
            *args: Any,
            has_aux: bool,
            **kwargs: Any,
        ) -> tuple[Tree, Self, Any]: ...
        @overload
        def descend(
            self,
            loss_fn: Callable[..., Any],
            params: Tree,
            *args: Any,
            value_and_grad: tuple[Any, Any] | None,
            **kwargs: Any,
        ) -> tuple[Tree, Self, Array]: ...

    def descend(
        self,
        loss_fn: Callable[..., Any],
        params: Tree,
        *args: Any,
        has_aux: bool = False,
        value_and_grad: tuple[Any, Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Tree, Self, Any]:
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
        if not callable(loss_fn):
            raise TypeError(f"loss_fn comes first and must be a function, not {show(loss_fn)}.")
        (model, named), layout = read_model(self, params), self._layout
        named |= {name: jnp.asarray(named[name]) for name in layout.trainable}
        start, scale = layout.pick(named), driver.loss_scale(self)
        objective = objective_of(
            loss_fn, has_aux, lambda fn, x: fn(x, *args, **kwargs), model, layout, start, scale
        )
        objective = replicas.with_mean_loss(self, objective)
        if value_and_grad is not None:
            value, aux = with_aux(value_and_grad[0], has_aux)
            grads = layout.read(Flat(value_and_grad[1]))
            grads, value, _ = replicas.averaged(self, grads, value, None)
        elif having(self, "no_gradient"):
            value, aux = objective.loss(start)
            grads = {name: jnp.zeros_like(x) for name, x in start.items()}
        else:
            (value, aux), grads = objective.raw_value_and_grad(start)

        opt, options = sharding.following(self, named), (model.structure, value_and_grad is None)
        if driver.needs_objective(self):
            new, opt = driver.update(opt, grads, named, value, None, *options, objective)
        else:
            needed = value if having(self, "value") else None
            new, opt = driver.compiled_update(opt, grads, named, needed, None, *options)
        return layout.write(model, new), opt, (value, aux) if has_aux else value

    def eval_params(self, params: Tree) -> Tree:
        """The weights to evaluate with: `params` itself, unless some part averages them."""
        (model, named), layout = read_model(self, params), self._layout
        if not having(self, "averages"):
            return params
        return layout.write(model, driver.evaluation(self, layout.pick(named), model.structure))

    def master_params(self, params: Tree) -> Tree:
        """The model in working precision, with the low bits that are kept beside it."""
        model, named = read_model(self, params)
        frozen = {name: widened(named[name]) for name in self._layout.frozen}
        return self._layout.write(model, frozen | weights.working_params(self, named))

    def observe(self, value: ArrayLike) -> Self:
        """Hand a validation metric, lower being better, to `ReduceOnPlateau`."""
        layout_of(self)
        if not having(self, "listens"):
            raise TypeError(
                f"No part of this {type(self).__name__} listens to observe. "
                "Wrap the optimizer in eqopt.ReduceOnPlateau."
            )
        if not is_real(value) or jnp.shape(value) not in ((), jnp.shape(self.count)):
            raise TypeError(f"observe takes a scalar, a real one, not {show(value)}.")

        def tell(_: str, part: Part) -> Part:
            if not member(part, "listen"):
                return part
            new = member(scheduled(part, part.count), "listen")(widened(value))
            return adopted(part, new, f"{type(part).__name__}.listen")

        return map_parts(self, tell)

    def summary(self) -> str:
        """A row per parameter: shape, role, axes, rule, decayed or frozen, and bytes of state."""
        layout_of(self)
        return summary.table(self)
