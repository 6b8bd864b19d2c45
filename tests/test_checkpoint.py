import copy
import pickle
import signal
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors
import safetensors.numpy

import eqopt
from eqopt import Storage, schedules

from .catalogue import OPTIMIZERS, build
from .support import assert_same_bits, mlp


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@eqx.filter_jit
def step(params, opt):
    def loss(params):
        leaves = jax.tree.leaves(eqx.filter(params, eqx.is_inexact_array))
        return sum(jnp.sum(jnp.sin(x.astype(jnp.float32))) for x in leaves)

    return opt.descend(loss, params)[:2]


def run(params, opt, steps=3):
    for _ in range(steps):
        params, opt = step(params, opt)
    return params, opt


def matrices(shape=(3, 3), dtype=jnp.bfloat16):
    rng = np.random.default_rng(0)
    return {
        "a": jnp.asarray(rng.normal(size=shape), jnp.float32),
        "b": jnp.asarray(rng.normal(size=shape), dtype),
    }


def assert_resumes(path, start):
    halfway = run(*start())
    eqopt.save(path, halfway)
    assert_same_bits(run(*eqopt.load(path, eqx.filter_eval_shape(start))), run(*halfway))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_resumes_bit_for_bit(name, path):
    template = build(name)
    assert_resumes(path, lambda: (matrices(), template.init(matrices())))


@pytest.mark.parametrize("storage", [Storage("int8", "stochastic"), Storage("bfloat16", pack=True)])
def test_every_storage_resumes_bit_for_bit(storage, path):
    template = eqopt.MultiSteps(eqopt.Chain(eqopt.AddNoise(0.01, 0.5, 0), eqopt.Adam(0.01)), 2)
    params = matrices((64, 64)) | {"c": jnp.zeros(2), "d": jnp.zeros(2)}
    assert_resumes(path, lambda: (params, template.init(params, storage=storage)))


def test_int8_state_is_saved_small_and_opens_under_any_storage(path):
    params = jnp.ones((128, 128))
    _, opt = run(params, eqopt.Adam(0.1).init(params, storage=Storage("int8")))
    eqopt.save(path, opt)
    assert path.stat().st_size < 2.3 * params.size
    assert_same_bits(eqopt.load(path, eqopt.Adam(0.1).init(params)).state_dict(), opt.state_dict())


def test_the_file_does_not_depend_on_pack_and_restores_cohorts(path):
    template, model = eqopt.Adam(0.1), mlp(depth=3)
    model, opt = run(model, template.init(model, frozen="layers.1.*"))
    model, opt = run(model, template.init(model, carry=opt))
    eqopt.save(path, opt)
    plain = safetensors.numpy.load_file(path)
    packed = eqopt.load(
        path, eqx.filter_eval_shape(template.init, model, storage=Storage(pack=True))
    )
    eqopt.save(path, packed)
    assert eqx.tree_equal(safetensors.numpy.load_file(path), plain)
    assert eqx.tree_equal(eqopt.load(path, template.init(model)), opt)


def test_every_kind_of_leaf_survives(path, x64):
    def tree(n):
        dtypes = jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.uint8, jnp.bool_
        return {
            "keys": (jax.random.split(jax.random.key(n)), jax.random.key(n, impl="rbg")),
            "complex": (jnp.complex64(n + 2j), jnp.array([n / 3 + 1j, 2j]), jnp.complex128(n - 1j)),
            "others": [jnp.full(3, n, dtype) for dtype in dtypes],
            "transposed": n * np.arange(6.0).reshape(2, 3).T,
            "empty": jnp.zeros((0, 2)),
            "weak": jnp.array(n / 3),
            "python": (n, n / 3, bool(n), "text", jnp.sin),
        }

    eqopt.save(str(path), tree(1))
    loaded = eqopt.load(str(path), tree(0))
    assert_same_bits(loaded, tree(1))
    assert loaded["python"] == tree(1)["python"] and loaded["weak"].weak_type
    assert isinstance(loaded["transposed"], np.ndarray)


