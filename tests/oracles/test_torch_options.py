"""Every option of every optimizer goes to PyTorch and back faithfully, or it is refused.

The cases are found by looking, so a new class or option fails here until it is accounted for.
"""

import dataclasses
import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import optim

import eqopt
from eqopt import export_torch_state, import_torch_state
from tests.catalogue import OPTIMIZERS, build
from tests.oracles.test_torch_state import NAMES, our_run, tens, torch_run
from tests.support import assert_close, random_problem

pytestmark = pytest.mark.usefixtures("x64")

RATE = eqopt.schedules.Constant(0.03)
# The peer, and the arguments under which our formula is exactly PyTorch's.
SAME_FORMULA = {
    "SGD": (optim.SGD, {"momentum": 0.5}),
    "Adam": (optim.Adam, {}),
    "AdamW": (optim.AdamW, {}),
    "Adamax": (optim.Adamax, {}),
    "Adadelta": (optim.Adadelta, {}),
    "RMSProp": (optim.RMSprop, {"eps_in_sqrt": False, "momentum": 0.5}),
    "Rprop": (optim.Rprop, {}),
    "Adagrad": (optim.Adagrad, {"eps": 0}),
    "RAdam": (optim.RAdam, {"eps": 0}),
    "LazyAdam": (optim.Adam, {}),  # on dense gradients it is Adam
}
OTHER_FORMULA = {"NAdam", "AMSGrad", "Adafactor", "Muon"}
OTHER_VALUES = {
    **{"learning_rate": RATE, "b1": 0.7, "b2": 0.8, "eps": 1e-2, "eps_root": 1e-2},
    **{"weight_decay": 0.3, "no_decay": "vector", "momentum": 0.7, "nesterov": True},
    **{"decay": 0.7, "rho": 0.7, "initial_scale": 1.0, "initial_accumulator_value": 0.5},
    **{"eps_in_sqrt": True, "centered": True, "bias_correction": True, "threshold": 9},
    **{"eta_minus": 0.3, "eta_plus": 1.5, "min_step_size": 0.01, "max_step_size": 0.06},
}
NOTICED = {
    *((rule, "eps_root") for rule in ("Adam", "AdamW", "RAdam", "LazyAdam")),
    *((rule, "nesterov") for rule in ("Adam", "AdamW", "RAdam", "RMSProp")),
    *(("RMSProp", "eps_in_sqrt"), ("RMSProp", "bias_correction"), ("RAdam", "threshold")),
    *(("Adagrad", "eps"), ("RAdam", "eps")),
}
REFUSED = {("Adagrad", "momentum")}
OPTIONS = [
    (name, field.name)
    for name in SAME_FORMULA
    for field in dataclasses.fields(getattr(eqopt, name))
    if field.init
]


def assert_pytorch_goes_on(template, peer, steps_before=10, **declared):
    """After an export, and again after an import, both take the steps that we would have."""
    start, noises = random_problem(np.float64, steps=30)
    first, second, third = tens(noises)
    params, opt = our_run(
        template.init(start, **declared), start, {k: x[:steps_before] for k, x in first.items()}
    )
    exported = export_torch_state(opt, NAMES)

    def with_defaults(weights):
        """So that every hyperparameter must come from the export."""
        groups = [[weights[i] for i in group["params"]] for group in exported["param_groups"]]
        return peer([{"params": group} for group in groups])

    theirs, state_dict = torch_run(with_defaults, params, second, exported)
    params, opt = our_run(opt, params, second)
    assert_close(theirs, params, 1e-10)
    imported = template.init(params, **declared)
    imported = import_torch_state(imported, state_dict, NAMES, count=steps_before + 10)
    assert_close(our_run(imported, params, third)[0], our_run(opt, params, third)[0], 1e-10)


