#!/bin/sh
# Installs what builds the Vulkan back end: glslang 13 and Vulkan's headers 1.3.255, or later ones.
# Where apt's are older, as in Debian 12, they come from conda-forge into build/vulkan-tools.
# With `lavapipe`, so do the software device and the validation layers that test it.
# Usage: setup_vulkan.sh [lavapipe]
set -eu
cd "$(dirname "$0")/.."
tools=$PWD/build/vulkan-tools
packages="glslang libvulkan-headers"

is_new_enough() {
    [ "${1:-0}" -ge 13 ]
}

if [ "${1:-}" = lavapipe ]; then
    [ ! -d "$tools/share/vulkan/icd.d" ] || exit 0
    packages="$packages libvulkan-loader mesa-lavapipe vulkan-validation-layers"
elif [ "$(uname)" = Darwin ] || [ -x "$tools/bin/glslang" ] || [ -n "${VULKAN_SDK:-}" ]; then
    exit 0
elif is_new_enough "$(apt-cache policy glslang-tools 2>/dev/null | sed -n 's/ *Candidate: \([0-9][0-9]*\)\..*/\1/p')"; then
    exec tools/setup.sh vulkan
elif is_new_enough "$(glslang --version 2>/dev/null | sed -n 's/^Glslang Version: [0-9]*:\([0-9]*\).*/\1/p')"; then
    exit 0
fi

echo "Installing from conda-forge: $packages" >&2
# shellcheck disable=SC2086 # a list of words
if ! micromamba create --quiet --yes --prefix "$tools" --channel conda-forge $packages >/dev/null; then
    echo "Vulkan is left out. It needs glslang 13 and Vulkan's headers, or micromamba to get them." >&2
    [ "${1:-}" != lavapipe ]
fi
