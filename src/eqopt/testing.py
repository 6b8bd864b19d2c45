"""The contract that every built-in optimizer keeps, as checks for your own."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ._engine import AbstractOptimizer, Storage
from ._engine.fields import altered, domains
from ._engine.stack import having, map_parts
from ._math import abs2, is_complex, is_half, total, working_dtype
from ._math.types import checked

__all__ = ["CHECKS", "check_optimizer"]

_STEPS = 6  # enough for an accumulation or a lookahead to complete


@checked
def check_optimizer(
    opt: AbstractOptimizer,
    *,
    matrices_only: bool = False,
    steps: int = 500,
    only: Collection[str] | None = None,
    skip: Collection[str] = (),
) -> None:
    """Run an optimizer through the contract, and raise if it breaks any of it.

    Args:
        opt: The optimizer, not yet initialised, with hyperparameters under which it can
            minimise a quadratic from a distance of about 1.
        matrices_only: Test on matrices alone, for a rule like Muon.
        steps: How many steps it gets to bring each loss down to a hundredth.
        only: Run just these of `CHECKS`.
        skip: Leave these out, such as `"complex"` for a rule that is real by nature.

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
    suite, failures = _Suite(opt, matrices_only, steps), {}
    for name in CHECKS if only is None else only:
        if name not in skip:
            try:
                getattr(suite, name)()
            except Exception as error:
                failures[name] = error
    if failures:
        reports = (
            f"\n{name}: {getattr(suite, name).__doc__}\n    "
            + "\n    ".join(str(error).strip().splitlines()[:8])
            for name, error in failures.items()
        )
        raise AssertionError(
            f"{type(opt).__name__} fails {len(failures)} of the checks.\n" + "\n".join(reports)
        ) from next(iter(failures.values()))


def _loss(params: Any) -> Any:
    """A quadratic bowl around 0.25, with a different curvature for each element."""

    def bowl(x: Any) -> Any:
        x = x.astype(working_dtype(x.dtype))
        curvature = np.linspace(0.5, 1, x.size).reshape(x.shape).astype(x.real.dtype)
        return jnp.sum(curvature * abs2(x - 0.25))

    return total(map(bowl, jax.tree.leaves(eqx.filter(params, eqx.is_inexact_array))))


def _advance(params: Any, opt: Any, loss: Callable = _loss) -> tuple[Any, Any]:
    if having(opt, "uses_loss", "value", "hvp"):
        return opt.descend(loss, params)[:2]
    return opt.step(eqx.filter_grad(loss)(params), params)


def _scan(params: Any, opt: Any, steps: int = _STEPS, loss: Callable = _loss) -> tuple[Any, Any]:
    arrays, rest = eqx.partition(params, eqx.is_array)

    def step(carry: tuple, _: None) -> tuple[tuple, None]:
        params, opt = _advance(eqx.combine(carry[0], rest), carry[1], loss)
        return (eqx.filter(params, eqx.is_array), opt), None

    (arrays, opt), _ = jax.lax.scan(step, (arrays, opt), length=steps)
    return eqx.combine(arrays, rest), opt


def _require(holds: Any, message: str) -> None:
    if not holds:
        raise AssertionError(message)


def _require_close(found: Any, expected: Any, what: str, tolerance: float = 1e-5) -> None:
    for (path, a), b in zip(
        jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True
    ):
        gap = np.max(
            np.abs(np.asarray(a).astype(complex) - np.asarray(b).astype(complex)), initial=0
        )
        _require(gap <= tolerance, f"{what}: {jax.tree_util.keystr(path)} is off by {gap:.1e}")


@contextlib.contextmanager
def _refused(what: str, naming: str) -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        _require(naming in str(error), f"the error for {what} does not mention {naming}: {error}")
    else:
        raise AssertionError(f"{what} was accepted")


