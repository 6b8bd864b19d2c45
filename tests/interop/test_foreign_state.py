"""A run goes on from optax's state. PyTorch itself is in oracles/test_torch_state.py."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import eqopt
from eqopt import export_torch_state, import_optax_state, import_torch_state, schedules
from tests.support import (
    assert_close,
    assert_same_bits,
    gradient_like,
    mlp,
    quick_first,
    random_problem,
)

pytestmark = pytest.mark.usefixtures("lenient")

RATE, DECAY = schedules.CosineDecay(0.1, 30), optax.cosine_decay_schedule(0.1, 30)
LABELS = {"matrix": "a", "vector": "b"}


def alike(name, peer, *args, **options):
    return lambda: (getattr(eqopt, name)(*args, **options), peer(*args, **options))


PAIRS = {
    "sgd": lambda: (eqopt.SGD(RATE, momentum=0.9), optax.sgd(DECAY, momentum=0.9)),
    "adam": lambda: (eqopt.Adam(RATE), optax.adam(DECAY)),
    "adamw": alike("AdamW", optax.adamw, 0.1, weight_decay=0.1),
    "rmsprop": alike("RMSProp", optax.rmsprop, 0.01, momentum=0.9, centered=True),
    "rmsprop-debiased": alike("RMSProp", optax.rmsprop, 0.01, bias_correction=True),
    "adabelief": alike("AdaBelief", optax.adabelief, 0.1),
    "adadelta": alike("Adadelta", optax.adadelta, 1.0),
    "adafactor": alike(
        "Adafactor", optax.adafactor, 0.1, min_dim_size_to_factor=3, momentum=0.5, eps=0.1
    ),
    "adagrad": alike("Adagrad", optax.adagrad, 0.1),
    "adamax": alike("Adamax", optax.adamax, 0.1),
    "adan": alike("Adan", optax.adan, 0.1),
    "ademamix": alike("AdEMAMix", contrib.ademamix, 0.1),
    "adopt": alike("ADOPT", contrib.adopt, 0.1),
    "amsgrad": alike("AMSGrad", optax.amsgrad, 0.1),
    "dadapt": alike("DAdaptAdamW", contrib.dadapt_adamw, 1.0, estim_lr0=0.01),
    "dog": alike("DoG", contrib.dog, 1.0, init_step=("distance", 0.1)),
    "dowg": alike("DoWG", contrib.dowg, 1.0),
    "galore": lambda: (eqopt.GaLore(0.1, rank=2, outputs_last=False), contrib.galore(0.1, rank=2)),
    "lamb": alike("LAMB", optax.lamb, 0.1),
    "lars": alike("LARS", optax.lars, 10.0),
    "lion": alike("Lion", optax.lion, 0.1),
    "madgrad": alike("MADGRAD", contrib.madgrad, 0.1),
    "momo": alike("MoMo", contrib.momo, 1.0),
    "momo-adam": alike("MoMoAdam", contrib.momo_adam, 0.5),
    "muon": lambda: (
        eqopt.Groups(a=("matrix", eqopt.Muon(0.1, outputs_last=True)), rest=eqopt.NAdam(0.1)),
        contrib.muon(0.1),
    ),
    "nadam": alike("NAdam", optax.nadam, 0.1),
    "novograd": alike("NovoGrad", optax.novograd, 0.1),
    "optimistic": alike("OptimisticAdam", optax.optimistic_adam_v2, 0.1),
    "prodigy": alike("Prodigy", contrib.prodigy, 1.0, estim_lr0=0.01),
    "radam": alike("RAdam", optax.radam, 0.1, b2=0.9),
    "schedule-free": alike("ScheduleFreeAdamW", contrib.schedule_free_adamw, 0.1),
    "schedule-free-sgd": alike("ScheduleFreeSGD", contrib.schedule_free_sgd, 0.1),
    "sm3": alike("SM3", optax.sm3, 0.1),
    "yogi": alike("Yogi", optax.yogi, 0.1),
    "two-traces": lambda: (
        eqopt.Chain(eqopt.Trace(0.5), eqopt.Ema(0.7), eqopt.SGD(0.1, momentum=0.9)),
        optax.chain(optax.trace(0.5), optax.ema(0.7), optax.sgd(0.1, momentum=0.9)),
    ),
    "wrapped": lambda: (
        eqopt.SkipNonFinite(
            eqopt.MultiSteps(
                eqopt.Chain(
                    eqopt.ClipByGlobalNorm(1),
                    eqopt.Groups(a=("matrix", eqopt.Adam(RATE)), rest=eqopt.Lion(0.1)),
                ),
                4,
            )
        ),
        optax.apply_if_finite(
            optax.MultiSteps(
                optax.chain(
                    optax.clip_by_global_norm(1),
                    optax.partition(
                        {"a": optax.inject_hyperparams(optax.adam)(DECAY), "b": optax.lion(0.1)},
                        LABELS,
                    ),
                ),
                4,
            ),
            9,
        ),
    ),
}


def loss(params, noise):
    return sum(jnp.sum(jnp.square(x - 0.3 * noise[name])) for name, x in params.items())


def optax_steps(tx, params, noises):
    """The parameters and the state after each step."""

    def step(carry, noise):
        value, grads = jax.value_and_grad(loss)(carry[0], noise)
        updates, state = optax.with_extra_args_support(tx).update(grads, *carry[::-1], value=value)
        return ((optax.apply_updates(carry[0], updates), state),) * 2

    return jax.lax.scan(step, (params, tx.init(params)), noises)[1]


def rows(tree, index):
    return jax.tree.map(lambda x: np.asarray(x)[index], tree)


@pytest.mark.parametrize("name", quick_first(PAIRS, {"sgd", "adam", "adamw", "rmsprop", "wrapped"}))
def test_ten_steps_in_optax_and_ten_here_are_twenty_in_optax(name):
    (template, tx), (start, noises) = PAIRS[name](), random_problem(steps=20)
    path = optax_steps(tx, start, noises)
    params, state = rows(path, 9)
    # From other weights, which a slot that holds the first ones must not keep.
    opt = import_optax_state(template.init(params), state)

    def step(carry, noise):
        return carry[1].descend(loss, carry[0], noise)[:2], None

    (params, _), _ = jax.lax.scan(step, (params, opt), rows(noises, slice(10, None)))
    assert_close(params, rows(path, 19)[0], 1e-5)


@functools.cache
def trained(tx=optax.adam(0.1)):  # noqa: B008
    params, noises = random_problem(steps=3)
    return rows(optax_steps(tx, params, noises), 2)


def test_wrappers_that_optax_lacked_start_afresh():
    params, state = trained()
    template = eqopt.Lookahead(eqopt.Adam(0.0), sync_period=4)
    opt = import_optax_state(template.init(jax.tree.map(np.zeros_like, params)), state)
    assert opt.count == 3
    assert_same_bits(opt.step(params, params)[0], params)


def test_an_equinox_model_with_packed_state():
    model, tx = mlp(depth=3), optax.adam(0.1, mu_dtype=jnp.bfloat16)
    state = tx.init(grads := gradient_like(model))
    state = (state[0]._replace(count=np.int32(7), nu=eqx.filter(model, eqx.is_array)), state[1])
    opt = import_optax_state(eqopt.Adam(0.1).init(grads, storage=eqopt.Storage(pack=True)), state)
    assert opt.count == 7
    assert_same_bits(opt.state_dict()["nu/layers.2.weight"], model.layers[2].weight)


def test_the_state_of_an_nnx_optimizer():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    net = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(net, optax.adam(0.1, b1=0.5), wrt=nnx.Param)
    optimizer.update(net, nnx.grad(lambda net: net.bias[...].sum())(net))
    opt = import_optax_state(eqopt.Adam(0.1).init(net), optimizer.opt_state)
    assert (opt.count, opt.state["mu"]["bias"]) == (1, 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3, 5), (3, 3)])
def test_galore_projects_the_same_side(shape):
    start, noises = random_problem(shapes={"w": shape}, steps=3)
    path = optax_steps(contrib.galore(0.1, rank=3), start, noises)
    params, state = rows(path, 1)
    opt = import_optax_state(eqopt.GaLore(0.1, rank=3, outputs_last=False).init(params), state)
    assert_close(opt.descend(loss, params, rows(noises, 2))[0], rows(path, 2)[0], 1e-5)


def test_galore_refuses_a_square_flax_kernel_whose_other_side_optax_projects():
    params = {"kernel": jnp.eye(4)}
    with pytest.raises(TypeError, match="GaLore takes"):
        import_optax_state(
            eqopt.GaLore(0.1, rank=2).init(params), contrib.galore(0.1, rank=2).init(params)
        )


def test_sophia():
    """Its later steps draw other random numbers than optax's."""
    p = np.ones(1, np.float32)
    state = contrib.sophia(0.1).init(p)
    state = state[0]._replace(count=np.int32(4), mu=2 * p, nu=3 * p), *state[1:]
    opt = import_optax_state(eqopt.Sophia(0.1).init(p), state)
    assert (opt.count, opt.state["mu"]["params"], opt.state["nu"]["params"]) == (4, 2, 3)


