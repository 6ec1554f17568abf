site_name: stowq
site_description: A durable queue in a directory
docs_dir: target/docs # Made by docs/site/gather.py.

nav:
  - Home: index.md
  - Learning:
      - tutorial.md
      - recipes.md
  - Guide:
      - queue.md
      - delivery.md
      - priorities.md
      - limits.md
      - asyncio.md
      - bus.md
      - pipelines.md
      - tasks.md
      - workflows.md
      - job-limits.md
      - outbox.md
      - django.md
      - celery.md
      - celery-django.md
      - dramatiq.md
      - streams.md
      - relays.md
      - pull.md
      - scaling.md
  - Running it:
      - platforms.md
      - cli.md
      - operations.md
      - monitoring.md
  - Evidence:
      - guarantees.md
      - testing.md
      - performance.md
  - Inside:
      - architecture.md
      - format.md
      - contributing.md
  - Reference:
      - api.md
      - changelog.md

theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: blue
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: blue

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false
            filters: ["!^_"]
            group_by_category: false
            heading_level: 3
            inherited_members: true
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

validation:
  invalid_links: true
  invalid_link_anchors: true
