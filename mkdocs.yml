site_name: Regatta
site_description: A rollout server for reinforcement learning on language models
site_dir: build/site
use_directory_urls: false  # The site can then be opened from the disk, without a server.
hooks: [docs/generate.py]
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.tabs, navigation.footer, content.code.copy]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

extra_css: [extra.css]

markdown_extensions:
  - attr_list
  - mkdocs-click
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            inherited_members: true
            show_attribute_values: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false

nav:
  - Home: README.md
  - Tutorial: tutorial.md
  - How-to:
      - Sample: how-to/sample.md
      - Publish weights: how-to/publish.md
      - Export weights: how-to/export.md
      - Record rewards: how-to/rewards.md
      - Dynamic sampling and logging: how-to/recipes.md
      - Adapters and policies: how-to/adapters.md
      - Restart a trainer: how-to/restart.md
      - Stock trainers: how-to/stock-trainers.md
      - Process groups: how-to/process-group.md
      - Agents: how-to/agents.md
      - Harnesses: how-to/harnesses.md
      - Tools: how-to/tools.md
      - Constrain the output: how-to/constraints.md
      - Files of prompts: how-to/prompt-files.md
      - Watch a run: how-to/monitor.md
      - Read past samples: how-to/archive.md
      - Audit samples: how-to/audit.md
      - Deploy: how-to/deploy.md
      - Slurm: how-to/slurm.md
      - Kubernetes: how-to/kubernetes.md
      - Control access: how-to/access.md
      - Run on a GPU: how-to/gpu.md
  - Reference:
      - reference/client.md
      - reference/commands.md
      - reference/settings.md
      - reference/routes.md
      - reference/tasks.md
      - reference/http.md
      - reference/dialects.md
      - reference/sampling.md
      - reference/models.md
      - reference/limits.md
      - reference/metrics.md
      - reference/performance.md
      - reference/glossary.md
  - Design:
      - design/architecture.md
      - design/guarantees.md
      - design/engine.md
      - design/storage.md
  - Contributing: contributing.md
  - Changelog: changelog.md
