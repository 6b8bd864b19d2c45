"""Wrappers that reshape the step of any rule, apart from its weight decay."""

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple, NotRequired, Self, TypedDict

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from typing_extensions import TypeVar

from ..._base import AbstractRule, AbstractWrapper, Context, Inner, Leaf, Role
from ..._math import Flag, Named, Scalar, Slots, Tensor, divide, norm, real_product, times


class Move(NamedTuple):
    """One parameter's update: it becomes `param - step - decay`."""

    param: Tensor
    grad: Tensor
    learning_rate: Scalar
    step: Tensor
    decay: Tensor


class Radius(TypedDict):
    radius: NotRequired[Float[Array, "*layers"]]


State = TypeVar("State", default=Slots)


class AbstractModifier(AbstractWrapper[Inner, State]):
    """Splits a rule's update into a `Move` for each parameter, which `_modified` then changes."""

    refuses = {"solves": "it solves for its weights or its step length, which reshaping would undo"}

    def __check_init__(self) -> None:
        if not isinstance(self.inner, AbstractRule | AbstractModifier):
            name = type(self).__name__
            raise TypeError(
                f"{name} goes directly around a rule with a per-parameter step, as in "
                f"Chain(transform, {name}(AdamW(1e-3))), not around {type(self.inner).__name__}."
            )
        if not isinstance(self.inner, AbstractModifier):
            return
        # Nested modifiers share one run of the rule, which only the outermost one makes.
        for method in ("apply", "rate_factors"):
            if getattr(type(self.inner), method) is not getattr(AbstractModifier, method):
                raise TypeError(
                    f"{type(self.inner).__name__}.{method} would never run inside "
                    f"{type(self).__name__}. Put {type(self.inner).__name__} outside."
                )

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self, Flag]:
        moves, opt = self._moves(grads, params, ctx)
        return {name: m.param - (m.step + m.decay) for name, m in moves.items()}, opt, True

    @abc.abstractmethod
    def _modified(self, move: Move, state: Slots, leaf: Leaf) -> Move: ...

    def _rule(self) -> Any:
        return self.inner._rule() if isinstance(self.inner, AbstractModifier) else self.inner

    def _moves(self, grads: Named, params: Named, ctx: Context) -> tuple[dict[str, Move], Self]:
        if isinstance(self.inner, AbstractModifier):
            moves, inner = self.inner._moves(grads, params, ctx)
        else:
            moves, inner = _rule_moves(self.inner, grads, params, ctx)
        slots = {slot: ctx.slot(self, slot) for slot in self.state}
        for name, move in moves.items():
            state = {slot: held[name] for slot, held in slots.items() if name in held}
            moves[name] = self._modified(move, state, ctx.leaf(self, name))
        return moves, self.evolve(inner=inner)


def _has_decoupled_decay(rule: Any) -> bool:
    return rule.decoupled_decay and rule.weight_decay is not None


def _own_rate_factors(rule: Any, params: Named, ctx: Context) -> Mapping[str, Array]:
    """The factors of the rule's own hook. `ctx.rates` has only those of the wrappers around it."""
    factors = rule.rate_factors({name: ctx.parameters[name] for name in params})
    if factors is None:
        return {}
    return factors if isinstance(factors, Mapping) else dict.fromkeys(params, factors)


def _rule_moves(
    rule: Any, grads: Named, params: Named, ctx: Context
) -> tuple[dict[str, Move], Any]:
    """Each parameter's move, and the updated rule. It runs with no decay, to isolate the step."""
    now = ctx.scheduled(rule)
    is_decoupled = _has_decoupled_decay(rule)
    undecayed = rule
    if is_decoupled:
        undecayed = rule.evolve(weight_decay=jnp.zeros_like(now.weight_decay))
    new, stepped, _ = ctx.run(undecayed, grads, params)

    # `param - new` loses a step that is smaller than the last bit of the weight. Most rules take
    # the same step from weights of zero, where nothing is lost. So that step is used wherever the
    # two agree up to rounding. XLA shares the work between the two runs.
    from_zero, *_ = ctx.run(undecayed, grads, jax.tree.map(jnp.zeros_like, params))

    own_factors = _own_rate_factors(now, params, ctx)

    def move(name: str, param: Array) -> Move:
        factor = ctx.rates.get(name, 1) * own_factors.get(name, 1)
        learning_rate = (now.learning_rate * factor).astype(param.real.dtype)
        step = param - new[name]
        decay = jnp.zeros_like(param)
        rounding = float(jnp.finfo(param.dtype).eps) * jnp.maximum(abs(param), abs(step))
        step = jnp.where(abs(step + from_zero[name]) <= rounding, -from_zero[name], step)
        if is_decoupled and ctx.leaf(rule, name).decays:
            decay = learning_rate * times(now.weight_decay, param)
        return Move(param, grads[name], learning_rate, step, decay)

    moves = {name: move(name, param) for name, param in params.items()}
    if is_decoupled:
        stepped = stepped.evolve(weight_decay=rule.weight_decay)
    return moves, stepped


