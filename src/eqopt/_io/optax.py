"""Bridges to optax, which is imported only when one is used."""

import functools
import sys
import warnings
from collections.abc import Mapping, Sequence, Set
from dataclasses import KW_ONLY
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.tree_util as jtu
from jaxtyping import PyTree

from .._engine import (
    AbstractOptimizer,
    AbstractTreeRule,
    Context,
    Role,
    Selector,
    Storage,
    option,
    tracked,
)
from .._engine.driver import needs_objective
from .._engine.stack import having
from .._math import Named, cast, conjugate, is_complex, is_inexact, some
from .._math.types import checked
from .._model.paths import Flat, dotted
from .._state.storage import DEFAULT_STORAGE
from ..utils import extract_fns_kwargs
from .templates import following, remembering


class FromOptax(AbstractTreeRule):
    """Any optax transformation as an eqopt optimizer, with checks, selectors and wrappers.

    `tx` sees a tree shaped like the model, with `None` for all that it does not train.
    Its hyperparameters are closed over, so `replace` and `metrics()` cannot reach them.
    `Storage` does not pack or compress its state, and a checkpoint tells two
    transformations apart only by the layout of their state.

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
    def needs(self) -> tuple[str, ...]:  # pyright: ignore[reportIncompatibleVariableOverride]
        return ("loss",) if self.needs_loss else ()

    def start(self, params: Named, ctx: Context) -> Self:
        return self._holding(self.tx.init(ctx.as_model(params)), params, ctx)

    def gradient(self, grads: Named, params: Named, ctx: Context) -> Named:
        """Says that it is no search of ours, which would refuse any other gradient."""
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
        for (slot, name), x in zip(
            self._places(tx_state, params, ctx), jax.tree.leaves(tx_state), strict=True
        ):
            holder, key = (shared, slot) if name is None else (state.setdefault(slot, {}), name)
            holder[key] = x
        return self.evolve(state=state, _shared=shared)

    def _places(
        self, tx_state: PyTree, params: Named, ctx: Context
    ) -> list[tuple[str, str | None]]:
        """The slot and parameter of each leaf: a leaf whose path ends in a parameter's is its."""
        names = {ctx.parameters[name].path: name for name in params}

        def place(path: Any, x: Any) -> tuple[str, str | None]:
            for cut in range(len(path) + 1):
                name = names.get(jtu.keystr(path[cut:]))
                # A bare array has no path to go by.
                if name and (path[cut:] or jnp.shape(x) == params[name].shape != ()):
                    return f"tx.{dotted(path[:cut])}", name
            return f"tx.{dotted(path)}", None

        return [place(path, x) for path, x in jax.tree.leaves_with_path(tx_state)]

    def carry_from(self, old: Self, fresh: Set[str], changed: Set[str]) -> Self:  # pyright: ignore[reportIncompatibleMethodOverride]
        if old._shared.keys() != self._shared.keys():
            return self
        if self._shared and fresh:
            raise ValueError(
                f"FromOptax cannot carry state while {min(fresh)} starts fresh, since optax "
                "keeps one count for all parameters. Use an eqopt rule, or init without carry."
            )
        # What optax.inject_hyperparams holds comes from the template, as our own does.
        own = {key: x for key, x in self._shared.items() if ".hyperparams." in key}
        carried = super().carry_from(old, fresh, changed)
        return carried.evolve(_shared=carried._shared | own)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(<optax>, needs_loss={self.needs_loss})"


