import pytest

from examples.digits import held_out_accuracy


@pytest.mark.slow
def test_the_demo_reaches_96_percent(lenient, optimized):
    assert held_out_accuracy() >= 0.96
