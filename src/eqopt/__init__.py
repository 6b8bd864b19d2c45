"""Optimizers for Equinox: immutable, checked at trace time, and fast."""

from . import presets, projections, schedules, testing, tree, utils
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
from ._io.from_optax import FromOptax
from ._io.optax_state import import_optax_state
from ._io.to_optax import to_optax
from ._io.torch_state import export_torch_state, import_torch_state
from ._io.trees import load, save
from ._rules.adafactor import Adafactor
from ._rules.adagrad import FTRL, Adagrad, ProximalAdagrad
from ._rules.adam import Adam, AdamW, LazyAdam, NAdam
from ._rules.adam_momentum import Adan, AdEMAMix
from ._rules.adam_scaling import ADOPT, AdaBelief, Adamax, AMSGrad, RAdam, Yogi
from ._rules.bfgs import BFGS
from ._rules.distance import DAdaptAdamW, DoG, DoWG
from ._rules.fromage import Fromage
from ._rules.galore import GaLore
from ._rules.kron import Kron
from ._rules.layerwise import LAMB, LARS, NovoGrad
from ._rules.lbfgs import LBFGS
from ._rules.levenberg_marquardt import LevenbergMarquardt
from ._rules.madgrad import MADGRAD
from ._rules.mars import MARS
from ._rules.muon import Muon, NorMuon
from ._rules.optimistic import OptimisticAdam
from ._rules.polyak import MoMo, MoMoAdam, PolyakSGD
from ._rules.prodigy import Prodigy
from ._rules.qhadam import QHAdam
from ._rules.rmsprop import Adadelta, RMSProp
from ._rules.schedule_free import ScheduleFreeAdamW, ScheduleFreeSGD
from ._rules.scion import Scion
from ._rules.sgd import SGD
from ._rules.shampoo import Shampoo
from ._rules.sign_sgd import SignSGD
from ._rules.signs import Lion, Rprop
from ._rules.sm3 import SM3
from ._rules.soap import SOAP
from ._rules.sophia import Sophia
from ._rules.whitened_muon import WhitenedMuon
from ._solve.least_squares import LeastSquares
from ._solve.minimize import Result, Status, minimize
from ._solve.stored import value_and_grad_from_state
from ._transforms.clipping import AdaptiveClip, ClipByGlobalNorm, ClipByValue
from ._transforms.elementwise import Scale, ZeroNans
from ._transforms.momentum import Ema, ScaleByAdam, Trace
from ._transforms.regularizers import AddDecayedWeights, AddNoise, Centralize
from ._wrappers.averaging import AverageWeights, Lookahead
from ._wrappers.backtracking import Backtracking
from ._wrappers.chain import Chain
from ._wrappers.distributed import Distributed
from ._wrappers.groups import Groups
from ._wrappers.guards import LossScale, SkipNonFinite, skip_large_updates, skip_not_finite
from ._wrappers.mechanic import Mechanic
from ._wrappers.modifiers import Cautious, CautiousDecay, Hyperball
from ._wrappers.monitor import Monitor
from ._wrappers.multi_steps import MultiSteps
from ._wrappers.outer_momentum import OuterMomentum
from ._wrappers.plateau import ReduceOnPlateau
from ._wrappers.projected import Projected
from ._wrappers.sam import SAM
from ._wrappers.scale_rates import ScaleRates
from ._wrappers.width_rates import ScaleRatesByWidth

__all__ = [
    "ADOPT",
    "BFGS",
    "FTRL",
    "LAMB",
    "LARS",
    "LBFGS",
    "MADGRAD",
    "MARS",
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
    "DAdaptAdamW",
    "Distributed",
    "DoG",
    "DoWG",
    "Ema",
    "FromOptax",
    "Fromage",
    "GaLore",
    "Groups",
    "Hyper",
    "Hyperball",
    "Kron",
    "LazyAdam",
    "Leaf",
    "LeastSquares",
    "LevenbergMarquardt",
    "Lion",
    "Lookahead",
    "LossScale",
    "Mechanic",
    "MoMo",
    "MoMoAdam",
    "Monitor",
    "MultiSteps",
    "Muon",
    "NAdam",
    "NorMuon",
    "NovoGrad",
    "OptimisticAdam",
    "OptionalHyper",
    "OuterMomentum",
    "PolyakSGD",
    "Prodigy",
    "Projected",
    "ProximalAdagrad",
    "QHAdam",
    "RAdam",
    "RMSProp",
    "ReduceOnPlateau",
    "Result",
    "Role",
    "Rprop",
    "Scale",
    "ScaleByAdam",
    "ScaleRates",
    "ScaleRatesByWidth",
    "ScheduleFreeAdamW",
    "ScheduleFreeSGD",
    "Scion",
    "Selector",
    "Shampoo",
    "SignSGD",
    "SkipNonFinite",
    "Sophia",
    "Status",
    "Storage",
    "Trace",
    "WhitenedMuon",
    "Yogi",
    "ZeroNans",
    "export_torch_state",
    "hyper",
    "import_optax_state",
    "import_torch_state",
    "load",
    "minimize",
    "option",
    "presets",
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