def test_rprop_and_plateau():
    p = np.ones(1, np.float32)
    rprop = optax.ScaleByRpropState(step_sizes=0.25 * p, prev_updates=0.25 * p)
    plateau = contrib.reduce_on_plateau().init(p)._replace(scale=np.float32(0.5))
    opt = import_optax_state(eqopt.Rprop(0.1, eta_plus=2).init(p), rprop)
    assert_close(opt.step(p, p)[0], 0.5 * p, 1e-6)
    opt = import_optax_state(eqopt.ReduceOnPlateau(eqopt.SGD(1)).init(p), plateau)
    assert opt.metrics()["learning_rate"] == 0.5
    with pytest.raises(TypeError, match="ReduceLROnPlateauState"):
        import_optax_state(eqopt.SGD(1).init(p), plateau)


@pytest.mark.parametrize(
    ("start", "words"),
    [
        (lambda p: eqopt.Lion(0.1).init(p), r"Lion takes \['mu'\] for matrix"),
        (lambda p: eqopt.SGD(0.1).init(p), "no place .*\n.*ScaleByAdamState"),
        (lambda p: eqopt.Adam(0.1).init(p, frozen="vector"), "ScaleByAdamState of vector"),
        (lambda p: eqopt.Adam(0.1).init(p | {"new": np.ones(1)}), "for new"),
        (lambda p: eqopt.Adam(0.1).init(p | {"matrix": p["matrix"].T}), "mu/matrix"),
        (lambda p: eqopt.Adam(0.1), "init"),
    ],
)
def test_what_cannot_be_placed_is_an_error(start, words):
    params, state = trained()
    with pytest.raises(TypeError, match=words):
        import_optax_state(start(params), state)


