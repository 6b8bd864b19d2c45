"""Every rule that optax has too follows it, and takes the same arguments."""

import dataclasses
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import eqopt
from tests.support import (
    assert_close,
    assert_follows_optax,
    default_promotion,
    optax_trajectory,
    quick_first,
    random_problem,
    trajectory,
)

PEERS = {
    "AdaBelief": optax.adabelief,
    "Adadelta": optax.adadelta,
    "Adafactor": functools.partial(optax.adafactor, dtype_momentum=None),
    "Adagrad": optax.adagrad,
    "Adam": optax.adam,
    "Adamax": optax.adamax,
    "AdamW": optax.adamw,
    "Adan": optax.adan,
    "AdEMAMix": contrib.ademamix,
    "ADOPT": contrib.adopt,
    "AMSGrad": optax.amsgrad,
    "LAMB": optax.lamb,
    "LARS": optax.lars,
    "Lion": optax.lion,
    "NAdam": optax.nadam,
    "NovoGrad": optax.novograd,
    "Prodigy": contrib.prodigy,
    "RAdam": optax.radam,
    "RMSProp": optax.rmsprop,
    "Rprop": optax.rprop,
    "ScheduleFreeAdamW": contrib.schedule_free_adamw,
    "ScheduleFreeSGD": contrib.schedule_free_sgd,
    "SGD": optax.sgd,
    "SM3": optax.sm3,
    "Yogi": optax.yogi,
}

ADAM = {"b1": 0.8, "b2": 0.95, "eps": 1e-2}
ROOT = ADAM | {"eps_root": 1e-3}
DECAY = {"weight_decay": 0.1}
FACTORED = {"min_dim_size_to_factor": 3}

# Between them, a rule's entries change every argument. Prodigy and Rprop have their own tests.
OPTIONS = {
    "AdaBelief": [ROOT | DECAY | {"nesterov": True}],
    "Adadelta": [DECAY | {"rho": 0.8, "eps": 1e-3}],
    "Adafactor": [
        FACTORED | {"decay_rate": 0.6, "clipping_threshold": 0.5, "eps": 1e-2},
        FACTORED | {"momentum": 0.9, "weight_decay_rate": 0.01, "decay_offset": -3},
        FACTORED | {"factored": False, "clipping_threshold": None},
        {"multiply_by_parameter_scale": False},
    ],
    "Adagrad": [{"initial_accumulator_value": 0.0, "eps": 1e-2}],
    "Adam": [ROOT | {"nesterov": True}],
    "Adamax": [ADAM],
    "AdamW": [ROOT | DECAY | {"nesterov": True}],
    "Adan": [ROOT | DECAY | {"b3": 0.9}],
    "AdEMAMix": [ROOT | DECAY | {"b3": 0.99, "alpha": 2.0}],
    "ADOPT": [
        ADAM | {"eps": 0.5, "nesterov": True, "use_clipping": False},
        {"clip_value_fn": lambda step: 0.5},
    ],
    "AMSGrad": [ROOT | {"bias_correction_mu": False}, {"bias_correction_nu": False}],
    "LAMB": [ROOT | DECAY],
    "LARS": [DECAY | {"trust_coefficient": 0.1, "eps": 0.1, "momentum": 0.8, "nesterov": True}],
    "Lion": [DECAY | {"b1": 0.8, "b2": 0.95}],
    "NAdam": [ROOT],
    "NovoGrad": [ROOT | DECAY],
    "RAdam": [ROOT | {"threshold": 8.0, "nesterov": True}],
    "RMSProp": [
        {"decay": 0.8, "eps": 1e-2, "initial_scale": 1.0, "momentum": 0.9},
        {"centered": True, "eps_in_sqrt": False, "eps": 1e-2},
        {"bias_correction": True, "momentum": 0.5, "nesterov": True},
        {"centered": True, "bias_correction": True, "initial_scale": 1.0},
    ],
    "ScheduleFreeAdamW": [ADAM | DECAY | {"weight_lr_power": 1.0}],
    "ScheduleFreeSGD": [DECAY | {"b1": 0.8}],
    "SGD": [{"momentum": 0.9}, {"momentum": 0.9, "nesterov": True}],
    "SM3": [{"momentum": 0.5, "eps": 1e-2}],
    "Yogi": [ADAM],
}
SWITCHED = [
    pytest.param(name, options, id=f"{name}-{'-'.join(options)}")
    for name in OPTIONS
    for options in OPTIONS[name]
]
SHAPES = {"tensor": (4, 2, 3)}


