"""Test an optimizer of your own with the checks that every built-in optimizer passes."""

from collections.abc import Collection

import tqdm

from ._base import AbstractOptimizer, AbstractTransform
from ._math.types import checked
from ._rules.classic.sgd import SGD
from ._testing.suite import Suite
from ._wrappers.composing.chain import Chain

__all__ = ["CHECKS", "check_optimizer"]

CHECKS: tuple[str, ...] = tuple(name for name in vars(Suite) if not name.startswith("_"))
"""The names of the checks, in the order that they run."""


@checked
def check_optimizer(
    opt: AbstractOptimizer | AbstractTransform,
    *,
    matrices_only: bool = False,
    steps: int = 500,
    only: Collection[str] | None = None,
    skip: Collection[str] = (),
    progress: bool = True,
) -> None:
    """Test that an optimizer behaves as eqopt requires, and raise an error if it does not.

    It takes a rule, a wrapper or a transform, and supplies what that needs: the value of the loss,
    the loss itself, or its residuals. A transform runs in a `Chain` before `SGD(0.05)`. It has no
    learning rate of its own, so `"converges"` runs for it only if `only` names that check.

    Args:
        opt: The optimizer, not yet initialised, with hyperparameters under which it can
            minimise a quadratic from a distance of about 1.
        matrices_only: Test on matrices alone, for a rule like Muon.
        steps: How many steps it gets to bring each loss down to a hundredth.
        only: Run just these of `CHECKS`.
        skip: Leave these out, such as `"complex"` for a rule that is defined only for real numbers.
        progress: Show a bar with the name of the check that is running.

    Raises:
        AssertionError: With the name of each failed check, what it demands, and the cause.

    Example:
        ```python
        eqopt.testing.check_optimizer(eqopt.Adam(0.05), only=["converges", "edge_cases"])
        ```
    """
    only = [only] if isinstance(only, str) else only
    skip = [skip] if isinstance(skip, str) else skip
    if unknown := sorted({*(only or ()), *skip} - set(CHECKS)):
        raise ValueError(
            f"There is no check called {unknown[0]!r}. The checks are: {', '.join(CHECKS)}."
        )
    class_name = type(opt).__name__
    if isinstance(opt, AbstractTransform):
        opt = Chain(opt, SGD(0.05))
        if only is None:
            skip = [*skip, "converges"]
    names = [name for name in (CHECKS if only is None else only) if name not in skip]

    suite, failures = Suite(opt, matrices_only, steps), {}
    for name in (bar := tqdm.tqdm(names, class_name, unit="check", disable=not progress)):
        bar.set_postfix_str(name)
        try:
            getattr(suite, name)()
        except Exception as error:
            failures[name] = error
    if failures:
        reports = [_report(name, error) for name, error in failures.items()]
        message = "\n\n".join([f"{class_name} fails {len(failures)} of the checks.", *reports])
        raise AssertionError(message) from next(iter(failures.values()))


def _report(check: str, error: Exception) -> str:
    """What a check demands, and the first lines of the error that it met."""
    cause = str(error).strip().splitlines()[:8]
    return "\n    ".join([f"{check}: {getattr(Suite, check).__doc__}", *cause])