def test_what_is_no_state_of_a_shared_rule_is_an_error():
    params, state = trained()
    opt = eqopt.Adam(0.1).init(params)
    with pytest.raises(TypeError, match="restore it"):
        import_optax_state(opt, state[0]._asdict())
    with pytest.raises(TypeError, match="COCOBState"):
        import_optax_state(opt, (state, contrib.cocob().init(params)))
    apart = eqopt.Groups(a=("matrix", eqopt.Prodigy()), rest=eqopt.Prodigy()).init(params)
    with pytest.raises(TypeError, match="one sum"):
        import_optax_state(apart, contrib.prodigy().init(params))


def test_a_state_without_a_count_cannot_place_a_schedule():
    params, _ = trained()
    opt, state = eqopt.SGD(RATE, momentum=0.9).init(params), optax.TraceState(params)
    with pytest.raises(ValueError, match=r"holds no count.*count="):
        import_optax_state(opt, state)
    assert import_optax_state(opt, state, count=12).count == 12

    groups = [{"params": [0, 1], "lr": 0.1}]
    theirs = {i: {"momentum_buffer": x} for i, x in enumerate(params.values())}
    state_dict = {"state": theirs, "param_groups": groups}
    with pytest.raises(ValueError, match=r"holds no count.*count="):
        import_torch_state(opt, state_dict, list(params))
    assert import_torch_state(opt, state_dict, list(params), count=12).count == 12


PARAMS = {"a": np.ones(2, np.float32), "b": np.ones((2, 1), np.float32)}


def torch_adam(steps=(5, 2)):
    moments = {"exp_avg": np.full(2, 0.5, np.float32), "exp_avg_sq": np.full(2, 4, np.float32)}
    state = {index: moments | {"step": np.float32(step)} for index, step in enumerate(steps)}
    return {"state": state, "param_groups": [{"params": [0, 1], "lr": 0.1}]}


def test_square_flax_kernels_cannot_be_transposed_unnoticed():
    square = {"a": {"kernel": jnp.ones((2, 2))}}
    declared = eqopt.Adam(0.1).init(square, axes={"a.kernel": "in out"})
    state_dict = export_torch_state(declared, ["a.kernel"])
    import_torch_state(declared, state_dict, ["a.kernel"])

    opt = eqopt.Adam(0.1).init(square)
    with pytest.raises(TypeError, match=r"axes=\{'a.kernel': 'in out'"):
        import_torch_state(opt, state_dict, ["a.kernel"])
    with pytest.raises(TypeError, match="transposed"):
        export_torch_state(opt, ["a.kernel"])
    # A kernel of another shape would show a transposed layout by not fitting.
    mixed = square | {"b": {"kernel": jnp.ones((2, 3))}}
    export_torch_state(eqopt.Adam(0.1).init(mixed), ["a.kernel", "b.kernel"])


@pytest.mark.parametrize("rms", [0.2, 0.4])
def test_muons_exported_step_and_decay_keep_their_size(rms):
    template = eqopt.Muon(0.1, consistent_rms=rms, weight_decay=0.5, outputs_last=False)
    with pytest.warns(UserWarning, match="will take other steps"):
        (group,) = export_torch_state(template.init(jnp.ones((2, 3))), ["params"])["param_groups"]
    assert group["adjust_lr_fn"] == "match_rms_adamw"  # which scales by 0.2
    assert 0.2 * group["lr"] == pytest.approx(0.1 * rms)
    assert group["lr"] * group["weight_decay"] == pytest.approx(0.1 * 0.5)


