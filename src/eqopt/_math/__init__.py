"""Array functions that know nothing of models."""

# ruff: noqa: F401
from .arrays import (
    as_weak_as,
    cast,
    conjugate,
    copied_like,
    countable,
    dtype_of,
    is_array,
    is_complex,
    is_half,
    is_inexact,
    is_inexact_array,
    is_numeric,
    is_python_float,
    is_real,
    is_traced,
    is_whole,
    own_copy,
    placed_like,
    promoted,
    real_dtype,
    widened,
    widest_real_dtype,
    working_dtype,
)
from .control import run_if, select, while_loop
from .moments import (
    adam_direction,
    adam_divisor,
    average,
    debias,
    heavy_ball,
    momentum_estimate,
    with_decay,
    zero_moments,
)
from .numerics import (
    abs2,
    all_finite,
    any_nonzero,
    clip,
    differ,
    difference,
    divide,
    dot,
    global_norm,
    increment,
    norm,
    over_root,
    real_product,
    safe_sqrt,
    scaled_global_norm,
    sign,
    squarable,
    squared_global_norm,
    times,
    total,
    with_global_norm_at_most,
)
from .text import raise_if_any, show, some
from .types import Count, Flag, Magnitudes, Moments, Named, NoSlots, Scalar, Slots, Tensor, Tree
