import collections
import copy
import dataclasses
import json
import pickle
import random
import signal
import subprocess
import sys
import types
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors
import safetensors.numpy
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import eqopt
from eqopt import Storage, schedules
from tests.catalogue import OPTIMIZERS, build
from tests.checkpoint.test_old_checkpoints import needs_residuals, quick_first
from tests.support import assert_same_bits, mlp


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@eqx.filter_jit
def step(params, opt):
    def loss(params):
        leaves = jax.tree.leaves(eqx.filter(params, eqx.is_inexact_array))
        return sum(jnp.sum(jnp.sin(x.astype(jnp.float32))) for x in leaves)

    return opt.descend(eqopt.LeastSquares(loss) if needs_residuals(opt) else loss, params)[:2]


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


@pytest.mark.parametrize("name", quick_first(OPTIMIZERS, {"AdamW", "MultiSteps", "Prodigy"}))
def test_every_optimizer_resumes_bit_for_bit(name, path):
    template = build(name)
    assert_resumes(path, lambda: (matrices(), template.init(matrices(), axes={"*": "out in"})))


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
        (whole.replace(b'"version":"3"', b'"version":"9"'), "version 9, which is newer"),
        (whole.replace(b'"version":"3"', b'"version":"1"'), "header does not match its checksum"),
        (whole.replace(b'"root"', b'"ruot"'), "header does not match its checksum"),
        (whole.replace(b'"F32"', b'"I32"'), "damaged at root"),
        (whole[:-30] + bytes(30), "damaged at root"),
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
    for pair in ((1, 2), (one, two), (1, two)):
        assert rate_after_loading(*pair, hyperparameters="saved") == 1
    pairs = (1, 2), (one, two), (one, 2), (1, two), (decay, two)
    assert [rate_after_loading(*pair, hyperparameters="current") for pair in pairs] == [2] * 5
    for pair in ((decay, inverse), (one, 2), (lambda _: 1.0, 2)):
        with pytest.raises(TypeError, match='hyperparameters="current"'):
            rate_after_loading(*pair)


@pytest.mark.slow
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


@dataclasses.dataclass
class Holder:
    model: object


class Record(dict):
    pass


@pytest.mark.parametrize("holder", [Holder, types.SimpleNamespace, Record])
def test_arrays_that_jax_cannot_see_are_never_silently_left_out(holder, path):
    hidden = holder(model=mlp())
    for tree in (hidden, {"step": 3, "run": hidden}):
        with pytest.raises(TypeError, match=f"{holder.__name__}, holds arrays"):
            eqopt.save(path, tree)
    assert not path.exists()
    with pytest.raises(TypeError, match=r"run, a .* cannot be saved.*static=True"):
        eqopt.save(path, {"run": hidden, "x": np.ones(2)})
    for like in (hidden, {"run": hidden, "x": np.ones(2)}):
        with pytest.raises(TypeError, match="cannot be loaded"):
            eqopt.load(path, like)
    eqopt.save(path, {"settings": holder(model="mlp"), "step": 3})


