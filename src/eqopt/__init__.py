"""Optimizers for Equinox: immutable, checked at trace time, and fast."""

from ._core.hyper import Hyper, hyper
from ._core.leaf import Axes, Leaf, Role
from ._core.optimizer import AbstractOptimizer
from ._core.rule import AbstractRule
from ._core.selectors import Selector, selector
from ._core.storage import Storage
from ._core.transform import AbstractTransform
from ._rules.adam import Adam, AdamW, LazyAdam, NAdam
from ._rules.sgd import SGD
from ._transforms.clipping import AdaptiveClip, ClipByGlobalNorm, ClipByValue
from ._wrappers.chain import Chain
from ._wrappers.groups import Groups