@pytest.mark.parametrize(
    ("like", "words"),
    [
        (lambda: (mlp(), eqopt.Lion(0.1).init(mlp())), "the file has Adam, `like` has Lion"),
        (lambda: (mlp(), eqopt.Adamax(0.1).init(mlp())), "Adamax"),
        (lambda: (mlp(), eqopt.SkipNonFinite(eqopt.Adam(0.1)).init(mlp())), "SkipNonFinite"),
        (lambda: (mlp(), eqopt.Adam(0.1)), "init included"),
        (lambda: (mlp(), eqopt.Adam(0.1, nesterov=True).init(mlp())), "nesterov"),
        (lambda: (mlp(), eqopt.Adam(0.1).init(mlp(), frozen="layers.0.*")), "mu/layers.0"),
        (
            lambda: (mlp(9), eqopt.Adam(0.1).init(mlp(9))),
            r"0.layers.0.weight: expected shape \(9, 3\)",
        ),
        (lambda: (mlp(dtype=jnp.float16), eqopt.Adam(0.1).init(mlp())), "float16"),
        (mlp, "Adam"),
    ],
)
def test_anything_else_is_refused_with_the_difference(like, words, path):
    eqopt.save(path, (mlp(), eqopt.Adam(0.1).init(mlp())))
    with pytest.raises(TypeError, match=words):
        eqopt.load(path, like())


def test_bad_files(path):
    eqopt.save(path, jnp.ones(100))
    whole = path.read_bytes()
    for content, words in [
        (whole[:-1], "truncated"),
        (whole[:20], "truncated"),
        (b"", "truncated"),
        (pickle.dumps(list(range(99))), "not an eqopt checkpoint"),
        (safetensors.numpy.save({"root": np.ones(100)}), "not an eqopt checkpoint"),
        (whole.replace(b'"version":"1"', b'"version":"9"'), "version 9, which is newer"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=words):
            eqopt.load(path, jnp.ones(100))
    with pytest.raises(FileNotFoundError):
        eqopt.load(path.with_name("absent"), None)


def test_whose_hyperparameters_win(path):
    p = jnp.ones(2)

    def rate_after_loading(saved, current, **options):
        eqopt.save(path, run(p, eqopt.Adam(saved).init(p))[1])
        opt = eqopt.load(path, eqopt.Adam(current).init(p), **options)
        assert opt.count == 3
        return opt.metrics()["learning_rate"]

    one, two = schedules.Constant(1.0), schedules.Constant(2.0)
    decay, inverse = (
        cls(8.0, 3, 1.0) for cls in (schedules.ExponentialDecay, schedules.InverseTimeDecay)
    )
    assert [rate_after_loading(*pair) for pair in ((1, 2), (one, two), (1, two))] == [1, 1, 1]
    pairs = (1, 2), (one, two), (one, 2), (1, two), (decay, two)
    assert [rate_after_loading(*pair, hyperparameters="current") for pair in pairs] == [2] * 5
    for pair in ((decay, inverse), (one, 2), (lambda _: 1.0, 2)):
        with pytest.raises(TypeError, match='hyperparameters="current"'):
            rate_after_loading(*pair)


@pytest.mark.skipif(not hasattr(signal, "SIGXFSZ"), reason="needs file size limits")
@pytest.mark.parametrize(("handler", "fate"), [("SIG_IGN", "OSError"), ("SIG_DFL", "killed")])
def test_a_full_disk_or_a_kill_in_mid_write_leaves_the_old_file(handler, fate, path):
    eqopt.save(path, np.zeros(2))
    script = f"""
import resource, signal, sys, eqopt, numpy as np
signal.signal(signal.SIGXFSZ, signal.{handler})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
eqopt.save(sys.argv[1], np.ones(100_000))
"""
    result = subprocess.run(
        [sys.executable, "-B", "-c", script, path], capture_output=True, text=True
    )
    if fate == "killed":
        assert result.returncode == -signal.SIGXFSZ
    else:
        assert "OSError: Could not write" in result.stderr
        assert list(path.parent.iterdir()) == [path]
    assert_same_bits(eqopt.load(path, np.ones(2)), np.zeros(2))


def test_saving_under_jit_is_refused(path):
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: eqopt.save(path, x))(1.0)


