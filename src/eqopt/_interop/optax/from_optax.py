"""An optax transformation as one of our rules."""

from collections.abc import Set
from dataclasses import KW_ONLY
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import wadler_lindig as wl
from jaxtyping import PyTree

from ..._base import (
    AbstractTreeRule,
    Context,
    Need,
    option,
    tracked,
)
from ..._math import Named, conjugate
from ..._model.paths import dotted


class FromOptax(AbstractTreeRule):
    """Any optax transformation as an eqopt optimizer, with checks, selectors and wrappers.

    `tx` sees a tree shaped like the model, with `None` for everything that it does not train. Its
    hyperparameters are hidden inside its functions, so `replace` and `metrics()` cannot reach them.
    `Storage` does not pack or compress its state, and a checkpoint tells two transformations apart
    only by the layout of their state.

    Attributes:
        tx: The transformation, learning rate and sign included.
        needs_loss: Pass `value`, `grad` and `value_fn` to `tx.update`, as optax's line
            searches need. The optimizer then runs through `descend` only.

    Example:
        ```python
        import optax

        opt = eqopt.FromOptax(optax.adamw(1e-3)).init(model, frozen="layers.0.*")
        ```
    """

    tx: Any = eqx.field(static=True)
    _: KW_ONLY
    needs_loss: bool = option(False)

    _shared: dict[str, Any] = tracked(None)  # the state that belongs to no one parameter

    def __check_init__(self) -> None:
        if not all(callable(getattr(self.tx, method, None)) for method in ("init", "update")):
            raise TypeError(
                f"FromOptax takes a transformation, such as optax.adam(1e-3), not {self.tx!r}."
            )

    @property
    def needs(self) -> tuple[Need, ...]:  # pyright: ignore[reportIncompatibleVariableOverride]
        return ("loss",) if self.needs_loss else ()

    def start(self, params: Named, ctx: Context) -> Self:
        return self._holding(self.tx.init(ctx.as_model(params)), params, ctx)

    def gradient(self, grads: Named, params: Named, ctx: Context) -> Named:
        """Declare that this is not an eqopt line search, which would refuse a modified gradient."""
        return grads

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self]:
        outline = jax.eval_shape(self.tx.init, ctx.as_model(params))
        old = [
            self._shared[slot] if name is None else self.state[slot][name]
            for slot, name in self._places(outline, params, ctx)
        ]
        extras = {}
        if self.needs_loss:
            value, true_grads = ctx.value_and_grad()
            extras = {
                "value": value,
                "grad": ctx.as_model({name: conjugate(x) for name, x in true_grads.items()}),
                "value_fn": lambda tree: ctx.loss(ctx.as_named(tree)),
            }
        tx_state = jax.tree.structure(outline).unflatten(old)
        updates, tx_state = self.tx.update(
            ctx.as_model(grads), tx_state, ctx.as_model(params), **extras
        )
        moved = {n: params[n] + x.astype(params[n].dtype) for n, x in ctx.as_named(updates).items()}
        return moved, self._holding(tx_state, params, ctx)

    def _holding(self, tx_state: PyTree, params: Named, ctx: Context) -> Self:
        state, shared = {}, {}
        places = self._places(tx_state, params, ctx)
        for (slot, name), x in zip(places, jax.tree.leaves(tx_state), strict=True):
            if name is None:
                shared[slot] = x
            else:
                state.setdefault(slot, {})[name] = x
        return self.evolve(state=state, _shared=shared)

    def _places(
        self, tx_state: PyTree, params: Named, ctx: Context
    ) -> list[tuple[str, str | None]]:
        """For each leaf of optax's state, its slot and the name of its parameter, if it has one.

        A leaf belongs to a parameter if its path ends in that parameter's path.
        """
        names = {ctx.parameters[name].path: name for name in params}

        def place(path: Any, x: Any) -> tuple[str, str | None]:
            for cut in range(len(path) + 1):
                name = names.get(jtu.keystr(path[cut:]))
                if name is None:
                    continue
                # If the model is a single array, its path is empty, so go by its shape.
                has_its_shape = jnp.ndim(x) > 0 and jnp.shape(x) == params[name].shape
                if path[cut:] or has_its_shape:
                    return f"tx.{dotted(path[:cut])}", name
            return f"tx.{dotted(path)}", None

        return [place(path, x) for path, x in jax.tree.leaves_with_path(tx_state)]

    def carry_from(self, old: Self, fresh: Set[str], changed: Set[str]) -> Self:
        if old._shared.keys() != self._shared.keys():
            return self
        if self._shared and fresh:
            raise ValueError(
                f"FromOptax cannot carry state while {min(fresh)} starts fresh, since optax "
                "keeps one count for all parameters. Use an eqopt rule, or init without carry."
            )
        # Hyperparameters are not carried, and that includes those of optax.inject_hyperparams.
        own = {key: x for key, x in self._shared.items() if ".hyperparams." in key}
        carried = super().carry_from(old, fresh, changed)
        return carried.evolve(_shared=carried._shared | own)

    def _settings_in_state(self) -> dict[str, Any]:
        """The numbers that `optax.inject_hyperparams` was given. A schedule's value is state."""
        # A schedule has a count, under a key such as `tx.hyperparams_states.learning_rate.count`.
        counts = [key.replace(".hyperparams_states.", ".hyperparams.") for key in self._shared]
        numbers = {}
        for key, x in self._shared.items():
            if ".hyperparams." in key and not any(count.startswith(f"{key}.") for count in counts):
                numbers[key] = x
        return {"_shared": numbers}

    def shown_arguments(self) -> list[tuple[str | None, Any]]:
        return [(None, wl.TextDoc("<optax>")), ("needs_loss", self.needs_loss)]
