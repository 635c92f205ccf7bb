site_name: jvtorch
site_dir: build/site
strict: true
validation:
  anchors: warn
  omitted_files: warn
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions: [tables, pymdownx.superfences, pymdownx.highlight]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            members_order: source
nav:
  - index.md
  - Tutorials: [tutorials/paper.md, tutorials/survival.md, tutorials/diary.md]
  - Guide:
      - choosing.md
      - data.md
      - model.md
      - markers.md
      - mixed_models.md
      - outcomes.md
      - survival.md
      - several.md
      - fitting.md
      - robustness.md
      - analysis.md
      - command.md
  - Reference: [api.md, glossary.md]
  - Behind the results: [validation.md, performance.md, method.md, extending.md, format.md]