@checked
def to_optax(
    opt: AbstractOptimizer,
    *,
    trainable: Selector = None,
    frozen: Selector = None,
    storage: Storage = DEFAULT_STORAGE,
    axes: Mapping[Any, str] | Sequence[Sequence[Any]] | None = None,
    roles: Mapping[Any, Role] | Sequence[Sequence[Any]] | None = None,
    conjugated: bool | None = None,
) -> Any:
    """An eqopt optimizer as an `optax.GradientTransformation`, for libraries that take one.

    Its state is the initialised optimizer, so `state.metrics()`, `state.eval_params` and
    `state.replace` work. A hyperparameter of `opt` is taken over whenever it differs from
    the one that the state last saw, so `optax.inject_hyperparams` works too.

    `update` needs `params`, and passes on `value=` and `weight=`. If the optimizer evaluates
    the loss itself, it needs `value_fn`, as optax's line searches do. The client adds the
    updates itself, so a bound of `Projected` holds only up to the rounding of that sum.

    Args:
        opt: The optimizer, not yet initialised.
        trainable: As for `init`.
        frozen: As for `init`. Frozen parameters get updates of zero.
        storage: As for `init`.
        axes: As for `init`.
        roles: As for `init`.
        conjugated: True if the client conjugates complex gradients, as optax asks, and False
            if it passes those of `jax.grad`. None is False, but warns of complex parameters.

    Example:
        ```python
        tx = eqopt.to_optax(eqopt.AdamW(1e-3))
        updates, state = tx.update(grads, tx.init(model), model)
        model = eqx.apply_updates(model, updates)
        ```
    """
    import optax

    if opt._layout is not None:
        raise TypeError(
            "to_optax takes an optimizer before init, since the client calls init itself."
        )
    if having(opt, "scales_loss"):
        raise TypeError(
            "to_optax cannot take a LossScale, since the client would not scale the loss."
        )

    def init(params: PyTree) -> Any:
        state = opt.init(
            params, trainable=trainable, frozen=frozen, storage=storage, axes=axes, roles=roles
        )
        names = [name for name, x in state._layout.trainable.items() if is_complex(x.dtype)]
        if names and conjugated is None:
            warnings.warn(
                f"to_optax takes the gradient of {some(names)} as jax.grad gives it. Pass "
                "conjugated=True if you conjugate it, as optax asks, or else conjugated=False.",
                stacklevel=2,
            )
        _tell_flax(type(state))
        return remembering(state)

    def update(
        updates: PyTree, state: Any, params: PyTree | None = None, **extras: Any
    ) -> tuple[PyTree, Any]:
        if params is None:
            raise TypeError(
                "An eqopt optimizer needs the parameters: call update(grads, state, params)."
            )
        if not isinstance(state, AbstractOptimizer):
            raise TypeError(
                f"The state is a {type(state).__name__}, not what this transformation's init "
                "made. To go on from a state of optax's, see eqopt.import_optax_state."
            )
        if conjugated:
            updates = jax.tree.map(lambda x: x.conjugate() if is_inexact(x) else x, updates)
        state, put_back = following(state, opt)
        new, state = _stepped(state, updates, params, extras)
        layout = state._layout
        before, after = layout.read(Flat(params)), layout.read(Flat(new))
        changes = jax.tree.map(lambda x: jnp.zeros_like(x) if is_inexact(x) else x, updates)
        moves = {n: after[n] - cast(before[n], x.dtype) for n, x in layout.trainable.items()}
        return layout.write(Flat(changes), moves), put_back(state)

    return optax.GradientTransformationExtraArgs(init, update)  # pyright: ignore[reportArgumentType]


def _stepped(
    opt: AbstractOptimizer, grads: PyTree, params: PyTree, extras: dict[str, Any]
) -> tuple[PyTree, AbstractOptimizer]:
    """`extras` may be meant for other links of a chain, so only those needed are passed on."""
    if needs_objective(opt) and "value_fn" in extras:
        (kwargs,), _ = extract_fns_kwargs([loss_fn := extras["value_fn"]], extras)
        if "value" not in extras:
            raise TypeError("update needs value=, the loss at params, beside value_fn=.")
        pair = extras["value"], grads
        bound = functools.partial(loss_fn, **kwargs) if kwargs else loss_fn
        return opt.descend(bound, params, value_and_grad=pair)[:2]
    value = extras.get("value") if having(opt, "value") else None
    weight = extras.get("weight") if having(opt, "accumulates") else None
    return opt.step(grads, params, value=value, weight=weight)


def _tell_flax(cls: type[AbstractOptimizer]) -> None:
    """`flax.serialization` goes by a registry of its own, not by PyTrees."""
    if (flax := sys.modules.get("flax.serialization")) and not flax.is_serializable(cls):
        flax.register_serialization_state(cls, cls.state_dict, cls.load_state_dict)
