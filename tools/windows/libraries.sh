#!/bin/sh
# Builds gloam's dependencies for Windows from Debian's source packages, as static libraries in
# PREFIX. What is there already is kept.
# Usage: libraries.sh PREFIX JOBS [NAME...]
# shellcheck disable=SC2046 # Lists of files and flags are split into words.
set -eu
tools=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1/licences" "$1/lib/pkgconfig" "$1/include"
prefix=$(cd "$1" && pwd) jobs=$2
shift 2
[ $# -gt 0 ] || set -- jansson pcre2 utf8proc xxhash curl libsodium libmicrohttpd libpng1.6 \
    libjpeg-turbo libwebp

# with_cmake TARGET SETTING...
with_cmake() {
    target=$1
    shift
    cmake -G Ninja -B out --toolchain "$tools/../../cmake/windows-toolchain.cmake" \
        -DCMAKE_BUILD_TYPE=Release -DCMAKE_C_FLAGS_RELEASE="-O2 -DNDEBUG" -DBUILD_SHARED_LIBS=OFF \
        -DCMAKE_INSTALL_PREFIX="$prefix" -DCMAKE_INSTALL_LIBDIR:PATH=lib "$@"
    cmake --build out -j "$jobs" --target "$target"
}

# by_hand LIBRARY ARGUMENT...: for one that compiles in less time than it would take to configure.
by_hand() {
    library=$1
    shift
    "$tools/cc" -w -DNDEBUG -c "$@"
    x86_64-w64-mingw32-ar rcs "$prefix/lib/lib$library.a" ./*.o
}

build() {
    case $1 in
    jansson)
        with_cmake install -DJANSSON_WITHOUT_TESTS=ON -DJANSSON_EXAMPLES=OFF -DJANSSON_BUILD_DOCS=OFF
        ;;
    pcre2) with_cmake install -DPCRE2_SUPPORT_JIT=ON -DPCRE2_BUILD_TESTS=OFF -DPCRE2_BUILD_PCRE2GREP=OFF ;;
    utf8proc) with_cmake install ;;
    xxhash) with_cmake install -S cmake_unofficial -DXXHASH_BUILD_XXHSUM=OFF ;;
    curl) # Each file reads Windows' headers, which would take longer than compiling it.
        sed -i '/_precompile_/d; $a target_precompile_headers(${LIB_NAME} PRIVATE curl_setup.h)' \
            lib/CMakeLists.txt
        with_cmake install -DHTTP_ONLY=ON -DCURL_USE_SCHANNEL=ON -DENABLE_UNICODE=ON \
            -DBUILD_CURL_EXE=OFF -DBUILD_TESTING=OFF -DPICKY_COMPILER=OFF -DCURL_ZLIB=OFF \
            -DCURL_USE_LIBPSL=OFF -DCURL_USE_LIBSSH2=OFF -DUSE_LIBIDN2=OFF
        ;;
    libsodium)
        cp builds/msvc/version.h src/libsodium/include/sodium
        cp -r src/libsodium/include/sodium* "$prefix/include"
        by_hand sodium -O2 -msse4.1 -fno-strict-aliasing -fwrapv -Isrc/libsodium/include/sodium \
            -DCONFIGURED=1 -DSODIUM_STATIC -DNATIVE_LITTLE_ENDIAN $(printf -- '-DHAVE_%s ' \
            TI_MODE CPUID EMMINTRIN_H PMMINTRIN_H TMMINTRIN_H SMMINTRIN_H) $(find src -name '*.c')
        ;;
    libmicrohttpd) # It has the files and the settings of its project for Visual Studio.
        cp src/include/microhttpd.h "$prefix/include"
        sed 's/_MSC_VER/1900/; /define MSVC/d; s/static __forceinline/static inline/' \
            w32/common/MHD_config.h >MHD_config.h
        by_hand microhttpd -O2 -DBUILDING_MHD_LIB -DMHD_W32LIB -I. -Isrc/include $(
            sed -n 's|.*ClCompile Include=.*microhttpd.\(\w*\.c\)".*|src/microhttpd/\1|p' \
                w32/common/libmicrohttpd-files.vcxproj)
        ;;
    libpng1.6)
        cp scripts/pnglibconf.h.prebuilt pnglibconf.h
        cp png.h pngconf.h pnglibconf.h "$prefix/include"
        by_hand png -O2 $(find . -maxdepth 1 -name 'png*.c' ! -name pngtest.c)
        ;;
    libjpeg-turbo)
        with_cmake jpeg-static -DENABLE_SHARED=OFF -DWITH_TURBOJPEG=OFF -DWITH_SIMD=OFF
        cp out/libjpeg.a "$prefix/lib"
        cp $(find . -regex '.*/j\(config\|error\|morecfg\|peglib\)\.h') "$prefix/include"
        ;;
    libwebp) # Only the decoder and the demuxer.
        mkdir -p "$prefix/include/webp" && cp src/webp/*.h "$prefix/include/webp"
        by_hand webp -O2 -I. $(find src/dec src/demux src/dsp src/utils -name '*.c' |
            grep -vE 'enc|cost|ssim|mips|msa|neon')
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

# Several of the libraries' own files for pkg-config are wrong in a cross build.
while read -r package libraries; do
    printf 'Name: %s\nDescription:\nVersion: 1\nLibs: -L${pcfiledir}/.. %s\n' "$package" "$libraries" \
        >"$prefix/lib/pkgconfig/$package.pc"
done <<END
jansson -ljansson
libpcre2-8 -lpcre2-8
libutf8proc -lutf8proc
libxxhash -lxxhash
libcurl -lcurl
libsodium -lsodium
libmicrohttpd -lmicrohttpd
libpng -lpng -lz
libjpeg -ljpeg
libwebp -lwebp
libwebpdemux -lwebp
cmocka -lcmocka
END

# mingw-w64 would compute these on the x87, so they are imported from Windows.
printf '%s\n' EXPORTS exp expf log logf pow powf sin sinf cos cosf sqrt sqrtf >"$prefix/lib/math.def"
[ -e "$prefix/lib/libmath.a" ] || (cd "$prefix/lib" &&
    x86_64-w64-mingw32-dlltool -D api-ms-win-crt-math-l1-1-0.dll -d math.def -l libmath.a)
