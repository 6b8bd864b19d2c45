"""NorMuon in coordinates where a layer's inputs are uncorrelated."""

import dataclasses
import math
from dataclasses import KW_ONLY
from typing import Any, NotRequired, TypedDict

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, Inexact

from .._engine import Axes, Hyper, Leaf, hyper, option
from .._math import Scalar, Tensor, abs2, average, divide, momentum_estimate, over_root, with_decay
from .matrix import PER_MATRIX, AbstractKroneckerRule, Matrices, Square, adjoint, one_by_one, statistics
