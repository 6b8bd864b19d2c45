"""What to write in place of the arguments of SciPy's `curve_fit` and `minimize`."""

FIT_ORDER = "The call is fit(f, start, x, y), and the model is f(params, x)."
_ONLY_IN_MINIMIZE = "To control the solver, use eqopt.minimize with an eqopt.LeastSquares."

FIT = {
    "p0": f"The initial guess comes second. {FIT_ORDER}",
    "absolute_sigma": "The errors are absolute if you give sigma, and scaled if you do not.",
    "loss": "Write robust= in place of loss=.",
    "f_scale": "With robust=, sigma is the size at which a residual starts to count as an outlier.",
    "nan_policy": "Points whose y is NaN are always left out.",
    "jac": "JAX differentiates the model.",
    **dict.fromkeys(("method", "maxfev", "max_nfev", "max_steps"), _ONLY_IN_MINIMIZE),
}

_MINIMIZE_ORDER = "The call is minimize(eqopt.LBFGS(), loss_fn, params), with any optimizer first."
_LIMITS = "Pass max_steps=, gtol=, ftol= or xtol=."

MINIMIZE = {
    "method": _MINIMIZE_ORDER,
    "x0": _MINIMIZE_ORDER,
    "options": _LIMITS,
    "tol": _LIMITS,
    "maxiter": _LIMITS,
    "jac": "JAX differentiates the loss.",
    "constraints": "Wrap the optimizer, as in eqopt.Constrained(opt, equal=f, at_most=g).",
}
