"""Wrappers that reshape the step of any rule, apart from its weight decay."""

import abc
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core.annotations import Flag, Named, Scalar, Slots, Tensor
from .._core.leaf import Leaf, Role
from .._core.numerics import divide, norm, real_product, times
from .._core.objective import Context
from .._core.rule import AbstractRule
from .._core.wrapper import AbstractWrapper, refuse_owners_of_weights


class Move(NamedTuple):
    """One parameter's update: it becomes `param - step - decay`."""

    param: Tensor
    grad: Tensor
    rate: Scalar
    step: Tensor
    decay: Tensor


class AbstractModifier(AbstractWrapper):
    def __check_init__(self) -> None:
        if not isinstance(self.inner, AbstractRule | AbstractModifier):
            name = type(self).__name__
            raise TypeError(
                f"{name} goes directly around a rule with a per-parameter step, as in "
                f"Chain(transform, {name}(AdamW(1e-3))), not around {type(self.inner).__name__}."
            )
        refuse_owners_of_weights(self)
        if not (rule := self._rule())._is_modifiable:
            raise TypeError(
                f"{type(rule).__name__} cannot go inside {type(self).__name__}: it solves for "
                "its weights or its step length, which reshaping the step would undo."
            )

    @abc.abstractmethod
    def _modified(self, move: Move, name: str) -> Move: ...

    def _rule(self) -> Any:
        return self.inner._rule() if isinstance(self.inner, AbstractModifier) else self.inner

    def _apply(self, grads: Named, params: Named, context: Context) -> tuple[Named, Self, Flag]:
        moves, opt = self._moves(grads, params, context)
        return {name: m.param - (m.step + m.decay) for name, m in moves.items()}, opt, True

    def _moves(self, grads: Named, params: Named, context: Context) -> tuple[dict[str, Move], Self]:
        propose = (
            AbstractModifier._moves if isinstance(self.inner, AbstractModifier) else _rule_moves
        )
        inner: Any = self.inner
        moves, inner = propose(inner, grads, params, context)
        return {name: self._modified(move, name) for name, move in moves.items()}, self._with(
            inner=inner
        )


def _has_decoupled_decay(rule: Any) -> bool:
    return rule.decoupled_decay and rule.weight_decay is not None


def _rule_moves(
    rule: Any, grads: Named, params: Named, context: Context
) -> tuple[dict[str, Move], Any]:
    """Run the rule with its decay off, which tells the step from the decay."""
    now, separable = rule._now(context), _has_decoupled_decay(rule)
    undecayed = rule._with(weight_decay=jnp.zeros_like(now.weight_decay)) if separable else rule
    new, stepped, _ = undecayed._apply(grads, params, context)

    # Subtracting loses a step below the weights' spacing. Most rules take the same step
    # from zero, where nothing is lost; XLA shares the work between the two runs.
    from_zero, *_ = undecayed._apply(grads, jax.tree.map(jnp.zeros_like, params), context)

    def move(name: str, param: Array) -> Move:
        step, decay = param - new[name], jnp.zeros_like(param)
        rounding = float(jnp.finfo(param.dtype).eps) * jnp.maximum(abs(param), abs(step))
        step = jnp.where(abs(step + from_zero[name]) <= rounding, -from_zero[name], step)
        if separable and rule._decays(name):
            decay = times(now.learning_rate, times(now.weight_decay, param))
        return Move(param, grads[name], now.learning_rate, step, decay)

    moves = {name: move(name, param) for name, param in params.items()}
    return moves, stepped._with(weight_decay=rule.weight_decay) if separable else stepped


class Cautious(AbstractModifier):
    r"""Step only in the coordinates where the rule's step $u$ agrees with the gradient.

    $$\phi = [u \odot g > 0], \qquad
    u \leftarrow u \odot \phi / \max(\operatorname{mean} \phi, 10^{-3})$$

    Decay as in AdamW is not masked. Any other kind, such as Adafactor's or LAMB's, counts
    as part of the step.

    Liang et al., [Cautious optimizers](https://arxiv.org/abs/2411.16085), 2024.

    Example:
        ```python
        opt = eqopt.Cautious(eqopt.AdamW(1e-3)).init(model)
        ```
    """

    def _modified(self, move: Move, name: str) -> Move:
        # Signs, since a product of two small numbers can underflow.
        agrees = real_product(jnp.sign(move.step), jnp.sign(move.grad)) > 0
        mask = agrees.astype(move.step.real.dtype)
        share = jnp.mean(mask, self._layout.trainable[name].axes.layer, keepdims=True)
        return move._replace(step=move.step * mask / jnp.maximum(share, 1e-3))


class CautiousDecay(AbstractModifier):
    r"""Decay only the coordinates that the rule's step $u$ also moves toward zero.

    $$\theta \leftarrow \theta - \eta \left(u + \lambda [u \odot \theta \ge 0] \odot \theta\right)$$

    $\lambda$ is the rule's own `weight_decay`, which must be decoupled.

    Chen et al., [Cautious weight decay](https://arxiv.org/abs/2510.12402), 2025.

    Example:
        ```python
        opt = eqopt.CautiousDecay(eqopt.AdamW(1e-3, weight_decay=0.1)).init(model)
        ```
    """

    def __check_init__(self) -> None:
        if isinstance(rule := self._rule(), AbstractRule) and not _has_decoupled_decay(rule):
            raise TypeError(
                f"CautiousDecay needs a rule with decoupled weight decay, such as AdamW, "
                f"Lion or Muon. This {type(rule).__name__} has none."
            )

    def _modified(self, move: Move, name: str) -> Move:
        agrees = real_product(jnp.sign(move.step), jnp.sign(move.param)) >= 0
        return move._replace(decay=jnp.where(agrees, move.decay, 0))


class Hyperball(AbstractModifier):
    r"""Keep each weight matrix at its initial norm $R$, and move it by a fixed share of that.

    $$W \leftarrow R \, \mathcal{N}\big(W - \eta R \, \mathcal{N}(u)\big), \qquad
    \mathcal{N}(X) = X / \lVert X \rVert_F$$

    $u$ is the rule's step and $\eta$ its learning rate. This replaces weight decay.
    Biases, norms, embeddings and matrices that start at zero take the rule's own step.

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

    def _init_leaf(self, param: Array, leaf: Leaf) -> Slots:
        is_matrix = leaf.role in (Role.MATRIX, Role.OTHER) and leaf.axes.inputs
        return {"radius": norm(param, leaf.axes.layer)} if is_matrix else {}

    def _modified(self, move: Move, name: str) -> Move:
        if (radius := self._slot("radius").get(name)) is None:
            return move

        def on_sphere(x: Array) -> Array:
            return x * divide(radius, norm(x, self._layout.trainable[name].axes.layer))

        target = on_sphere(move.param - times(move.rate, on_sphere(move.step)))
        return move._replace(
            step=jnp.where(radius > 0, move.param - target, move.step),
            decay=jnp.where(radius > 0, 0, move.decay),
        )
