"""Storage changes how state is held, never what is computed."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import eqopt
from eqopt import Storage
from eqopt._checkpoint.migrations import FORMER_ENCODINGS
from eqopt._state.codecs.int8 import Int8
from tests.support import (
    assert_close,
    assert_same_bits,
    gradient_like,
    mlp,
    random_problem,
    trajectory,
)

COMPRESSED = ["bfloat16", "int8"]


def size(tree):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


@pytest.mark.parametrize("options", [{"state_dtype": "int4"}, {"rounding": "up"}, {"pack": "yes"}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Storage(**options)


def test_packing_changes_neither_results_nor_views_nor_errors():
    model = mlp(depth=6)
    template = eqopt.Chain(
        eqopt.Trace(0.5), eqopt.AdamW(0.01, weight_decay=0.1, no_decay="layers.2.*")
    )
    runs = []
    for storage in (Storage(), Storage(pack=True)):
        new, opt = model, template.init(model, frozen="layers.3.bias", storage=storage)
        for _ in range(5):
            new, opt = opt.step(
                jax.tree.map(
                    lambda g, p: None if g is None else jnp.sin(9 * p),
                    gradient_like(new),
                    new,
                    is_leaf=lambda x: x is None,
                ),
                new,
            )
        with pytest.raises(TypeError) as caught:
            opt.step(gradient_like(mlp(9, 6)), new)
        runs.append((new, opt, str(caught.value)))
    (plain, plain_opt, plain_error), (packed, packed_opt, packed_error) = runs
    assert_close((packed, packed_opt.state_dict()), (plain, plain_opt.state_dict()), 1e-6)
    assert packed_opt.state_dict().keys() == plain_opt.state_dict().keys()
    assert (packed_opt.summary(), packed_error) == (plain_opt.summary(), plain_error)


def test_packed_buffers_do_not_grow_with_depth():
    shallow, deep = (
        eqopt.Adam(0.1).init(mlp(depth=d), storage=Storage(pack=True)) for d in (3, 30)
    )
    assert len(jax.tree.leaves(shallow.state)) == len(jax.tree.leaves(deep.state)) == 10


@pytest.mark.parametrize(
    ("shape", "block"),
    [((64, 1024), 128), ((300, 77), 77), ((64, 32, 3, 3), 144), ((2048, 2), 128), ((4099,), 4099)],
)
def test_bytes_per_parameter(shape, block):
    params = jnp.ones(shape)
    for state_dtype, each in (("bfloat16", 2), ("int8", 1 + 4 / block)):
        init = functools.partial(eqopt.AdamW(0.1).init, storage=Storage(state_dtype))
        assert size(jax.eval_shape(init, params).state) == round(2 * each * params.size)


def test_bytes_for_bfloat16_training():
    params = jnp.ones((512, 512), jnp.bfloat16)
    opt = eqopt.AdamW(0.1).init(params, storage=Storage("int8", rounding="stochastic"))
    assert size((params, params, opt)) <= 6.2 * params.size


@pytest.mark.parametrize("state_dtype", COMPRESSED)
def test_small_leaves_and_copies_of_weights_stay_exact(state_dtype):
    params = {"small": jnp.ones(100), "large": jnp.ones(5000)}
    opt = eqopt.AverageWeights(eqopt.ScheduleFreeAdamW(0.1), 0.9).init(
        params, storage=Storage(state_dtype)
    )
    exact = (
        opt.state["average"]["large"],
        opt.inner.state["z"]["large"],
        opt.inner.state["nu"]["small"],
    )
    assert all(x.dtype == jnp.float32 for x in exact)
    assert opt.inner.state["nu"]["large"].dtype == state_dtype


@pytest.mark.parametrize("state_dtype", COMPRESSED)
@pytest.mark.usefixtures("optimized")
def test_a_slow_moment_rises_and_decays(state_dtype):
    # One entry per row holds the block's scale still, so the others must move by rounding.
    grad = jnp.full((64, 128), 0.5).at[:, 0].set(1.0)
    opt = eqopt.Adam(0.0).init(grad, storage=Storage(state_dtype))

    @jax.jit
    def run(opt, grad):
        return jax.lax.fori_loop(0, 1500, lambda _, opt: opt.step(grad, grad)[1], opt)

    risen = run(opt, grad)
    decayed = run(risen, grad.at[:, 1:].set(0.0))
    peak = 0.25 * (1 - 0.999**1500)
    np.testing.assert_allclose(risen.state_dict()["nu/params"][:, 1:].mean(), peak, rtol=0.01)
    np.testing.assert_allclose(
        decayed.state_dict()["nu/params"][:, 1:].mean(), peak * 0.999**1500, rtol=0.01
    )


@pytest.mark.parametrize("state_dtype", COMPRESSED)
def test_compressed_state_follows_float32_and_round_trips(state_dtype):
    params, grads = random_problem(shapes={"w": (64, 96)})
    # Columns whose gradients span three orders of magnitude share a block.
    grads = {"w": grads["w"] * np.logspace(-3, 0, 96, dtype=np.float32)[None, None]}
    exact, _ = trajectory(eqopt.Adam(1e-3), params, grads)
    path, opt = trajectory(eqopt.Adam(1e-3), params, grads, storage=Storage(state_dtype))
    error, distance = (np.linalg.norm(exact["w"][-1] - x) for x in (path["w"][-1], params["w"]))
    assert error < 0.25 * distance
    assert opt.state_dict()["mu/w"].dtype == jnp.float32
    assert_same_bits(opt.load_state_dict(opt.state_dict()), opt)


def test_int8_keeps_zeros_and_never_zeroes_a_second_moment():
    x = jnp.array([0, 1e-30, 1e-12, 1.0] * 32)
    back = Int8.decode(Int8.encode(x, jnp.uint32(1)))
    assert np.array_equal(back == 0, x == 0) and back.max() == 1


@pytest.mark.parametrize("state_dtype", COMPRESSED)
def test_a_nan_is_not_hidden_by_compression(state_dtype):
    params = jnp.ones(4096)
    _, opt = (
        eqopt.Adam(0.1)
        .init(params, storage=Storage(state_dtype))
        .step(params.at[0].set(jnp.nan), params)
    )
    assert not np.isfinite(opt.state_dict()["mu/params"][0])


@pytest.mark.parametrize("state_dtype", COMPRESSED)
@pytest.mark.usefixtures("optimized")
def test_a_step_makes_no_float32_copy_of_the_state(state_dtype):
    params = [jnp.ones((256, 256)) for _ in range(16)]
    opt = eqopt.AdamW(1e-3).init(params, storage=Storage(state_dtype))
    step = jax.jit(lambda grads, params, opt: opt.step(grads, params), donate_argnums=(1, 2))
    temporary = step.lower(params, params, opt).compile().memory_analysis().temp_size_in_bytes
    assert temporary < size(params) / 2  # a quarter of both moments in float32


def test_a_block_whose_negative_entries_are_tiny_round_trips():
    held = Int8.encode(jnp.linspace(0, 1, 128).at[0].set(-1e-9), jnp.uint32(1))
    assert_same_bits(Int8.encode(Int8.decode(held), None), held)


def test_int8_is_unbiased_and_round_trips_over_any_range():
    rng = np.random.default_rng(0)
    widths = np.array([0, 0.1, 1, 3, 10, 37] * 2)[:, None]
    x = 10 ** (widths * rng.uniform(-1, 1, (12, 128))) * rng.uniform(1, 2, (12, 1))
    x[6:] *= rng.choice([-1, 0, 1], (6, 128))
    x = x.astype(np.float32)
    held = Int8.encode(np.tile(x, (400, 1)), jnp.uint32(1))
    assert_same_bits(Int8.encode(Int8.decode(held), None), held)
    ratio = np.asarray(Int8.decode(held)).reshape(400, 12, 128) / np.where(x == 0, 1, x)
    assert np.array_equal(np.sign(ratio[0]), x != 0)
    # A draw is one of two neighbours, so its spread is at most half their distance.
    error = abs(ratio.mean(0, dtype=float) - (x != 0))
    assert np.all(error <= 5 * np.maximum(np.ptp(ratio, axis=0), 2**-7) / 2 / 400**0.5)


def test_int8_slots_of_format_1_decode_to_the_moments_of_their_run():
    path = Path(__file__).parents[1] / "checkpoints" / "v1-released" / "state-int8.safetensors"
    saved = safetensors.numpy.load_file(path)
    grad = -np.sin(saved["params.w"])  # which three small steps hardly changed
    for slot, expected in (("mu", (1 - 0.9**3) * grad), ("nu", (1 - 0.999**3) * grad**2)):
        found = FORMER_ENCODINGS["int8-blocks"][1](
            saved[f"opt/{slot}/w"], saved[f"scales:opt/{slot}/w"]
        )
        np.testing.assert_allclose(found, expected, rtol=0.05)


@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])
def test_a_derivative_through_momentum_is_right_or_an_error(state_dtype):
    def after_five_steps(first):
        params = jnp.zeros(4096)
        opt = eqopt.SGD(0.1, momentum=0.9).init(params, storage=eqopt.Storage(state_dtype))
        grads = jnp.ones((5, 4096)).at[0].set(first)
        return jax.lax.scan(lambda x, g: (x[1].step(g, x[0]), None), (params, opt), grads)[0][0][0]

    if state_dtype == "int8":
        with pytest.raises(TypeError, match="cannot pass through int8 state"):
            jax.grad(after_five_steps)(1.0)
    else:
        expected = -0.1 * sum(0.9**t for t in range(5))
        assert jax.jit(jax.grad(after_five_steps))(1.0) == pytest.approx(expected, rel=1e-2)
