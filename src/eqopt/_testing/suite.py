"""The checks, by name."""

import contextlib
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._base import Storage
from .._math import Named, Scalar, is_half
from .._protocol.fields import altered
from .._protocol.hyper import domains
from .._protocol.nesting import having, map_components
from .elementwise import check_elementwise
from .noise import check_noise
from .problem import STEPS, advance, array, init, loss, loss_for, require, require_close, train


class Suite:
    """Each public method is a check, and its docstring is what a failure reports."""

    def __init__(self, template: Any, matrices_only: bool, steps: int):
        self._template, self._matrices_only, self._steps = template, matrices_only, steps

    def converges(self) -> None:
        """It minimises a quadratic in a scalar, nested tuples, a dict and a model."""
        biases = {"use_bias": not self._matrices_only, "use_final_bias": False}
        trees = {
            "scalar": self._array(),
            "tuples": (self._array(), (self._array(3), ())),
            "dict": self._params(),
            "model": eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0), **biases),  # pyright: ignore[reportArgumentType]
        }
        for kind, params in trees.items():
            trained, opt = train(params, init(self._template, params), self._steps)
            before, after = float(loss(params)), float(loss(opt.eval_params(trained)))
            require(
                after < before / 100,
                f"on the {kind}, the loss went from {before:.3g} to {after:.3g}",
            )

    def compiles(self) -> None:
        """Eager steps, a compiled loop and a donating jit agree, and the last traces once."""
        expected, traces = self._trained(self._template), []

        @eqx.filter_jit(donate="all")
        def donating(params: Named, opt: Any) -> tuple[Named, Any]:
            traces.append(None)
            return advance(params, opt)

        for way, step in {"eager": advance, "jit": donating}.items():
            params = self._params()
            opt = init(self._template, params)
            for _ in range(STEPS):
                params, opt = step(params, opt)
            require(len(traces) <= 1, f"{way} traced {len(traces)} times")
            require_close(params, expected, f"{way} steps against the compiled loop")

    def sweeps(self) -> None:
        """vmap over its hyperparameters gives what separate runs give."""
        factors = np.array([1.0, 0.5], np.float32)
        swept = jax.jit(jax.vmap(lambda x: self._trained(self._with_learning_rate_times(x))))(
            factors
        )
        for i, factor in enumerate(factors):
            found = {name: np.asarray(x)[i] for name, x in swept.items()}
            expected = self._trained(self._with_learning_rate_times(jnp.asarray(factor)))
            require_close(found, expected, f"run {i} of the sweep")

    def differentiates(self) -> None:
        """Forward and reverse derivatives agree and are finite, also where a gradient is zero."""

        def used(params: Named) -> Array:
            """What the loss depends on. The other entries get a gradient of zero."""
            return params["w"] if self._matrices_only else params["w"][1:]

        def step(carry: tuple, _: None) -> tuple[tuple, None]:
            params, opt = carry
            return advance(params, opt, used), None

        def outcome(params: Named, factor: Scalar) -> Scalar:
            opt = init(self._with_learning_rate_times(factor), params)
            (params, _), _ = jax.lax.scan(step, (params, opt), length=STEPS)
            return loss(params)

        @jax.jit
        def slopes(inputs: PyTree, along: PyTree) -> tuple[Scalar, Scalar]:
            reverse = jax.tree.map(jnp.vdot, jax.grad(outcome, (0, 1))(*inputs), along)
            return jax.jvp(outcome, inputs, along)[1], sum(jax.tree.leaves(reverse), jnp.zeros(()))

        with jax.enable_x64():
            inputs = self._params(np.float64), jnp.ones(())
            along = jax.tree.map(lambda x: array(*x.shape, dtype=x.dtype, seed=3), inputs)
            forward, reverse = map(float, slopes(inputs, along))
        require(
            np.isfinite([forward, reverse]).all(),
            "a derivative is not finite; try eqopt.utils.safe_sqrt for roots",
        )
        require(
            abs(forward - reverse) <= 1e-7 * max(1, abs(forward)),
            f"a derivative is {forward} forward and {reverse} in reverse",
        )

    def keeps_dtypes(self) -> None:
        """Weights of 16, 32 and 64 bits keep their dtype, and no state is 16-bit."""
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
            "empty": array(0, 3),
            "idle": self._array(2, 2),
            "frozen": self._array(2),
            "step": jnp.array(7),
        }
        opt = init(self._template, params, frozen="frozen")
        trained, opt = train(params, opt, pick=lambda x: (x["frozen"], x["empty"]))
        idle = opt.eval_params(trained)["idle"]
        require(np.isfinite(idle).all(), "a zero gradient gave a non-finite weight")
        for name in ("frozen", "step"):
            require(np.array_equal(trained[name], params[name]), f"the {name} leaf changed")
        require(advance({}, init(self._template, {}))[0] == {}, "an empty tree came back changed")

    def refuses_mismatches(self) -> None:
        """A wrong shape, name or dtype, or a step before init, is a TypeError that says so."""
        params = self._params()
        opt, w = init(self._template, params), params["w"]

        def step(opt: Any, grads: Named, params: Named) -> None:
            if having(opt, "loss", "residuals", "value", "hvp"):
                opt.descend(loss_for(opt), params, value_and_grad=(1.0, grads))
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
        halfway, opt = train(params, init(self._template, params), 3)
        saved = opt.state_dict()
        loaded = init(self._template, params).load_state_dict(saved)
        packed = init(self._template, params, storage=Storage(pack=True)).load_state_dict(saved)
        require(eqx.tree_equal(loaded, opt), "a round trip gave another optimizer")
        found, expected = (train(halfway, x, 3)[0] for x in (packed, opt))
        require_close(found, expected, "packed against unpacked")

    def noise(self) -> None:
        """If it draws noise for each entry, that differs between parameters and between steps."""
        check_noise(self._template, self._steps)

    def elementwise(self) -> None:
        """With elementwise = True, entries are independent, also in learning rate and count."""
        check_elementwise(self._template)

    def _array(self, *shape: int, dtype: Any = np.float32, seed: int = 0) -> Array:
        if self._matrices_only:  # give a scalar or a vector leading axes, to make it a matrix
            shape = (3, 2)[len(shape) :] + shape
        return array(*shape, dtype=dtype, seed=seed)

    def _params(self, dtype: Any = np.float32) -> Named:
        return {"w": self._array(3, 3, dtype=dtype), "b": self._array(2, dtype=dtype, seed=1)}

    def _trained(self, template: Any) -> Named:
        return train(self._params(), init(template, self._params()))[0]

    def _with_learning_rate_times(self, factor: Scalar) -> Any:
        def scale(_: str, component: Any) -> Any:
            if "learning_rate" not in domains(component):
                return component
            learning_rate = component.learning_rate
            if learning_rate is None or callable(learning_rate):
                return component
            return altered(component, learning_rate=factor * float(learning_rate))

        return map_components(self._template, scale)

    def _check_dtypes(self, params: Named) -> None:
        opt = init(self._template, params)
        trained, stepped = train(params, opt, 50)
        before = jax.tree.leaves_with_path((params, opt))
        for (path, a), b in zip(before, jax.tree.leaves((trained, stepped)), strict=True):
            name = jax.tree_util.keystr(path)
            require(a.dtype == b.dtype, f"{name} went from {a.dtype} to {b.dtype}")
        for key, x in stepped.state_dict().items():
            require(not (eqx.is_inexact_array(x) and is_half(x.dtype)), f"{key} is only {x.dtype}")
        for name, x in trained.items():
            require(loss(x) < loss(params[name]), f"the loss of {name} did not fall")


@contextlib.contextmanager
def _refused(what: str, naming: str) -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        require(naming in str(error), f"the error for {what} does not mention {naming}: {error}")
    else:
        raise AssertionError(f"{what} was accepted")
