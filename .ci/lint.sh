# Sourced by .ci/run. The linters keep no caches in the repository, which is being built meanwhile.

lint() {
  ruff check --no-cache .
  ruff format --no-cache --check .
  lint-imports --no-cache
  git ls-files '*.c' '*.h' '*.cpp' '*.mm' '*.metal' | xargs clang-format --dry-run --Werror
  "$work/actionlint/bin/actionlint"
  mypy --cache-dir "$work/mypy"
}

conda "$work/actionlint" actionlint # Debian has no package of it
