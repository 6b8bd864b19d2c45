"""The kernel against XLA, bit for bit, on each instruction set. `.ci/sanitize` runs these too.

XLA runs one operation at a time here, so that it cannot contract or reorder any.
"""

import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from eqopt import _kernel
from eqopt._kernel import library
from eqopt._math import noise, rounding, squarable
from eqopt._state.plan import Spec, decode, encode

SETS = library.instruction_sets()
FORMULAS = int(os.environ.get("EQOPT_FORMULAS", 6))
SIZES = [2, 7, 31, 33, 64, 127, 129, 255, 256, 257, 1000, 4099, 140_001]
EDGES = [0.0, np.inf, np.nan, 1e-45, 1e-39, 1.2e-38, 3.4e38, 1e20, 0.5, 1.5, 2.5, 1.0, 65520, 6e-8]
HALVES = [jnp.bfloat16, jnp.float16]

OPERATIONS = [
    *((2, f) for f in (lax.add, lax.sub, lax.mul, lax.div, lax.max, lax.min)),
    *((1, f) for f in (lax.neg, lax.abs, lax.sqrt, lax.square, lax.sign, lax.floor, jnp.round)),
    *(
        (4, lambda a, b, c, d, f=f: jnp.where(f(a, b), c, d))
        for f in (lax.lt, lax.le, lax.gt, lax.ge, lax.eq, lax.ne)
    ),
    *((1, lambda x, t=t: x.astype(t).astype(jnp.float32)) for t in (*HALVES, jnp.int16, bool)),
    *((1, lambda x, n=n: x**n) for n in (3, 4, -1, -2)),
    (1, squarable),
    (1, lambda x: 0.3 - x),
    (3, lambda a, b, c: a * b + c),
    (3, lambda a, b, c: a + b * c),
    (3, lambda a, b, c: jnp.where(~jnp.isfinite(a) ^ ((b > 0) | (c < 1) & (a > c)), b, c)),
    (3, lambda a, b, c: lax.clamp(*jnp.broadcast_arrays(a, b, c))),
]


def test_the_kernel_was_built():
    if os.environ.get("EQOPT_REQUIRE_KERNEL") != "1":
        pytest.skip("the kernel is optional")
    assert SETS
    assert library.FOLDER.samefile(os.environ.get("EQOPT_KERNEL_FOLDER", library.FOLDER))


@pytest.fixture(params=SETS)
def kernel(request, monkeypatch):
    monkeypatch.setattr(library, "best", lambda: library.load(request.param))
    return library.best()


def values(size, seed, edges=0.1):
    rng = np.random.default_rng(seed)
    x = np.where(rng.random(size) < edges, rng.choice(EDGES, size), rng.lognormal(0, 3, size))
    return (x * rng.choice([-1, 1], size)).astype(np.float32)


def in_kernel(function, *arguments, donate=True):
    """The last argument is replaced."""
    run = jax.jit(lambda *xs: _kernel.fusing(function)(*xs), donate_argnums=[1] * donate)
    lowered = run.lower(*arguments)
    assert "custom_call @eqopt" in lowered.as_text()
    return lowered.compile()(*jax.tree.map(jnp.array, arguments))


def assert_same(found, expected):
    def flushed(x):
        x = np.asarray(x).astype(np.float64)
        return np.where(abs(x) < 2.0**-126, 0, x)

    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert x.dtype == y.dtype
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(flushed(x), flushed(y))


def random_formula(seed):
    def formula(scalars, given, carry):
        rng, known = random.Random(seed), [given, *carry]
        for _ in range(rng.randint(3, 16)):
            arity, operation = rng.choice(OPERATIONS)
            operands = [rng.choice(known[-3:]), *rng.choices([*known, *scalars], k=arity - 1)]
            rng.shuffle(operands)
            result = operation(*operands)
            known.append(result if result.shape else result + given)
        return [known[-1] + given, rng.choice(known), rng.choice(known) * given]

    return formula


@pytest.mark.parametrize("seed", range(FORMULAS))
def test_random_formulas(kernel, seed):
    formula, scalars = random_formula(seed), list(jnp.asarray(values(2, seed, edges=0)))
    whole = [values(sum(SIZES), (seed, i)) for i in range(4)]
    expected = formula(scalars, jnp.asarray(whole[0]), list(map(jnp.asarray, whole[1:])))

    def each(given, carries):
        return [formula(given[0], x, carry) for x, carry in zip(given[1], carries, strict=True)]

    given, *carry = (np.split(x, np.cumsum(SIZES)[:-1]) for x in whole)
    found = in_kernel(
        each, (scalars, given), list(map(list, zip(*carry, strict=True))), donate=seed % 3 > 0
    )
    assert_same(list(map(np.concatenate, zip(*found, strict=True))), expected)


