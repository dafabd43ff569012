# The API reference. docs/api.md says how to build it.
site_name: dpr API reference
site_dir: build/api
strict: true
use_directory_urls: false  # so that the pages open from disk
exclude_docs: "/*.*"  # the manual is read as Markdown, and is no part of these pages
theme: {name: readthedocs, highlightjs: false}  # the highlighter would be fetched from the network
hooks: [docs/api_pages.py]
plugins:
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/api_pages.py]
            filters: public
            members_order: source
            merge_init_into_class: true
            show_signature_annotations: true
            show_root_toc_entry: false
            show_source: false
