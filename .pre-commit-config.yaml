# The checks of CI's lint lane, with the tools of the active environment. docs/development.md
# says how to install them.
repos:
  - repo: local
    hooks:
      - id: ruff
        name: ruff
        entry: ruff check
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format --check
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        types: [python]
        pass_filenames: false
      - id: clang-format
        name: clang-format
        entry: clang-format --dry-run --Werror
        language: system
        types_or: [c, c++]
      - id: imports
        name: import contract
        entry: env PYTHONPATH=rocke-torch/src lint-imports
        language: system
        types: [python]
        pass_filenames: false
