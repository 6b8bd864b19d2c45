"""Generate the reference pages from `__all__`, so that no public name can be left out."""

import dataclasses
import inspect

from mkdocs.structure.files import File

import eqopt
from eqopt._protocol.hooks import overridable_names

_TITLES = {
    "interface": "Optimizer interface",
    "rules": "Rules",
    "wrappers": "Wrappers",
    "transforms": "Transforms",
    "functions": "Functions",
    "protocol": "The protocol",
}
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
    pages = {page: [f"# {title}"] for page, title in _TITLES.items()}
    for name in sorted(eqopt.__all__, key=str.lower):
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
    package = getattr(value, "__module__", "").removeprefix("eqopt._").split(".")[0]
    if package in _TITLES and inspect.isclass(value):
        return package
    if name in ("Backtracking", "Constrained"):
        return "wrappers"
    if name == "FromOptax" or (package == "solvers" and hasattr(value, "init_leaf")):
        return "rules"
    return "functions" if inspect.isfunction(value) else "interface"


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
