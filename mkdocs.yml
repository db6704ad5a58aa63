site_name: loopgrad
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # As GitHub makes them, so that one link serves both.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            heading_level: 3
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - Learning: [tutorial.md, choosing.md, recipes.md]
  - Functions: [convert.md, splitting.md, recomputing.md, loops.md, no-checkpoints.md, attention.md, keras.md, custom-gradients.md, reference.md]
  - Memory: [budgets.md, offload.md, profiling.md]
  - Behaviour: [state.md, derivatives.md, compiling.md, check-gradients.md, deployment.md, gpu.md]
  - Project: [benchmarks.md, benchmark-tables.md, architecture.md, tuning.md]
