#!/bin/sh
# Builds base/os for Windows and runs its tests under Wine. It needs no library but cmocka.
# Usage: quick.sh FOLDER
set -eu
root=$PWD folder=$1
mkdir -p "$folder/quick" && cd "$folder/quick"
rm -f ./*.o
set -- "$root/tools/windows/cc" -Wall -Wextra -Wshadow -Werror -DWIN32_LEAN_AND_MEAN \
    -I"$root/include" -I"$root/src" -I"$root/tests" -I"$root/src/base/os/windows/include" \
    -include extensions.h -isystem "$folder/libraries/include"
"$@" -c "$root"/src/base/buffer.c "$root"/src/base/error.c "$root"/src/base/os/*.c \
    "$root"/src/base/os/windows/*.c "$root"/tests/support/scratch.c "$root"/tests/support/test.c

. "$root/tools/windows/wine.sh"
for test in "$root/tests/unit/test_os.c" "$root"/tests/windows/test_*.c; do
    "$@" "$test" ./*.o -L"$folder/libraries/lib" -lcmocka -lws2_32 -lbcrypt -ldxguid -o test.exe
    wine test.exe </dev/null
done
echo "windows-quick passed"
