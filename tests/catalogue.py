"""Every exported optimizer, found by looking, with settings that suit a small quadratic."""

import inspect

import jax
import jax.numpy as jnp
import optax

import eqopt
from eqopt import SGD, Adam

DEFAULT_RATE = 0.02


def far_inside_a_ball(params, *args):
    floats = [
        x for x in jax.tree.leaves(params) if jnp.issubdtype(getattr(x, "dtype", int), jnp.inexact)
    ]
    return sum((jnp.sum(abs(x).astype("float32") ** 2) for x in floats), jnp.float32(-1e4))


# Only those that a lone DEFAULT_RATE does not suit.
SETTINGS = {
    "AverageWeights": lambda cls: cls(Adam(0.05), 0.9),
    "Backtracking": lambda cls: cls(SGD(2.0), store_grad=True),
    "Cautious": lambda cls: cls(eqopt.AdamW(0.02)),
    "CautiousDecay": lambda cls: cls(eqopt.AdamW(0.02)),
    "Chain": lambda cls: cls(eqopt.ClipByGlobalNorm(1), eqopt.Trace(0.5), SGD(0.1)),
    "Constrained": lambda cls: cls(Adam(0.05), at_most=far_inside_a_ball),
    "FromOptax": lambda cls: cls(optax.sgd(0.05, momentum=0.9)),
    "Groups": lambda cls: cls(rest=Adam(0.05)),
    "Hyperball": lambda cls: cls(Adam(0.02)),
    "LBFGS": lambda cls: cls(),
    "Lookahead": lambda cls: cls(Adam(0.05), 3),
    "LossScale": lambda cls: cls(Adam(0.05), init_scale=8),
    "MultiSteps": lambda cls: cls(Adam(0.05), 2),
    "Projected": lambda cls: cls(Adam(0.05), eqopt.projections.Box(-1, 1.2)),
    "ProximalGradient": lambda cls: cls(eqopt.projections.L1(1e-3)),
    "ReduceOnPlateau": lambda cls: cls(Adam(0.05)),
    "SAM": lambda cls: cls(SGD(0.1, momentum=0.5)),
    "SkipNonFinite": lambda cls: cls(Adam(0.05)),
    "BFGS": lambda cls: cls(),
    "Distributed": lambda cls: cls(Adam(0.05)),
    "LevenbergMarquardt": lambda cls: cls(),
    "Monitor": lambda cls: cls(Adam(0.05)),
    "OuterMomentum": lambda cls: cls(Adam(0.05)),
    "ScaleRates": lambda cls: cls(Adam(0.1), {eqopt.Role.OTHER: 0.5}),
    "ScaleRatesByWidth": lambda cls: cls(Adam(0.05), 2),
    "QHAdam": lambda cls: cls(0.05, b1=0.9),
    "Adadelta": lambda cls: cls(1.0, eps=1e-4),
    "Adagrad": lambda cls: cls(0.3),
    "DAdaptAdamW": lambda cls: cls(),
    "DoG": lambda cls: cls(),
    "DoWG": lambda cls: cls(),
    "Mechanic": lambda cls: cls(Adam(1.0)),
    "MoMo": lambda cls: cls(),
    "PolyakSGD": lambda cls: cls(0.3),
    "FTRL": lambda cls: cls(0.3),
    "LARS": lambda cls: cls(2.0),
    "Prodigy": lambda cls: cls(),
    "ProximalAdagrad": lambda cls: cls(0.3, l1=1e-3),
    "SM3": lambda cls: cls(0.3),
    "ScheduleFreeSGD": lambda cls: cls(0.2),
}

MATRIX_RULES = {"Muon", "NorMuon", "WhitenedMuon", "SOAP", "Shampoo"}
SETTINGS |= dict.fromkeys(
    [*MATRIX_RULES, "GaLore", "Kron", "Scion"], lambda cls: cls(DEFAULT_RATE, outputs_last=False)
)

OPTIMIZERS = [
    name
    for name, cls in inspect.getmembers(eqopt, inspect.isclass)
    if issubclass(cls, eqopt.AbstractOptimizer) and not name.startswith("Abstract")
]


def build(name):
    return SETTINGS.get(name, lambda cls: cls(DEFAULT_RATE))(getattr(eqopt, name))
