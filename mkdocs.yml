site_name: tensortap
site_description: A flight recorder for neural-network training
site_dir: build/site
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The site loads nothing from other hosts.
  features: [content.code.copy, navigation.sections]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            extensions: [scripts/docs_examples.py]
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list
            # One entry of "Args:" may describe several arguments, as in "step, mode: ...".
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }

nav:
  - index.md
  - install.md
  - Guides:
      - guides/nan.md
      - guides/spike.md
      - guides/not-learning.md
      - guides/disagree.md
      - guides/float16.md
  - Record:
      - run.md
      - recording.md
      - training.md
      - notebooks.md
      - reductions.md
      - attention.md
      - buckets.md
      - devices.md
      - libtorch.md
      - keras-mxnet.md
      - smdebug.md
  - Find the cause:
      - watch.md
      - incidents.md
      - replay.md
      - rules.md
      - compare.md
      - precision.md
  - Look at a run:
      - command.md
      - report.md
      - reading.md
  - Reference:
      - api.md
      - guarantees.md
      - performance.md
      - format.md
      - architecture.md
