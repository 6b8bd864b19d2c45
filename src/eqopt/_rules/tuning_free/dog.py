"""Rules that take their learning rate from how far the weights have moved since the start."""

import abc
import math
import numbers
from dataclasses import KW_ONLY
from typing import Any, Literal, Self, TypedDict

import equinox as eqx
import jax.numpy as jnp

from ..._base import (
    AbstractTreeRule,
    Context,
    Hyper,
    Leaf,
    OptionalHyper,
    Selector,
    hyper,
    selector,
    tracked,
)
from ..._math import (
    Named,
    Scalar,
    Tensor,
    abs2,
    dot,
    over_root,
    safe_sqrt,
    select,
    squarable,
    times,
    total,
    with_decay,
)


class DoGState(TypedDict):
    init_params: Tensor
    # This parameter's terms of the two sums. If the parameter is frozen, they are dropped.
    sq_distance: Scalar
    sq_grads: Scalar


class AbstractDoG(AbstractTreeRule[DoGState]):
    """SGD whose learning rate is the farthest distance so far, divided by the gradients' size."""

    learning_rate: Hyper = hyper(1.0, at_least=0)
    _: KW_ONLY
    weight_decay: Hyper = hyper(0.0, at_least=0)
    no_decay: Selector = selector()

    estim_lr: Scalar = tracked(0.0)
    _guess: Scalar = tracked(0.0)  # a floor for the distance, or 0 before the first update

    exact_slots = ("init_params",)
    traits = ("solves",)

    @abc.abstractmethod
    def _first_guess(self, params: Named) -> Scalar | float: ...

    @abc.abstractmethod
    def _weight(self, distance: Scalar) -> Scalar:
        """The weight of this step's gradient in the sum of squares."""

    @abc.abstractmethod
    def _estimate(self, distance: Scalar, squares: Scalar) -> Scalar: ...

    def init_leaf(self, param: Tensor, leaf: Leaf) -> DoGState:
        zero = jnp.zeros((), param.real.dtype)
        return {"init_params": param, "sq_distance": zero, "sq_grads": zero}

    def can_carry_rows(self, leaf: Leaf) -> bool:
        return False  # both squared lengths are sums over all rows

    def apply(self, grads: Named, params: Named, ctx: Context) -> tuple[Named, Self]:
        starts, farthest = ctx.slot(self, "init_params"), ctx.slot(self, "sq_distance")
        now = {name: jnp.sum(abs2(x - starts[name])) for name, x in params.items()}
        farthest = select(total(now.values()) > total(farthest.values()), now, farthest)
        guess = jnp.where(self._guess > 0, self._guess, self._first_guess(params))
        distance = jnp.maximum(guess, safe_sqrt(total(farthest.values())))

        rule = ctx.with_slots(self, sq_distance=farthest)
        grads, rule = ctx.map(rule, AbstractDoG._accumulate, grads, params, self._weight(distance))
        estim_lr = self._estimate(distance, total(ctx.slot(rule, "sq_grads").values()))
        steps = {name: times(self.learning_rate * estim_lr, grad) for name, grad in grads.items()}
        moved = {name: x - steps[name] for name, x in params.items()}

        # A step that is rounded away adds nothing to the distance, so steps could never grow.
        taken = {name: x - moved[name] for name, x in params.items()}
        step_norm, taken_norm, param_norm = (safe_sqrt(dot(x, x)) for x in (steps, taken, params))
        is_stuck = (taken_norm < step_norm / 2) & (distance < 1e-3 * param_norm)
        guess = jnp.where(is_stuck, 2 * jnp.maximum(distance, step_norm), guess)
        return moved, rule.evolve(estim_lr=estim_lr, _guess=guess)

    def _accumulate(
        self, grad: Tensor, param: Tensor, weight: Scalar, state: DoGState, leaf: Leaf
    ) -> tuple[Tensor, DoGState]:
        grad = squarable(with_decay(grad, param, self.weight_decay, leaf.decays))
        return grad, {**state, "sq_grads": state["sq_grads"] + times(weight, jnp.sum(abs2(grad)))}