@pytest.fixture(autouse=True)
def adafactor_decay_at_full_precision(monkeypatch):
    """optax works out Adafactor's decay in float32, whatever the parameters' dtype."""
    scale = functools.partial(
        optax.scale_by_factored_rms, decay_rate_fn=lambda step, c: 1 - (step + 1.0) ** -c
    )
    monkeypatch.setattr("optax._src.factorized.scale_by_factored_rms", scale)


@pytest.mark.parametrize("name", quick_first(sorted(OPTIONS.keys() - {"RAdam"}), {"AdamW"}))
def test_defaults_follow_optax_in_float32(name):
    assert_follows_optax(getattr(eqopt, name)(0.01), PEERS[name](0.01), np.float32, SHAPES)


def test_radam_in_float32_follows_optax_in_float64():
    """In float32, cancellation in optax's rectifier takes it off its own float64 path."""
    path, _ = trajectory(eqopt.RAdam(0.01), *random_problem(np.float32))
    with jax.enable_x64():
        assert_close(path, optax_trajectory(optax.radam(0.01), *random_problem(np.float64)), 1e-5)


@pytest.mark.parametrize(("name", "options"), SWITCHED)
def test_options_follow_optax_in_float64(name, options):
    ours, theirs = getattr(eqopt, name)(0.01, **options), PEERS[name](0.01, **options)
    assert_follows_optax(ours, theirs, np.float64, SHAPES)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RMSProp", {"momentum": 0.9}),
        ("LARS", {}),
        ("Adafactor", {"momentum": 0.9}),
        ("AdEMAMix", {"alpha": lambda t: t / 20.0, "b3": lambda t: 1 - 1 / (t + 10.0)}),
    ],
)
def test_schedules_enter_where_they_do_in_optax(name, options):
    def rate(step):
        return 0.1 / (1.0 + step)

    with default_promotion():
        ours, theirs = getattr(eqopt, name)(rate, **options), PEERS[name](rate, **options)
        assert_follows_optax(ours, theirs, np.float64, SHAPES)


def test_adafactor_factors_large_matrices_by_default():
    shapes = {"square": (128, 128), "narrow": (127, 130)}
    assert_follows_optax(eqopt.Adafactor(0.01), optax.adafactor(0.01), np.float32, shapes)
    opt = eqopt.Adafactor(0.01).init({name: jnp.ones(shape) for name, shape in shapes.items()})
    assert {slot: list(names) for slot, names in opt.state.items()} == {
        "v_row": ["square"],
        "v_col": ["square"],
        "v": ["narrow"],
    }


def test_yogi_takes_the_arguments_of_its_optax_transform():
    options = {"eps_root": 1e-2, "initial_accumulator_value": 0.5}
    theirs = optax.chain(optax.scale_by_yogi(**options), optax.scale(-0.01))
    assert_follows_optax(eqopt.Yogi(0.01, **options), theirs, np.float64, SHAPES)


@pytest.mark.parametrize("name", ["LAMB", "LARS"])
def test_zero_weights_get_a_trust_ratio_of_one(name):
    params, grads = random_problem(shapes=SHAPES, steps=3)
    params = jax.tree.map(jnp.zeros_like, params)
    path, _ = trajectory(getattr(eqopt, name)(0.01), params, grads)
    assert_close(path, optax_trajectory(PEERS[name](0.01), params, grads), 1e-6)


# `Storage` and selectors do the work of these.
DROPPED = {"mu_dtype", "accumulator_dtype", "dtype_momentum", "state_dtype"} | {
    "mask",
    "weight_decay_mask",
    "trust_ratio_mask",
}


@pytest.mark.parametrize("name", PEERS)
def test_arguments_have_the_names_and_defaults_of_optax(name):
    ours = {field.name: field.default for field in dataclasses.fields(getattr(eqopt, name))}
    parameters = inspect.signature(PEERS[name]).parameters
    theirs = {key: x.default for key, x in parameters.items() if key not in DROPPED}
    if name == "Prodigy":
        theirs["b1"], theirs["b2"] = theirs.pop("betas")
        theirs["b3"] = theirs.pop("beta3")
    if name == "NAdam":
        assert theirs.pop("nesterov")
    if name == "ADOPT":
        assert ours.pop("clip_value_fn")(81.0) == theirs.pop("clip_value_fn")(81.0)
    if theirs["learning_rate"] in (None, inspect.Parameter.empty):
        del theirs["learning_rate"]
    for key in theirs.keys() & {"weight_decay", "weight_decay_rate"}:
        theirs[key] = theirs[key] or 0.0  # a number, unlike None, can be replaced later
    assert {key: ours.get(key, "missing") for key in theirs} == theirs
