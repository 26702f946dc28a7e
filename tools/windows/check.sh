#!/bin/sh
# Lints the code for Windows, and runs the unit tests and the zip's program under Wine.
# Usage: check.sh FOLDER VENV JOBS
set -eu
folder=$1 venv=$2 jobs=$3
. tools/windows/wine.sh
ctest --test-dir "$folder" -j "$jobs" --output-on-failure

unpacked="$folder/unpacked here 模型"
rm -rf "$unpacked" && mkdir "$unpacked"
(cd "$unpacked" && cmake -E tar xf ../gloam-*.zip)
printf '#!/bin/sh\nexec wine "${0%%/*}/gloam.exe" "$@"\n' >"$unpacked/gloam"
chmod +x "$unpacked/gloam"
GLOAM="$unpacked/gloam" "$venv/bin/pytest" -q -n "$jobs" tests/windows

find src tests -path '*/windows/*.c' -print0 |
    xargs -0 -P "$jobs" -n 1 clang-tidy -p "$folder" --quiet \
        --extra-arg=--target=x86_64-w64-mingw32 --extra-arg=-D_UCRT
