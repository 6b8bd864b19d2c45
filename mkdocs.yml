site_name: eqopt
site_description: "Optimizers for Equinox: immutable, checked at trace time, and fast."
exclude_docs: _hooks/
hooks:
  - docs/_hooks/equations.py
  - docs/_hooks/reference.py
  - docs/_hooks/schedule_plots.py
extra_css: [style.css]
validation:
  omitted_files: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, toc.integrate]

markdown_extensions:
  - admonition
  - tables
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_bases: false
            show_source: false
            show_root_toc_entry: false
            show_labels: false
            show_overloads: false
            line_length: 80
            separate_signature: true
            heading_level: 3
            members_order: source
            docstring_section_style: list
            docstring_options: { warn_missing_types: false, returns_multiple_items: false }

nav:
  - Getting started: index.md
  - Train:
      - Choosing an optimizer: choosing.md
      - The transformer preset: preset.md
      - Recipes: recipes.md
      - Roles and axes: models.md
      - Fine-tuning: fine_tuning.md
      - Large batches and accelerators: large_batches.md
      - Large embedding tables: embeddings.md
      - Diagnosing a run: diagnosing.md
      - Schedules: schedules.md
      - Precision and memory: precision.md
      - Checkpoints: checkpoints.md
      - Sharding: sharding.md
  - Fit:
      - Fitting a curve: fitting.md
      - Minimising a loss: minimizing.md
  - Extend:
      - Writing an optimizer: writing.md
  - Move to eqopt:
      - Beside other libraries: comparison.md
      - Porting code and runs: migrating.md
  - Background:
      - What is checked: checks.md
      - Methods and their references: methods.md
      - Benchmarks: benchmarks.md
      - Fused updates: fusion.md
      - Architecture: architecture.md
      - Compatibility: compatibility.md
  - Reference:
      - Optimizer interface: reference/interface.md
      - Rules: reference/rules.md
      - Wrappers: reference/wrappers.md
      - Transforms: reference/transforms.md
      - Fits and solvers: reference/solvers.md
      - Saving and porting: reference/functions.md
      - Base classes: reference/protocol.md
      - eqopt.presets: reference/presets.md
      - eqopt.schedules: reference/schedules.md
      - eqopt.projections: reference/projections.md
      - eqopt.tree: reference/tree.md
      - eqopt.utils: reference/utils.md
      - eqopt.testing: reference/testing.md
