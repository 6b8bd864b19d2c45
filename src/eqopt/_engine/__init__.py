"""Hyperparameters, the base classes, the context, the checks and the one step driver.

What this file exports is the public protocol, and all that a method may import from here.

The engine's own words:

- A *part* is one rule, wrapper or transform. A *stack* is a part with all those inside it.
- A part's *layout* says which parameters it trains, and its *plan* how its slots are held.
- A *slot* is one array of a parameter's state. A *tracked* field belongs to no parameter.
- A *formula* is a method for one parameter, which the *walk* calls for each.
- A *tag* is one of a part's traits or needs, or follows from its hooks.
- A *cohort* is the parameters that joined a run at one count.
- A *remainder* is the 16 bits that rounding a weight to half precision left out.
"""

# ruff: noqa: F401
from .._model.axes import Axes, Role
from .._model.selectors import Selector, as_pairs
from .._state.storage import Storage
from .carry import Carry
from .context import Context
from .fields import option, selector, tracked
from .hyper import Hyper, OptionalHyper, hyper, required_hyper
from .leaf import Leaf
from .optimizer import AbstractOptimizer
from .rule import AbstractRule, AbstractTreeRule
from .transform import AbstractTransform, AbstractTreeTransform
from .wrapper import AbstractWrapper, Inner