class Cautious(AbstractModifier[Inner, Slots]):
    r"""Step only in the coordinates where the rule's step $u$ agrees with the gradient.

    $$\phi = [u \odot g > 0], \qquad
    u \leftarrow u \odot \phi / \max(\operatorname{mean} \phi, 10^{-3})$$

    Decoupled weight decay, as in AdamW, is not masked. Any other kind of decay, such as Adafactor's
    or LAMB's, counts as part of the step.

    Liang et al., [Cautious optimizers](https://arxiv.org/abs/2411.16085), 2024.

    Example:
        ```python
        opt = eqopt.Cautious(eqopt.AdamW(1e-3)).init(model)
        ```
    """

    def _modified(self, move: Move, state: Slots, leaf: Leaf) -> Move:
        # Multiply the signs, since a product of two small numbers can underflow.
        agrees = real_product(jnp.sign(move.step), jnp.sign(move.grad)) > 0
        mask = agrees.astype(move.step.real.dtype)
        share = jnp.mean(mask, leaf.axes.layer, keepdims=True)
        return move._replace(step=move.step * mask / jnp.maximum(share, 1e-3))


class CautiousDecay(AbstractModifier[Inner, Slots]):
    r"""Decay only the coordinates that the rule's step $u$ also moves toward zero.

    $$\theta \leftarrow \theta - \eta \left(u + \lambda [u \odot \theta \ge 0] \odot \theta\right)$$

    $\lambda$ is the rule's own `weight_decay`, which must be decoupled.

    Chen et al., [Cautious weight decay](https://arxiv.org/abs/2510.12402), 2025.

    Example:
        ```python
        opt = eqopt.CautiousDecay(eqopt.AdamW(1e-3, weight_decay=0.1)).init(model)
        ```
    """

    elementwise = True

    def __check_init__(self) -> None:
        if isinstance(rule := self._rule(), AbstractRule) and not _has_decoupled_decay(rule):
            raise TypeError(
                "CautiousDecay needs a rule with decoupled weight decay, such as AdamW, "
                f"Lion or Muon. This {type(rule).__name__} has none."
            )

    def _modified(self, move: Move, state: Slots, leaf: Leaf) -> Move:
        agrees = real_product(jnp.sign(move.step), jnp.sign(move.param)) >= 0
        return move._replace(decay=jnp.where(agrees, move.decay, 0))


class Hyperball(AbstractModifier[Inner, Radius]):
    r"""Keep each weight matrix at its starting norm $R$, and move it by a fixed fraction of $R$.

    $$W \leftarrow R \, \mathcal{N}\big(W - \eta R \, \mathcal{N}(u)\big), \qquad
    \mathcal{N}(X) = X / \lVert X \rVert_F$$

    $u$ is the rule's step and $\eta$ its learning rate. This replaces weight decay.
    Biases, norms, embeddings and matrices that start at zero take the rule's own step.
    So does a `Role.HEAD`, since the paper constrains only hidden matrices. Without a trace or
    a declaration the output layer is a `Role.MATRIX` like the others, and is constrained too.

    Wen et al., [Fantastic pretraining optimizers and where to find them II: Hyperball
    optimization](https://arxiv.org/abs/2606.16899), 2026.

    Example:
        ```python
        opt = eqopt.Groups(
            hidden=(eqopt.Role.MATRIX, eqopt.Hyperball(eqopt.Adam(5e-3))),
            rest=eqopt.Adam(1e-3),
        ).init(model)
        ```
    """

    exact_slots = ("radius",)

    def init_leaf(self, param: Tensor, leaf: Leaf) -> Radius:
        return {"radius": norm(param, leaf.axes.layer)} if _stays_on_a_sphere(leaf) else {}

    def can_carry_rows(self, leaf: Leaf) -> bool:
        # With the old radius, a matrix that has lost or gained rows would be rescaled as a whole.
        return 0 in leaf.axes.stack or not _stays_on_a_sphere(leaf)

    def _modified(self, move: Move, state: Slots, leaf: Leaf) -> Move:
        if (radius := state.get("radius")) is None:
            return move

        def on_sphere(x: Array) -> Array:
            return x * divide(radius, norm(x, leaf.axes.layer))

        target = on_sphere(move.param - times(move.learning_rate, on_sphere(move.step)))
        return move._replace(
            step=jnp.where(radius > 0, move.param - target, move.step),
            decay=jnp.where(radius > 0, 0, move.decay),
        )


def _stays_on_a_sphere(leaf: Leaf) -> bool:
    return leaf.role in (Role.MATRIX, Role.OTHER) and bool(leaf.axes.inputs)
