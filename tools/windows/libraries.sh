#!/bin/sh
# Builds gloam's dependencies for Windows from Debian's source packages, as static libraries in
# PREFIX. What is there already is kept.
# Usage: libraries.sh PREFIX JOBS [NAME...]
set -eu
tools=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1/licences" "$1/lib/pkgconfig" "$1/include"
prefix=$(cd "$1" && pwd) jobs=$2
shift 2
[ $# -gt 0 ] || set -- jansson pcre2 utf8proc xxhash curl libsodium libmicrohttpd libpng1.6 \
    libjpeg-turbo libwebp

with_cmake() {
    cmake -G Ninja -S "${folder:-.}" -B out --toolchain "$tools/../../cmake/windows-toolchain.cmake" \
        -DCMAKE_BUILD_TYPE=Release -DCMAKE_C_FLAGS_RELEASE="-O2 -DNDEBUG" -DBUILD_SHARED_LIBS=OFF \
        -DCMAKE_INSTALL_PREFIX="$prefix" -DCMAKE_INSTALL_LIBDIR=lib "$@"
    cmake --build out -j "$jobs" --target "${target:-install}"
}

# by_hand NAME ARGUMENT...: for a library that compiles in less time than it takes to configure.
by_hand() {
    package=$1 library=${1#lib}
    shift
    "$tools/cc" -w -c "$@"
    x86_64-w64-mingw32-ar rcs "$prefix/lib/lib$library.a" ./*.o
    printf 'Name: %s\nDescription:\nVersion: 1\nLibs: -L%s/lib -l%s\n' "$package" "$prefix" \
        "$library" >"$prefix/lib/pkgconfig/$package.pc"
}

build() {
    case $1 in
    jansson) with_cmake -DJANSSON_WITHOUT_TESTS=ON -DJANSSON_EXAMPLES=OFF -DJANSSON_BUILD_DOCS=OFF ;;
    pcre2) with_cmake -DPCRE2_SUPPORT_JIT=ON -DPCRE2_BUILD_TESTS=OFF -DPCRE2_BUILD_PCRE2GREP=OFF ;;
    utf8proc)
        with_cmake
        make libutf8proc.pc prefix="$prefix" && cp libutf8proc.pc "$prefix/lib/pkgconfig"
        ;;
    xxhash) folder=cmake_unofficial with_cmake -DXXHASH_BUILD_XXHSUM=OFF ;;
    curl) # Every file reads all of Windows' headers, which takes longer than compiling it.
        sed -i '/target_precompile/d; $a target_precompile_headers(${LIB_NAME} PRIVATE curl_setup.h)' lib/CMakeLists.txt
        with_cmake -DHTTP_ONLY=ON -DCURL_USE_SCHANNEL=ON -DENABLE_UNICODE=ON -DBUILD_CURL_EXE=OFF \
            -DBUILD_TESTING=OFF -DPICKY_COMPILER=OFF -DCURL_ZLIB=OFF -DCURL_USE_LIBPSL=OFF \
            -DCURL_USE_LIBSSH2=OFF -DUSE_LIBIDN2=OFF
        ;;
    libsodium)
        cp builds/msvc/version.h src/libsodium/include/sodium
        cp -r src/libsodium/include/sodium* "$prefix/include"
        # shellcheck disable=SC2046 # lists of words
        by_hand libsodium -O2 -msse4.1 -fno-strict-aliasing -fwrapv -Isrc/libsodium/include/sodium \
            -DCONFIGURED=1 -DSODIUM_STATIC -DNATIVE_LITTLE_ENDIAN $(printf -- '-DHAVE_%s ' \
            TI_MODE CPUID EMMINTRIN_H PMMINTRIN_H TMMINTRIN_H SMMINTRIN_H) $(find src -name '*.c')
        ;;
    libmicrohttpd) # The files and settings of its project for Visual Studio.
        cp src/include/microhttpd.h "$prefix/include"
        sed 's/_MSC_VER/1900/; /define MSVC/d; s/static __forceinline/static inline/' \
            w32/common/MHD_config.h >MHD_config.h
        # shellcheck disable=SC2046 # a list of words
        by_hand libmicrohttpd -O2 -DNDEBUG -DBUILDING_MHD_LIB -DMHD_W32LIB -I. -Isrc/include $(
            sed -n 's|.*ClCompile Include=.*microhttpd.\(\w*\.c\)".*|src/microhttpd/\1|p' \
                w32/common/libmicrohttpd-files.vcxproj)
        ;;
    libpng1.6)
        with_cmake -DPNG_SHARED=OFF -DPNG_EXECUTABLES=OFF -DPNG_TESTS=OFF \
            -DZLIB_LIBRARY=/usr/x86_64-w64-mingw32/lib/libz.a
        ;;
    libjpeg-turbo)
        target=jpeg-static with_cmake -DENABLE_SHARED=OFF -DWITH_TURBOJPEG=OFF -DWITH_SIMD=OFF
        cp out/libjpeg.a "$prefix/lib" && cp out/pkgscripts/libjpeg.pc "$prefix/lib/pkgconfig"
        find . \( -name jconfig.h -o -name jerror.h -o -name jmorecfg.h -o -name jpeglib.h \) \
            -exec cp {} "$prefix/include" \;
        ;;
    libwebp) # The decoder and the demuxer.
        mkdir -p "$prefix/include/webp" && cp src/webp/*.h "$prefix/include/webp"
        # shellcheck disable=SC2046 # a list of words
        by_hand libwebp -O2 -DNDEBUG -I. $(find src/dec src/demux src/dsp src/utils -name '*.c' |
            grep -vE 'enc|cost|ssim|mips|msa|neon')
        cp "$prefix/lib/pkgconfig/libwebp.pc" "$prefix/lib/pkgconfig/libwebpdemux.pc"
        ;;
    cmocka)
        cp include/cmocka.h "$prefix/include"
        by_hand cmocka -Iinclude -DHAVE_INTTYPES_H -DHAVE_SIGNAL_H -DHAVE_IO_H src/cmocka.c
        ;;
    esac
}

for name; do
    [ ! -e "$prefix/licences/$name.txt" ] || continue
    echo "Building $name for Windows" >&2
    "$tools/sources.sh" "$prefix/sources" "$name"
    cd "$prefix/sources/$name"
    # A subshell that is tested would lose `set -e`, so it runs as a job.
    (build "$name") >build.log 2>&1 &
    wait $! || { tail -n 40 build.log >&2 && exit 1; }
    cp debian/copyright "$prefix/licences/$name.txt"
done
