# Zensical, the successor of Material for MkDocs, reads this. `make docs` runs it.
site_name: jaxckpt

theme:
  font: false # The site loads nothing from other hosts.
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_options: { warn_missing_types: false }
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - index.md
  - tutorial.md
  - Fitting a step:
      - profile.md
      - jit.md
      - budgets.md
      - trainers.md
      - train-step.md
  - Making room:
      - long-context.md
      - rows.md
      - large-models.md
      - other-models.md
      - precision.md
      - sharding.md
      - accelerators.md
  - Saving and loading:
      - checkpoints.md
      - weights.md
  - The parts alone:
      - strategies.md
      - accumulation.md
      - moving.md
  - Reference:
      - reference/api.md
      - reference/planning.md
      - reference/attention.md
      - reference/sharding.md
      - reference/devices.md
      - reference/numerics.md
      - reference/parts.md
      - reference/checkpoint-format.md
      - reference/orbax.md
      - architecture.md
  - Benchmarks:
      - benchmarks.md
      - benchmarks-accelerators.md
      - benchmarks-checkpoints.md
