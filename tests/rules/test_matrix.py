import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import eqopt
from eqopt._math.platforms import cpu_form
from tests import matrix_references as references
from tests.support import (
    assert_close,
    assert_follows_optax,
    assert_same_bits,
    gradient_like,
    optax_trajectory,
    random_problem,
    trajectory,
)

KEY = jax.random.key(0)
RULES = [eqopt.Muon, eqopt.NorMuon, eqopt.WhitenedMuon, eqopt.SOAP, eqopt.Shampoo]
FACTORISING = [eqopt.SOAP, eqopt.Shampoo]


def step_taken(opt, layer, weight_grad):
    """The change that one step makes to a layer's weight, with the sign of the gradient."""
    grads = eqx.tree_at(lambda x: x.weight, gradient_like(layer), jnp.asarray(weight_grad))
    new, _ = opt.init(layer).step(grads, layer)
    return np.asarray(layer.weight - new.weight)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def stacked(make_layer):
    return eqx.filter_vmap(make_layer)(jax.random.split(KEY, 3))


# Against other implementations.


@pytest.mark.parametrize(
    ("dtype", "shape", "options"),
    [
        (np.float32, (7, 3), {}),
        (np.float64, (3, 7), {}),
        (np.float64, (6, 4), {"nesterov": False, "consistent_rms": 0.2, "weight_decay": 0.1}),
        (np.float64, (8, 4), {"ns_coeffs": (2, -1.5, 0.5), "ns_steps": 4, "beta": 0.8, "eps": 1}),
    ],
)
def test_muon_follows_optax(dtype, shape, options):
    opt = eqopt.Muon(0.02, outputs_last=True, **options)
    assert_follows_optax(opt, optax.contrib.muon(0.02, **options), dtype, {"w": shape})


