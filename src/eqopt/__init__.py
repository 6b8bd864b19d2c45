"""Optimizers for Equinox: immutable, checked at trace time, and fast.

An optimizer holds its hyperparameters and its state. Call `init` once, and then `step` or `descend`
for each batch. Each call returns a new optimizer, and changes nothing in place:

    opt = eqopt.AdamW(1e-3).init(model)
    model, opt = opt.step(grads, model)
    model, opt, loss = opt.descend(loss_fn, model, batch)  # computes the gradient too

`AbstractOptimizer` lists the methods that all optimizers share. `presets.transformer` is a complete
recipe for a transformer, `fit` fits a curve to data, and `minimize` minimises a full-batch loss.
"""

from . import presets, projections, schedules, testing, tree, utils
from ._base import (
    AbstractMatrixRule,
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
    IfAny,
    Leaf,
    OptionalHyper,
    Parameter,
    Role,
    Selector,
    Storage,
    Where,
    hyper,
    option,
    required_hyper,
    selector,
    tracked,
)
from ._checkpoint.load import load
from ._checkpoint.save import save
from ._interop.optax.from_optax import FromOptax
from ._interop.optax.import_state import import_optax_state
from ._interop.optax.to_optax import to_optax
from ._interop.torch.export_state import export_torch_state
from ._interop.torch.import_state import import_torch_state
from ._losses.least_squares import LeastSquares
from ._losses.microbatched import microbatched
from ._rules.adam.adam import Adam, AdamW, LazyAdam, NAdam
from ._rules.adam.adam_momentum import Adan, AdEMAMix
from ._rules.adam.adam_scaling import ADOPT, AdaBelief, Adamax, AMSGrad, RAdam, Yogi
from ._rules.adam.mars import MARS
from ._rules.adam.optimistic import OptimisticAdam
from ._rules.adam.qhadam import QHAdam
from ._rules.adam.sophia import Sophia
from ._rules.classic.adafactor import Adafactor
from ._rules.classic.adagrad import FTRL, Adagrad, ProximalAdagrad
from ._rules.classic.fromage import Fromage
from ._rules.classic.layerwise import LAMB, LARS, NovoGrad
from ._rules.classic.lion import Lion
from ._rules.classic.madgrad import MADGRAD
from ._rules.classic.rmsprop import Adadelta, RMSProp
from ._rules.classic.rprop import Rprop
from ._rules.classic.sgd import SGD
from ._rules.classic.sign_sgd import SignSGD
from ._rules.classic.sm3 import SM3
from ._rules.matrix.galore import GaLore
from ._rules.matrix.kron import Kron
from ._rules.matrix.muon import Muon, NorMuon
from ._rules.matrix.scion import Scion
from ._rules.matrix.shampoo import Shampoo
from ._rules.matrix.soap import SOAP
from ._rules.matrix.whitened_muon import WhitenedMuon
from ._rules.tuning_free.dadapt import DAdaptAdamW
from ._rules.tuning_free.dog import DoG, DoWG
from ._rules.tuning_free.polyak import MoMo, MoMoAdam, PolyakSGD
from ._rules.tuning_free.prodigy import Prodigy
from ._rules.tuning_free.schedule_free import ScheduleFreeAdamW, ScheduleFreeSGD
from ._solvers.backtracking import Backtracking
from ._solvers.bfgs import BFGS
from ._solvers.constraints.constrained import Constrained
from ._solvers.constraints.interface import AbstractConstrained
from ._solvers.driver.fitting.fit import fit
from ._solvers.driver.fitting.result import Fit
from ._solvers.driver.fitting.uncertainty import Uncertainty, uncertainty
from ._solvers.driver.minimize import minimize
from ._solvers.driver.result import Result
from ._solvers.driver.stopping import Status
from ._solvers.driver.stored import value_and_grad_from_state
from ._solvers.lbfgs import LBFGS
from ._solvers.levenberg_marquardt import LevenbergMarquardt
from ._solvers.proximal_gradient import ProximalGradient
from ._solvers.solver import AbstractSolver, Evaluation
from ._solvers.wolfe_solver import AbstractWolfeSolver, LineStep
from ._transforms.clipping import AdaptiveClip, ClipByGlobalNorm, ClipByValue
from ._transforms.elementwise import Scale, ZeroNans
from ._transforms.momentum import Ema, ScaleByAdam, Trace
from ._transforms.regularizers import AddDecayedWeights, AddNoise, Centralize
from ._wrappers.composing.chain import Chain
from ._wrappers.composing.distributed import Distributed
from ._wrappers.composing.groups import Groups
from ._wrappers.composing.multi_steps import MultiSteps
from ._wrappers.guarding.guards import LossScale, SkipNonFinite
from ._wrappers.guarding.monitor import Monitor
from ._wrappers.guarding.should_skip import skip_large_updates, skip_not_finite
from ._wrappers.rates.mechanic import Mechanic
from ._wrappers.rates.plateau import ReduceOnPlateau
from ._wrappers.rates.scale_rates import ScaleRates
from ._wrappers.rates.width_rates import ScaleRatesByWidth
from ._wrappers.reshaping.modifiers import Cautious, CautiousDecay, Hyperball
from ._wrappers.reshaping.sam import SAM
from ._wrappers.weights.averaging import AverageWeights
from ._wrappers.weights.lookahead import Lookahead
from ._wrappers.weights.outer_momentum import OuterMomentum
from ._wrappers.weights.projected import Projected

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
    "AbstractConstrained",
    "AbstractMatrixRule",
    "AbstractOptimizer",
    "AbstractRule",
    "AbstractSolver",
    "AbstractTransform",
    "AbstractTreeRule",
    "AbstractTreeTransform",
    "AbstractWolfeSolver",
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
    "Constrained",
    "Context",
    "DAdaptAdamW",
    "Distributed",
    "DoG",
    "DoWG",
    "Ema",
    "Evaluation",
    "Fit",
    "FromOptax",
    "Fromage",
    "GaLore",
    "Groups",
    "Hyper",
    "Hyperball",
    "IfAny",
    "Kron",
    "LazyAdam",
    "Leaf",
    "LeastSquares",
    "LevenbergMarquardt",
    "LineStep",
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
    "Parameter",
    "PolyakSGD",
    "Prodigy",
    "Projected",
    "ProximalAdagrad",
    "ProximalGradient",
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
    "Uncertainty",
    "Where",
    "WhitenedMuon",
    "Yogi",
    "ZeroNans",
    "export_torch_state",
    "fit",
    "hyper",
    "import_optax_state",
    "import_torch_state",
    "load",
    "microbatched",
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
    "uncertainty",
    "utils",
    "value_and_grad_from_state",
]
