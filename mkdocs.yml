site_name: safeagent
use_directory_urls: false  # So that the pages open from a folder, with no server.
strict: true
theme:
  name: readthedocs
  highlightjs: false  # It would be loaded from another host.
  navigation_depth: 3
extra_css: [site.css]
hooks: [docs/site_hooks.py]
exclude_docs: |
  *.py
  __pycache__/
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions: [fenced_code, tables, toc]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: null
            show_source: false
            show_root_heading: true
            show_root_full_path: false
            show_bases: false
            show_labels: false
            filters: ["!^_"]
            merge_init_into_class: true
            members_order: source
            inherited_members: true
            heading_level: 3
nav:
  - index.md
  - Guides: [verify.md, agents.md, policies.md, ci.md]
  - Models: [format.md, importing.md]
  - Proofs: [guarantees.md, synthesis.md, tube.md, risk.md, checker.md]
  - Shields: [shield.md, recovery.md, gymnasium.md]
  - Tools: [testing.md, report.md, simulation.md, api.md, reference.md]
  - Agents: [search.md, learning.md, ll.md]
  - Evidence: [benchmarks.md, theorems.md, architecture.md]
