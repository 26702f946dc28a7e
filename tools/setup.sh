#!/bin/sh
# Installs, with apt or Homebrew, whatever the named groups need and this machine lacks.
# Usage: setup.sh GROUP...   where a group is build, test, python, lint, fuzz, package or bundle
set -eu

system=$(uname)
missing=

# need DEBIAN_PACKAGE HOMEBREW_FORMULA COMMAND...: it is missing if the command fails.
# A formula of - is part of macOS or of Apple's Command Line Tools.
need() {
    package=$1
    [ "$system" != Darwin ] || package=${2#-}
    shift 2
    [ -z "$package" ] || "$@" >/dev/null 2>&1 || missing="$missing $package"
}

for group; do
    case $group in
    build)
        need build-essential - c++ --version
        need cmake cmake cmake --version
        need ninja-build ninja ninja --version
        need pkg-config pkgconf pkg-config --version
        need libjansson-dev jansson pkg-config --exists jansson
        need libpcre2-dev pcre2 pkg-config --exists libpcre2-8
        need libutf8proc-dev utf8proc pkg-config --exists libutf8proc
        need libssl-dev openssl pkg-config --exists libcrypto
        need libmicrohttpd-dev libmicrohttpd pkg-config --exists libmicrohttpd
        need libsodium-dev libsodium pkg-config --exists libsodium
        need libxxhash-dev xxhash pkg-config --exists libxxhash
        need libpng-dev libpng pkg-config --exists libpng
        need libjpeg-dev jpeg-turbo pkg-config --exists libjpeg
        need libwebp-dev webp pkg-config --exists libwebp libwebpdemux
        need libcurl4-openssl-dev - pkg-config --exists libcurl
        need libedit-dev - pkg-config --exists libedit
        ;;
    test)
        need libcmocka-dev cmocka pkg-config --exists cmocka
        need python3 python python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))'
        need clang - clang --version
        if [ "$(uname -sm)" = "Linux x86_64" ]; then
            need gcc-aarch64-linux-gnu - aarch64-linux-gnu-gcc --version
            need libc6-dev-arm64-cross - \
                test -f "$(aarch64-linux-gnu-gcc -print-file-name=libc.a 2>/dev/null)"
            need qemu-user - qemu-aarch64 --version
        fi
        ;;
    mpi)
        need libopenmpi-dev open-mpi mpicc -show
        need openmpi-bin open-mpi mpirun --version
        ;;
    windows)
        need clang - clang --version
        need lld - ld.lld --version
        need gcc-mingw-w64-x86-64-win32 - x86_64-w64-mingw32-gcc-win32 --version
        need libz-mingw-w64-dev - test -f /usr/x86_64-w64-mingw32/lib/libz.a
        need dpkg-dev - dpkg-source --version
        ;;
    wine)
        need wine64 - test -x /usr/lib/wine/wine64
        need wine - wine --version
        ;;
    vulkan) # setup_vulkan.sh knows whether these are new enough.
        need glslang-tools - glslang --version
        need libvulkan-dev - test -f /usr/include/vulkan/vulkan_core.h
        ;;
    browser) need chromium chromium chromium --version ;;
    python) need python3-venv python python3 -c 'import ensurepip' ;;
    lint)
        need clang-format clang-format clang-format --version
        need clang-tidy llvm clang-tidy --version
        ;;
    fuzz)
        need clang - clang --version
        need libclang-rt-dev llvm test -d "$(clang -print-runtime-dir 2>/dev/null)"
        ;;
    bundle) need patchelf patchelf patchelf --version ;;
    package)
        need dpkg-dev dpkg dpkg-shlibdeps --version
        need file - file --version
        ;;
    *)
        echo "setup.sh: unknown group: $group" >&2
        exit 2
        ;;
    esac
done
[ -n "$missing" ] || exit 0

if [ "$system" = Darwin ]; then
    if ! command -v brew >/dev/null; then
        echo "Install Homebrew (https://brew.sh), or these packages by other means:$missing" >&2
        exit 1
    fi
    echo "Installing:$missing" >&2
    # shellcheck disable=SC2086 # a list of words
    exec brew install $missing
fi
if ! command -v apt-get >/dev/null; then
    echo "Install your system's equivalents of these Debian packages:$missing" >&2
    exit 1
fi
as_root=
[ "$(id -u)" = 0 ] || as_root=sudo
echo "Installing:$missing" >&2
$as_root apt-get update -qq
# shellcheck disable=SC2086 # a list of words
$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing
