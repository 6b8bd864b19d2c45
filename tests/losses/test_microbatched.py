"""A micro-batched loss is the whole batch's, or else that of a loop written by hand."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import eqopt
from eqopt import microbatched
from tests.support import assert_close, mlp

slow = pytest.mark.slow
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(12, 3)).astype(np.float32), RNG.normal(size=(12, 2)).astype(np.float32)
W = RNG.normal(size=(3, 2)).astype(np.float32)
MASK = np.array([0, 0, 0, 0, 1, 0, 1, 1, 1, 1, 0, 1], np.float32)


def errors(w, x, y):
    return jnp.sum((jnp.tanh(x @ w) - y) ** 2, axis=-1)


def mean_error(w, x, y):
    return jnp.mean(errors(w, x, y))


def masked_error(w, x, y, mask):
    return jnp.sum(mask * errors(w, x, y)) / jnp.sum(mask)


def with_rows(w, x, y):
    each = errors(w, x, y)
    return jnp.mean(each), (each, jnp.mean(x))


def with_metrics(w, x, y):
    each = errors(w, x, y)
    aux = {"each": each, "mean": jnp.mean(x), "columns": (x @ w).T, "labels": jnp.argmax(y, 1)}
    aux |= {"flat": y.ravel(), "per_feature": jnp.mean(x, 0), "constant": jnp.arange(4)}
    return jnp.mean(each), aux | {"length": len(x)}


def assert_alike(transform, loss_fn, size, *args, tolerance=2e-6, **options):
    found = jax.jit(transform(microbatched(loss_fn, size, **options)))(*args)
    expected = jax.jit(transform(loss_fn))(*args)
    assert jax.tree.map(jnp.result_type, found) == jax.tree.map(jnp.result_type, expected)
    assert_close(found, expected, tolerance)


def value_and_grads(loss_fn):
    return jax.value_and_grad(loss_fn, (0, 1, 2))


def with_aux(loss_fn):
    return jax.value_and_grad(loss_fn, has_aux=True)


def hessian_product(loss_fn):
    return lambda w, *args: jax.jvp(lambda w: jax.grad(loss_fn)(w, *args), (w,), (w,))


def grad_of_grad(loss_fn):
    return jax.grad(lambda *args: jnp.sum(jax.grad(loss_fn)(*args) ** 2), (0, 1))


def passes(loss_fn):
    """`loss_fn`, and a list that gains an entry each time that it runs forward."""
    seen = []

    @jax.jit
    def counted(w, x, y):
        jax.debug.callback(seen.append, x @ w)
        return loss_fn(w, x, y)

    return counted, seen


# Values and derivatives.


@pytest.mark.parametrize("size", [1, 5, 100, *(pytest.param(n, marks=slow) for n in (4, 11, 12))])
def test_value_and_gradients_are_those_of_the_whole_batch(size):
    assert_alike(value_and_grads, mean_error, size, W, X, Y)


@pytest.mark.parametrize("size", [3, 5, 100])  # 3 is also the number of features
def test_aux_is_that_of_the_whole_batch(size):
    assert_alike(with_aux, with_metrics, size, W, X, Y, has_aux=True)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        jax.jacfwd,
        hessian_product,
        grad_of_grad,
        lambda f: lambda w, *args: jax.vmap(lambda w: jax.grad(f)(w, *args))(jnp.stack([w, -w])),
        lambda f: jax.grad(lambda w, x, y: jax.vmap(f, (None, 0, None))(w, x[None], y)[0] ** 2),
        lambda f: jax.grad(jax.jit(f)),
    ],
    ids=["value", "forward", "hvp", "grad of grad", "vmap", "grad of vmap", "grad of jit"],
)
def test_transformations(transform):
    assert_alike(transform, mean_error, 4, W, X, Y, tolerance=1e-5)


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_aux_has_derivatives(derivative):
    def of_aux(loss_fn):
        return derivative(lambda *args: jnp.sum(loss_fn(*args)[1]["each"] ** 2) / 100)

    assert_alike(of_aux, with_metrics, 5, W, X, Y, has_aux=True)


def test_a_closure_has_derivatives():
    def loss(scale, wrap):
        return wrap(lambda w, x, y: mean_error(scale * w, x, y))(W, X, Y)

    found = jax.grad(loss)(2.0, lambda f: microbatched(f, 5))
    assert_close(found, jax.grad(loss)(2.0, lambda f: f), 1e-6)


def test_complex_parameters(lenient):
    def loss(w, x, y):
        return jnp.mean(abs(x @ w - 1j * y) ** 2)

    assert_alike(lambda f: jax.grad(f), loss, 5, W + 0.5j, X, Y)
    assert_alike(
        lambda f: lambda w, *a: jax.jvp(lambda w: f(w, *a), (w,), (w * 1j,)),
        loss,
        5,
        W + 0.5j,
        X,
        Y,
    )


def test_a_loss_with_forward_mode_alone():
    def loss(w, x, y):
        _, w = lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, jnp.sin(c[1])), (0, w))
        return mean_error(w, x, y)

    assert_alike(jax.jacfwd, loss, 4, W, X, Y)


def test_a_loss_with_reverse_mode_alone():
    doubled = jax.custom_vjp(lambda w: w)
    doubled.defvjp(lambda w: (w, None), lambda _, g: (2 * g,))

    def loss(w, x, y):
        return with_metrics(doubled(w), x, y)

    assert_alike(with_aux, loss, 4, W, X, Y, has_aux=True)


@pytest.mark.parametrize("jit", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("has_aux", [False, True])
def test_there_is_no_second_forward_pass(jit, has_aux):
    counted, seen = passes(with_rows if has_aux else mean_error)
    loss = microbatched(counted, 4, has_aux=has_aux)
    jax.block_until_ready(jit(jax.value_and_grad(loss, has_aux=has_aux))(W, X, Y))
    jax.effects_barrier()
    assert len(seen) == 3


def test_aux_adds_no_product():
    def products(loss_fn):
        return jax.jit(with_aux(loss_fn)).lower(W, X, Y).as_text().count("dot_general")

    assert products(microbatched(with_rows, 4, has_aux=True)) == products(with_rows) == 2


# Weights.


@pytest.mark.parametrize(
    "transform", [value_and_grads, hessian_product, pytest.param(grad_of_grad, marks=slow)]
)
def test_a_micro_batch_of_weight_zero_adds_nothing(transform):
    assert np.isnan(masked_error(W, X[:4], Y[:4], MASK[:4]))
    options = {"weight": lambda x, y, mask: jnp.sum(mask), "tolerance": 1e-5}
    assert_alike(transform, masked_error, 4, W, X, Y, MASK, **options)


def test_weights_have_derivatives():
    options = {"weight": lambda x, y, mask: jnp.sum(mask)}
    assert_alike(lambda f: jax.grad(f, 3), masked_error, 5, W, X, Y, MASK + 0.5, **options)


def test_scalars_in_aux_are_weighted_like_the_loss():
    def loss(w, x, mask):
        mean = jnp.sum(jnp.where(mask, x, 0)) / jnp.sum(mask, dtype=float)
        return mean, (mean, jnp.sum(mask), "text")

    loss = microbatched(loss, 4, has_aux=True, weight=lambda x, mask: jnp.sum(mask))
    _, (mean, count, text) = loss(None, X[:, 0], MASK > 0)
    assert_close((mean, count), (X[MASK > 0, 0].mean(), 3), 1e-6)
    assert text == "text"


# Half precision.


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_sums_are_kept_in_float32(dtype):
    """A running sum in half precision would stop growing long before 4,096 equal terms."""
    loss = microbatched(lambda w, x: jnp.mean(w * x), 1)
    value, grad = jax.jit(jax.value_and_grad(loss))(jnp.ones((), dtype), jnp.ones(4096, dtype))
    assert (value, grad, value.dtype, grad.dtype) == (1, 1, dtype, dtype)


@pytest.mark.parametrize("held_as", [jnp.float32, jnp.float16])
def test_a_loss_scale_reaches_a_float16_loss(held_as):
    def loss(w, x):
        return 1e-8 * jnp.mean((x.astype(jnp.float16) @ w.astype(jnp.float16)).astype(float))

    @jax.jit
    def step(w):
        opt = eqopt.LossScale(eqopt.SGD(1e8), init_scale=2.0**22).init(w)
        return opt.descend(microbatched(loss, 5), w, X)[0]

    w = jnp.zeros(3, held_as)
    assert not jax.grad(loss)(w, X).any()  # without the scale
    assert_close(step(w), -X.mean(0), 2e-3)


# Arguments.


def test_arguments_in_their_usual_forms():
    def loss(model, batch, offset, act, *, power, scale, label):
        assert label == "train" and isinstance(power, int)
        out = act(jax.vmap(model)(batch["x"].T)) + offset[None]
        return scale * jnp.mean((out - batch["y"] - batch["shift"][None]) ** power)

    in_axes = {"x": -1, "y": 0, "shift": None, "name": None}, None, 0
    batch = {"x": X.T, "y": Y, "shift": np.ones(2, np.float32), "name": "digits"}
    args = mlp(), batch, jnp.ones(2), jnp.tanh
    kwargs = {"power": 2, "scale": jnp.float32(0.5), "label": "train"}
    found = eqx.filter_value_and_grad(microbatched(loss, 5, in_axes=in_axes))(*args, **kwargs)
    assert_close(found, eqx.filter_jit(eqx.filter_value_and_grad(loss))(*args, **kwargs), 2e-6)


def test_arguments_passed_by_keyword():
    assert_close(microbatched(mean_error, 4)(W, y=Y, x=X), mean_error(W, X, Y), 1e-6)
    shared_target = microbatched(mean_error, 4, in_axes=(0, None))
    assert_close(shared_target(W, X, y=Y[:1]), mean_error(W, X, Y[:1]), 1e-6)


class Noisy(eqx.Module):
    linear: eqx.nn.Linear
    norm: eqx.nn.BatchNorm

    def __init__(self, mode):
        self.linear = eqx.nn.Linear(3, 2, key=jax.random.key(0))
        self.norm = eqx.nn.BatchNorm(2, "batch", momentum=0.5, mode=mode)

    def __call__(self, x, state):
        return self.norm(self.linear(x), state)


def noisy_loss(model, state, x, y, key):
    out, state = jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, state)
    return jnp.mean((out + jax.random.normal(key, out.shape) - y) ** 2), state


@pytest.mark.parametrize(
    ("mode", "in_axes"), [("batch", (None, 0, 0, None)), pytest.param("ema", 0, marks=slow)]
)
def test_keys_and_state_follow_a_loop_written_by_hand(mode, in_axes, lenient):
    model, state = eqx.nn.make_with_state(Noisy)(mode)
    key = jax.random.key(1)

    @eqx.filter_jit
    def by_hand(model, state):
        terms = []
        for start, own_key in zip((0, 5, 10), jax.random.split(key, 3), strict=True):
            x, y = X[start : start + 5], Y[start : start + 5]
            (value, state), grads = eqx.filter_value_and_grad(noisy_loss, has_aux=True)(
                model, state, x, y, own_key
            )
            terms.append((value, grads))
        value, grads = jax.tree.map(lambda a, b, c: (5 * a + 5 * b + 2 * c) / 12, *terms)
        return (value, state), grads

    loss = microbatched(noisy_loss, 5, in_axes=in_axes, has_aux=True)
    found = eqx.filter_jit(eqx.filter_value_and_grad(loss, has_aux=True))(model, state, X, Y, key)
    assert_close(found, by_hand(model, state), 1e-5)


def test_a_key_for_each_example_is_cut_like_any_array():
    def loss(w, keys):
        return w * jnp.mean(jax.vmap(jax.random.normal)(keys))

    assert_alike(jax.grad, loss, 5, 1.0, jax.random.split(jax.random.key(0), 12))


# Optimizers.


@pytest.mark.parametrize(
    "template",
    [
        eqopt.SAM(eqopt.SGD(0.1)),
        pytest.param(eqopt.LossScale(eqopt.Sophia(0.1)), marks=slow),
        pytest.param(eqopt.Backtracking(eqopt.SGD(5.0)), marks=slow),
        pytest.param(eqopt.LBFGS(), marks=slow),
    ],
    ids=["SAM", "Sophia", "Backtracking", "LBFGS"],
)
def test_optimizers_that_evaluate_the_loss(template):
    def descend(loss_fn):
        return lambda w, x, y: template.init(w).descend(loss_fn, w, x, y)[::2]

    assert_alike(descend, mean_error, 4, W, X, Y, tolerance=1e-5)


@slow
def test_a_table_whose_rows_are_looked_up():
    table = eqx.nn.Embedding(5000, 2, key=jax.random.key(0))

    def descend(loss_fn):
        return lambda *args: eqopt.LazyAdam(0.1).init(table).descend(loss_fn, table, *args)[::2]

    def loss(table, rows, y):
        return jnp.mean((jax.vmap(table)(rows) - y) ** 2)

    assert_alike(descend, loss, 5, np.arange(12) % 7, Y)


@slow
def test_minimize():
    loss = microbatched(lambda w, x, y: jnp.mean((x @ w - y) ** 2), 5)
    result = eqopt.minimize(eqopt.LBFGS(), loss, jnp.asarray(W), args=(X, Y))
    assert_close(result.params, np.linalg.lstsq(X, Y)[0], 1e-3)


# Meshes.


def on_mesh(axis_type, length):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(axis_type,))
    x, y = (
        np.tile(a, (3, 1))[:length] * np.linspace(1, 2, length, dtype="f")[:, None] for a in (X, Y)
    )
    rows = NamedSharding(mesh, P("data"))
    return mesh, (W, x, y), jax.device_put((W, x, y), (NamedSharding(mesh, P()), rows, rows))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("length", [32, pytest.param(36, marks=slow)])
def test_each_micro_batch_spans_the_mesh(axis_type, length):
    mesh, plain, placed = on_mesh(axis_type, length)
    with jax.set_mesh(mesh):
        compiled = (
            jax.jit(with_aux(microbatched(with_rows, 8, has_aux=True))).lower(*placed).compile()
        )
        found = compiled(*placed)
    assert_close(found, jax.jit(with_aux(with_rows))(*plain), 1e-5)
    rows_per_device = set(re.findall(r"f32\[(\d+),2\]\S* tanh\(", compiled.as_text()))
    assert rows_per_device - {"1"} == {"2"}


@slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("size", [5, 8])
def test_a_mesh_outside_jit_and_with_any_size(axis_type, size):
    mesh, plain, placed = on_mesh(axis_type, 12)
    with jax.set_mesh(mesh):
        found = with_aux(microbatched(with_rows, size, has_aux=True))(*placed)
    assert_close(found, jax.jit(with_aux(with_rows))(*plain), 1e-5)


def on_each_device(mesh, function):
    in_specs = P(), P("data"), P("data")
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=P()))


@pytest.mark.parametrize("weight", [None, pytest.param(lambda x, y: jnp.sum(x == x), marks=slow)])
def test_within_shard_map(weight):
    mesh, plain, placed = on_mesh(AxisType.Auto, 20)
    counted, seen = passes(mean_error)

    def step(w, x, y):
        opt = eqopt.Distributed(eqopt.SGD(1.0), replicas="data").init(w)
        return opt.descend(microbatched(counted, 2, weight=weight), w, x, y)[0]

    assert_close(on_each_device(mesh, step)(*placed), W - jax.grad(mean_error)(*plain), 2e-6)
    jax.effects_barrier()
    assert len(seen) == 4 * 3


@slow
def test_a_loss_that_averages_over_devices_itself():
    mesh, plain, placed = on_mesh(AxisType.Auto, 20)

    def loss(w, x, y):
        return lax.pmean(mean_error(w, x, y), "data") + jnp.sum(w**2)

    found = on_each_device(mesh, jax.grad(microbatched(loss, 2)))(*placed)
    assert_close(found, jax.grad(mean_error)(*plain) + 2 * W, 2e-6)


# Memory.


@slow
def test_sixteen_micro_batches_need_at_most_an_eighth_of_the_memory(lenient):
    from benchmarks import transformer

    size = transformer.Size(depth=1, width=32, context=128, batch=64)
    model = eqx.filter_eval_shape(transformer.Transformer, 65, size, jax.random.key(0))
    weights, rest = eqx.partition(model, lambda x: isinstance(x, jax.ShapeDtypeStruct))
    batch = jax.ShapeDtypeStruct((size.batch, size.context + 1), jnp.int32)

    def temporary_bytes(loss_fn):
        gradient = jax.value_and_grad(lambda w, batch: loss_fn(eqx.combine(w, rest), batch))
        compiled = jax.jit(gradient).lower(weights, batch).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    whole = temporary_bytes(transformer.loss_fn)
    assert temporary_bytes(microbatched(transformer.loss_fn, 4)) <= whole / 8


# Errors.


@pytest.mark.parametrize(
    ("size", "error"), [(0, ValueError), (-4, ValueError), (2.5, TypeError), (True, TypeError)]
)
def test_the_size_must_be_a_positive_integer(size, error):
    with pytest.raises(error, match=r"size must be .*positive"):
        microbatched(mean_error, size)


def returning(aux_fn):
    return microbatched(lambda w, x, y: (mean_error(w, x, y), aux_fn(x)), 4, has_aux=True)


@pytest.mark.parametrize(
    ("loss", "args", "message"),
    [
        (microbatched(mean_error, 4), (X, Y[:8]), r"lengths: args\[0\] has 12, args\[1\] has 8"),
        (microbatched(errors, 4), (X, Y), "real scalar"),
        (microbatched(with_metrics, 4), (X, Y), "has_aux=True"),
        (microbatched(mean_error, 4, has_aux=True), (X, Y), "pair"),
        (microbatched(mean_error, 4), (X[:0], Y[:0]), "empty"),
        (microbatched(mean_error, 4, in_axes=None), (X, Y), "no batch"),
        (microbatched(mean_error, 4, in_axes=(0, 0, 0)), (X, Y), "does not fit the 2"),
        (microbatched(mean_error, 4, in_axes=2), (X, Y), r"axis 2 of args\[0\]"),
        (microbatched(mean_error, 4, in_axes=(0, None)), (X, np.zeros(2, "u4")), "wrap_key_data"),
        (microbatched(mean_error, 4), (X, np.zeros(2, "u4")), "wrap_key_data"),
        (microbatched(mean_error, 4, weight=lambda x, y: y), (X, Y), "weight must return one"),
        (returning(lambda x: x @ x.T), (X, Y), "cannot be joined"),
        (returning(lambda x: jnp.sum(x > 0, 0)), (X, Y), "neither averaged nor joined"),
        (returning(lambda x: eqx.nn.State(())), (X, Y), "Pass the state as an argument"),
    ],
)
def test_errors_name_their_cause(loss, args, message):
    with pytest.raises((TypeError, ValueError), match=message):
        loss(W, *args)


def test_a_sum_of_squares_is_refused():
    with pytest.raises(TypeError, match="is a sum"):
        microbatched(eqopt.LeastSquares(errors), 4)


def test_a_list_of_targets_is_cut_and_a_column_of_names_is_left_alone():
    def loss(w, batch, y, weights):
        return weights[0] * mean_error(w, batch["x"], jnp.asarray(y))

    batch = {"x": X, "name": np.array(list("abcdefghijkl"))}
    found = microbatched(loss, 1)(W, batch, Y.tolist(), [2.0, 3.0])
    assert_close(found, 2 * mean_error(W, X, Y), 1e-5)


def in_a_loop(loss):
    return lambda w, x: jax.lax.fori_loop(0, 2, lambda _, total: total + loss(w, x), 0.0)


def in_a_branch(loss):
    return lambda w, x: jax.lax.cond(jnp.any(x != 0), loss, lambda w, x: 0.0, w, x)


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, in_a_loop, in_a_branch])
def test_a_closed_over_key_may_not_give_each_micro_batch_the_same_noise(wrap):
    key = jax.random.key(0)

    def noisy(shape_of):
        return wrap(lambda w, x: jnp.mean(x * jax.random.normal(key, shape_of(x))))

    with pytest.raises(TypeError, match="closes over"):
        microbatched(noisy(jnp.shape), 4)(W, X)
    common = noisy(lambda x: (1, 3))
    assert_close(microbatched(common, 4)(W, X), common(W, X), 1e-6)


def test_the_state_of_a_flax_module_goes_from_one_micro_batch_to_the_next(lenient):
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))

    def network():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), nnx.BatchNorm(3, rngs=rngs))

    def loss(model, x):
        y = model(x)
        return jnp.mean(y**3), y

    def statistics(model):
        return jax.tree.leaves(nnx.state(model, (nnx.BatchStat, nnx.RngCount)))

    by_hand, model = network(), network()
    expected = jnp.concatenate([nnx.jit(loss)(by_hand, x)[1] for x in (X[:6], X[6:])])
    small = microbatched(loss, 6, has_aux=True)
    model, _, (_, y) = eqopt.SGD(0.1).init(model).descend(small, model, X, has_aux=True)
    assert_close((y, statistics(model)), (expected, statistics(by_hand)), 1e-5)


def _from_a_carried_key(key, x):
    return jax.lax.scan(lambda k, _: (jax.random.split(k)[0], jax.random.normal(k)), key, x)[1]


def _from_a_key_that_passed_through_jit(key, x):
    key, x = jax.jit(lambda key, x: (jax.random.fold_in(key, 1), 2 * x))(key, x)
    return jax.random.normal(key, x.shape)


@pytest.mark.parametrize(
    "noise",
    [
        lambda key, x: jax.random.gamma(key, x**2),
        _from_a_carried_key,
        _from_a_key_that_passed_through_jit,
    ],
)
def test_other_ways_to_draw_noise_from_a_fixed_key_are_refused(noise):
    key = jax.random.key(0)
    with pytest.raises(TypeError, match="closes over"):
        microbatched(lambda w, x: jnp.mean(noise(key, x)), 4)(W, X)


def test_a_loop_over_examples_may_give_all_of_them_the_same_noise():
    def loss(w, x):
        return jnp.mean(jax.lax.map(lambda row: row * jax.random.normal(jax.random.key(0)), x))

    assert_close(microbatched(loss, 4)(W, X), loss(W, X), 1e-6)


def test_single_examples_are_not_broadcast_against_labels_that_were_not_cut():
    with pytest.raises(TypeError, match="labels that it closes over"):
        microbatched(lambda w, x: mean_error(w, x, Y), 1)(W, X)


def test_the_arrays_of_pandas_are_cut_too():
    pandas = pytest.importorskip("pandas")
    loss = microbatched(lambda w, x, y: mean_error(w, x, jnp.asarray(y)), 4)
    assert_close(loss(W, X, pandas.DataFrame(Y)), mean_error(W, X, Y), 1e-6)


def test_a_loss_may_use_the_transforms_of_flax_and_counts_a_shared_weight_once(lenient):
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))

    @nnx.remat
    def loss(model, x):
        penalty = sum(jax.tree.leaves(nnx.state(model)))
        return model.second * jnp.mean(x) + penalty

    weight = nnx.Param(jnp.ones(()))
    model = nnx.Dict(first=weight, second=weight)
    new, _, _ = eqopt.SGD(1.0).init(model).descend(microbatched(loss, 4), model, X)
    assert_close(new.first[...], 1 - (X.mean() + 1), 1e-5)
