# `make docs` builds the site. A broken link or anchor, or a page missing from `nav`, is an error.
site_name: jax_dcn
site_description: Deformable convolution, attention and sampling for JAX and Flax
site_dir: build/site
exclude_docs: |
  *.py
  __pycache__/
strict: true
use_directory_urls: false  # The pages then open from disk, with no server.

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Tutorial: index.md
  - install.md
  - Operators:
      - semantics.md
      - sampling.md
      - recipes.md
      - roi.md
      - transposed.md
  - Layers:
      - layers.md
      - dcnv3-dcnv4.md
      - attention.md
      - equinox.md
      - seeing.md
      - examples.md
  - Other frameworks:
      - porting.md
      - torchax.md
      - deployment.md
  - Hardware and speed:
      - performance.md
      - gpu.md
      - tpu.md
      - devices.md
      - counting.md
  - api.md
  - contributing.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # Reads the source, so the site needs no JAX.
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: list
            extensions: [docs/linen_signatures.py]
            filters: ["!^_", "^__call__$"]
            heading_level: 2
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