@pytest.mark.parametrize(("name", "option"), OPTIONS)
def test_each_option_of_each_shared_rule(name, option):
    peer, arguments = SAME_FORMULA[name]
    if option == "no_decay":
        arguments = arguments | {"weight_decay": 0.3}
    arguments = {"learning_rate": 0.02} | arguments | {option: OTHER_VALUES[option]}
    template = getattr(eqopt, name)(**arguments)
    fresh = template.init(random_problem(np.float64)[0])
    if (name, option) in NOTICED:
        with pytest.warns(UserWarning, match=f"other steps.*{option}"):
            export_torch_state(fresh, NAMES)
    elif (name, option) in REFUSED:
        with pytest.raises(TypeError, match="PyTorch has nothing like"):
            export_torch_state(fresh, NAMES)
    else:
        assert_pytorch_goes_on(template, peer)
        if option.startswith("initial"):
            assert_pytorch_goes_on(template, peer, steps_before=0)


ADAMW = eqopt.AdamW(0.02, weight_decay=0.1)
TRANSFORMS = {
    name: cls
    for name, cls in inspect.getmembers(eqopt, inspect.isclass)
    if issubclass(cls, eqopt.AbstractTransform) and not name.startswith("Abstract")
}
# Each with settings under which the part that stays behind does nothing.
EXPORTED = {
    "AverageWeights": eqopt.AverageWeights(ADAMW, 0.9),
    "Chain": eqopt.Chain(ADAMW),
    "Distributed": eqopt.Distributed(ADAMW),
    "Groups": eqopt.Groups(a=("matrix", ADAMW), rest=eqopt.AdamW(0.1, b1=0.5)),
    "LossScale": eqopt.LossScale(ADAMW, init_scale=1, growth_factor=1),
    "Monitor": eqopt.Monitor(ADAMW),
    "MultiSteps": eqopt.MultiSteps(ADAMW, 1),
    "ReduceOnPlateau": eqopt.ReduceOnPlateau(ADAMW),
    "ScaleRates": eqopt.ScaleRates(ADAMW, {"vector": 3, "*": 0.5}),
    "ScaleRatesByWidth": eqopt.ScaleRatesByWidth(ADAMW, 12, exponent=0.5),
    "SkipNonFinite": eqopt.SkipNonFinite(ADAMW),
    "AdaptiveClip": eqopt.Chain(eqopt.AdaptiveClip(1e9), ADAMW),
    "ClipByGlobalNorm": eqopt.Chain(eqopt.ClipByGlobalNorm(1e9), ADAMW),
    "ClipByValue": eqopt.Chain(eqopt.ClipByValue(1e9), ADAMW),
    "ZeroNans": eqopt.Chain(eqopt.ZeroNans(), ADAMW),
    "AddDecayedWeights": eqopt.Chain(
        eqopt.AddDecayedWeights(0.1, no_decay="vector"), eqopt.Adam(0.1)
    ),
}
ARGUMENTS = {"AddNoise": (0.1, 0.5), "Centralize": (), "ScaleByAdam": ()}


@pytest.mark.parametrize("name", sorted({*OPTIMIZERS, *TRANSFORMS} - SAME_FORMULA.keys()))
def test_each_other_optimizer_and_transform(name):
    declared = {"axes": {"matrix": "out in"}}
    if name in EXPORTED:
        peer = optim.Adam if name == "AddDecayedWeights" else optim.AdamW
        assert_pytorch_goes_on(EXPORTED[name], peer, **declared)
        return
    if name in TRANSFORMS:
        template = eqopt.Chain(TRANSFORMS[name](*ARGUMENTS.get(name, (0.5,))), ADAMW)
    else:
        template = build(name)
    opt = template.init({"matrix": jnp.ones((4, 3))}, **declared)
    if name in OTHER_FORMULA:
        with pytest.warns(UserWarning, match="will take other steps"):
            export_torch_state(opt, ["matrix"])
    else:
        with pytest.raises(TypeError, match="PyTorch has no"):
            export_torch_state(opt, ["matrix"])