def through_equinox(opt, like, path):
    eqx.tree_serialise_leaves(path, opt)
    return eqx.tree_deserialise_leaves(path, like)


def through_orbax(opt, like, path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, opt)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path, like)


@pytest.mark.parametrize(
    "round_trip",
    [
        through_equinox,
        through_orbax,
        lambda opt, *_: pickle.loads(pickle.dumps(opt)),
        lambda opt, *_: copy.deepcopy(opt),
    ],
    ids=["equinox", "orbax", "pickle", "deepcopy"],
)
def test_other_serialisers(round_trip, path):
    rest = eqopt.AdamW(schedules.WarmupCosine(0.1, 1, 9), no_decay=lambda m: m.layers[1].bias)
    template = eqopt.SkipNonFinite(
        eqopt.MultiSteps(eqopt.Groups(a=(lambda m: m.layers[0], eqopt.SGD(0.1)), rest=rest), 2)
    )
    like = template.init(mlp(), storage=Storage(pack=True))
    model, opt = run(mlp(), like)
    loaded = round_trip(opt, like, path)
    assert eqx.tree_equal(loaded, opt)
    assert_same_bits(run(model, loaded), run(model, opt))


def test_load_state_dict_checks_keys_and_shapes():
    opt = eqopt.Adam(0.1).init({"w": jnp.ones(2)})
    saved = opt.state_dict()
    for faulty in (
        saved | {"mu/w": np.ones(3)},
        saved | {"mu/v": np.ones(2)},
        {k: x for k, x in saved.items() if k != "mu/w"},
    ):
        with pytest.raises(TypeError, match="mu/"):
            opt.load_state_dict(faulty)


def test_a_learned_hyperparameter_loads_even_if_it_left_its_range(path):
    like = eqopt.SGD(0.1).init(jnp.ones(2))
    eqopt.save(path, jax.jit(lambda rate: like.replace(learning_rate=rate))(-0.5))
    assert eqopt.load(path, like).learning_rate == -0.5


def test_a_batch_of_packed_optimizers(path):
    params, grads = {"a": jnp.ones(2), "b": jnp.ones(2)}, {"a": jnp.ones(2), "b": jnp.full(2, 5.0)}

    def stepped(rate):
        opt = eqopt.SGD(rate, momentum=0.5).init(params, storage=Storage(pack=True))
        return opt.step(grads, params)[1]

    opts = jax.vmap(stepped)(jnp.array([0.1, 0.2, 0.3]))
    assert_same_bits(opts.state_dict()["trace/b"], np.full((3, 2), 5, np.float32))
    eqopt.save(path, opts)
    assert eqx.tree_equal(eqopt.load(path, opts), opts)


def test_numpy_parameters_resume(path):
    template, params = eqopt.Adam(0.1), {"w": np.ones(3)}
    eqopt.save(path, halfway := run(params, template.init(params)))
    assert_same_bits(eqopt.load(path, (params, template.init(params))), halfway)


def test_groups_without_state_must_still_hold_the_same_parameters(path):
    def grouped(name):
        return eqopt.Groups(fast=(name, eqopt.SGD(1)), rest=eqopt.SGD(0)).init(matrices())

    eqopt.save(path, grouped("a"))
    with pytest.raises(TypeError, match=r"inner\.fast"):
        eqopt.load(path, grouped("b"))


def test_a_rule_with_its_own_constructor_and_a_key_in_its_state(path):
    class Langevin(eqopt.AbstractRule):
        learning_rate: eqopt.Hyper = eqopt.hyper()

        def __init__(self, rate):
            self.learning_rate = rate

        def init_leaf(self, param, leaf):
            return {"key": jax.random.key(0)}

        def step_leaf(self, grad, param, state, leaf):
            key, draw = jax.random.split(state["key"])
            return param - self.learning_rate * (grad + jax.random.normal(draw, param.shape)), {
                "key": key
            }

    assert_resumes(path, lambda: (matrices(), Langevin(0.1).init(matrices())))