def test_each_of_pytorchs_parameters_keeps_its_age():
    template = eqopt.AverageWeights(eqopt.Adam(1.0, b1=0.5, b2=0.5, eps=0), 0.9)
    opt = import_torch_state(template.init(PARAMS), torch_adam(), ["b", "a"])
    new, opt = opt.step(jax.tree.map(np.zeros_like, PARAMS), PARAMS)
    for name, t in (("b", 6), ("a", 3)):
        step = 0.25 / (1 - 0.5**t) / np.sqrt(2 / (1 - 0.5**t))
        assert_close(new[name], PARAMS[name] - step, 1e-6)
    exported = export_torch_state(opt, ["b", "a"])
    assert [float(x["step"]) for x in exported["state"].values()] == [6, 3]
    assert [x["params"] for x in exported["param_groups"]] == [[0, 1]]


@pytest.mark.parametrize(
    ("opt", "names", "words"),
    [
        (eqopt.Adam(0.1), ["a"], "b: is missing"),
        (eqopt.Adam(0.1), ["a", "a", "b"], "a: comes twice"),
        (eqopt.Adam(0.1), ["a", "c"], "c: is no parameter"),
        (eqopt.Adam(0.1), "ab", "must be a list"),
        (eqopt.AMSGrad(0.1), ["a", "b"], "max_exp_avg_sq"),
        (eqopt.SGD(0.1), ["a", "b"], "not that of this SGD"),
        (eqopt.Yogi(0.1), ["a", "b"], "PyTorch has no Yogi"),
    ],
    ids=lambda x: type(x).__name__,
)
def test_pytorchs_state_must_fit(opt, names, words):
    with pytest.raises(TypeError, match=words):
        import_torch_state(opt.init(PARAMS), torch_adam(), names)


def test_what_pytorch_has_no_place_for_is_an_error():
    waiting = eqopt.MultiSteps(eqopt.SGD(0.1), 2).init(PARAMS).step(PARAMS, PARAMS)[1]
    for opt, words in [
        (waiting, "right after an update"),
        (eqopt.Chain(eqopt.Ema(0.5), eqopt.SGD(0.1)).init(PARAMS), "state of Ema"),
        (eqopt.ScaleRates(eqopt.SGD(0.1), {"a": [1, 2]}).init(PARAMS), "several learning rates"),
        (eqopt.Adagrad(0.1, momentum=0.5).init(PARAMS), "ema of a"),
    ]:
        with pytest.raises(TypeError, match=words):
            export_torch_state(opt, ["a", "b"])
    with pytest.warns(UserWarning, match="eps_in_sqrt=False"):
        export_torch_state(eqopt.RMSProp(0.1).init(PARAMS), ["a", "b"])
    with pytest.raises(TypeError, match="frozen"):
        import_torch_state(eqopt.Adam(0.1).init(PARAMS, frozen="a"), torch_adam(), ["a", "b"])


def test_in_mid_accumulation_with_a_frozen_part():
    params = {"matrix": jnp.ones((2, 2)), "vector": jnp.ones(2)}
    split = optax.multi_transform({"a": optax.sgd(0.5), "b": optax.set_to_zero()}, LABELS)
    tx = optax.MultiSteps(split, 2)
    _, state = tx.update(jax.tree.map(lambda x: 3 * x, params), tx.init(params), params)
    opt = eqopt.MultiSteps(eqopt.SGD(0.5), 2).init(params, frozen="vector")
    new, _ = import_optax_state(opt, state).step(params, params)
    assert_same_bits(new, {"matrix": jnp.zeros((2, 2)), "vector": jnp.ones(2)})


def test_the_export_has_the_learning_rate_in_force_or_is_refused():
    params = {"w": jnp.ones((2, 1024))}
    opt = eqopt.ScaleRatesByWidth(eqopt.AdamW(1e-2), 64).init(params, axes={"w": "out in"})
    assert export_torch_state(opt, ["w"])["param_groups"][0]["lr"] == pytest.approx(6.25e-4)
    with pytest.raises(TypeError, match="Mechanic, which changes the step"):
        export_torch_state(eqopt.Mechanic(eqopt.AdamW(1.0)).init(params), ["w"])

    class Signed(eqopt.Adam):
        def step_leaf(self, grad, param, state, leaf):
            return super().step_leaf(jnp.sign(grad), param, state, leaf)

    with pytest.raises(TypeError, match="Signed, which changes the step"):
        export_torch_state(Signed(0.1).init(params), ["w"])
