"""JAX's own tools work on a fused step as on any other, and eqopt works without the kernel."""

import pickle
import platform
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify, serialize_executable

import eqopt
from eqopt._kernel import library
from tests.support import assert_close

pytestmark = pytest.mark.skipif(isinstance(library.best(), str), reason="needs the kernel")

PARAMS = jnp.ones((128, 128))
INFINITE = PARAMS.at[0, 0].set(jnp.inf)


def step(grads, params, opt):
    return opt.step(grads, params)


def in_a_new_process(program, folder):
    header = "import jax, jax.numpy as jnp\nparams = jnp.ones((128, 128))\n"
    done = subprocess.run([sys.executable, "-c", header + program], cwd=folder, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_checkify_sees_into_the_update():
    checked = jax.jit(checkify.checkify(step, checkify.float_checks))
    opt = eqopt.Adam(0.1).init(PARAMS)
    assert checked(PARAMS, PARAMS, opt)[0].get() is None
    assert "nan generated" in checked(INFINITE, PARAMS, opt)[0].get()


@pytest.mark.parametrize("function", [step, jax.jit(step)], ids=["eager", "jit"])
def test_debug_nans_raises_its_usual_error(function):
    opt = eqopt.Adam(0.1).init(PARAMS)
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        function(INFINITE, PARAMS, opt)


def test_a_serialised_step_runs_in_a_new_process(tmp_path):
    arguments = PARAMS, PARAMS, eqopt.Adam(0.5).init(PARAMS)
    compiled = jax.jit(lambda *xs: step(*xs)[0] + step(*xs)[1].state["nu"]["params"]).lower(
        *arguments
    )
    assert "custom_call @eqopt" in compiled.as_text()
    executable, _, _ = serialize_executable.serialize(compiled.compile())
    (tmp_path / "step").write_bytes(pickle.dumps(executable))
    program = """
import pickle, eqopt
from jax.experimental.serialize_executable import deserialize_and_load
arguments = params, params, eqopt.Adam(0.5).init(params)
trees = jax.tree.structure((arguments, {})), jax.tree.structure(0)
step = deserialize_and_load(pickle.load(open("step", "rb")), *trees)
assert abs(step(*arguments) - 0.501).max() < 1e-5
"""
    in_a_new_process(program, tmp_path)


class Halving(eqopt.AbstractTreeRule):
    """Halves the gradient until none of its entries is above 1."""

    def apply(self, grads, params, ctx):
        def is_large(carry):
            return jnp.max(carry[0]) > 1

        grad, moved = jax.lax.while_loop(
            is_large, lambda x: (x[0] / 2, x[1] + x[0]), (grads["params"], params["params"])
        )
        return {"params": moved - grad}, self


def test_a_loop_in_a_rule_works_under_vmap():
    grads = jnp.stack([PARAMS, 4 * PARAMS])
    new, _ = jax.jit(jax.vmap(step, (0, None, None)))(grads, PARAMS, Halving().init(PARAMS))
    assert_close(new[:, 0, 0], np.array([0, 1 + 4 + 2 - 1]), 0)


def test_a_loop_that_a_rule_maps_itself_is_left_to_xla():
    class ByRow(Halving):
        def apply(self, grads, params, ctx):
            return jax.vmap(lambda g, p: Halving.apply(self, g, p, ctx)[0])(grads, params), self

    new, _ = ByRow().init(PARAMS).step(PARAMS.at[1].set(4), PARAMS)
    assert_close(new[:2, 0], np.array([0, 6]), 0)


def test_eqopt_runs_on_xla_if_jax_has_moved_a_name(tmp_path):
    program = """
import jax.interpreters.partial_eval
del jax.interpreters.partial_eval.DynamicJaxprTracer
import eqopt
opt = eqopt.SGD(0.5, momentum=0.9).init(params)
assert (opt.step(params, params)[0] == 0.5).all()
assert "DynamicJaxprTracer" in opt.summary().splitlines()[-1]
"""
    in_a_new_process(program, tmp_path)


def test_arm_processors_use_xla(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(library, "best", library.best.__wrapped__)
    assert eqopt.Adam(0.1).init(PARAMS).summary().endswith("on x86-64 processors only")