def test_paths_mean_what_they_mean_elsewhere(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    eqopt.save("~/run.st", 3)
    assert eqopt.load(Path("~/run.st"), 0) == eqopt.load("home/run.st", 0) == 3
    for url in ("gs://bucket/run.st", Path("s3://bucket/run.st")):
        for function in (eqopt.save, eqopt.load):
            with pytest.raises(ValueError, match="URL"):
                function(url, 3)
    assert list(tmp_path.iterdir()) == [tmp_path / "home"]

    (private := tmp_path / ("long" * 62)).touch(0o640)
    before = private.stat().st_mode
    eqopt.save(private, 3)
    assert private.stat().st_mode == before


@pytest.mark.parametrize(
    ("saved", "like"),
    [
        (3_000_000_000, jnp.int32),
        (np.int64(-3e9), jnp.int32),
        (np.uint64(2**32), jnp.uint32),
        (2**100, jnp.int32),
        (1e300, jnp.float32),
    ],
)
def test_a_number_that_does_not_fit_is_an_error(saved, like, path):
    eqopt.save(path, {"tokens": saved})
    for leaf in (jnp.zeros((), like), jax.ShapeDtypeStruct((), like)):
        with pytest.raises(TypeError, match=r"tokens: .* beyond the range"):
            eqopt.load(path, {"tokens": leaf})
    assert eqopt.load(path, {"tokens": type(saved)(0)}) == {"tokens": saved}


def test_a_count_that_does_not_fit_is_an_error():
    opt = eqopt.SGD(0.1).init(jnp.ones(2))
    assert opt.load_state_dict(opt.state_dict() | {"count": 2**31 - 1}).count == 2**31 - 1
    with pytest.raises(TypeError, match="count: 2147483648 is beyond"):
        opt.load_state_dict(opt.state_dict() | {"count": 2**31})


@pytest.mark.parametrize("bits", [np.random.PCG64, np.random.MT19937, np.random.Philox])
def test_a_numpy_generator_goes_on(bits, path):
    saved, fresh = bits(1), bits(2)
    eqopt.save(path, (saved.state, -(2**63) - 1, np.arange(3, dtype=">i4")))
    fresh.state, number, swapped = eqopt.load(path, (fresh.state, 0, np.zeros(3, np.int32)))
    assert fresh.random_raw() == saved.random_raw()
    assert (number, swapped.tolist()) == (-(2**63) - 1, [0, 1, 2])


@pytest.mark.parametrize(
    ("name", "leaf"),
    [
        ("__metadata__", np.ones(2)),
        ("words", np.array(["a"])),
        ("things", np.array([None])),
        ("times", np.zeros(2, "timedelta64[s]")),
    ],
)
def test_what_a_file_cannot_hold_is_named_and_spoils_nothing(name, leaf, path):
    eqopt.save(path, 3)
    with pytest.raises((TypeError, ValueError), match=name):
        eqopt.save(path, {name: leaf})
    assert eqopt.load(path, 0) == 3


def test_an_ellipsis_skips_that_part_unread(path):
    model = {"w": np.ones(2, np.float32)}
    opt = eqopt.Adam(0.1).init(model)
    eqopt.save(path, (model, opt, {"log": np.full(2, 7, np.int8)}))
    path.write_bytes(path.read_bytes()[:-2] + bytes(2))  # the narrowest dtype comes last
    with pytest.raises(ValueError, match=r"damaged at 2\.log"):
        eqopt.load(path, (..., ..., {"log": np.zeros(2, np.int8)}))
    loaded, skipped, _ = eqopt.load(path, ({"w": jnp.zeros(2)}, ..., ...))
    assert_same_bits(loaded, model)
    assert skipped is ... and eqopt.load(path, ...) is ...
    assert eqx.tree_equal(eqopt.load(path, (..., opt, ...))[1], opt)
    with pytest.raises(TypeError, match="the file has Adam"):
        eqopt.load(path, (model, None, ...))


def test_an_ellipsis_skips_no_namesake(path):
    eqopt.save(path, {"a": {"b": 1, "c": 2}, "a.b": 3, "a.d": 4, "ab": 5})
    like = {"a": ..., "a.b": 0, "a.d": 0}
    assert eqopt.load(path, like | {"ab": 0}) == {"a": ..., "a.b": 3, "a.d": 4, "ab": 5}
    with pytest.raises(TypeError, match="ab: expected nothing"):
        eqopt.load(path, like)


def rewrite(path, change):
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    safetensors.numpy.save_file(safetensors.numpy.load_file(path), path, change(metadata))


def as_format_1(metadata):
    return {k: x for k, x in metadata.items() if "checksum" not in k} | {"version": "1"}


@pytest.mark.parametrize("change", [dict, as_format_1])
def test_buffers_excuse_no_other_parameters(change, path):
    params = {"a": jnp.ones(2), "b": jnp.ones(2), "held": eqopt.Adam(0.1).init(jnp.ones(2))}
    eqopt.save(path, eqopt.SGD(0.1).init(params, frozen="a"))
    rewrite(path, change)
    eqopt.load(path, eqopt.SGD(0.1).init(params, frozen="a"))
    with pytest.raises(TypeError, match="1 parameters"):
        eqopt.load(path, eqopt.SGD(0.1).init(params, frozen="b"))


def test_format_1_may_count_buffers_among_parameters(path):
    params = {"a": jnp.ones(2), "held": eqopt.Adam(0.1).init(jnp.ones(2))}
    template = eqopt.Chain(eqopt.AddDecayedWeights(0.1, no_decay="*"), eqopt.SGD(0.1))
    old = template.init(params, trainable=("a", "held.state.*"))
    eqopt.save(path, old)
    with pytest.raises(TypeError, match="parameters"):
        eqopt.load(path, template.init(params))
    rewrite(path, as_format_1)
    eqopt.load(path, template.init(params))


def mutated(content, rng):
    """Half of the changes fall in the header, which is a small part of a file."""
    content, header = bytearray(content), 8 + int.from_bytes(content[:8], "little")
    at, length = rng.integers(rng.choice([header, len(content)])), rng.integers(1, 40)
    digits = [i for i in range(8, header) if chr(content[i]).isdigit()]
    match rng.integers(7):
        case 0:
            content[at] ^= 1 << rng.integers(8)
        case 1:
            content[at : at + length] = bytes(len(content[at : at + length]))
        case 2:
            content[at : at + length] = rng.bytes(rng.integers(40))
        case 3:
            del content[at:]
        case 4:
            content[rng.choice(digits)] = rng.choice(list(b"0123456789-e"))
        case 5:
            content[at] = rng.choice(list(b'abcdefxyzFIU"[]{}:,/.'))
        case 6:
            content[:8] = (2 ** int(rng.integers(64))).to_bytes(8, "little")
    return bytes(content)


@pytest.mark.parametrize("trials", [150, pytest.param(3000, marks=pytest.mark.slow)])
def test_a_mutated_file_gives_the_right_tree_or_a_clear_error(trials, path):
    params = {"w": jnp.asarray(np.random.default_rng(0).normal(size=(64, 64)), jnp.bfloat16)}
    opt = eqopt.SGD(0.1, momentum=0.5).init(params, storage=Storage("int8"))
    tree = opt.step(params, params)[1], jax.random.key(1), np.array([1j]), np.array([2**40]), 2**70
    eqopt.save(path, tree)
    whole, rng, refused = path.read_bytes(), np.random.default_rng(trials), 0
    for _ in range(trials):
        path.write_bytes(mutated(whole, rng))
        try:
            loaded = eqopt.load(path, tree)
        except ValueError as error:
            assert path.name in str(error)
            refused += 1
        else:
            assert_same_bits(loaded, tree)
            assert loaded[-1] == tree[-1]
    assert refused > trials / 2


@pytest.mark.parametrize("trials", [100, pytest.param(1500, marks=pytest.mark.slow)])
def test_a_mutated_file_of_format_1_fails_clearly_if_at_all(trials, path):
    """It has no checksum, so it may well open with other values."""
    whole = (
        Path(__file__).parents[1] / "checkpoints" / "v1" / "state-int8.safetensors"
    ).read_bytes()
    params, rng = {"w": jnp.ones((64, 64))}, np.random.default_rng(trials)
    like = {"params": params, "later": params, "key": jax.random.key(0), "z": np.array([1j])}
    like["opt"] = eqopt.Adam(0.1).init(params)
    for _ in range(trials):
        path.write_bytes(mutated(whole, rng))
        try:
            eqopt.load(path, like, hyperparameters=rng.choice(["saved", "current"]).item())
        except (TypeError, ValueError) as error:
            assert path.name in str(error)


@pytest.mark.parametrize("section", ["optimizers", "encodings"])
@pytest.mark.parametrize(
    "value",
    [None, [], {"root": 1}, {"root": {"classes": []}}, "[" * 10**5],
    ids=lambda x: str(x)[:9],
)
def test_a_malformed_header_of_format_1(section, value, path):
    eqopt.save(path, np.ones(2))
    text = value if isinstance(value, str) else json.dumps(value)
    rewrite(path, lambda metadata: as_format_1(metadata) | {section: text})
    with pytest.raises(ValueError, match="malformed"):
        eqopt.load(path, np.ones(2))


def test_orbax_restores_onto_another_mesh_after_carry_and_replace(path):
    def start(devices):
        mesh = jax.sharding.Mesh(np.array(devices), "data")
        params = {"a": np.ones((4, 2), np.float32), "b": np.ones((4, 2), np.float32)}
        return jax.device_put(params, NamedSharding(mesh, P("data")))

    template, params = eqopt.Adam(schedules.CosineDecay(0.1, 9)), start(jax.devices())
    params, opt = step(params, template.init(params, frozen="b"))
    carry = eqopt.Carry(opt, rows={"a": [1, 0, -1, 2]})
    opt = template.init(params, carry=carry).replace(learning_rate=0.01)
    fresh = template.init(start(jax.devices()[2:]))

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, opt.state_dict())
        checkpointer.wait_until_finished()
        like = fresh.state_dict()
        like = {
            key: jax.ShapeDtypeStruct(
                x.shape, x.dtype, sharding=like.get(key, fresh.count).sharding
            )
            for key, x in checkpointer.metadata(path).item_metadata.items()
        }
        loaded = fresh.load_state_dict(checkpointer.restore(path, like))

    assert loaded.state_dict().keys() == opt.state_dict().keys() != fresh.state_dict().keys()
    assert_same_bits(loaded.state_dict(), opt.state_dict())
    assert loaded.state["mu"]["a"].sharding == fresh.state["mu"]["a"].sharding
    assert all(x.devices() == set(jax.devices()[2:]) for x in jax.tree.leaves(loaded))


@pytest.mark.parametrize(
    ("state", "substitute"),
    [
        (collections.deque([0.5, 0.25], maxlen=2), list),
        ({3, 1}, sorted),
        (b"\x00\xff", bytes.hex),
        (np.random.default_rng(1), lambda x: x.bit_generator.state),
        (np.random.RandomState(1), lambda x: x.get_state()),
        (random.Random(1), lambda x: x.getstate()),
    ],
    ids=lambda x: type(x).__name__,
)
def test_state_that_a_file_cannot_hold_is_refused_and_its_substitute_is_kept(
    state, substitute, tmp_path
):
    path = tmp_path / "run.safetensors"
    with pytest.raises(TypeError, match=f"progress is a {type(state).__name__}.*in its place"):
        eqopt.save(path, {"progress": state})
    assert not path.exists()

    kept = substitute(state)
    eqopt.save(path, {"progress": kept})
    blank = jax.tree.map(lambda x: x * 0, kept)
    np.testing.assert_equal(eqopt.load(path, {"progress": blank})["progress"], kept)