def _as_init_step(value: Any) -> Any:
    match value:
        case ["heuristic" | "distance" | "learning_rate" as kind, numbers.Real() as size]:
            if 0 < float(size) < math.inf:
                return kind, float(size)
    raise ValueError(
        "DoG's init_step must be a pair of 'heuristic', 'distance' or 'learning_rate' and a "
        f"positive number, not {value!r}."
    )


class DoG(AbstractDoG):
    r"""Distance over gradients: SGD with no learning rate to tune.

    $$r \leftarrow \max(r, \|\theta - \theta_0\|), \qquad v \leftarrow v + \|g\|^2, \qquad
    \theta \leftarrow \theta - \eta \frac{r}{\sqrt{v + \epsilon}} g$$

    Leave `learning_rate` at 1. `metrics()` reports $r / \sqrt{v + \epsilon}$ as `estim_lr`. While
    the steps are too small to change the weights, $r$ doubles. The paper evaluates an average of
    the weights, which `AverageWeights` keeps.

    Ivgi, Hinder and Carmon, [DoG is SGD's best friend](https://arxiv.org/abs/2302.12022),
    2023.

    Attributes:
        init_step: `("heuristic", c)` starts $r$ at $c (1 + \|\theta_0\|)$ and
            `("distance", c)` at $c$. `("learning_rate", c)` takes a first step of $c g$.
        weight_decay: The multiple of the weights that is added to $g$.
        no_decay: A selector for the parameters that are exempt from weight decay.

    Example:
        ```python
        opt = eqopt.DoG().init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    _: KW_ONLY
    init_step: tuple[Literal["heuristic", "distance", "learning_rate"], float] = eqx.field(
        static=True, default=("heuristic", 1e-6), converter=_as_init_step
    )
    eps: Hyper = hyper(1e-8, at_least=0)

    def _first_guess(self, params: Named) -> Scalar | float:
        kind, size = self.init_step
        if kind == "heuristic":
            return size * (1 + safe_sqrt(dot(params, params)))
        return size if kind == "distance" else 0.0

    def _weight(self, distance: Scalar) -> Scalar:
        return jnp.ones_like(distance)

    def _estimate(self, distance: Scalar, squares: Scalar) -> Scalar:
        _, first_learning_rate = self.init_step  # only that kind starts at a distance of 0
        return jnp.where(distance == 0, first_learning_rate, over_root(distance, squares, self.eps))


class DoWG(AbstractDoG):
    r"""Distance over weighted gradients: `DoG` with more weight on late gradients.

    $$r \leftarrow \max(r, \|\theta - \theta_0\|), \qquad v \leftarrow v + r^2 \|g\|^2, \qquad
    \theta \leftarrow \theta - \eta \frac{r^2}{\sqrt v + \epsilon} g$$

    Leave `learning_rate` at 1. `metrics()` reports $r^2 / (\sqrt v + \epsilon)$ as `estim_lr`.
    While the steps are too small to change the weights, $r$ doubles.

    Khaled, Mishchenko and Jin, [DoWG unleashed](https://arxiv.org/abs/2305.16284), 2023.

    Attributes:
        init_estim_sq_dist: Where $r^2$ starts. `None` means `eps`.
        weight_decay: The multiple of the weights that is added to $g$.
        no_decay: A selector for the parameters that are exempt from weight decay.

    Example:
        ```python
        opt = eqopt.DoWG().init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    _: KW_ONLY
    init_estim_sq_dist: OptionalHyper = hyper(None, above=0, initial=True)
    eps: Hyper = hyper(1e-4, above=0)

    def _first_guess(self, params: Named) -> Scalar:
        return jnp.sqrt(self.eps if self.init_estim_sq_dist is None else self.init_estim_sq_dist)

    def _weight(self, distance: Scalar) -> Scalar:
        return distance**2

    def _estimate(self, distance: Scalar, squares: Scalar) -> Scalar:
        return distance**2 / (safe_sqrt(squares) + self.eps)