class _Suite:
    """Each public method is a check, and its docstring is what a failure reports."""

    def __init__(self, template: Any, matrices_only: bool, steps: int):
        self._template, self._matrices_only, self._steps = template, matrices_only, steps

    def _array(self, *shape: int, dtype: Any = np.float32, seed: int = 0) -> Any:
        shape = (3, 2)[len(shape) :] + shape if self._matrices_only else shape
        real, imaginary = np.random.default_rng(seed).uniform(0.6, 1.4, (2, *shape))
        return jnp.asarray(real + 1j * imaginary if is_complex(dtype) else real, dtype)

    def _params(self, dtype: Any = np.float32) -> dict[str, Any]:
        return {"w": self._array(3, 3, dtype=dtype), "b": self._array(2, dtype=dtype, seed=1)}

    @functools.cached_property
    def _reference(self) -> tuple[Any, Any]:
        return _scan(self._params(), self._template.init(self._params()))

    def converges(self) -> None:
        """It minimises a quadratic in a scalar, a vector, nested tuples, a dict and a model."""
        model = eqx.nn.MLP(
            2,
            2,
            2,
            1,
            use_bias=not self._matrices_only,
            use_final_bias=False,
            key=jax.random.key(0),
        )
        trees = {
            "scalar": self._array(),
            "vector": self._array(3),
            "tuples": (self._array(), (self._array(3), ())),
            "dict": self._params(),
            "model": model,
        }
        for kind, params in trees.items():
            trained, opt = _scan(params, self._template.init(params), self._steps)
            before, after = _loss(params), _loss(opt.eval_params(trained))
            _require(
                after < before / 100,
                f"on the {kind}, the loss went from {before:.3g} to {after:.3g}",
            )

    def compiles(self) -> None:
        """Eager, jit, donating filter_jit and scan agree, and each traces once."""
        traces = []

        def traced(params: Any, opt: Any) -> Any:
            traces.append(None)
            return _advance(params, opt)

        ways = {
            "eager": _advance,
            "jit": jax.jit(traced),
            "filter_jit": eqx.filter_jit(traced, donate="all"),
        }
        for way, step in ways.items():
            params = self._params()
            opt = self._template.init(params)
            traces.clear()
            for _ in range(_STEPS):
                params, opt = step(params, opt)
            _require(len(traces) <= 1, f"{way} traced {len(traces)} times")
            _require_close(params, self._reference[0], f"{way} against scan")

    def sweeps(self) -> None:
        """vmap over its hyperparameters gives what separate runs give."""

        @jax.jit
        def run(factor: Any) -> Any:
            params = self._params()
            return _scan(params, self._with_rate_times(factor).init(params))[0]

        swept = jax.vmap(run)(jnp.array([1.0, 0.5], jnp.float32))
        for i, expected in enumerate((self._reference[0], run(jnp.float32(0.5)))):
            _require_close(
                {name: x[i] for name, x in swept.items()}, expected, f"run {i} of the sweep"
            )

    def differentiates(self) -> None:
        """Forward and reverse derivatives agree and are finite, also where a gradient is zero."""

        def loss(params: Any) -> Any:
            return _loss(params["w"][1:] if not self._matrices_only else params["w"])

        def outcome(inputs: Any) -> Any:
            params, factor = inputs
            return _loss(_scan(params, self._with_rate_times(factor).init(params), loss=loss)[0])

        with jax.enable_x64():
            inputs = self._params(np.float64), jnp.ones(())
            forward, reverse = jax.jit(lambda x: (jax.jacfwd(outcome)(x), jax.grad(outcome)(x)))(
                inputs
            )
            size = np.max([np.max(np.abs(x)) for x in jax.tree.leaves((forward, reverse))])
            _require(
                np.isfinite(size), "a derivative is not finite; try eqopt.utils.safe_sqrt for roots"
            )
            _require_close(forward, reverse, "forward against reverse", 1e-8 * max(1, size))

    def keeps_dtypes(self) -> None:
        """Float32, float64, bfloat16 and float16 weights keep their dtype, with wide state."""
        with jax.enable_x64():
            dtypes = jnp.float32, jnp.float64, jnp.bfloat16, jnp.float16
            self._check_dtypes({np.dtype(d).name: self._array(2, 2, dtype=d) for d in dtypes})

    def complex(self) -> None:
        """Complex weights keep their dtype and go downhill."""
        with jax.numpy_dtype_promotion("standard"):
            self._check_dtypes(self._params(np.complex64))

    def edge_cases(self) -> None:
        """Zero-size leaves, zero gradients, frozen leaves and an empty tree are handled."""
        params = {
            "empty": jnp.zeros((0, 3)),
            "idle": self._array(2, 2),
            "frozen": self._array(2),
            "step": jnp.array(7),
        }
        opt = self._template.init(params, frozen="frozen")
        trained, opt = _scan(params, opt, loss=lambda p: _loss(p["frozen"]) + _loss(p["empty"]))
        _require(
            np.all(np.isfinite(opt.eval_params(trained)["idle"])),
            "a zero gradient gave a non-finite weight",
        )
        for name in ("frozen", "step"):
            _require(np.array_equal(trained[name], params[name]), f"the {name} leaf changed")
        _require(_advance({}, self._template.init({}))[0] == {}, "an empty tree came back changed")

    def refuses_mismatches(self) -> None:
        """A wrong shape, name or dtype, or a step before init, is a TypeError that says so."""
        params = self._params()
        opt, w = self._template.init(params), params["w"]

        def step(opt: Any, grads: Any, params: Any) -> None:
            if having(opt, "loss", "residuals", "value", "hvp"):
                opt.descend(_loss, params, value_and_grad=(1.0, grads))
            else:
                opt.step(grads, params)

        faults = {
            "a broadcastable gradient": (params | {"w": w[:1]}, params, "w: "),
            "a missing gradient": (params | {"w": None}, params, "w: "),
            "an extra gradient": (params | {"extra": w}, params, "extra: "),
            "a complex gradient": (params | {"w": w.astype(jnp.complex64)}, params, "w: "),
            "a reshaped parameter": (params | {"w": w[None]}, params | {"w": w[None]}, "w: "),
            "a new parameter": (params | {"new": w}, params | {"new": w}, "new: "),
            "a changed dtype": (params, params | {"w": w.astype(jnp.bfloat16)}, "w: "),
        }
        for fault, (grads, model, naming) in faults.items():
            for way in (step, eqx.filter_jit(step)):
                with _refused(fault, naming):
                    way(opt, grads, model)
        with _refused("a step before init", "init"):
            step(self._template, params, params)

    def resumes(self) -> None:
        """A state dict restores it exactly, whether or not its state is packed."""
        params = self._params() | {"v": self._array(3, 3, seed=2)}
        run = jax.jit(functools.partial(_scan, steps=3))
        halfway, opt = run(params, self._template.init(params))
        loaded = self._template.init(params).load_state_dict(opt.state_dict())
        _require(eqx.tree_equal(loaded, opt), "a round trip gave another optimizer")
        packed = self._template.init(params, storage=Storage(pack=True)).load_state_dict(
            opt.state_dict()
        )
        _require_close(run(halfway, packed)[0], run(halfway, opt)[0], "packed against unpacked")

    def _with_rate_times(self, factor: Any) -> Any:
        def scale(_: str, part: Any) -> Any:
            if "learning_rate" not in domains(part) or callable(part.learning_rate):
                return part
            return altered(part, learning_rate=factor * float(part.learning_rate))

        return map_parts(self._template, scale)

    def _check_dtypes(self, params: dict[str, Any]) -> None:
        opt = self._template.init(params)
        trained, stepped = _scan(params, opt, 50)
        before, after = (
            jax.tree.leaves_with_path((params, opt)),
            jax.tree.leaves((trained, stepped)),
        )
        for (path, a), b in zip(before, after, strict=True):
            _require(
                a.dtype == b.dtype, f"{jax.tree_util.keystr(path)} went from {a.dtype} to {b.dtype}"
            )
        for key, x in stepped.state_dict().items():
            _require(not (eqx.is_inexact_array(x) and is_half(x.dtype)), f"{key} is only {x.dtype}")
        for name, x in trained.items():
            _require(_loss(x) < _loss(params[name]), f"the loss of {name} did not fall")


CHECKS: tuple[str, ...] = tuple(name for name in vars(_Suite) if not name.startswith("_"))
"""The names of the checks, in the order that they run."""
