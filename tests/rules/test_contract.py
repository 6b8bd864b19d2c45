"""The contract, for every exported optimizer."""

import pytest

from eqopt.testing import check_optimizer
from tests.catalogue import MATRIX_RULES, OPTIMIZERS, build
from tests.support import quick_first


# A rule, a whole-tree rule and a wrapper stand for the engine in the quick suite.
@pytest.mark.parametrize("name", quick_first(OPTIMIZERS, {"AdamW", "Prodigy", "MultiSteps"}))
def test_contract(name):
    # Hyperball cannot leave its sphere for the minimum; test_modifiers.py gives it one on it.
    skip = ["converges"] * (name == "Hyperball")
    skip += ["differentiates"] * (name == "LevenbergMarquardt")  # it refuses, for minimize's sake
    check_optimizer(build(name), matrices_only=name in MATRIX_RULES, skip=skip)
