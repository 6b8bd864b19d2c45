"""The interface of every optimizer."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, Self, TypeVar, overload

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from .._engine import checks, sharding, weights
from .._engine.checks import read_model
from .._engine.inspect import summary
from .._engine.step import driver, replicas
from .._engine.step.descend import descend
from .._engine.step.inputs import Inputs
from .._engine.step.objective import LossCall, precision_for
from .._engine.step.phases import StepOptions
from .._engine.step.returns import checked_state
from .._math import Tree, is_real, is_traced, show, widened
from .._model.paths import Flat
from .._protocol.component import Component, setup_of
from .._protocol.hooks import overrides
from .._protocol.nesting import having, map_components
from .._protocol.settings import scheduled
from .stateful import AbstractStateful

Arguments = ParamSpec("Arguments")
Aux = TypeVar("Aux")


class AbstractOptimizer(AbstractStateful):
    """The base class of all optimizers: an immutable PyTree of hyperparameters and state.

    Construct an optimizer, call `init` with the model, and then call `step` or `descend` for each
    batch. No method changes anything in place, so keep the optimizer that it returns.

    To write an optimizer, subclass `AbstractRule`, `AbstractTreeRule` or `AbstractWrapper`.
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

        Write `model, opt = opt.step(grads, model)`. This does the work of both `update` and
        `apply_updates` in optax. It is compiled even when you call it outside jit.

        Args:
            grads: The gradient, as `eqx.filter_grad` or `jax.grad` returns it.
            params: The model.
            value: The value of the loss, for an optimizer that needs it, such as `PolyakSGD`. Under
                `LossScale`, pass the unscaled loss.
            weight: How much this gradient counts when `MultiSteps` averages several, such as the
                batch's number of tokens.

        Raises:
            TypeError: The gradients or the parameters do not match the model that `init` saw, or
                the optimizer evaluates the loss itself and so needs `descend`.
        """
        layout = setup_of(self).layout
        model, gradient = Flat(params), Flat(grads)
        checks.check_order(gradient, model)
        named = layout.read(model)
        opt = sharding.following(self, named)
        inputs = replicas.averaged(opt, Inputs(layout.read_gradients(gradient), value, weight))
        options = StepOptions(model.structure, is_scaled=True, is_eager=not is_traced(named))
        new, opt = driver.compiled_update(opt, inputs, named, options)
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
        """Compute the gradient of `loss_fn(params, *args, **kwargs)`, and apply it.

        Write `model, opt, loss = opt.descend(loss_fn, model, batch)`. Every optimizer supports
        this. Those that evaluate the loss themselves, such as `LBFGS` and `SAM`, require it. Call
        it within a jitted function for speed, since it does not compile the loss by itself.

        Args:
            loss_fn: A function that takes the model first, and returns a real scalar.
            params: The model.
            *args: Further arguments of `loss_fn`.
            has_aux: Whether `loss_fn` returns a pair, `(loss, aux)`.
            value_and_grad: The result of `eqx.filter_value_and_grad(loss_fn)` at `params`, if you
                have it already. It is then not computed again.
            **kwargs: Further keyword arguments of `loss_fn`.

        Returns:
            The updated model, the updated optimizer, and the loss from before the step. With
            `has_aux`, the last is `(loss, aux)`.
        """
        if not callable(loss_fn):
            raise TypeError(f"loss_fn comes first and must be a function, not {show(loss_fn)}.")
        call = LossCall(loss_fn, args, kwargs, has_aux)
        with precision_for(self):
            params, opt, (value, aux) = descend(self, call, params, value_and_grad)
        if has_aux:
            return params, opt, (value, aux)
        return params, opt, value

    def eval_params(self, params: Tree) -> Tree:
        """Return the model to evaluate or to deploy.

        That is `params` itself, unless the optimizer keeps an average of the weights, as
        `AverageWeights` and `ScheduleFreeAdamW` do.
        """
        model, named = read_model(self, params)
        if not having(self, "averages"):
            return params
        layout = setup_of(self).layout
        averages = driver.evaluation_weights(self, layout.pick(named), model.structure)
        return layout.write(model, averages)

    def master_params(self, params: Tree) -> Tree:
        """Return the model in at least float32, with the low bits that the optimizer stores.

        By default, the optimizer keeps 16 more bits for each half-precision weight. See `Storage`.
        """
        model, named = read_model(self, params)
        setup = setup_of(self)
        frozen = {name: widened(named[name]) for name in setup.layout.untrained}
        return setup.layout.write(model, frozen | weights.working_params(setup, named))

    def observe(self, value: ArrayLike) -> Self:
        """Pass a validation metric to `ReduceOnPlateau`, and return the updated optimizer.

        Lower values count as better.
        """
        setup_of(self)
        if not having(self, "listens"):
            raise TypeError(
                f"Nothing in this {type(self).__name__} uses the value given to observe. "
                "Wrap the optimizer in eqopt.ReduceOnPlateau."
            )
        if not is_real(value) or jnp.shape(value) not in ((), jnp.shape(self.count)):
            raise TypeError(f"observe takes a scalar that is real, not {show(value)}.")

        def tell(_: str, component: Component) -> Component:
            if not overrides(component, "listen"):
                return component
            returned = scheduled(component, component.count).listen(widened(value))
            return checked_state(component, "listen", returned)

        return map_components(self, tell)

    def summary(self, *, fold: bool = True) -> str:
        """Return a table of how each parameter will be trained.

        It gives the parameter's shape, role and axes, its group and rule, the learning rate and
        weight decay of the next update, and the bytes of its state. `fused` says whether the
        optional CPU kernel runs its update, which affects only the speed.

        Args:
            fold: In a model of over 40 parameters, merge repeated layers with the same entries into
                one row, such as `blocks.0-11.weight`, which shows their total bytes.
        """
        return summary.table(self, fold)
