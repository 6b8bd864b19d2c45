"""Adam with a share of the latest gradient beside its momentum."""

from dataclasses import KW_ONLY

from ..._base import AbstractRule, Hyper, Leaf, Selector, hyper, required_hyper, selector
from ..._math import Moments, Tensor, abs2, adam_divisor, average, debias, with_decay, zero_moments


class QHAdam(AbstractRule[Moments]):
    r"""Quasi-hyperbolic Adam: a mix of slowly decaying momentum and the current gradient.

    $$\theta \leftarrow \theta - \eta \left(
    \frac{\nu \hat m + (1 - \nu) g}{\sqrt{\hat v} + \epsilon} + \lambda \theta \right)$$

    $\hat m$ and $\hat v$ are Adam's debiased moments, and $\nu$ is `momentum_share`, the
    paper's $\nu_1$. At 1 this is `AdamW`. The defaults are those that the paper recommends.

    Ma and Yarats, [Quasi-hyperbolic momentum and Adam for deep
    learning](https://arxiv.org/abs/1810.06801), 2019.

    Attributes:
        no_decay: A selector for the parameters that are exempt from `weight_decay`, $\lambda$.

    Example:
        ```python
        opt = eqopt.QHAdam(1e-3, b1=0.95).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = required_hyper(at_least=0)
    _: KW_ONLY
    b1: Hyper = hyper(0.999, at_least=0, below=1)
    b2: Hyper = hyper(0.999, at_least=0, below=1)
    momentum_share: Hyper = hyper(0.7, at_least=0, at_most=1)
    eps: Hyper = hyper(1e-8, at_least=0)
    weight_decay: Hyper = hyper(0.0, at_least=0)
    no_decay: Selector = selector()

    decoupled_decay = True
    elementwise = True
    traits = ("squares",)
    slot_family = "moments"

    def init_leaf(self, param: Tensor, leaf: Leaf) -> Moments:
        return zero_moments(param)

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: Moments, leaf: Leaf
    ) -> tuple[Tensor, Moments]:
        mu = average(state["mu"], grad, self.b1)
        nu = average(state["nu"], abs2(grad), self.b2)
        blend = average(debias(self.b1, leaf.count) * mu, grad, self.momentum_share)
        direction = blend / adam_divisor(nu, self.b2, leaf.count, self.eps)
        direction = with_decay(direction, param, self.weight_decay, leaf.decays)
        return param - self.learning_rate * direction, {"mu": mu, "nu": nu}
