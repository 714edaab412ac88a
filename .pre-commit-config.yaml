# The checks of `make lint`, with the tools that it installs into .venv. They download nothing.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types_or: [python, jupyter]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, jupyter, markdown]
        require_serial: true
      - id: clang-format
        name: clang-format
        entry: .venv/bin/clang-format -i
        language: system
        files: ^(csrc/|tests/cuda/.*\.(cpp|h)$)
      # These two read the whole package, as a change in one file can break another.
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(zoo/|pyproject\.toml$)
        pass_filenames: false
      - id: lint-imports
        name: import-linter
        entry: .venv/bin/lint-imports --no-cache
        language: system
        files: ^(zoo/|pyproject\.toml$)
        pass_filenames: false
