"""One of our optimizers as an optax transformation. Only this imports optax, when called."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from ..._base import (
    AbstractOptimizer,
    Role,
    Selector,
    Storage,
)
from ..._engine.step.driver import needing_objective
from ..._math import cast, is_inexact, show
from ..._model.paths import Flat
from ..._protocol.component import is_initialised, setup_of
from ..._protocol.nesting import having
from ..._state.storage import DEFAULT_STORAGE
from ...utils import extract_fns_kwargs
from .templates import check_selectors, following, remembering


def to_optax(
    opt: AbstractOptimizer,
    *,
    trainable: Selector = None,
    frozen: Selector = None,
    storage: Storage = DEFAULT_STORAGE,
    axes: Mapping[Any, str] | Sequence[tuple[Selector, str]] | None = None,
    roles: Mapping[Any, Role] | Sequence[tuple[Selector, Role]] | None = None,
    trace: Callable[[Any], object] | None = None,
) -> Any:
    """An eqopt optimizer as an `optax.GradientTransformation`, for libraries that take one.

    Its state is the initialised optimizer, so `state.metrics()`, `state.eval_params` and
    `state.replace` work. Whenever a hyperparameter of `opt` changes between calls, the state takes
    the new value, so `optax.inject_hyperparams` works too.

    `update` needs `params`, and passes on `value=` and `weight=`. If the optimizer evaluates
    the loss itself, it needs `value_fn`, as optax's line searches do. The caller adds the
    updates itself, so a bound of `Projected` holds only up to the rounding of that sum. As with
    any optax transformation, conjugate complex gradients before you pass them.

    Args:
        opt: The optimizer, not yet initialised.
        trainable: As for `init`.
        frozen: As for `init`. Frozen parameters get updates of zero.
        storage: As for `init`.
        axes: As for `init`.
        roles: As for `init`.
        trace: As for `init`. It gets the parameters as the caller passes them to `init`.
            `nnx.Optimizer` passes only a `State`, so call `nnx.merge` on it first.

    Example:
        ```python
        tx = eqopt.to_optax(eqopt.AdamW(1e-3))
        updates, state = tx.update(grads, tx.init(model), model)
        model = eqx.apply_updates(model, updates)
        ```
    """
    import optax

    if not isinstance(opt, AbstractOptimizer):
        raise TypeError(f"to_optax takes an eqopt optimizer, not {show(opt)}.")
    if is_initialised(opt):
        raise TypeError(
            "to_optax takes an optimizer before init, since the client calls init itself."
        )
    if having(opt, "scales_loss"):
        raise TypeError(
            "to_optax cannot take a LossScale, since the client would not scale the loss."
        )

    def init(params: PyTree) -> Any:
        declared = {"axes": axes, "roles": roles, "trace": trace}
        state = opt.init(params, trainable=trainable, frozen=frozen, storage=storage, **declared)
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
                "made. To continue from an optax state, see eqopt.import_optax_state."
            )
        # optax's clients conjugate complex gradients, which `step` would do a second time.
        updates = jax.tree.map(_conjugated, updates)
        state, put_back = following(state, opt)
        old = Flat(params)
        check_selectors(state, opt, old)
        new, state = _stepped(state, updates, params, extras)
        layout = setup_of(state).layout
        before, after = layout.read(old), layout.read(Flat(new))
        zeros = jax.tree.map(lambda x: jnp.zeros_like(x) if is_inexact(x) else x, updates)
        moves = {n: after[n] - cast(before[n], x.dtype) for n, x in layout.trainable.items()}
        return layout.write(Flat(zeros), moves), put_back(state)

    return optax.GradientTransformationExtraArgs(init, update)  # pyright: ignore[reportArgumentType]


def _conjugated(leaf: Any) -> Any:
    return leaf.conjugate() if is_inexact(leaf) and jnp.iscomplexobj(leaf) else leaf


def _stepped(
    opt: AbstractOptimizer, grads: PyTree, params: PyTree, extras: dict[str, Any]
) -> tuple[PyTree, AbstractOptimizer]:
    """Take one step. In a chain, `extras` may be meant for others, so it takes what it needs."""
    if needing_objective(opt) and "value_fn" in extras:
        loss_fn = extras["value_fn"]
        (kwargs,), _ = extract_fns_kwargs([loss_fn], extras)
        if "value" not in extras:
            raise TypeError("update needs value=, the loss at params, beside value_fn=.")
        pair = extras["value"], grads
        bound = functools.partial(loss_fn, **kwargs) if kwargs else loss_fn
        params, opt, _ = opt.descend(bound, params, value_and_grad=pair)
        return params, opt
    value = extras.get("value") if having(opt, "value") else None
    weight = extras.get("weight") if having(opt, "accumulates") else None
    return opt.step(grads, params, value=value, weight=weight)


def _tell_flax(cls: type[AbstractOptimizer]) -> None:
    """Register a class with `flax.serialization`, which does not look into PyTrees."""
    if (flax := sys.modules.get("flax.serialization")) and not flax.is_serializable(cls):
        flax.register_serialization_state(cls, cls.state_dict, cls.load_state_dict)