def test_each_operation(kernel):
    def every(xs, _):
        return [operation(*xs[:arity]) for arity, operation in OPERATIONS]

    xs = [jnp.asarray(values(sum(SIZES), seed, edges=0.5)) for seed in range(4)]
    expected = every(xs, None)
    assert_same(in_kernel(every, xs, expected, donate=False), expected)


@pytest.mark.parametrize("dtype", HALVES)
def test_half_precision(kernel, dtype):
    def step(given, carry):
        wide = rounding.join(*carry[:2]) + given[0]
        return [*rounding.split(wide, dtype), rounding.round_stochastically(wide, dtype, given[1])]

    patterns = np.arange(2**16 + 3).astype(np.int16)
    given = jnp.asarray(values(patterns.size, 0)), noise.salt(0, jnp.int32(3), "x")
    carry = [patterns.view(dtype), np.random.default_rng(0).permutation(patterns)]
    carry = jax.tree.map(jnp.array, [*carry, carry[0]])
    with jax.disable_jit():
        expected = step(given, carry)
    assert_same(in_kernel(step, given, carry), expected)


@pytest.mark.parametrize(
    "shape", [(600, 256), *(pytest.param(x, marks=pytest.mark.slow) for x in [(301, 17), (9, 997)])]
)
def test_int8_state(kernel, shape):
    spec, salt = Spec(shape, np.dtype("float32"), "int8"), noise.salt(0, jnp.int32(3), "x")

    def step(x, carry):
        return encode(-x[0], spec, x[1]), decode(carry[0], spec) - x[0]

    x, y = (values(np.prod(shape), seed, edges=0.003).reshape(shape) for seed in range(2))
    x[::3], y[::2], x[1], y[1] = -abs(x[::3]), abs(y[::2]), 0, 0
    carry = encode(jnp.asarray(y), spec, salt), y
    with jax.disable_jit():
        expected = step((jnp.asarray(x), salt), carry)
    found = in_kernel(step, (x, salt), carry)
    assert_same(found, expected)
    np.testing.assert_array_equal(*(np.asarray(r[0].scales).view("u4") for r in (found, expected)))


def test_an_argument_may_be_the_array_that_is_overwritten(kernel):
    def late_read(given, carry):
        return [(moved := carry[0] + 1), moved * given]

    x = np.arange(5000, dtype=np.float32)
    run = jax.jit(lambda carry: _kernel.fusing(late_read)(carry[0], carry), donate_argnums=0)
    assert_same(run([jnp.array(x), jnp.array(x)]), [x + 1, (x + 1) * x])


def doubling(kernel, size):
    """The table of `result = x + x`."""
    code = [kernel.opcodes["add"], -1, 0, 0, 0, kernel.opcodes["stop"], 1, -1, 0, 0]
    return [2, 2, 1, 4, *code, 0, size, 16, 0, 0, 0, 0]


def call(kernel, table, x):
    function = jax.ffi.ffi_call(kernel.target, jax.ShapeDtypeStruct(x.shape, x.dtype))
    return np.asarray(jax.jit(lambda x: function(x, table=np.array(table, np.int64)))(x))


@pytest.mark.parametrize("size", [0, 1, 100])
def test_a_table_written_out(kernel, size):
    x = np.arange(size, dtype=np.float32)
    assert_same(call(kernel, doubling(kernel, size), x), 2 * x)


def test_a_malformed_program_is_an_error(kernel):
    x, sound = np.ones(100, np.float32), doubling(kernel, 100)
    changes = [(0, 0), (1, 257), (2, 7), (4, 99), (6, 2), (7, 2), (10, 0), (15, 101), (15, 2**62)]
    changes += [(15, -1), (16, 0), (17, 1), (18, 1), (19, -1), (20, 1), (3, 6)]
    tables = [[*sound[:i], n, *sound[i + 1 :]] for i, n in changes]
    for table in (*tables, sound[:-1], sound[:7], [*sound, 1]):
        with pytest.raises(jax.errors.JaxRuntimeError, match="malformed"):
            call(kernel, table, x)


@pytest.mark.slow
def test_no_table_reaches_beyond_its_buffers(kernel):
    """Under the sanitizers, a stray access ends the process."""
    rng, x, refused = random.Random(0), np.ones(64, np.float32), 0
    for _ in range(10 * FORMULAS):
        table = doubling(kernel, 64) + [0] * rng.choice([0, 0, 2, 4])
        for _ in range(rng.randint(1, 3)):
            table[rng.randrange(len(table))] = rng.choice([*range(-1, 8), 16, 32, 64, 255, 2**40])
        try:
            call(kernel, table, x)
        except jax.errors.JaxRuntimeError as error:
            assert "malformed" in str(error)
            refused += 1
    assert 0 < refused < 10 * FORMULAS
