"""What a model holds: the names, roles and axes of its parameters, and which of them train.

| File | Job |
|---|---|
| `paths.py` | Flattens a tree, and records where each leaf sits in it |
| `axes.py`, `parameter.py` | Define `Role`, `Axes` and `Parameter` |
| `layers.py`, `trace/` | Find roles and axes from a layer's class, and from a jaxpr |
| `selectors.py`, `catalogue.py` | Define the forms of selector, and apply them to a model |
| `survey.py` | Puts all of that together for `init`. Start reading here |
| `layout.py` | Takes the parameters out of a model, and puts them back, in each step |
| `checks.py` | Refuses a model that would not train as its author expects |
| `mismatch.py` | Describes how two sets of named arrays differ, for error messages |
| `libraries.py` | Recognises the classes of Flax and paramax |
| `variables.py` | Keeps what a loss writes into a Flax module, such as batch statistics |
"""
