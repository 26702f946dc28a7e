#!/usr/bin/env bash
# Runs every linter, and fails if any did. `make lint` sets it up.
# Usage: lint.sh BUILD_FOLDER JOBS
set -uo pipefail
build=$1 jobs=$2 failed=

format() {
    find include src tests examples -regex '.*\.\(c\|h\|cc\|cpp\|cu\|cuh\)' -print0 |
        xargs -0 clang-format --dry-run --Werror
}

tidy() {
    find src tests examples -name '*.c' -print0 |
        xargs -0 -P "$jobs" -n 1 clang-tidy -p "$build" --quiet 2>&1 |
        sed '/ warnings\? generated\.$/d'
}

for linter in format tidy "python3 tools/layers.py" "ruff check" "ruff format --check" mypy; do
    $linter || failed="$failed, $linter"
done
if [ -n "$failed" ]; then
    echo "lint failed: ${failed#, }"
    exit 1
fi
echo "lint passed: clang-format, clang-tidy, layers, ruff, mypy"
