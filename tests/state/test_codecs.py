"""What every format of state must do. A new codec is found by itself."""

import jax.numpy as jnp
import numpy as np
import pytest

import eqopt
from eqopt._state.codecs import CODECS
from tests.support import assert_same_bits

GRADS = np.random.default_rng(0).normal(size=(5, 64, 64)).astype(np.float32)


def train(state_dtype, scale):
    params = jnp.zeros(GRADS.shape[1:])
    opt = eqopt.Adam(1.0, eps=0).init(params, storage=eqopt.Storage(state_dtype))
    for grad in GRADS:
        params, opt = opt.step(scale * grad, params)
    return params, opt


@pytest.mark.parametrize("name", CODECS)
def test_adam_takes_nearly_the_same_steps_on_gradients_of_any_size(name):
    exact, _ = train(None, 1.0)
    for scale in (1e-12, 1.0, 1e12):
        found, _ = train(name, scale)
        assert np.linalg.norm(found - exact) < 0.05 * np.linalg.norm(exact)


@pytest.mark.parametrize("name", CODECS)
def test_carry_and_checkpoints_keep_every_bit(name, tmp_path):
    params, opt = train(name, 1.0)
    carried = eqopt.Adam(1.0, eps=0).init(params, storage=eqopt.Storage(name), carry=opt)
    eqopt.save(tmp_path / "run", opt)
    assert_same_bits([carried.state, eqopt.load(tmp_path / "run", opt).state], [opt.state] * 2)