def test_polar_express_follows_optax_given_the_papers_coefficients(x64):
    table = np.array(
        [
            (8.28721201814563, -23.595886519098837, 17.300387312530933),
            (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
            (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
            (3.3184196573706015, -2.488488024314874, 0.51004894012372),
            (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
        ]
    )
    margin = 1.01 ** np.array([1, 3, 5])
    table /= margin
    table[0] /= margin  # the paper divides the input by 1.01 as well
    opt = eqopt.Muon(0.02, ns_coeffs="polar_express", outputs_last=True)
    assert_follows_optax(opt, optax.contrib.muon(0.02, table), np.float64, {"w": (3, 7)})


def test_polar_express_converges_to_the_polar_factor():
    layer, grad = eqx.nn.Linear(6, 4, use_bias=False, key=KEY), normal(4, 6)
    u, _, vh = np.linalg.svd(grad, full_matrices=False)
    opt = eqopt.Muon(1.0, ns_coeffs="polar_express", ns_steps=10)
    assert_close(step_taken(opt, layer, grad), u @ vh, 1e-5)


def case(rule, options, reference, reference_options, shape, dtype, tolerance):
    label = "-".join(
        [rule.__name__, np.dtype(dtype).name, *map("{0[0]}={0[1]}".format, options.items())]
    )
    reference = functools.partial(reference, rate=0.01, decay=0.1, **reference_options)
    opt = rule(0.01, weight_decay=0.1, outputs_last=False, **options)
    return pytest.param(opt, reference, shape, dtype, tolerance, id=label)


PAPERS_NORMUON = (eqopt.NorMuon, {"nesterov": False, "consistent_rms": 0.2}, references.normuon, {})
AUTHORS_NORMUON = (eqopt.NorMuon, {"bias_correction": False}, references.authors_normuon, {})
WHITENED_MUON = (eqopt.WhitenedMuon, {}, references.whitened_muon, {})
PLAIN_SOAP = (eqopt.SOAP, {}, references.soap, {})
PLAIN_SHAMPOO = (eqopt.Shampoo, {}, references.shampoo, {})
ONE_SIDED_SOAP = (
    eqopt.SOAP,
    {"max_precond_dim": 4, "shampoo_beta": 0.9},
    references.soap,
    {"rotated": (False, True), "shampoo_beta": 0.9},
)
ONE_SIDED_SHAMPOO = (
    eqopt.Shampoo,
    {"max_precond_dim": 4, "graft": None},
    references.shampoo,
    {"whitened": (True, False), "graft": None},
)
SHAMPOO_ON_SGD = (eqopt.Shampoo, {"graft": "sgd"}, references.shampoo, {"graft": "sgd"})


# The paper leaves SOAP's basis open in a null space, so its shapes have none to choose in.
@pytest.mark.parametrize(
    ("opt", "reference", "shape", "dtype", "tolerance"),
    [
        case(*PAPERS_NORMUON, (6, 4), np.float32, 1e-5),
        case(*PAPERS_NORMUON, (3, 7), np.complex128, 1e-10),
        case(*AUTHORS_NORMUON, (6, 4), np.float32, 1e-5),
        case(*WHITENED_MUON, (6, 4), np.float32, 1e-5),
        case(*WHITENED_MUON, (3, 7), np.complex128, 1e-10),
        case(*PLAIN_SOAP, (5, 4), np.float32, 1e-5),
        case(*PLAIN_SOAP, (4, 5), np.complex128, 1e-10),
        case(*ONE_SIDED_SOAP, (7, 4), np.float64, 1e-10),
        case(*PLAIN_SHAMPOO, (6, 4), np.float32, 1e-5),
        case(*SHAMPOO_ON_SGD, (4, 6), np.complex128, 1e-10),
        case(*ONE_SIDED_SHAMPOO, (4, 7), np.float64, 1e-10),
    ],
)
def test_follows_its_paper(opt, reference, shape, dtype, tolerance):
    is_complex = dtype == np.complex128
    values = normal(101, *shape).astype(np.complex128 if is_complex else np.float64)
    values += 1j * normal(101, *shape, seed=1) if is_complex else 0
    expected = np.array(list(reference(values[0], values[1:].conj())))
    promotion = jax.numpy_dtype_promotion("standard" if is_complex else "strict")
    with jax.enable_x64(dtype != np.float32), promotion:
        path, _ = trajectory(opt, values[0].astype(dtype), values[1:].astype(dtype))
    assert_close(path, expected, tolerance)


def test_normuon_keeps_the_norm_of_muons_update_and_evens_out_its_rows():
    layer = eqx.nn.Linear(3, 9, use_bias=False, key=KEY)
    muon, normuon = (step_taken(r(1.0), layer, normal(9, 3)) for r in (eqopt.Muon, eqopt.NorMuon))
    assert_close(np.linalg.norm(normuon, axis=1), np.full(9, np.linalg.norm(muon) / 3), 1e-5)


@pytest.mark.parametrize(("rule", "idle_steps"), [(eqopt.SOAP, 1), (eqopt.Shampoo, 0)])
def test_with_both_sides_over_the_cap_it_is_adam(rule, idle_steps):
    params, grads = random_problem(shapes={"w": (4, 3)})
    opt = rule(0.01, b1=0.9, b2=0.99, weight_decay=0, max_precond_dim=2)
    path, opt = trajectory(opt, params, grads, axes={"w": "out in"})
    expected = optax_trajectory(optax.adam(0.01, b2=0.99), params, {"w": grads["w"][idle_steps:]})
    assert_close(path["w"][idle_steps:], expected, 1e-5)
    assert set(opt.state) == {"mu", "nu"}


# Axes.


def test_muon_scales_a_linear_layer_by_outputs_over_inputs():
    layer = eqx.nn.Linear(2, 8, use_bias=False, key=KEY)
    step = step_taken(eqopt.Muon(1.0), layer, np.eye(8, 2, dtype=np.float32))
    assert np.linalg.norm(step) == pytest.approx(3.13, abs=0.005)


@pytest.mark.parametrize(
    ("make_layer", "matrices"),
    [
        (lambda: eqx.nn.Conv2d(2, 5, 3, use_bias=False, key=KEY), (1, 5, 18)),
        (lambda: eqx.nn.ConvTranspose1d(2, 9, 2, use_bias=False, key=KEY), (1, 9, 4)),
        (lambda: eqx.nn.Conv1d(4, 10, 2, groups=2, use_bias=False, key=KEY), (2, 5, 4)),
        (lambda: stacked(lambda k: eqx.nn.Linear(2, 5, use_bias=False, key=k)), (3, 5, 2)),
    ],
    ids=["convolution", "transposed", "grouped", "stacked"],
)
def test_muon_orthogonalises_each_matrix_of_a_layer(make_layer, matrices):
    layer, grads = make_layer(), normal(*matrices)
    step = step_taken(eqopt.Muon(1.0), layer, grads.reshape(layer.weight.shape))
    scale = np.sqrt(max(1, matrices[1] / matrices[2]))
    expected = np.array([scale * references.orthogonalised(g.astype(float)) for g in grads])
    assert_close(step.reshape(matrices), expected, 1e-5)


@pytest.mark.parametrize(
    ("opt", "reference"),
    [
        (eqopt.NorMuon(0.01, nesterov=False, consistent_rms=0.2), references.normuon),
        (eqopt.SOAP(0.01, weight_decay=0), references.soap),
        (eqopt.Shampoo(0.01), references.shampoo),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_groups_and_leaves_of_one_shape_stay_apart(opt, reference):
    layers = [eqx.nn.Conv1d(4, 10, 2, groups=2, use_bias=False, key=KEY) for _ in range(2)]
    grads = normal(2, 12, 2, 5, 4)  # layer, step, group, out, in
    stacked_grads = jax.tree.unflatten(jax.tree.structure(layers), grads.reshape(2, 12, 10, 2, 2))
    path, _ = trajectory(opt, layers, stacked_grads)
    for i, group in np.ndindex(2, 2):
        start = np.asarray(layers[i].weight, float).reshape(2, 5, 4)[group]
        expected = np.array(list(reference(start, grads[i, :, group].astype(float), 0.01, 0)))
        assert_close(path[i].weight.reshape(12, 2, 5, 4)[:, group], expected, 1e-5)


def test_outputs_last_reads_bare_arrays_as_flax_kernels_and_leaves_layers_alone():
    params = {"kernel": jnp.zeros((2, 2, 9)), "layer": eqx.nn.Linear(4, 9, False, key=KEY)}
    grad = normal(9, 4)
    grads = jax.tree.unflatten(jax.tree.structure(params), [grad.T.reshape(2, 2, 9), grad])
    opt = eqopt.Muon(1.0, outputs_last=True).init(params, axes={"kernel": "in in out"})
    new, _ = opt.step(grads, params)
    expected = 1.5 * references.orthogonalised(grad.astype(float))
    assert_close(-new["kernel"].reshape(4, 9).T, expected, 1e-5)
    assert_close(params["layer"].weight - new["layer"].weight, expected, 1e-5)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    ("make_params", "name"),
    [
        (lambda: eqx.nn.Linear(2, 3, key=KEY), "bias"),
        (lambda: eqx.nn.Conv2d(2, 3, 1, key=KEY), "bias"),
        (lambda: stacked(lambda key: eqx.nn.Linear(2, 3, key=key)), "bias"),
        (lambda: eqx.nn.LayerNorm((2, 3)), "weight"),
        (lambda: {"vector": jnp.ones(3)}, "vector"),
        (lambda: {"scalar": jnp.ones(())}, "scalar"),
    ],
)
def test_what_is_no_matrix_is_refused_with_the_spelling_that_works(rule, make_params, name):
    spelling = rf"Groups\(hidden=\(Role.MATRIX, {rule.__name__}\(.*\)\), rest=AdamW\(3e-4\)\)"
    with pytest.raises(TypeError, match=rf"(?s)^{name}: .*{spelling}"):
        rule(0.02).init(make_params())


def test_groups_keeps_stacked_biases_from_muon():
    layer = stacked(lambda key: eqx.nn.Linear(2, 3, key=key))
    opt = eqopt.Groups(hidden=(eqopt.Role.MATRIX, eqopt.Muon(0.02)), rest=eqopt.SGD(0.5))
    new, _ = opt.init(layer).step(gradient_like(layer), layer)
    assert_close(new.bias, layer.bias - 0.5, 1e-7)


@pytest.mark.parametrize(
    ("rule", "option", "value"),
    [
        (eqopt.Muon, "ns_coeffs", "polar"),
        (eqopt.Muon, "ns_coeffs", (1.0, 2.0)),
        (eqopt.Muon, "ns_coeffs", (1.0, 2.0, float("nan"))),
        (eqopt.NorMuon, "ns_steps", 0),
        (eqopt.SOAP, "precondition_frequency", 0),
        (eqopt.SOAP, "precondition_frequency", 2.5),
        (eqopt.SOAP, "max_precond_dim", -1),
        (eqopt.Shampoo, "matrix_eps", 0),
        (eqopt.Shampoo, "graft", "lion"),
    ],
)
def test_a_bad_option_is_named(rule, option, value):
    with pytest.raises((TypeError, ValueError), match=option):
        rule(0.02, **{option: value})


# Preconditioners. Tests with one rule and one shape share a compiled step.

SHAPE = (24, 4)


def run(opt, grads, params=None):
    """Each step's weights and optimizer."""
    params = jnp.ones(SHAPE) if params is None else params
    opt, history = opt.init(params, axes={"params": "out in"}), []
    for grad in grads:
        params, opt = opt.step(grad, params)
        history.append((np.asarray(params), opt))
    return history


def test_soaps_first_gradient_only_sets_up_its_basis():
    (grad,) = grads = normal(1, *SHAPE)
    ((params, opt),) = run(eqopt.SOAP(0.1), grads)
    assert_same_bits(params, np.ones(SHAPE, np.float32))
    assert not np.any(opt.state["mu"]["params"]) and not np.any(opt.state["nu"]["params"])
    left, right = (np.asarray(opt.state[s]["params"][0]) for s in ("left_basis", "right_basis"))
    assert_close(left.T @ left, np.eye(24), 1e-5)
    assert_close(abs(left.T @ grad @ right), np.eye(*SHAPE) * np.linalg.svdvals(grad), 1e-5)


@pytest.mark.parametrize(
    ("rule", "slot"), [(eqopt.SOAP, "left_basis"), (eqopt.Shampoo, "left_root")]
)
def test_preconditioners_change_on_schedule_only(rule, slot):
    history = run(rule(0.01, precondition_frequency=3), normal(8, *SHAPE))
    held = [np.eye(24)[None]] + [opt.state[slot]["params"] for _, opt in history]
    assert [t for t in range(1, 9) if np.any(held[t] != held[t - 1])] == [1, 4, 7]


def equations(jaxpr, into_branches):
    for equation in jaxpr.eqns:
        yield equation
        if on_cpu := cpu_form(equation):
            yield from equations(on_cpu.jaxpr, into_branches)
        elif into_branches or equation.primitive.name != "cond":
            for value in jax.tree.leaves(equation.params):
                if hasattr(inner := getattr(value, "jaxpr", value), "eqns"):
                    yield from equations(inner, into_branches)


@pytest.mark.parametrize("rule", FACTORISING)
def test_factorisations_are_conditional_and_never_batched(rule):
    """Batched ones can deadlock the CPU backend."""
    params = {"a": jnp.ones((2, 3, 3)), "b": jnp.ones((2, 3, 3))}
    jaxpr = jax.make_jaxpr(lambda p: rule(0.01, outputs_last=False).init(p).step(p, p))(params)

    def ranks(into_branches):
        found = equations(jaxpr, into_branches)
        return {e.invars[0].aval.ndim for e in found if e.primitive.name in ("eigh", "qr", "svd")}

    assert (ranks(into_branches=False), ranks(into_branches=True)) == (set(), {2})


@pytest.mark.parametrize("rule", RULES)
def test_zero_gradients_move_nothing_and_leave_it_able_to_learn(rule):
    grads = np.concatenate([np.zeros((12, *SHAPE), np.float32), normal(1, *SHAPE)])
    *_, (still, _), (moved, _) = run(rule(0.01, weight_decay=0), grads)
    assert_same_bits(still, np.ones(SHAPE, np.float32))
    assert np.all(np.isfinite(moved)) and np.vdot(still - moved, grads[-1]) > 0


def low_rank_gradients(seed=0):
    """Rank 2, with a column space that never changes."""
    return normal(24, 2, seed=seed) @ normal(25, 2, 4, seed=seed + 1)


@pytest.mark.parametrize("rule", FACTORISING)
@pytest.mark.parametrize(
    "grads",
    [normal(25, *SHAPE), low_rank_gradients(), np.ones((25, *SHAPE), np.float32)],
    ids=["random", "low rank", "constant"],
)
def test_rounding_noise_in_a_null_space_does_not_reach_the_weights(rule, grads):
    noisy = grads * (1 + 1e-7 * normal(*grads.shape, seed=9))
    assert np.any(noisy != grads)
    (clean, _), (disturbed, _) = (run(rule(0.01), g)[-1] for g in (grads, noisy))
    assert np.max(abs(clean - 1)) > 1e-2
    assert_close(disturbed, clean, 1e-4)


@pytest.mark.parametrize("rule", FACTORISING)
def test_an_infinite_first_gradient_shows_in_the_weights(rule):
    grads = normal(2, *SHAPE)
    grads[0, 0, 0] = np.inf
    assert np.all(np.isnan(run(rule(0.01), grads)[-1][0]))


@pytest.mark.parametrize(("outputs_last", "left", "right"), [(False, "x", "y"), (True, "y", "x")])
def test_a_square_weights_statistics_follow_their_own_axis(outputs_last, left, right):
    mesh = jax.make_mesh((2, 2), ("x", "y"), axis_types=(AxisType.Auto,) * 2)
    params = jax.device_put(jnp.ones((4, 4)), NamedSharding(mesh, P("x", "y")))
    state = eqopt.SOAP(0.01, outputs_last=outputs_last).init(params).state
    assert state["left_basis"]["params"].sharding.spec == P(None, left)
    assert state["right"]["params"].sharding.spec == P(None, right)


@pytest.mark.parametrize("rule", RULES)
def test_storage_compresses_nothing_of_a_matrix_rule(rule):
    template = rule(0.01, outputs_last=False)
    init = functools.partial(template.init, storage=eqopt.Storage(state_dtype="bfloat16"))
    state = jax.eval_shape(init, jnp.ones((4, 32, 32))).state
    assert all(held["params"].dtype == np.float32 for held in state.values())


def test_many_alike_matrices_share_one_iteration_and_stay_apart():
    params, grads = list(jnp.zeros((9, 3, 4))), list(normal(9, 3, 4))
    opt = eqopt.Muon(1.0, outputs_last=False).init(params)
    assert str(jax.make_jaxpr(opt.step)(grads, params)).count(" scan[") == 1
    expected = [-references.orthogonalised(grad.astype(float)) for grad in grads]
    assert_close(opt.step(grads, params)[0], expected, 1e-5)
    slope = jax.grad(lambda rate: opt.replace(learning_rate=rate).step(grads, params)[0][7].sum())
    assert_close(slope(1.0), expected[7].sum(), 1e-5)
