"""The result of `fit`."""

from typing import Any, Generic, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from ...._math import Count, Named, Scalar, Tree, is_traced, widened
from ...._math.derivatives import highest_precision, value_and_jacobian
from ...._math.program import Same
from ...._math.vector import Vector, as_tree, as_vector
from ...._model.layout import Layout
from ...._model.paths import Flat
from ..stopping import Status, has_converged
from . import plot, report
from .covariance import Spread, entry_names
from .data import Data, predicted, read_inputs
from .unknowns import in_order


class Curve(NamedTuple):
    """What a fit needs in order to evaluate its model again."""

    function: Same
    layout: Layout
    robust: str | None

    def at(self, params: PyTree, x: PyTree) -> Array:
        return jnp.asarray(predicted(self.function.held, params, x))


class Fit(eqx.Module, Generic[Tree]):
    """What `fit` returns. `print` it for a report. Under `vmap`, each array has a row for each fit.

    Attributes:
        params: The best fit, shaped like the start.
        stderr: The standard errors, shaped like `params`. The error is 0 for a frozen parameter,
            NaN for one at a bound, and inf for one that the data cannot determine. For a complex
            parameter it holds the errors of the real and imaginary parts. The errors are NaN if the
            fit has not converged.
        covariance: In the order of `names`.
        correlation: In the same order.
        names: One for each number that was fitted, such as `"rate"` or `"w[0, 1]"`, in the order
            of the leaves of `params`.
        chi2: The sum of the squared residuals in units of `sigma`, or of their robust loss.
        reduced_chi2: `chi2 / dof`.
        dof: The number of points, minus the number of parameters that they determine. A complex
            point counts twice.
        omitted: The number of points that were left out because their `y` is NaN.
        status: An integer that equals a `Status`.
    """

    params: Tree
    stderr: Tree
    covariance: Float[Array, "n n"]
    correlation: Float[Array, "n n"]
    names: tuple[str, ...] = eqx.field(static=True)
    chi2: Scalar
    reduced_chi2: Scalar
    dof: Count
    omitted: Count
    status: Count

    _data: Data = eqx.field(repr=False)
    _spread: Spread = eqx.field(repr=False)
    _curve: Curve = eqx.field(static=True, repr=False)

    @property
    def converged(self) -> Bool[Array, ""]:
        """Whether the fit reached a minimum."""
        return has_converged(self.status)

    def band(self, x: PyTree) -> Array:
        """The standard error of the fitted curve at `x`, to first order in the parameters.

        It does not include the noise of a new measurement. A parameter at a bound counts as fixed.
        """
        self._require_one("band")
        x = read_inputs(x)
        model, layout = Flat(self.params), self._curve.layout
        free = in_order(layout, layout.read(model))

        def curve(vector: Vector) -> Array:
            return widened(self._curve.at(layout.write(model, as_tree(vector, free)), x))

        with highest_precision():
            vector = as_vector(free)
            _, jacobian = value_and_jacobian(lambda v: as_vector(curve(v), v.dtype), vector)
            like = jnp.zeros_like(jax.eval_shape(curve, vector))
            return as_tree(self._spread.propagated(jacobian), like)

    def plot(self) -> Any:
        """Draw the data, the curve with its band, and the residuals. Returns matplotlib's figure.

        If `x` is not one number for each point, the points are drawn in their order.
        """
        self._require_one("plot")
        return plot.figure(self._data, lambda x: self._curve.at(self.params, x), self.band)

    def __str__(self) -> str:
        if is_traced(self) or jnp.ndim(self.status):
            return self._outline()
        layout = self._curve.layout
        values, errors = layout.read(Flat(self.params)), layout.read(Flat(self.stderr))
        held = dict(zip(self.names, np.asarray(self._spread.is_held), strict=True))
        rows = []
        for name in layout.parameters:
            entries = _entries({name: values[name]}), _entries({name: errors[name]})
            for entry, value, error in zip(
                entry_names({name: values[name]}), *entries, strict=True
            ):
                rows.append(
                    report.Row(entry, value, error, entry not in held, held.get(entry, False))
                )
        summary = report.Summary(
            status=Status(int(self.status)),
            points=self._data.y.size - int(self.omitted),
            omitted=int(self.omitted),
            chi2=float(self.chi2),
            dof=int(self.dof),
            has_sigma=self._data.sigma is not None,
            robust=self._curve.robust,
        )
        return report.text(summary, rows, self.names, np.asarray(self.correlation))

    def __repr__(self) -> str:
        return str(self)

    def _outline(self) -> str:
        if is_traced(self):
            return f"A traced fit of {len(self.names)} parameters"
        return (
            f"{np.size(self.status)} fits of {len(self.names)} parameters, of which "
            f"{np.sum(self.converged)} converged. For the report of one, print "
            "jax.tree.map(lambda x: x[0], result)."
        )

    def _require_one(self, method: str) -> None:
        if jnp.ndim(self.status):
            raise ValueError(
                f"This holds a batch of fits. Call {method} under vmap, or on one of them: "
                "jax.tree.map(lambda x: x[0], result)."
            )


def _entries(named: Named) -> list[float]:
    (x,) = map(np.asarray, named.values())
    parts = (np.real(x), np.imag(x)) if np.iscomplexobj(x) else (x,)
    return [float(entry) for part in parts for entry in part.ravel()]
