site_name: safeagent
use_directory_urls: false  # So that the pages open from a folder, with no server.
strict: true
theme:
  name: readthedocs
  highlightjs: false  # It would be loaded from another host.
  navigation_depth: 2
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
            filters: ["!^_"]
            merge_init_into_class: true
            members_order: source
nav:
  - index.md
  - tutorial.md
  - Verify a controller: [verify.md, synthesis.md, tables.md, learned.md, tube.md, risk.md]
  - Shield an agent: [agents.md, gymnasium.md, shield.md, recovery.md]
  - Prove a trained policy: [policies.md, networks.md, importing.md]
  - Test a robot in CI: [ci.md, testing.md]
  - Search and learning: [search.md, learning.md, ll.md, neural.md]
  - See what holds: [report.md, simulation.md]
  - Reference: [format.md, api.md, reference.md, guarantees.md, runtime.md, checker.md]
  - Results: [benchmarks.md, theorems.md]
  - architecture.md
