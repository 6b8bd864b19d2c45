"""What the kernel can do, as a translation of single equations into its instructions."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from .._math.control import LANDMARK

# An operand's position, the bits of a constant, or an instruction and its operands.
Expression: TypeAlias = int | bytes | tuple[Any, ...]

WIDTHS = {"float32": 4, "int32": 4, "uint32": 4, "bfloat16": 2, "float16": 2, "int16": 2}
BLOCKS = range(16, 1025)  # the sizes of int8 blocks that the kernel takes

_ZERO, _ONE, _INFINITY, _SIGN = (np.float32(x).tobytes() for x in (0, 1, np.inf, -0.0))
_ALL, _ALL_BUT_SIGN = (np.int32(x).tobytes() for x in (-1, 2**31 - 1))

_BINARY = "add", "sub", "mul", "div", "max", "min", "lt", "le", "gt", "ge", "eq", "ne"
_BITWISE = {name: (name, 0, 1) for name in ("and", "or", "xor")} | {"not": ("xor", 0, _ALL)}
_BY_DTYPE: dict[str, Mapping[str, Expression]] = {
    "float32": {name: (name, 0, 1) for name in _BINARY}
    | {name: (name, 0) for name in ("sqrt", "sign", "floor")}
    | {
        "add_any": ("add", 0, 1),
        "neg": ("xor", 0, _SIGN),
        "abs": ("and", 0, _ALL_BUT_SIGN),
        "square": ("mul", 0, 0),
        "rsqrt": ("div", _ONE, ("sqrt", 0)),
        "is_finite": ("lt", ("and", 0, _ALL_BUT_SIGN), _INFINITY),
        "clamp": ("min", ("max", 1, 0), 2),
        LANDMARK + "squarable": ("squarable", 0),
        LANDMARK + "dithered": ("dither", 0, 1),
    },
    "int32": _BITWISE | {"sub": ("int_sub", 0, 1), "eq": ("int_eq", 0, 1)},
    "int16": {"eq": ("int_eq", 0, 1)},
    "uint32": {LANDMARK + "uniform": ("uniform", 0)},
    "bool": _BITWISE,
}
_POWERS = {
    1: 0,
    2: ("mul", 0, 0),
    3: ("mul", 0, ("mul", 0, 0)),
    4: ("mul", ("mul", 0, 0), ("mul", 0, 0)),
    -1: ("div", _ONE, 0),
    -2: ("div", _ONE, ("mul", 0, 0)),
}
_TO_FLOAT32 = {
    "float32": 0,
    "bfloat16": 0,
    "float16": ("from_float16", 0),
    "int32": ("from_int", 0),
    "int16": ("mul", ("from_int", 0), np.float32(2**-16).tobytes()),
    "bool": ("and", 0, _ONE),
}


def name_of(equation: JaxprEqn) -> str:
    name = equation.params.get("name")
    return name if isinstance(name, str) and name.startswith(LANDMARK) else equation.primitive.name


def is_scalar(aval: Any) -> bool:
    return math.prod(aval.shape) == 1


def expression(equation: JaxprEqn) -> Expression | None:
    """The equation in the kernel's terms, if it is elementwise and the kernel can run it."""
    avals: list[Any] = [x.aval for x in (*equation.invars, *equation.outvars)]
    if len(equation.outvars) != 1 or not equation.invars or math.prod(avals[-1].shape) < 2:
        return None
    dtypes = [str(x.dtype) for x in avals]
    if not all(x.shape == avals[-1].shape or is_scalar(x) for x in avals):
        return None
    if not all(dtype in WIDTHS or dtype == "bool" for dtype in dtypes):
        return None
    match name_of(equation):
        case "broadcast_in_dim" if is_scalar(avals[0]):
            return 0
        case "stop_gradient" | "copy":
            return 0
        case "bitcast_convert_type" if WIDTHS[dtypes[0]] == WIDTHS[dtypes[1]] == 4:
            return 0
        case "convert_element_type":
            return _conversion(*dtypes)
        case "select_n" if dtypes[0] == "bool" and len(equation.invars) == 3:
            return "select", 0, 1, 2
        case "integer_pow" if dtypes[0] == "float32":
            return _POWERS.get(equation.params["y"])
        case "round" if equation.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
            return ("round", 0) if dtypes[0] == "float32" else None
        case name:
            return _BY_DTYPE.get(dtypes[0], {}).get(name)


def block_size(equation: JaxprEqn) -> int | None:
    """The block size, if the equation compresses or decompresses int8 state as the kernel can."""
    name = name_of(equation)
    if name not in (LANDMARK + "quantized", LANDMARK + "dequantized"):
        return None
    compressed: Any = equation.outvars if name == LANDMARK + "quantized" else equation.invars
    codes, scales = (x.aval for x in compressed)
    block = codes.size // scales.size
    is_supported = len(equation.invars) == 2 and scales.dtype == np.float32 and block in BLOCKS
    return block if is_supported else None


def _conversion(old: str, new: str) -> Expression | None:
    """A cast from one dtype to another, by way of float32."""
    if old == new:
        return 0
    wide = _TO_FLOAT32.get(old)
    if wide is None or (old == "int32" and new != "float32"):
        return None
    if new in ("bfloat16", "float16", "int16"):
        return f"to_{new}", wide
    return {"float32": wide, "bool": ("ne", wide, _ZERO)}.get(new)
