"""Under each option of each rule that optax has too, an imported run goes on as it would there.

The cases are found by looking, so a new rule or option fails here until it is accounted for.
"""

import dataclasses
import inspect

import jax
import numpy as np
import optax
import pytest
from optax import contrib

import eqopt
from eqopt._interop.optax.recipes import RECIPES
from tests.interop.test_foreign_state import loss, optax_steps, rows
from tests.support import assert_close, quick_first, random_problem

pytestmark = pytest.mark.usefixtures("lenient", "x64")


def yogi(learning_rate, **options):
    scale = optax.scale_by_learning_rate(learning_rate)
    return optax.chain(optax.scale_by_yogi(**options), scale)


def galore(b1=0.9, b2=0.999, eps=1e-8, **options):
    return contrib.galore(base_optimizer=optax.scale_by_adam(b1, b2, eps), **options)


def sm3(learning_rate, **options):
    """`optax.sm3` takes no schedule."""
    return optax.chain(
        optax.sm3(1.0, **options), optax.scale_by_learning_rate(learning_rate, flip_sign=False)
    )


# The peer, and arguments for both under which every option has an effect.
PEERS = {
    "SGD": (optax.sgd, {"momentum": 0.5}),
    "Adam": (optax.adam, {}),
    "AdamW": (optax.adamw, {}),
    "NAdam": (optax.nadam, {}),
    "RAdam": (optax.radam, {"b2": 0.9}),
    "Adamax": (optax.adamax, {}),
    "AMSGrad": (optax.amsgrad, {}),
    "AdaBelief": (optax.adabelief, {}),
    "Yogi": (yogi, {}),
    "ADOPT": (contrib.adopt, {}),
    "Adan": (optax.adan, {}),
    "AdEMAMix": (contrib.ademamix, {}),
    "OptimisticAdam": (optax.optimistic_adam_v2, {}),
    "Adagrad": (optax.adagrad, {}),
    "Adadelta": (optax.adadelta, {}),
    "Adafactor": (optax.adafactor, {"min_dim_size_to_factor": 3}),
    "RMSProp": (optax.rmsprop, {"momentum": 0.5}),
    "SM3": (sm3, {}),
    "Lion": (optax.lion, {}),
    "LAMB": (optax.lamb, {}),
    "LARS": (optax.lars, {}),
    "NovoGrad": (optax.novograd, {}),
    "MADGRAD": (contrib.madgrad, {}),
    "GaLore": (galore, {"rank": 2}),
    "DoG": (contrib.dog, {}),
    "DoWG": (contrib.dowg, {}),
    "DAdaptAdamW": (contrib.dadapt_adamw, {"learning_rate": 1.0, "estim_lr0": 1e-3}),
    "Prodigy": (contrib.prodigy, {"learning_rate": 1.0, "estim_lr0": 1e-3}),
    "MoMo": (contrib.momo, {}),
    "MoMoAdam": (contrib.momo_adam, {}),
    "ScheduleFreeAdamW": (contrib.schedule_free_adamw, {}),
    "ScheduleFreeSGD": (contrib.schedule_free_sgd, {}),
}
# test_foreign_state.py takes steps with each of these, or optax has no such rule by itself.
ELSEWHERE = {"Muon", "Sophia", "Rprop", "MultiSteps", "SkipNonFinite", "ReduceOnPlateau", "Trace"}
ELSEWHERE |= {"Ema", "ScaleByAdam", "LazyAdam", "ProximalAdagrad"}

OTHER_VALUES = {
    **{"learning_rate": optax.linear_schedule(0.1, 0.05, 20), "b1": 0.7, "b2": 0.8, "b3": 0.6},
    **{"eps": 1e-2, "eps_root": 1e-2, "weight_decay": 0.3, "weight_decay_rate": 0.03},
    **{"momentum": 0.7, "beta": 0.7, "decay": 0.7, "rho": 0.7, "decay_rate": 0.5, "alpha": 2.0},
    **{"initial_scale": 1.0, "initial_accumulator_value": 0.5, "threshold": 7, "rank": 1},
    **{"min_dim_size_to_factor": 9, "decay_offset": -3, "clipping_threshold": 0.5, "scale": 0.5},
    **{"trust_coefficient": 0.1, "update_proj_gap": 4, "estim_lr0": 0.01, "estim_lr_coef": 2.0},
    **{"init_step": ("distance", 0.1), "init_estim_sq_dist": 0.1, "lower_bound": -1.0},
    **{"weight_lr_power": 1.0, "beta3": 0.6, "clip_value_fn": lambda step: 0.5},
    # Over by the time of the import: optax's warm-up runs one step behind the paper's and ours.
    "warmup_steps": 15,
}
# Options that optax lacks or spells otherwise. None of them changes what a slot means.
OURS_ALONE = {"no_decay", "outputs_last"}


def options_of(name):
    return [field for field in dataclasses.fields(getattr(eqopt, name)) if field.init]


def for_optax(peer, arguments):
    theirs = dict(arguments)
    if "betas" in inspect.signature(peer).parameters:
        theirs["betas"] = theirs.pop("b1", 0.9), theirs.pop("b2", 0.999)
        if "b3" in theirs:
            theirs["beta3"] = theirs.pop("b3")
    return theirs


def assert_goes_on(template, tx, before=20, after=10):
    start, noises = random_problem(np.float64, steps=before + after)
    path = optax_steps(tx, start, noises)
    params, state = rows(path, before - 1)
    opt = template.init(params, axes={"matrix": "out in"})
    opt = eqopt.import_optax_state(opt, state)

    def step(carry, noise):
        return carry[1].descend(loss, carry[0], noise)[:2], None

    (params, _), _ = jax.lax.scan(step, (params, opt), rows(noises, slice(before, None)))
    assert_close(params, rows(path, -1)[0], 1e-5)


def test_every_class_that_can_be_imported_is_accounted_for():
    assert RECIPES.keys() == PEERS.keys() | ELSEWHERE


CASES = [f"{name}.{x.name}" for name in PEERS for x in options_of(name) if x.name not in OURS_ALONE]
NOT_IN_OPTAX = {"Adan.difference_weight", "Adagrad.momentum"}
CASES = [case for case in CASES if case not in NOT_IN_OPTAX]


@pytest.mark.parametrize("case", quick_first(CASES, {"DAdaptAdamW.b2"}))
def test_each_option(case):
    name, option = case.split(".")
    peer, arguments = PEERS[name]
    default = next(field.default for field in options_of(name) if field.name == option)
    value = not default if isinstance(default, bool) else OTHER_VALUES[option]
    arguments = {"learning_rate": 0.1} | arguments | {option: value}
    assert_goes_on(getattr(eqopt, name)(**arguments), peer(**for_optax(peer, arguments)))


def test_adagrads_momentum_is_not_made_up():
    params, _ = random_problem(np.float64)
    opt = eqopt.Adagrad(0.1, momentum=0.9).init(params)
    with pytest.raises(TypeError, match="but the optax state has"):
        eqopt.import_optax_state(opt, optax.adagrad(0.1).init(params))


def test_a_scheduled_weight_decay():
    decay = optax.linear_schedule(0.5, 0, 30)
    assert_goes_on(eqopt.AdamW(0.1, weight_decay=decay), optax.adamw(0.1, weight_decay=decay))
