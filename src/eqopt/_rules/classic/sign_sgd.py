"""Descent along the sign of the gradient."""

from ..._base import AbstractRule, Hyper, Leaf, required_hyper
from ..._math import NoSlots, Tensor, sign


class SignSGD(AbstractRule[NoSlots]):
    r"""Move every weight by the learning rate, against its gradient. It holds no state.

    $$\theta \leftarrow \theta - \eta \operatorname{sign} g$$

    Bernstein et al., [signSGD: compressed optimisation for non-convex
    problems](https://arxiv.org/abs/1802.04434), 2018.

    Example:
        ```python
        opt = eqopt.SignSGD(1e-3).init(model)
        model, opt = opt.step(grads, model)
        ```
    """

    learning_rate: Hyper = required_hyper(at_least=0)

    elementwise = True

    def init_leaf(self, param: Tensor, leaf: Leaf) -> NoSlots:
        return {}

    def skips_zero_rows(self, leaf: Leaf) -> bool:
        return True

    def step_leaf(
        self, grad: Tensor, param: Tensor, state: NoSlots, leaf: Leaf
    ) -> tuple[Tensor, NoSlots]:
        return param - self.learning_rate * sign(grad), state
