"""The classes that optimizers derive from. Their methods call the engine.

This file exports the public protocol. The built-in optimizers may import nothing else from the
layers below, except the array functions of `_math`.
"""

# ruff: noqa: F401
from .._engine.init.carry import Carry
from .._model.axes import Axes, Role
from .._model.parameter import Parameter
from .._model.selectors import IfAny, Selector, Where, as_pairs
from .._protocol.context import Context
from .._protocol.fields import option, selector, tracked
from .._protocol.hyper import Hyper, OptionalHyper, hyper, required_hyper
from .._protocol.leaf import Leaf
from .._protocol.tags import Need, Refusals, Trait
from .._state.storage import Storage
from .matrix_rule import AbstractMatrixRule
from .optimizer import AbstractOptimizer
from .rule import AbstractRule, AbstractTreeRule
from .transform import AbstractTransform, AbstractTreeTransform
from .wrapper import AbstractWrapper, Inner
