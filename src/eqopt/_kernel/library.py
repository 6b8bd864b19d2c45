"""Find the compiled kernel, choose its instruction set, and register it with XLA."""

import ctypes
import functools
import platform
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

FOLDER = Path(__file__).parent


class Kernel(NamedTuple):
    target: str  # its name in XLA
    opcodes: dict[str, int]


def instruction_sets() -> list[str]:
    """The sets that the kernel was built for and that this processor has, the fastest first."""
    plain = FOLDER / "kernel-sse2.so"
    return _words(ctypes.CDLL(str(plain)), "eqopt_instruction_sets") if plain.exists() else []


@functools.cache
def load(instruction_set: str) -> Kernel:
    library = ctypes.CDLL(str(FOLDER / f"kernel-{instruction_set}.so"))
    target, names = f"eqopt_{instruction_set}", _words(library, "eqopt_instructions")
    # Start the back end first. XLA then reports a mismatch of its interface's version here.
    # Otherwise such a mismatch would keep the back end from starting at all.
    device = jax.local_devices(backend="cpu")[0]
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(library.eqopt_run_1), platform="cpu")
    probe = jax.ffi.ffi_call(target, jax.ShapeDtypeStruct((), np.int32))
    with jax.default_device(device):
        jax.jit(probe).lower().compile()
    return Kernel(target, {name: opcode for opcode, name in enumerate(names)})


@functools.cache
def best() -> Kernel | str:
    """The kernel to use, or why there is none."""
    if platform.machine() != "x86_64":
        return "the kernel has been measured on x86-64 processors only"
    try:
        sets = instruction_sets()
        if not sets:
            return "eqopt was built without its kernel"
        if sets[0] == "sse2":
            return "the processor lacks AVX2"
        return load(sets[0])
    except (OSError, AttributeError, RuntimeError) as error:
        return f"the kernel did not load ({str(error).splitlines()[0]})"


def why_missing() -> str | None:
    if jax.default_backend() != "cpu":
        return "the kernel is for CPUs"
    kernel = best()
    return kernel if isinstance(kernel, str) else None


def _words(library: ctypes.CDLL, name: str) -> list[str]:
    function = getattr(library, name)
    function.restype = ctypes.c_char_p
    return function().decode().split()
