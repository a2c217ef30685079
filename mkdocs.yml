site_name: optaxx
theme:
  name: readthedocs
nav:
  - index.md
  - Start:
      - chains.md
      - from-optax.md
      - frameworks.md
      - how-to.md
      - trouble.md
  - Tables:
      - sparse.md
      - recommenders.md
      - stacked-tables.md
  - Large models:
      - half-precision.md
      - language-model.md
      - muon.md
      - layers.md
      - sharding.md
  - Runs:
      - fine-tuning.md
      - stopping.md
      - checkpoints.md
      - porting.md
      - upgrading.md
  - Figures:
      - performance.md
      - accelerators.md
  - Look up:
      - errors.md
      - reference.md
      - architecture.md
validation:
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            separate_signature: true
            show_root_heading: true
            show_source: false
