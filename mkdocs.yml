site_name: multiverse
theme: readthedocs
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - tutorial.md
  - How to:
      - data.md
      - manuscript.md
      - evidence.md
      - large-runs.md
      - specr.md
  - Reference:
      - spec.md
      - estimators.md
      - commands.md
      - python.md
      - results.md
  - Background:
      - methods.md
      - choosing.md
      - validation.md
      - performance.md
      - architecture.md
