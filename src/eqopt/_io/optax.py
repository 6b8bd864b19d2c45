"""Bridges to optax, which is imported only when one is used."""

import functools
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.tree_util as jtu
from jaxtyping import PyTree

from ._core.annotations import Flag, Named, checked
from ._core.arrays import cast, is_inexact, own_copy, working_dtype
from ._core.fresh import holding
from ._core.numerics import increment, times
from ._core.objective import Context
from ._core.optimizer import AbstractOptimizer
from ._core.part import Trait, tracked, unset
from ._core.paths import Flat, Structure, dotted
from ._core.rule import AbstractTreeRule
from ._core.selectors import Catalogue, Selector
from ._core.storage import DEFAULT_STORAGE, Storage
from ._core.weights import conjugate
from .utils import extract_fns_kwargs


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
    needs_loss: bool = eqx.field(static=True, default=False)

    _shared: dict[str, Any] = tracked(None)  # the state that belongs to no one parameter
    # The model's, during init only.
    _structure: Structure = eqx.field(init=False, repr=False, default_factory=unset, static=True)

    _has_usual_slots: ClassVar[bool] = False

    def _check_together(self) -> None:
        if not all(callable(getattr(self.tx, method, None)) for method in ("init", "update")):
            raise TypeError(
                f"FromOptax takes a transformation, such as optax.adam(1e-3), not {self.tx!r}."
            )

    def _traits(self) -> Trait:
        return Trait.NEEDS_LOSS if self.needs_loss else Trait.NONE

    def _resolved(self, catalogue: Catalogue) -> Self:
        return self._with(_structure=catalogue.model.structure)

    def _start(self, params: Named) -> Self:
        params = {
            name: jnp.asarray(x).astype(working_dtype(jnp.result_type(x)))
            for name, x in params.items()
        }
        tx_state = self.tx.init(self._layout.as_tree(self._structure, params))
        slots, shared = {name: {} for name in params}, {}
        for (slot, name), x in zip(self._places(tx_state), jax.tree.leaves(tx_state), strict=True):
            (shared if name is None else slots[name])[slot] = own_copy(x)
        return holding(self._with(_shared=shared, _structure=None), slots, params)

    def _apply(self, grads: Named, params: Named, context: Context) -> tuple[Named, Self, Flag]:
        def as_tree(named: Named) -> PyTree:
            return self._layout.as_tree(context.structure, named)

        def as_named(tree: PyTree) -> Named:
            return self._layout.pick(self._layout.read(Flat(tree)))

        outline = jax.eval_shape(self.tx.init, as_tree(params))
        places = self._places(outline)
        old = [
            self._shared[slot] if name is None else self.state[slot][name] for slot, name in places
        ]
        extras = {}
        if self.needs_loss and (start := context.start) is not None:
            extras = {
                "value": start.value,
                "grad": as_tree({name: conjugate(x) for name, x in start.grads.items()}),
                "value_fn": lambda tree: start.objective.value(as_named(tree)),
            }
        tx_state = jax.tree.structure(outline).unflatten(old)
        updates, tx_state = self.tx.update(as_tree(grads), tx_state, as_tree(params), **extras)

        state, shared = {slot: {} for slot in self.state}, {}
        for (slot, name), before, x in zip(places, old, jax.tree.leaves(tx_state), strict=True):
            holder, key = (shared, slot) if name is None else (state[slot], name)
            holder[key] = cast(x, before.dtype)
        scale = jnp.ones(()) if context.rate_scale is None else context.rate_scale
        params = {
            n: params[n] + times(scale, x.astype(params[n].dtype))
            for n, x in as_named(updates).items()
        }
        return params, self._with(state=state, _shared=shared, _count=increment(self.count)), True

    def _places(self, tx_state: PyTree) -> list[tuple[str, str | None]]:
        """The slot and parameter of each leaf: a leaf whose path ends in a parameter's is its."""
        names = {param.path: name for name, param in self._layout.trainable.items()}

        def place(path: Any, x: Any) -> tuple[str, str | None]:
            for cut in range(len(path) + 1):
                name = names.get(jtu.keystr(path[cut:]))
                # A bare array has no path to go by.
                if name and (
                    path[cut:] or jnp.shape(x) == self._layout.trainable[name].shape != ()
                ):
                    return f"tx.{dotted(path[:cut])}", name
            return f"tx.{dotted(path)}", None

        return [place(path, x) for path, x in jax.tree.leaves_with_path(tx_state)]

    def _carried(self, donor: Any, names: Any) -> Self:
        if donor._shared.keys() != self._shared.keys():
            return self
        if self._shared and (
            fresh := [name for name in self._layout.trainable if name not in names]
        ):
            raise ValueError(
                f"FromOptax cannot carry state while {fresh[0]} starts fresh, since optax "
                "keeps one count for all parameters. Use an eqopt rule, or init without carry."
            )
        # What optax.inject_hyperparams holds comes from the template, as our own does.
        carried = {key: x for key, x in donor._shared.items() if ".hyperparams." not in key}
        return self._with(_shared=self._shared | carried)

    def _repr_items(self) -> list[str]:
        return [item if not item.startswith("tx=") else "<optax>" for item in super()._repr_items()]


@checked
def to_optax(
    opt: AbstractOptimizer,
    *,
    trainable: Selector | None = None,
    frozen: Selector | None = None,
    storage: Storage = DEFAULT_STORAGE,
) -> Any:
    """An eqopt optimizer as an `optax.GradientTransformation`, for libraries that take one.

    Its state is the initialised optimizer, so `state.metrics()` and `state.eval_params`
    work. `update` needs `params`. If the optimizer evaluates the loss itself, it needs
    `value` and `value_fn` too, as optax's line searches do. The client adds the updates
    itself, so a bound of `Projected` holds only up to the rounding of that sum.

    Args:
        opt: The optimizer, not yet initialised.
        trainable: As for `init`.
        frozen: As for `init`. Frozen parameters get updates of zero.
        storage: As for `init`.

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
    if opt._having(Trait.SCALES_LOSS):
        raise TypeError(
            "to_optax cannot take a LossScale, since the client would not scale the loss."
        )

    def init(params: PyTree) -> Any:
        return opt.init(params, trainable=trainable, frozen=frozen, storage=storage)

    def update(
        updates: PyTree, state: Any, params: PyTree | None = None, **extras: Any
    ) -> tuple[PyTree, Any]:
        if params is None:
            raise TypeError(
                "An eqopt optimizer needs the parameters: call update(grads, state, params)."
            )
        if state._having(Trait.NEEDS_LOSS) and "value_fn" in extras:
            (kwargs,), _ = extract_fns_kwargs([extras["value_fn"]], extras)
            loss_fn, pair = (
                functools.partial(extras["value_fn"], **kwargs),
                (extras["value"], updates),
            )
            new, state, _ = state.descend(loss_fn, params, value_and_grad=pair)
        else:
            new, state = state.step(updates, params)
        layout, gradient = state._layout, Flat(updates)
        before, after = layout.read(Flat(params)), layout.read(Flat(new))
        changes = {site.path: jnp.zeros_like(x) for site, x in gradient if is_inexact(x)}
        for name, param in layout.trainable.items():
            changes[param.path] = after[name] - cast(before[name], param.dtype)
        return gradient.rebuild(changes), state

    return optax.GradientTransformationExtraArgs(init, update)  # pyright: ignore[reportArgumentType]
