"""SM3, which bounds Adagrad's accumulator by one vector per axis."""

import functools
from dataclasses import KW_ONLY
from typing import TypeAlias

import jax.numpy as jnp
from jaxtyping import Array, Inexact

from ..._base import AbstractRule, Axes, Hyper, Leaf, OptionalHyper, hyper, required_hyper
from ..._math import Tensor, abs2, average, over_root

SM3State: TypeAlias = dict[str, Inexact[Array, "..."]]  # the slots depend on the rank


class SM3(AbstractRule[SM3State]):
    r"""Adagrad with one accumulator vector per axis, for any rank. For a matrix:

    $$a_{ij} = \min(r_i, c_j) + |g_{ij}|^2, \qquad
    r_i \leftarrow \max_j a_{ij}, \qquad c_j \leftarrow \max_i a_{ij}$$

    $$m \leftarrow \beta m + (1 - \beta) \frac{g}{\sqrt{a + \epsilon}}, \qquad
    \theta \leftarrow \theta - \eta m$$

    $\beta$ is `momentum`; with `None` there is no $m$, which is the only state as large as the
    weights. The vectors are the slots `mu_0`, `mu_1` and so on, and $m$ is `nu`, as in optax.
    Layers stacked by `vmap` each have their own vectors. The SM3 of `jax.example_libraries` is
    `eps=0`.

    Anil et al., [Memory-efficient adaptive optimization](https://arxiv.org/abs/1901.11150),
    2019.

    Example:
        ```python
        opt = eqopt.SM3(0.1).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    momentum: OptionalHyper = hyper(0.9, at_least=0, below=1, optional=True)
    eps: Hyper = hyper(1e-8, at_least=0)

    traits = ("squares",)

    def init_leaf(self, param: Tensor, leaf: Leaf) -> SM3State:
        covers = _covers(leaf.axes).items()
        state = {slot: jnp.zeros_like(param.real.sum(axes)) for slot, axes in covers}
        return state if self.momentum is None else state | {"nu": jnp.zeros_like(param)}

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: SM3State, leaf: Leaf
    ) -> tuple[Tensor, SM3State]:
        covers = _covers(leaf.axes).items()
        bounds = (jnp.expand_dims(state[slot], axes) for slot, axes in covers)
        squares = functools.reduce(jnp.minimum, bounds) + abs2(grad)
        state = state | {slot: jnp.max(squares, axes, initial=0) for slot, axes in covers}
        direction = over_root(grad, squares, self.eps)
        if self.momentum is not None:
            direction = state["nu"] = average(state["nu"], direction, self.momentum)
        return param - self.learning_rate * direction, state

    def slot_axes(self, slot: str, leaf: Leaf) -> tuple[int, ...]:
        axes = leaf.axes
        covered = _covers(axes).get(slot, ())
        return tuple(axis for axis in range(len(axes.shape)) if axis not in covered)


def _covers(axes: Axes) -> dict[str, tuple[int, ...]]:
    """The axes that each accumulator takes its maximum over. A scalar has one too."""
    layer = axes.layer
    return {f"mu_{i}": layer[:i] + layer[i + 1 :] for i in range(max(len(layer), 1))}
