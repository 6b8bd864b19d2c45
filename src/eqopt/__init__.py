"""Optimizers for Equinox: immutable, checked at trace time, and fast."""

from . import projections, schedules, testing, tree, utils
from ._engine import (
    AbstractOptimizer,
    AbstractRule,
    AbstractTransform,
    AbstractTreeRule,
    AbstractTreeTransform,
    AbstractWrapper,
    Axes,
    Carry,
    Context,
    Hyper,
    Leaf,
    OptionalHyper,
    Role,
    Selector,
    Storage,
    hyper,
    option,
    required_hyper,
    selector,
    tracked,
)
from ._io.optax import FromOptax, to_optax
from ._io.trees import load, save
from ._rules.adafactor import Adafactor
from ._rules.adagrad import FTRL, Adagrad, ProximalAdagrad
from ._rules.adam import Adam, AdamW, LazyAdam, NAdam
from ._rules.adam_momentum import Adan, AdEMAMix
from ._rules.adam_scaling import ADOPT, AdaBelief, Adamax, AMSGrad, RAdam, Yogi
from ._rules.layerwise import LAMB, LARS, NovoGrad
from ._rules.lbfgs import LBFGS
from ._rules.muon import Muon, NorMuon
from ._rules.prodigy import Prodigy
from ._rules.rmsprop import Adadelta, RMSProp
from ._rules.schedule_free import ScheduleFreeAdamW, ScheduleFreeSGD
from ._rules.sgd import SGD
from ._rules.shampoo import Shampoo
from ._rules.signs import Lion, Rprop
from ._rules.sm3 import SM3
from ._rules.soap import SOAP
from ._solve.stored import value_and_grad_from_state
from ._transforms.clipping import AdaptiveClip, ClipByGlobalNorm, ClipByValue
from ._transforms.elementwise import Scale, ZeroNans
from ._transforms.momentum import Ema, ScaleByAdam, Trace
from ._transforms.regularizers import AddDecayedWeights, AddNoise, Centralize
from ._wrappers.averaging import AverageWeights, Lookahead
from ._wrappers.backtracking import Backtracking
from ._wrappers.chain import Chain
from ._wrappers.groups import Groups
from ._wrappers.guards import LossScale, SkipNonFinite, skip_large_updates, skip_not_finite
from ._wrappers.modifiers import Cautious, CautiousDecay, Hyperball
from ._wrappers.multi_steps import MultiSteps
from ._wrappers.plateau import ReduceOnPlateau
from ._wrappers.projected import Projected
from ._wrappers.sam import SAM

__all__ = [
    "ADOPT",
    "FTRL",
    "LAMB",
    "LARS",
    "LBFGS",
    "SAM",
    "SGD",
    "SM3",
    "SOAP",
    "AMSGrad",
    "AbstractOptimizer",
    "AbstractRule",
    "AbstractTransform",
    "AbstractTreeRule",
    "AbstractTreeTransform",
    "AbstractWrapper",
    "AdEMAMix",
    "AdaBelief",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Adan",
    "AdaptiveClip",
    "AddDecayedWeights",
    "AddNoise",
    "AverageWeights",
    "Axes",
    "Backtracking",
    "Carry",
    "Cautious",
    "CautiousDecay",
    "Centralize",
    "Chain",
    "ClipByGlobalNorm",
    "ClipByValue",
    "Context",
    "Ema",
    "FromOptax",
    "Groups",
    "Hyper",
    "Hyperball",
    "LazyAdam",
    "Leaf",
    "Lion",
    "Lookahead",
    "LossScale",
    "MultiSteps",
    "Muon",
    "NAdam",
    "NorMuon",
    "NovoGrad",
    "OptionalHyper",
    "Prodigy",
    "Projected",
    "ProximalAdagrad",
    "RAdam",
    "RMSProp",
    "ReduceOnPlateau",
    "Role",
    "Rprop",
    "Scale",
    "ScaleByAdam",
    "ScheduleFreeAdamW",
    "ScheduleFreeSGD",
    "Selector",
    "Shampoo",
    "SkipNonFinite",
    "Storage",
    "Trace",
    "Yogi",
    "ZeroNans",
    "hyper",
    "load",
    "option",
    "projections",
    "required_hyper",
    "save",
    "schedules",
    "selector",
    "skip_large_updates",
    "skip_not_finite",
    "testing",
    "to_optax",
    "tracked",
    "tree",
    "utils",
    "value_and_grad_from_state",
]
