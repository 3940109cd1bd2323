site_name: Callboard
site_dir: build/docs
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 3

markdown_extensions:
  - mkdocs-click
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

hooks: [contributing/manual.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: ["contributing/manual.py:Declarations"]
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_"]
            inherited_members: true
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

# These paths start at the top of the repository: see contributing/manual.py.
nav:
  - README.md
  - Start:
      - docs/tutorial.md
      - docs/installing.md
      - docs/migrating.md
      - examples/README.md
      - CHANGELOG.md
  - Guides:
      - docs/scheduling.md
      - docs/cache.md
      - docs/frameworks.md
      - docs/gpus.md
      - docs/deploying.md
  - Topics:
      - docs/python.md
      - docs/structured-output.md
      - docs/tools.md
      - docs/images-and-adapters.md
      - docs/model-sources.md
      - docs/models.md
      - docs/server.md
      - docs/operations.md
      - docs/http.md
      - docs/protocol.md
      - docs/page.md
      - docs/performance.md
  - Reference:
      - docs/reference/python.md
      - docs/reference/commands.md
      - docs/reference/protocol.md
      - docs/reference/metrics.md
  - Contributors:
      - CONTRIBUTING.md
      - contributing/architecture.md
      - contributing/internals.md
      - contributing/formats.md
