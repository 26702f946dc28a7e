#!/usr/bin/env bash
# Runs every linter, and fails if any did. `make lint` sets it up.
# Usage: lint.sh BUILD_FOLDER JOBS
set -uo pipefail
build=$1 jobs=$2 failed=

format() {
    find include src tests examples -regex '.*\.\(c\|h\|cc\|cpp\|cu\|cuh\|m\|metal\|clcpp\)' -print0 |
        xargs -0 clang-format --dry-run --Werror
}

tidy() {
    find src tests examples -name windows -prune -o -name '*.c' -print0 |
        xargs -0 -P "$jobs" -n 1 clang-tidy -p "$build" --extra-arg=-I"$PWD/src" --extra-arg=-I"$PWD/include" --quiet 2>&1 |
        sed '/ warnings\? generated\.$/d'
}

# The CUDA sources as the emulator compiles them. Tracing every path through unrolled kernels would
# take longer than all the tests, and kernels keep small offsets in 32 bits on purpose.
tidy_cuda() {
    local skipped='-clang-analyzer-*,-bugprone-implicit-widening-of-multiplication-result'
    find src tests \( -name '*.cu' -o -name '*.cpp' \) -print0 |
        xargs -0 -P "$jobs" -I {} clang-tidy --quiet --checks="$skipped" {} -- \
            -x c++ -std=gnu++17 -mf16c -w -Wno-c++11-narrowing -fdelayed-template-parsing \
            -Itests/cuda_emulator -Itests -Iinclude -Isrc 2>&1 |
        sed '/ warnings\? generated\.$/d'
}

for linter in format tidy tidy_cuda "python3 tools/layers.py" "ruff check" "ruff format --check" mypy; do
    $linter || failed="$failed, $linter"
done
if [ -n "$failed" ]; then
    echo "lint failed: ${failed#, }"
    exit 1
fi
echo "lint passed: clang-format, clang-tidy, layers, ruff, mypy"
