"""Generate the reference pages from `__all__`, so that no public name can be left out."""

import dataclasses
import inspect

from mkdocs.structure.files import File

import eqopt
from eqopt._protocol.hooks import overridable_names

_INTRODUCTIONS = {
    "interface": """# Optimizer interface

Every rule and wrapper has the methods of `AbstractOptimizer`. The rest of this page describes what
those methods take, and `microbatched`, which splits a large batch for them. In the reference, the
type `Tree` is any PyTree, such as a model, and a `Component` is an optimizer or a transform.""",
    "rules": r"""# Rules

A rule is an optimizer with one update formula. [Choosing an optimizer](../choosing.md) says which
to try first. In the formulas, $\theta$ is a parameter, $g$ its gradient, $\eta$ the learning rate
and $t$ the number of this update. $m$ and $v$ are Adam's moments unless a rule defines them itself.
$\beta_1$, $\beta_2$, $\epsilon$ and $\lambda$ are the arguments `b1`, `b2`, `eps` and
`weight_decay`. The examples assume a `model` and its gradient, `grads`.""",
    "wrappers": """# Wrappers

A wrapper is an optimizer that is built around another, which it holds in `inner`.
[Choosing an optimizer](../choosing.md) says in which order to nest them.""",
    "transforms": """# Transforms

A transform changes the gradient before an optimizer sees it, as in
`Chain(ClipByGlobalNorm(1.0), AdamW(1e-3))`.""",
    "solvers": """# Fits and solvers

These minimise a loss that is computed on all the data at once. [Fitting a curve](../fitting.md) and
[Minimising a loss](../minimizing.md) show how to use them.""",
    "functions": """# Saving and porting

These functions write and read [checkpoints](../checkpoints.md), and
[move a run](../migrating.md) between eqopt, optax and PyTorch.""",
    "protocol": """# Base classes

You need these only to write an optimizer of your own. [Writing an optimizer](../writing.md)
introduces them with examples. The type `Named` is a dict from parameters' names to arrays.
`Scalar`, `Count` and `Flag` are arrays that hold one float, one integer and one boolean.""",
}
_PAGE_OF_PACKAGE = {
    "rules": "rules",
    "wrappers": "wrappers",
    "transforms": "transforms",
    "solvers": "solvers",
    "checkpoint": "functions",
    "interop": "functions",
}
_FIRST = ("AbstractOptimizer", "fit", "Fit", "minimize", "Result", "save", "load", "AbstractRule")
_SHARED_METHODS = ["init", "step", "descend", "replace", "count", "metrics", "eval_params"]
_SHARED_METHODS += ["observe", "state_dict", "load_state_dict", "shard_like", "summary"]
_SHARED_METHODS += ["partition", "master_params"]
_MADE_BY_EQOPT = ("Role", "Leaf", "Axes", "Context", "Result", "Status", "AbstractWrapper")
_MADE_BY_EQOPT += ("LineStep", "Parameter", "Fit", "Uncertainty")
_PROTOCOL = """AbstractConstrained AbstractMatrixRule AbstractRule AbstractSolver AbstractTransform
AbstractTreeRule AbstractTreeTransform AbstractWolfeSolver AbstractWrapper Axes Context Evaluation
Hyper Leaf LineStep OptionalHyper Parameter hyper option required_hyper selector tracked"""
_HOOKS = ["apply", "evolve", *overridable_names()]


def on_files(files, config):
    pages = {page: [text] for page, text in _INTRODUCTIONS.items()}
    others = sorted(set(eqopt.__all__) - set(_FIRST), key=lambda name: (name.lower(), name))
    for name in [*_FIRST, *others]:
        value = getattr(eqopt, name)
        if inspect.ismodule(value):
            pages[name] = [f"# eqopt.{name}", inspect.getdoc(value)]
            pages[name] += [_entry(value, member) for member in value.__all__]
        else:
            pages[_page_of(name, value)].append(_entry(eqopt, name))
    for page, parts in pages.items():
        files.append(File.generated(config, f"reference/{page}.md", content="\n\n".join(parts)))


def _page_of(name, value):
    if name in _PROTOCOL.split():
        return "protocol"
    if name == "LeastSquares":
        return "solvers"
    package = getattr(value, "__module__", "").removeprefix("eqopt._").split(".")[0]
    return _PAGE_OF_PACKAGE.get(package, "interface")


def _entry(module, name):
    value = getattr(module, name)
    parts = [f"## {name}"]
    is_concrete = inspect.isclass(value) and not inspect.isabstract(value)
    if inspect.isfunction(value) or (is_concrete and name not in _MADE_BY_EQOPT):
        parts.append(f"```python\n{_signature(name, value)}\n```")
    parts.append(f"::: {module.__name__}.{name}")
    if name == "AbstractOptimizer":
        parts[-1] += f"\n    options: {{inherited_members: true, members: {_SHARED_METHODS}}}"
    elif name == "AbstractTreeRule":
        parts[-1] += f"\n    options: {{inherited_members: true, members: {_HOOKS}}}"
    elif is_concrete and hasattr(value, "init_leaf") and not name.startswith("Abstract"):
        own = [x for x in vars(value) if x == "scale"]
        parts[-1] += f"\n    options: {{members: {own or 'false'}}}"
    elif inspect.isfunction(value):
        parts[-1] += "\n    options: {separate_signature: false}"
    return "\n\n".join(parts)


def _signature(name, value):
    """Without annotations, which for a hyperparameter are a long union."""
    parameters = inspect.signature(value).parameters.values()
    bare = [p.replace(annotation=p.empty, default=_Shown.of(p)) for p in parameters]
    line = f"{name}{inspect.Signature(bare)}"
    if len(line) <= 80:
        return line
    return line.replace("(", "(\n    ", 1).replace(", ", ",\n    ")[:-1] + ",\n)"


class _Shown(str):
    __repr__ = str.__str__

    @classmethod
    def of(cls, parameter):
        default = parameter.default
        if default is dataclasses.MISSING:
            return cls("...")
        if isinstance(default, eqopt.Storage):
            return cls("Storage()")
        return cls(default.__name__) if inspect.isfunction(default) else default