# PyTorch's options that choose an implementation, and not a formula.
IMPLEMENTATION = {"params", "foreach", "fused", "capturable", "differentiable"}
THEIR_VALUES = {"dampening": 0.9, "lr_decay": 0.1, "maximize": True, "amsgrad": True}
HYPERPARAMETERS = {
    *("lr", "betas", "eps", "weight_decay", "momentum", "nesterov", "alpha", "centered", "rho"),
    *("etas", "step_sizes", "initial_accumulator_value", "decoupled_weight_decay"),
}


@pytest.mark.parametrize("name", SAME_FORMULA)
def test_each_option_of_pytorchs_is_one_of_ours_or_is_refused(name):
    peer, arguments = SAME_FORMULA[name]
    start, noises = random_problem(np.float64, steps=2)
    opt = getattr(eqopt, name)(0.02, **arguments).init(start)
    for option in inspect.signature(peer).parameters.keys() - IMPLEMENTATION - HYPERPARAMETERS:
        theirs = {option: THEIR_VALUES[option]}
        if "momentum" in arguments:
            theirs["momentum"] = 0.5
        _, state_dict = torch_run(lambda x, theirs=theirs: peer(x, **theirs), start, noises)
        with pytest.raises((TypeError, ValueError), match=f"{option}=|max_exp_avg_sq"):
            import_torch_state(opt, state_dict, NAMES)


@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(4, 4, 1), (4, 6, 2)])
def test_a_transposed_convolution_goes_there_and_back(inputs, outputs, groups, lenient):
    theirs = torch.nn.ConvTranspose1d(inputs, outputs, 3, groups=groups, dtype=torch.float64)
    x = np.random.default_rng(0).normal(size=(inputs, 5))

    def as_ours():
        blocks = np.split(theirs.weight.detach().numpy()[..., ::-1], groups)
        weight = np.concatenate([block.swapaxes(0, 1) for block in blocks])
        layer = eqx.nn.ConvTranspose1d(inputs, outputs, 3, groups=groups, key=jax.random.key(0))
        arrays = jnp.array(weight), jnp.array(theirs.bias.detach().numpy()[:, None])
        return eqx.tree_at(lambda m: (m.weight, m.bias), layer, arrays)

    def torch_step():
        peer.zero_grad()
        theirs(torch.tensor(x)).square().sum().backward()
        peer.step()

    peer, names = optim.Adam(theirs.parameters(), 0.1), ["weight", "bias"]
    torch_step()
    layer = as_ours()
    assert_close(layer(x), theirs(torch.tensor(x)).detach().numpy(), 1e-12)
    opt = import_torch_state(eqopt.Adam(0.1).init(layer), peer.state_dict(), names)
    peer.load_state_dict(export_torch_state(opt, names))
    torch_step()
    assert_close(opt.descend(lambda m: jnp.sum(m(x) ** 2), layer)[0], as_ours(), 1e-10)


def test_names_in_another_order_than_pytorchs_are_refused():
    weights = {name: torch.ones(2, requires_grad=True) for name in "qk"}
    state_dict = optim.Adam(weights.items()).state_dict()
    opt = eqopt.Adam(0.1).init({name: jnp.ones(2) for name in "qk"})
    import_torch_state(opt, state_dict, ["q", "k"])
    with pytest.raises(TypeError, match="another order than PyTorch's param_names"):
        import_torch_state(opt, state_dict, ["k", "q"])


def test_adagrad_keeps_state_for_a_frozen_parameter():
    weights = [torch.ones(2, requires_grad=False), torch.ones(2, requires_grad=True)]
    peer = optim.Adagrad(weights)
    weights[1].grad = torch.full((2,), 3.0)
    peer.step()
    opt = eqopt.Adagrad(0.1).init({"a": jnp.ones(2), "b": jnp.ones(2)}, frozen="a")
    opt = import_torch_state(opt, peer.state_dict(), ["a", "b"])
    assert opt.state["sum_of_squares"]["b"].tolist() == [9, 9]
