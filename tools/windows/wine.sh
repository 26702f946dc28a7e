# shellcheck shell=sh
# Sourced, with $folder set: starts Wine with its files in $folder/wine, until the script ends.
export WINEPREFIX="$folder/wine" WINEDEBUG=-all LC_ALL=C.UTF-8
# Without a display Wine has no Vulkan, and its loader would only start a desktop.
export WINEDLLOVERRIDES="mscoree,mshtml,winemenubuilder.exe,vulkan-1="
unset DISPLAY
mkdir -p "$WINEPREFIX"
# Wine's own processes would otherwise inherit a test's pipes, and keep them open.
wineserver --persistent </dev/null >/dev/null 2>&1
trap 'wineserver --kill' EXIT
trap 'exit 1' INT TERM
wine cmd /c exit </dev/null >/dev/null 2>&1
