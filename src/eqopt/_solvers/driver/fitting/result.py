"""The result of `fit`."""

from typing import Any, Generic, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from ...._math import Count, Scalar, Tree, is_traced, widened
from ...._math.derivatives import highest_precision, value_and_jacobian
from ...._math.program import Same
from ...._math.vector import Vector, as_tree, as_vector
from ...._model.layout import Layout
from ...._model.paths import Flat
from ..stopping import Status, has_converged
from . import plot, report
from .covariance import Covariance
from .data import Data, predicted, read_inputs
from .unknowns import entry_names, free_in_order


class Curve(NamedTuple):
    """What a fit needs in order to evaluate its model again."""

    function: Same
    layout: Layout
    robust: str | None

    def at(self, params: PyTree, x: PyTree) -> Array:
        return jnp.asarray(predicted(self.function.held, params, x))


class Fit(eqx.Module, Generic[Tree]):
    """What `fit` returns. `print` it for a report. Under `vmap`, each array has a batch axis.

    Attributes:
        params: The best fit, with the structure of `start`.
        stderr: The standard errors, shaped like `params`. The error is 0 for a frozen parameter,
            NaN for one at a bound, and inf for one that the data cannot determine. For a complex
            parameter it holds the errors of the real and imaginary parts. The errors are NaN if the
            fit has not converged.
        covariance: The covariance matrix, in the order of `names`.
        correlation: The correlation matrix, in the same order.
        names: A name for each number that was fitted, such as `"rate"` or `"w[0, 1]"`, in the order
            of the leaves of `params`.
        chi2: The sum of the squares of the residuals divided by `sigma`. With `robust`, it is the
            sum of their robust losses instead.
        reduced_chi2: `chi2 / dof`.
        dof: The degrees of freedom: the number of points, minus the number of parameters that they
            determine. A complex point counts twice, and a parameter at a bound does not count.
        omitted: The number of points that were left out because their `y` is NaN.
        status: Why the fit stopped, as an integer that equals a member of `Status`.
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
    _factored_covariance: Covariance = eqx.field(repr=False)
    _curve: Curve = eqx.field(static=True, repr=False)

    @property
    def converged(self) -> Bool[Array, ""]:
        """Whether the fit reached a minimum."""
        return has_converged(self.status)

    def band(self, x: PyTree) -> Array:
        """The standard error of the fitted curve at `x`, to first order in the parameters.

        It does not include the noise of a new measurement. A parameter at a bound counts as fixed.
        """
        self._refuse_batch("band")
        x = read_inputs(x)
        model, layout = Flat(self.params), self._curve.layout
        free = free_in_order(layout, layout.read(model))

        def curve(vector: Vector) -> Array:
            return widened(self._curve.at(layout.write(model, as_tree(vector, free)), x))

        with highest_precision():
            vector = as_vector(free)
            _, jacobian = value_and_jacobian(lambda v: as_vector(curve(v), v.dtype), vector)
            like = jnp.zeros_like(jax.eval_shape(curve, vector))
            return as_tree(self._factored_covariance.propagated(jacobian), like)

    def plot(self) -> Any:
        """Draw the data, the curve with its band, and the residuals. Returns matplotlib's figure.

        If `x` is not one number for each point, the horizontal axis is the index of the point.
        """
        self._refuse_batch("plot")
        return plot.figure(self._data, lambda x: self._curve.at(self.params, x), self.band)

    def __str__(self) -> str:
        if is_traced(self) or jnp.ndim(self.status):
            return self._short_description()
        summary = report.Summary(
            status=Status(int(self.status)),
            points=self._data.y.size - int(self.omitted),
            omitted=int(self.omitted),
            chi2=float(self.chi2),
            dof=int(self.dof),
            has_sigma=self._data.sigma is not None,
            robust=self._curve.robust,
        )
        return report.text(summary, self._rows(), self.names, np.asarray(self.correlation))

    def __repr__(self) -> str:
        return str(self)

    def _rows(self) -> list[report.Row]:
        """A row of the report for each real number among the parameters, frozen ones included."""
        layout = self._curve.layout
        values, errors = layout.read(Flat(self.params)), layout.read(Flat(self.stderr))
        flags = np.asarray(self._factored_covariance.is_at_bound)
        is_at_bound = dict(zip(self.names, flags, strict=True))
        rows = []
        for name in layout.parameters:
            labels = entry_names({name: values[name]})
            entries = zip(labels, _entries(values[name]), _entries(errors[name]), strict=True)
            for label, value, error in entries:
                is_frozen = label not in is_at_bound
                rows.append(
                    report.Row(label, value, error, is_frozen, is_at_bound.get(label, False))
                )
        return rows

    def _short_description(self) -> str:
        if is_traced(self):
            return f"A traced fit of {len(self.names)} parameters"
        return (
            f"{np.size(self.status)} fits of {len(self.names)} parameters, of which "
            f"{np.sum(self.converged)} converged. For the report of one, print "
            "jax.tree.map(lambda x: x[0], result)."
        )

    def _refuse_batch(self, method: str) -> None:
        if jnp.ndim(self.status):
            raise ValueError(
                f"This holds a batch of fits. Call {method} under vmap, or on one of them: "
                "jax.tree.map(lambda x: x[0], result)."
            )


def _entries(values: Any) -> list[float]:
    """The real numbers in an array, in the order of `entry_names`."""
    x = np.asarray(values)
    parts = (np.real(x), np.imag(x)) if np.iscomplexobj(x) else (x,)
    return [float(entry) for part in parts for entry in part.ravel()]
