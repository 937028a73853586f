# Build the manual with `mkdocs build`, or preview it with `mkdocs serve`.
# Neither the build nor the built pages fetch anything from the network.
site_name: jac-proto
strict: true
use_directory_urls: false  # So that the pages also open straight from the disk.
hooks: [docs/hooks.py]
exclude_docs: |
  /*.py
  /examples/
  __pycache__/
watch: [jac_proto, bindings, README.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # It would come from another host. Pygments colours the code instead.
  navigation_depth: 3
extra_css: [site.css, pygments.css]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # As GitHub does.

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., bindings]
          options:
            docstring_style: google
            docstring_section_style: list
            filters: ["!^_", "^__(call|iter|aiter)__$"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - quickstart.zh.md
      - glossary.md
      - security.md
      - performance.md
      - testing.md
      - repository/CHANGELOG.md
  - Guides:
      - tools.md
      - transfers.md
      - history.md
      - responses.md
      - responses-server.md
      - gateway.md
      - deployment.md
      - observability.md
      - embedding.md
      - extensions.md
      - simulator.md
      - traces.md
      - check.md
      - uai.md
  - Reference:
      - api.md
      - commands.md
      - errors.md
      - reference/limits.md
      - wire.md
      - reference/states.md
  - Bindings API:
      - reference/async.md
      - reference/threads.md
      - reference/asgi.md
      - reference/options.md
      - reference/models.md
      - reference/store.md
      - reference/otel.md
  - Core API:
      - reference/events.md
      - reference/values.md
      - reference/tools.md
      - reference/transfers.md
      - reference/exceptions.md
      - reference/machines.md
      - reference/responses.md
      - reference/responses-server.md
      - reference/gateway.md
      - reference/sse.md
      - reference/uai.md
      - reference/testing.md
      - reference/check.md
  - Development:
      - architecture.md
      - walkthrough.md
      - contributing.md
      - repository/tests/README.md
