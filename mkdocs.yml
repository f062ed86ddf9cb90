# `mkdocs build --strict` writes the manual to site/. scripts/mkdocs_hooks.py adds the home page,
# the navigation and the API reference.
site_name: tfpipe
use_directory_urls: false  # so that site/index.html opens without a server
theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from the network
  navigation_depth: 2
hooks:
  - scripts/mkdocs_hooks.py
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options:
              warnings: false  # one line of "Args:" may describe several arguments
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
