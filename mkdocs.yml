site_name: hatrix
theme:
  name: material
  font: false
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            members_order: source
            docstring_options: {warn_missing_types: false, returns_multiple_items: false}
markdown_extensions: [tables, pymdownx.superfences]
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Guide:
      - tutorial.md
      - fitting.md
      - layouts.md
      - tests.md
      - anova.md
      - robust.md
      - mixed.md
      - formulas.md
      - simulation.md
      - power.md
      - gradients.md
      - scaling.md
      - from-r.md
  - Background:
      - mathematics.md
      - accuracy.md
      - benchmarks.md
      - code.md
  - api.md
