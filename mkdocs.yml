site_name: canter
site_description: Fast, dependable reinforcement learning for PyTorch
use_directory_urls: false  # so that the pages open without a server

theme:
  name: material
  font: false  # the site loads nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey}
extra_css: [style.css]

hooks: [docs/hooks/generated.py]
exclude_docs: hooks/
not_in_nav: source/
watch: [README.md, CONTRIBUTING.md, CHANGELOG.md, examples]

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Start:
      - first-steps.md
      - own-env.md
      - own-loss.md
      - own-algorithm.md
      - torchrl.md
      - sb3.md
  - Training:
      - training.md
      - commands.md
      - configs.md
      - runs.md
      - experiments.md
      - logging.md
      - deploying.md
      - cluster.md
      - self-play.md
      - llm.md
  - Building blocks:
      - specs.md
      - environments.md
      - simulators.md
      - collectors.md
      - replay.md
      - modules.md
      - values.md
      - losses.md
      - learner.md
      - search.md
      - forest.md
  - Results and limits:
      - benchmarks.md
      - benchmark-tables.md
      - learning.md
      - limits.md
      - gpu.md
      - changelog.md
  - API:  # the hook adds a page for each package
      - api.md
  - Working on canter:
      - architecture.md
      - contributing.md
