import gc
import os

import jax
import pytest
from hypothesis import HealthCheck, settings

_USERS_FLAGS = os.environ.get("XLA_FLAGS", "")


def _compile_quickly(quickly):
    """Nearly all of the suite's time is the compilation of tiny programs."""
    flags = {"flags_reset": "true", "cpu_parallel_codegen_split_count": 1}
    if jax.__version_info__ < (0, 11):  # an unknown flag ends the process
        flags["cpu_use_fusion_emitters"] = "false" if quickly else "true"
    # With flags_reset, XLA reads the variable again for each program.
    os.environ["XLA_FLAGS"] = _USERS_FLAGS + "".join(f" --xla_{k}={x}" for k, x in flags.items())
    jax.config.update("jax_disable_most_optimizations", quickly)


_compile_quickly(True)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_traceback_in_locations_limit", 0)
# JAX's caches keep millions of objects alive, and each full collection visits them all.
gc.set_threshold(50_000, 20, 100)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def optimized():
    """The machine code that users get, for tests that turn on its last bit or its speed."""
    _compile_quickly(False)
    yield
    _compile_quickly(True)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def lenient():
    """JAX's default promotion rules, for complex input and for other libraries' code."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
