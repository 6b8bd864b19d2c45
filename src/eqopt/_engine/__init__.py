"""Functions that initialise, step and inspect any optimizer, through the protocol alone.

docs/architecture.md follows a gradient through these files. They use a few words of their own:

- A *component* is one rule, wrapper or transform. A *stack* is one with all those inside it.
- A *slot* is one array of a parameter's state. A *tracked* field belongs to no parameter.
- A *formula* is a method for one parameter, such as `step_leaf`. The *walk* calls it for each.
- A *tag* is one of a component's traits or needs, or follows from its hooks.
- A *cohort* is the parameters that joined a run at the same count.
- A *remainder* is the 16 bits that rounding a weight to half precision left out.
"""
