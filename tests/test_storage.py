"""Storage changes how state is held, never what is computed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt import Storage
from eqopt._math.quantize import dequantize, quantize

from .support import assert_close, assert_same_bits, gradient_like, mlp, random_problem, trajectory

pytestmark = pytest.mark.usefixtures("optimized")

COMPRESSED = ["bfloat16", "int8"]


def size(tree):
    return sum(x.nbytes for x in jax.tree.leaves(tree))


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


@pytest.mark.parametrize("shape", [(1024, 64), (300, 77), (64, 32, 3, 3), (4099,)])
@pytest.mark.parametrize(("state_dtype", "limit"), [("bfloat16", 4), ("int8", 2.1)])
def test_bytes_per_parameter(shape, state_dtype, limit):
    params = jnp.ones(shape)
    assert (
        size(eqopt.AdamW(0.1).init(params, storage=Storage(state_dtype)).state)
        <= limit * params.size
    )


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
    back = dequantize(quantize(x, jnp.uint32(1)))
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
def test_a_step_makes_no_float32_copy_of_the_state(state_dtype):
    params = [jnp.ones((256, 256)) for _ in range(16)]
    opt = eqopt.AdamW(1e-3).init(params, storage=Storage(state_dtype))
    step = jax.jit(lambda grads, params, opt: opt.step(grads, params), donate_argnums=(1, 2))
    temporary = step.lower(params, params, opt).compile().memory_analysis().temp_size_in_bytes
    assert temporary < size(params) / 2  # a quarter of both moments in float32


def test_a_block_whose_negative_entries_are_tiny_round_trips():
    held = quantize(jnp.linspace(0, 1, 128).at[0].set(-1e-9), jnp.uint32(1))
    assert_same_bits(quantize(dequantize(held), None), held)
